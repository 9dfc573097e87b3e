"""The MAGVIT-v2 codec and its preprocessing, compared with the authors' outputs on synthetic weights."""

import hashlib
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from omnimask.checkpoint.weights import load_weights
from omnimask.tokenizers.magvit import ImageCodec, ImageCodecConfig
from omnimask.tokenizers.pixels import center_crop, image_to_tensor, tensor_to_image
from tests.support.goldens import CONFORMANCE_DIRECTORY, DEVICE, build_synthetic_tensor, build_synthetic_weights

GOLDEN_DIRECTORY = CONFORMANCE_DIRECTORY / "image_codec"
GOLDEN = load_file(GOLDEN_DIRECTORY / "golden.safetensors", device=str(DEVICE))
PREPROCESSING_CASES = json.loads((GOLDEN_DIRECTORY / "preprocess.json").read_text())


@pytest.fixture(scope="module")
def codec():
    tensors = build_synthetic_weights(GOLDEN_DIRECTORY / "released.tsv")
    del tensors["quantize.embedding"], tensors["quantize.power_vals"]
    return load_weights(lambda: ImageCodec(ImageCodecConfig()), tensors, DEVICE)


def assert_matches_golden(key, actual, tolerance=1e-4):
    """Compare `actual` with `GOLDEN[key]`. A key that ends in `@k` stores only every k-th value."""
    stride = int(key.partition("@")[2] or 1)
    torch.testing.assert_close(actual.flatten()[::stride], GOLDEN[key].flatten(), atol=tolerance, rtol=0)


def test_every_stage_matches_golden(codec):
    module_names = {key: key.removeprefix("small.").partition("@")[0] for key in GOLDEN if "coder." in key}
    outputs = {}
    hooks = [
        codec.get_submodule(module_name).register_forward_hook(
            lambda _module, _inputs, output, key=key: outputs.update({key: output.clone()})
        )
        for key, module_name in module_names.items()
    ]
    codes = codec.encode(build_synthetic_tensor("pixels", (2, 3, 64, 96), 0, 0.5).to(DEVICE))
    codec.decode(codes)
    for hook in hooks:
        hook.remove()
    assert codes.flatten(1).tolist() == GOLDEN["small.tokens"].tolist()
    assert len(outputs) == len(module_names) == 24
    for key, output in outputs.items():
        assert_matches_golden(key, output)


def test_uniform_image_matches_golden(codec):
    """A uniform image has almost no variance, so its latents are sensitive to the group norms' epsilon."""
    assert_matches_golden("grey.latent", codec.encoder(torch.zeros(1, 3, 32, 32, device=DEVICE)))


@pytest.mark.slow
def test_encoded_image_matches_golden(codec):
    image = Image.open(GOLDEN_DIRECTORY / "picture.png").convert("RGB")
    pixels = image_to_tensor(center_crop(image, 512)).to(DEVICE)
    assert_matches_golden("picture.pixels@101", pixels, 1e-6)
    with codec.encoder.register_forward_hook(
        lambda _module, _inputs, latents: assert_matches_golden("picture.latent", latents)
    ):
        codes = codec.encode(pixels[None]).flatten()
    is_unambiguous = (GOLDEN["picture.latent"].abs() > 1e-4).all(0).flatten()  # rounding cannot flip a sign
    assert is_unambiguous.sum() == 1_022
    assert codes[is_unambiguous].tolist() == GOLDEN["picture.tokens"][is_unambiguous].tolist()


def test_decoded_image_matches_golden(codec):
    (pixels,) = codec.decode(GOLDEN["decode.tokens"].view(1, 16, 16))
    assert_matches_golden("decode.output@13", pixels)
    difference = np.asarray(tensor_to_image(pixels), dtype=int).ravel()[::5] - GOLDEN["decode.rgb@5"].cpu().numpy()
    assert np.abs(difference).max() <= 1
    assert np.mean(difference != 0) <= 0.001


@pytest.mark.parametrize("case", PREPROCESSING_CASES, ids="{0[width]}x{0[height]}".format)
def test_center_crop_matches_golden(case):
    y, x = np.mgrid[: case["height"], : case["width"]]
    image = Image.fromarray((np.stack([7 * x + 3 * y, x * y, x // 4 + 5 * y], 2) % 256).astype(np.uint8))
    assert hashlib.sha256(center_crop(image, case["size"]).tobytes()).hexdigest() == case["sha256"]
