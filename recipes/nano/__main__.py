"""Train nano from scratch: `python -m recipes.nano WORK_DIRECTORY OUTPUT_DIRECTORY`. Run it again to resume."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from omnimask.loading.omni_diffusion import IMAGE_CODEC_FILE, VOCODER_FILE
from omnimask.tokenizers.text import WordTokenizer
from recipes.nano import export
from recipes.nano.audio_dataset import list_shard_paths, write_shard
from recipes.nano.backbone import train_backbone
from recipes.nano.image_codec import train_image_codec
from recipes.nano.vocoder import build_vocoder


def main(work_directory: Path, output_directory: Path) -> None:
    """Train nano, with clips and training state in `work_directory`, then export it to `output_directory`."""
    torch.set_flush_denormal(True)  # arithmetic on denormal gradients is slow
    export.write_config_files(work_directory)
    missing_shards = [path for path in list_shard_paths(work_directory) if not path.exists()]
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as pool:
        list(pool.map(write_shard, missing_shards))
    image_codec = train_image_codec(export.IMAGE_CODEC_CONFIG, work_directory)
    tokenizer = WordTokenizer.load(work_directory)
    backbone = train_backbone(export.TRANSFORMER_CONFIG, export.TASK_CONFIG, tokenizer, work_directory)
    vocoder = build_vocoder()

    export.write_config_files(output_directory)
    export.write_backbone(output_directory, backbone.get_checkpoint_tensors())
    export.write_tensors(output_directory / "image_codec" / IMAGE_CODEC_FILE, image_codec.state_dict())
    export.write_tensors(output_directory / "speech_decoder" / VOCODER_FILE, vocoder.state_dict())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
