"""Synthetic weights for every component of the released Omni-Diffusion model, in its file layout."""

import csv
import json
import shutil
import zlib
from itertools import groupby

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support.goldens import BACKBONE_DIRECTORY, CONFORMANCE_DIRECTORY, build_synthetic_weights
from tests.support.synthetic_speech_decoder import write_speech_decoder

CHUNK_SIZE = 1 << 24  # values generated at a time; a whole embedding matrix would take 5 GB in float64


def read_manifest(*paths):
    """Return the entries of TSV tensor manifests by tensor name, with `shape` parsed as a tuple."""
    manifest = {}
    for path in paths:
        for entry in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
            shape = tuple(int(size) for size in entry["shape"].split(",") if size)
            manifest[entry["name"]] = entry | {"shape": shape}
    return manifest


def generate_tensor(entry, dtype):
    """Return the values of `synthetic.generate_tensor` for a manifest entry, rounded to `dtype`."""
    rng = np.random.RandomState(zlib.crc32(entry["name"].encode()))
    tensor = torch.empty(entry["shape"], dtype=dtype)
    for chunk in tensor.view(-1).split(CHUNK_SIZE):
        values = float(entry["mean"]) + float(entry["std"]) * np.sqrt(3.0) * rng.uniform(-1.0, 1.0, len(chunk))
        chunk.copy_(torch.from_numpy(values.astype(np.float32)))
    return tensor


def write_model(directory, config_path, manifest, dtype, shard_count):
    """Write the config, the index and shards of about equal size. Only one shard is in memory at a time."""
    directory.mkdir(parents=True, exist_ok=True)
    sizes = np.array([np.prod(entry["shape"]) for entry in manifest.values()])
    shard_numbers = 1 + shard_count * (sizes.cumsum() - sizes) // sizes.sum()
    weight_map = {
        name: f"model-{shard_number:05}-of-{shard_count:05}.safetensors"
        for name, shard_number in zip(manifest, shard_numbers, strict=True)
    }
    for shard_name, names in groupby(weight_map, weight_map.get):
        save_file({name: generate_tensor(manifest[name], dtype) for name in names}, directory / shard_name)
    shutil.copy(config_path, directory / "config.json")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_release(directory, test_data_directory, full_size):
    """Write one subdirectory per repository, named after its command-line option. The codecs are always full size."""
    if full_size:
        config_path = BACKBONE_DIRECTORY / "released.config.json"
        manifest = read_manifest(BACKBONE_DIRECTORY / "released.tsv")
    else:
        config_path = BACKBONE_DIRECTORY / "small.config.json"
        manifest = read_manifest(BACKBONE_DIRECTORY / "small.tsv", CONFORMANCE_DIRECTORY / "speech_encoder/small.tsv")
    write_model(directory / "model", config_path, manifest, torch.bfloat16, shard_count=4)
    tokenizer_directory = test_data_directory / "conformance/backbone/tokenizer"
    shutil.copytree(tokenizer_directory, directory / "model", copy_function=shutil.copyfile, dirs_exist_ok=True)

    write_speech_decoder(directory / "speech-decoder")

    (directory / "image-codec").mkdir(exist_ok=True)
    codec_tensors = build_synthetic_weights(CONFORMANCE_DIRECTORY / "image_codec/released.tsv")
    save_file(codec_tensors, directory / "image-codec/pytorch_model.safetensors")

    (directory / "speech-frontend").mkdir(exist_ok=True)
    shutil.copyfile(test_data_directory / "conformance/speech_encoder/am.mvn", directory / "speech-frontend/am.mvn")


def get_cli_options(directory):
    """Return the command-line arguments that load the model that `write_release` wrote to `directory`."""
    names = ("model", "image-codec", "speech-decoder", "speech-frontend")
    return [argument for name in names for argument in (f"--{name}", str(directory / name))]
