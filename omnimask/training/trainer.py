"""A resumable, data-parallel training loop."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor, nn
from tqdm import tqdm

from omnimask.errors import OmnimaskError
from omnimask.training.atomic_files import save_atomically
from omnimask.training.loss import create_autocast

MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class TrainingSchedule:
    """The learning rate warms up linearly, stays constant, and decays linearly over the last `decay_steps`."""

    step_count: int
    decay_steps: int
    warmup_steps: int = 50
    save_every: int = 100

    def get_learning_rate_factor(self, step: int) -> float:
        return min(1, (step + 1) / self.warmup_steps, (self.step_count - step) / self.decay_steps)


def show_progress[T](items: Sequence[T], label: str, completed_count: int = 0) -> Iterable[T]:
    """Iterate over `items`, with a progress bar if this is the main process and stderr is a terminal."""
    disable = None if PartialState().is_main_process else True
    return tqdm(items, label, completed_count + len(items), initial=completed_count, disable=disable)


def accumulate_losses(losses: Iterator[Tensor], device: torch.device) -> float:
    """Return the sum over all processes. Each loss is computed under autocast and backpropagated before the next."""
    total = torch.zeros((), device=device)
    while True:
        with create_autocast(device):
            loss = next(losses, None)
        if loss is None:
            return reduce(total, "sum").item()
        if loss.requires_grad:
            loss.backward()
        total += loss.detach()


def train_model(
    model: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    compute_losses: Callable[[int], Iterator[Tensor]],
    schedule: TrainingSchedule,
    checkpoint_path: Path,
    run_validation: Callable[[], str] = lambda: "",
) -> None:
    """Run the steps after the one saved in `checkpoint_path`. Only trainable weights are saved.

    A step's loss is the sum of what `compute_losses(step)` yields in all processes. It should seed its data with the
    step, so that a resumed run equals an uninterrupted one. `run_validation` returns text for the log, and is called at
    the start and at each save.
    """
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    device = next(model.parameters()).device
    process_state = PartialState(cpu=device.type == "cpu")
    first_step = _load_checkpoint(model, optimizers, checkpoint_path)
    recent_losses = []

    def log_status(step: int, status: str) -> None:
        line = ", ".join(filter(None, [status, run_validation()]))
        if process_state.is_main_process:
            tqdm.write(f"step {step} of {schedule.step_count}: {line}", sys.stderr)

    log_status(first_step, "resuming" if first_step else "starting")
    for step in show_progress(range(first_step, schedule.step_count), checkpoint_path.stem, first_step):
        model.zero_grad(set_to_none=False)
        recent_losses.append(accumulate_losses(compute_losses(step), device))
        if process_state.num_processes > 1:
            for weight in weights.values():
                weight.grad = reduce(torch.zeros_like(weight) if weight.grad is None else weight.grad, "sum")
        if not math.isfinite(nn.utils.clip_grad_norm_(weights.values(), MAX_GRADIENT_NORM)):
            raise OmnimaskError(f"Training diverged at step {step + 1}. Start again with a lower learning rate.")

        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * schedule.get_learning_rate_factor(step)
            with create_autocast(device):
                optimizer.step()

        if (step + 1) % schedule.save_every == 0 or step + 1 == schedule.step_count:
            if process_state.is_main_process:
                optimizer_states = [optimizer.state_dict() for optimizer in optimizers]
                save_atomically({"model": weights, "optimizers": optimizer_states, "steps": step + 1}, checkpoint_path)
            log_status(step + 1, f"loss {sum(recent_losses) / len(recent_losses):.4f}")
            recent_losses.clear()


def _load_checkpoint(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], path: Path) -> int:
    """Restore the state in `path`, if it exists, and return the number of completed steps."""
    if not path.exists():
        return 0
    saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    _validate_tensor_names(list(saved["model"]), model, path)
    model.load_state_dict(saved["model"], strict=False)  # frozen weights are not saved
    for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(state)
        # In an uninterrupted run these weights keep a zero gradient, so momentum updates them even in steps that do
        # not use them. An optimizer would skip a gradient of None.
        for weight in optimizer.state:
            weight.grad = torch.zeros_like(weight)
    return saved["steps"]


def _validate_tensor_names(saved_names: Sequence[str], model: nn.Module, path: Path) -> None:
    """Raise unless `saved_names` match the trainable weights in order. Optimizer state is matched by index."""
    trainable_names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    for saved_name, trainable_name in zip_longest(saved_names, trainable_names, fillvalue="no tensor"):
        if saved_name != trainable_name:
            raise OmnimaskError(
                f"Cannot resume from {path}: its tensor names do not match the trainable weights "
                f"(expected {trainable_name}, found {saved_name}). Resume with the versions of omnimask and peft "
                f"that saved it, or delete {path.name} to restart from step 0."
            )
