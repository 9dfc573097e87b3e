"""The training loop's checkpoints."""

import pytest
import torch
from torch import nn

from omnimask.training.trainer import TrainingSchedule, train_model

SCHEDULE = TrainingSchedule(step_count=4, decay_steps=1, warmup_steps=1, save_every=2)


def train_weights(checkpoint_path, interrupt_step=None):
    """Train a weight that every step uses, and one that only step 0 uses, like a projector in batches without audio."""
    model = nn.ParameterDict({"shared": nn.Parameter(torch.ones(2)), "projector": nn.Parameter(torch.ones(2))})

    def compute_losses(step):
        if step == interrupt_step:
            raise InterruptedError
        yield model["shared"].square().sum()
        if step == 0:
            yield model["projector"].square().sum()

    train_model(model, [torch.optim.AdamW(model.parameters(), lr=0.1)], compute_losses, SCHEDULE, checkpoint_path)
    return {name: weight.tolist() for name, weight in model.items()}


def test_resumed_run_updates_weights_that_its_steps_do_not_use(tmp_path):
    expected = train_weights(tmp_path / "uninterrupted.pt")
    with pytest.raises(InterruptedError):
        train_weights(tmp_path / "resumed.pt", interrupt_step=2)
    assert train_weights(tmp_path / "resumed.pt") == expected
