"""Read checkpoint files and load their tensors into modules. No code from a checkpoint is ever executed."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from omnimask.errors import StartupError
from omnimask.kernels.cpu_features import get_compute_dtype
from omnimask.layers.linear import Linear

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None


def read_config[Config](directory: Path, parse: Callable[[Any], Config]) -> Config:
    """Apply `parse` to the `config.json` in `directory`, and report a missing key as a `StartupError`."""
    path = directory / CONFIG_FILE
    try:
        return parse(read_json(path))
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}.") from None


def list_shard_names(directory: Path) -> list[str]:
    """Return the sorted names of the safetensors files that the index in `directory` refers to."""
    path = directory / INDEX_FILE
    try:
        return sorted(set(read_json(path)["weight_map"].values()))
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}.") from None


def list_shard_paths(directory: Path) -> list[Path]:
    return [directory / name for name in list_shard_names(directory)]


def read_torch_file(path: Path) -> dict[str, Tensor]:
    """Read a state dict written by `torch.save`, with `weights_only=True`.

    The file is memory-mapped, unless it has the format used before PyTorch 1.6.
    """
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except (FileNotFoundError, PermissionError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None
    except Exception:  # a corrupt file raises almost any type, and torch's message suggests loading it unsafely
        raise StartupError(
            f"Cannot read {path}: it is truncated, corrupt, or contains objects other than tensors."
        ) from None
    if not isinstance(state_dict, dict):
        raise StartupError(f"{path} does not contain a state dict.")
    for name, value in state_dict.items():
        if not isinstance(value, Tensor):
            raise StartupError(f"In {path}, {name} is not a tensor.")
    return state_dict


def load_module[M: nn.Module](
    build_module: Callable[[], M],
    paths: Sequence[Path],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    prefix: str = "",
    ignored_prefixes: tuple[str, ...] = (),
    rename: Callable[[str], str] = str,
) -> M:
    """Build a module and load the tensors whose names start with `prefix` from the safetensors files at `paths`.

    Each such tensor must belong to the module, or start with one of `ignored_prefixes`. See `load_weights`.
    """
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            shard = load_file(path)  # memory-mapped: a tensor takes memory only once it is accessed
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Cannot read {path}: {error}") from None
        for name, tensor in shard.items():
            if name.startswith(prefix) and not name.startswith(ignored_prefixes):
                tensors[name] = tensor
    source = str(paths[0] if len(paths) == 1 else paths[0].parent)
    return load_weights(build_module, tensors, device, dtype, source, prefix, rename)


def load_weights[M: nn.Module](
    build_module: Callable[[], M],
    tensors: Mapping[str, Tensor],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    source: str = "The checkpoint",
    prefix: str = "",
    rename: Callable[[str], str] = str,
) -> M:
    """Build a module on the meta device, validate every name and shape, then assign `tensors` to it on `device`.

    The module's tensor `name` is stored as `prefix + rename(name)`. `dtype` is the storage dtype of the large
    matrices; all other tensors are loaded in the device's compute dtype, which the activations then have.
    `source` identifies the checkpoint in error messages.
    """
    module = build_meta_module(build_module)
    meta_tensors = module.state_dict()
    checkpoint_names = {name: prefix + rename(name) for name in meta_tensors}
    expected_shapes = {checkpoint_names[name]: tuple(tensor.shape) for name, tensor in meta_tensors.items()}
    validate_tensors(tensors, expected_shapes, source)

    dtypes = dict.fromkeys(meta_tensors, get_compute_dtype(dtype, device))
    dtypes |= dict.fromkeys(_list_matrix_names(module), dtype)
    state_dict = {name: tensors[checkpoint_names[name]].to(device, dtypes[name]) for name in meta_tensors}
    module.load_state_dict(state_dict, assign=True)
    return module.requires_grad_(False).eval()


def _list_matrix_names(module: nn.Module) -> list[str]:
    """Return the names of the weights that are upcast on use, and so can stay in the storage dtype."""
    return [f"{name}.weight" for name, child in module.named_modules() if isinstance(child, Linear | nn.Embedding)]


class _SkipNormalInit(TorchFunctionMode):
    """Skip `nn.init.normal_`, which on the meta device imports PyTorch's compiler and takes over a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.normal_:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def build_meta_module[M: nn.Module](build_module: Callable[[], M]) -> M:
    """Call `build_module` on the meta device, where tensors have shapes and no storage."""
    with torch.device("meta"), _SkipNormalInit():
        return build_module()


def validate_tensors(
    tensors: Mapping[str, Tensor], expected_shapes: Mapping[str, tuple[int, ...]], source: str
) -> None:
    """Raise `StartupError` for the first tensor that is missing, is unexpected or has the wrong shape."""
    for name in {**expected_shapes, **tensors}:
        if name not in tensors:
            raise StartupError(f"{source} lacks the tensor {name}.")
        if name not in expected_shapes:
            raise StartupError(f"{source} has the unexpected tensor {name}.")
        shape = tuple(tensors[name].shape)
        if shape != expected_shapes[name]:
            raise StartupError(f"In {source}, the tensor {name} has shape {shape}; expected {expected_shapes[name]}.")
