"""/v1/images, and the media store behind image URLs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO

import httpx
import numpy as np
import pytest
from openai.types import ImageEditCompletedEvent, ImageGenCompletedEvent, ImageGenPartialImageEvent, ImagesResponse
from PIL import Image

from omnimask.server.media_store import ENTRY_OVERHEAD_BYTES, MediaStore
from omnimask.server.schemas import responses
from omnimask.tasks.image_generation import MASKED_CELL_COLOR
from omnimask.tokenizers.text import DIGIT_WORDS
from omnimask.training.nano import scenes
from tests.support.media import (
    DESCRIPTION,
    SCENE,
    decode_base64_image,
    encode_image,
    encode_wav,
    get_error_message,
    parse_sse_events,
    render_scene,
)
from tests.support.scoring import classify_scene, matches_description

GENERATIONS_URL = "/v1/images/generations"
EDITS_URL = "/v1/images/edits"
EDITED_SCENE = replace(SCENE, color="red", subject="circle")


def build_mask(size, box):
    """Return an opaque mask of `size` that is transparent inside `box`."""
    mask = Image.new("RGBA", size, "black")
    mask.paste((0, 0, 0, 0), box)
    return mask


@pytest.mark.slow
def test_generates_held_out_combinations(nano):
    descriptions = [
        scenes.Description(subject, color, None, background)
        for color, subject, background in scenes.HELD_OUT_COMBINATIONS
    ]
    is_correct = [matches_description(nano.draw(str(description), seed=0), description) for description in descriptions]
    assert np.mean(is_correct) >= 0.9


@pytest.mark.slow
def test_unspecified_attributes_vary_with_seed(nano):
    results = [
        (subject, classify_scene(nano.draw(subject, seed=seed))) for seed, subject in enumerate(scenes.SUBJECTS * 2)
    ]
    matches = [scene for subject, scene in results if scene and scene.subject == subject]
    assert len(set(matches)) >= 0.7 * len(results)
    for attribute in ("color", "background", "position"):
        assert len({getattr(scene, attribute) for scene in matches}) >= 3


def test_returned_seed_reproduces_image_in_any_batch(nano):
    first = nano.http.post(GENERATIONS_URL, json={"prompt": "a red five"}).json()
    assert ImagesResponse.model_validate(first).model == responses.ImagesResponse.model_validate(first).model == "nano"
    with ThreadPoolExecutor(4) as executor:
        repeated_image, *_ = executor.map(
            lambda text: nano.draw(text, seed=first["seed"]), ["a red five", "one", "two", "six"]
        )
    assert repeated_image.tobytes() == decode_base64_image(first["data"][0]["b64_json"]).tobytes()


def test_generates_from_synthesized_speech(nano):
    assert classify_scene(nano.draw(nano.speak(str(DESCRIPTION), "mp3"), seed=0)) == SCENE


@pytest.mark.slow
def test_generates_from_recorded_speech(nano, test_data_directory):
    paths = sorted((test_data_directory / "samples/digits").glob("*.wav"))
    is_correct = []
    for path in paths:
        description = scenes.Description(DIGIT_WORDS[int(path.name[0])])
        is_correct.append(matches_description(nano.draw(path.read_bytes(), seed=0), description))
    assert np.mean(is_correct) >= 0.85


def test_count_size_and_format(nano):
    result = nano.openai.images.generate(prompt="square", n=3, size="1792x1024", output_format="webp", quality="low")
    images = [decode_base64_image(entry.b64_json) for entry in result.data]
    assert [(image.format, image.size) for image in images] == [("WEBP", (1_792, 1_024))] * 3
    assert len({image.tobytes() for image in images}) > 1


@pytest.mark.parametrize("fields", [{"model": "dall-e-3"}, {"response_format": "url"}])
def test_url_serves_image(nano, fields):
    (entry,) = nano.openai.images.generate(prompt=str(DESCRIPTION), **fields, extra_body={"seed": 0}).data
    assert entry.b64_json is None
    assert classify_scene(Image.open(BytesIO(httpx.get(entry.url).content))) == SCENE
    assert "expired" in get_error_message(httpx.get(entry.url.replace("files/", "files/0")), 404)


def test_media_store_evicts_by_age_and_size():
    expired_store = MediaStore(ttl_seconds=0)
    small_store = MediaStore(capacity_bytes=2 * (ENTRY_OVERHEAD_BYTES + 1))
    for key in "abc":
        asyncio.run(expired_store.put(key, b"x"))
        asyncio.run(small_store.put(key, b"x"))
    assert asyncio.run(expired_store.get("c")) is None
    assert [asyncio.run(small_store.get(key)) for key in "abc"] == [None, b"x", b"x"]


def test_previews_show_decreasing_masked_fraction(nano):
    *previews, completed_event = nano.openai.images.generate(
        prompt="nine", stream=True, partial_images=3, extra_body={"seed": 1}
    )
    previews = [ImageGenPartialImageEvent.model_validate(event.to_dict()) for event in previews]
    assert [event.partial_image_index for event in previews] == [0, 1, 2]
    masked_fractions = [
        (np.asarray(decode_base64_image(event.b64_json)) == MASKED_CELL_COLOR).all(2).mean() for event in previews
    ]
    assert masked_fractions == pytest.approx([0.75, 0.5, 0.25], abs=0.05)
    final_image = decode_base64_image(ImageGenCompletedEvent.model_validate(completed_event.to_dict()).b64_json)
    assert final_image.tobytes() == nano.draw("nine", seed=1).tobytes()


@pytest.mark.parametrize("size", [(64, 64), (300, 200)])
def test_edit_changes_only_masked_pixels(nano, size):
    image = render_scene().resize(size)
    box = (0, 0, size[0] // 2, size[1] // 2)
    prompt = EDITED_SCENE.answer_question("describe the picture")
    result = nano.openai.images.edit(
        image=[encode_image(image)], mask=encode_image(build_mask(size, box)), prompt=prompt, extra_body={"seed": 0}
    )
    edited = decode_base64_image(result.data[0].b64_json)
    assert classify_scene(edited.resize((64, 64))) == EDITED_SCENE
    edited.paste(image.crop(box), box)
    assert edited.tobytes() == image.tobytes()


def test_edit_with_spoken_prompt_and_transparent_image(nano):
    image = render_scene().convert("RGBA")
    image.paste((9, 9, 9, 0), (0, 0, 32, 32))
    files = {"image": encode_image(image), "file": nano.speak("a red circle in the top left")}
    (completed_event,) = parse_sse_events(nano.http.post(EDITS_URL, files=files, data={"stream": "true", "seed": 0}))
    edited_image = decode_base64_image(ImageEditCompletedEvent.model_validate(completed_event).b64_json)
    assert classify_scene(edited_image) == EDITED_SCENE


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"prompt": "a red lighthouse"}, "'lighthouse'"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": "one " * 9_000}, "max_tokens=8192"),
        ({"prompt": "one " * 900_000}, "max_tokens=8192"),
        ({"prompt": "one", "n": 11}, "n:"),
        ({"prompt": "one", "size": "9999x9999"}, "size"),
        ({"prompt": "one", "background": "transparent"}, "background"),
    ],
    ids=range(7),
)
def test_invalid_request_is_rejected(nano, fields, expected_message):
    assert expected_message in get_error_message(nano.http.post(GENERATIONS_URL, json=fields))


def test_invalid_upload_is_rejected(nano):
    def get_edit_error(**files):
        return get_error_message(nano.http.post(EDITS_URL, files=files, data={"prompt": "one"}))

    response = nano.http.post("/v1/images/from-speech", files={"file": encode_wav(np.zeros(9_000))})
    assert "no speech" in get_error_message(response)
    image_file = encode_image(render_scene())
    assert "fully transparent" in get_edit_error(image=image_file)
    assert "mask is 9 x 9" in get_edit_error(image=image_file, mask=encode_image(build_mask((9, 9), (0, 0, 4, 4))))
    assert "known format" in get_edit_error(image=b"GIF")
    assert "Exactly one of prompt and file" in get_edit_error(image=image_file, file=encode_wav(np.zeros(9)))
