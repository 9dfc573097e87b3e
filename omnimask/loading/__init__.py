"""Load a model from its settings. Each model family has one loader, and all families run on the same engine.

`bench.targets` imports `loading.assembly` without pydantic installed, so this module imports the loaders lazily.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from omnimask.checkpoint.resolver import FileResolver
from omnimask.checkpoint.weights import CONFIG_FILE, read_json

if TYPE_CHECKING:
    from omnimask.loading.checkpoint_loader import CheckpointLoader
    from omnimask.settings import Settings

NANO_DIRECTORY = Path(__file__).parents[1] / "assets/nano"


def create_loader(settings: "Settings") -> "CheckpointLoader":
    """Return the loader for the family of `settings.model`. Only configuration files are read."""
    model_source = str(NANO_DIRECTORY) if settings.model == "nano" else settings.model
    resolver = FileResolver()
    config_dict = read_json(resolver.resolve_file(model_source, CONFIG_FILE))
    if "llm_config" in config_dict:
        from omnimask.loading.diffa import DiffaLoader  # imports transformers, which takes seconds

        return DiffaLoader(model_source, settings, resolver)
    if config_dict.get("omnimask", {}).get("vocabulary") == "words":
        from omnimask.loading.nano import NanoLoader

        return NanoLoader(model_source, settings, resolver)
    from omnimask.loading.omni_diffusion import OmniDiffusionLoader

    return OmniDiffusionLoader(model_source, settings, resolver)
