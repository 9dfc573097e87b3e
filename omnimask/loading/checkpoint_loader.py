"""The base class of loaders that read a checkpoint: file resolution, dtype selection and memory checks."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from omnimask.checkpoint.resolver import FileResolver
from omnimask.checkpoint.weights import CONFIG_FILE, INDEX_FILE, list_shard_names, read_json
from omnimask.device import get_free_memory, require_memory, select_device
from omnimask.engine.engine import compute_cache_slot_count
from omnimask.errors import StartupError
from omnimask.kernels import REFERENCE_BACKEND, KernelBackend
from omnimask.kernels.validation import validate_backend
from omnimask.layers.quantization import supports_quantization
from omnimask.loading.loader import Loader
from omnimask.settings import Settings

ACTIVATION_MEMORY_FRACTION = 0.05  # the backbone's activation memory, as a fraction of its weights
QUANTIZATION_HEADROOM_FRACTION = 0.45  # memory that must stay free, as a fraction of the 8-bit copy: 3 GB at full size


class CheckpointLoader(Loader):
    """Load a model from local directories or hub repositories. A file is downloaded when it is first required."""

    default_dtype: str  # for `dtype="auto"`, if `config.json` has no `torch_dtype`
    codec_memory_bytes: float  # weights and activations of the codecs that `load` will load

    def __init__(self, model_source: str, backbone_source: str, settings: Settings, resolver: FileResolver) -> None:
        """Read the backbone's configuration. `backbone_source` is the directory or hub id that has its shards."""
        device = select_device(settings.device)
        self.model_source = model_source
        self.backbone_source = backbone_source
        self.resolver = resolver
        self.config_directory = resolver.resolve_directory(backbone_source, [CONFIG_FILE, INDEX_FILE])
        self.config_dict = read_json(self.config_directory / CONFIG_FILE)
        self.shard_names = list_shard_names(self.config_directory)
        dtype_name: str = settings.dtype
        if dtype_name == "auto":
            dtype_name = self.config_dict.get("torch_dtype") or self.default_dtype
        super().__init__(settings, device, getattr(torch, dtype_name))

    @cached_property
    def weights_directory(self) -> Path:
        """The directory that contains the backbone's shards. The first access downloads them."""
        return self.resolver.resolve_directory(self.backbone_source, [CONFIG_FILE, INDEX_FILE, *self.shard_names])

    def get_checkpoint_files(self) -> Sequence[Path]:
        return self.resolver.resolved_files

    def validate_device(self, kernels: KernelBackend) -> None:
        backbone_bytes = self.model_config.parameter_count * self.dtype.itemsize * (1 + ACTIVATION_MEMORY_FRACTION)
        required_bytes = backbone_bytes + self._estimate_kv_cache_bytes() + self.codec_memory_bytes
        require_memory(self.device, required_bytes, self.settings.model, "serve fewer --modalities")
        if self.settings.quantize and not supports_quantization(self.device, self.dtype):
            raise StartupError(
                f"{self.device} does not support 8-bit matrix multiplication with dtype={self.dtype}. "
                "Pass --no-quantize."
            )
        if kernels is not REFERENCE_BACKEND and self.device.type == "cuda":
            validate_backend(kernels, self.model_config.vocab_size, self.dtype, self.device)

    def should_quantize(self) -> bool:
        """Quantize only if the 8-bit copy fits in memory. Raise `StartupError` if it does not and `quantize=True`."""
        if not super().should_quantize():
            return False
        quantized_bytes = self.model_config.num_hidden_layers * self.model_config.layer_weight_count
        required_bytes = quantized_bytes * (1 + QUANTIZATION_HEADROOM_FRACTION) + self._estimate_kv_cache_bytes()
        free_bytes = get_free_memory(self.device)
        if self.settings.quantize is None:
            return free_bytes > required_bytes
        if free_bytes < required_bytes:
            raise StartupError(
                f"The 8-bit weights need about {required_bytes / 1e9:.1f} GB more memory, and {self.device} has "
                f"{free_bytes / 1e9:.1f} GB free. Pass --no-quantize."
            )
        return True

    def _estimate_kv_cache_bytes(self) -> int:
        if self.device.type != "cuda":
            return 0  # on a CPU, only the pages that are in use take memory
        slot_count = compute_cache_slot_count(self.settings.token_budget, self.settings.max_tokens)
        return slot_count * 2 * self.model_config.num_hidden_layers * self.model_config.kv_size * self.dtype.itemsize
