"""The playground in a real browser, whose fake microphone plays speech that nano synthesized."""

import json
import re
import shutil
from base64 import b64decode
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from omnimask.tasks.image_generation import MASKED_CELL_COLOR
from omnimask.training.nano import scenes
from tests.support import synthetic_diffa
from tests.support.media import (
    DESCRIPTION,
    SCENE,
    decode_audio,
    encode_image,
    encode_wav,
    get_error_message,
    render_scene,
)
from tests.support.scoring import classify_scene
from tests.support.server import serve

TIMEOUT_MS = 60_000
INSECURE_HOST = "playground"  # resolves to 127.0.0.1 in the browser, but is not a secure context
MARKUP = '<img src="x" onerror="alert(1)"><b>bold</b>'
EDITED_SCENE = replace(SCENE, color="red", subject="circle")
INSTRUMENTATION_SCRIPT = """
    window.scheduled = [];
    const { start } = AudioBufferSourceNode.prototype;
    AudioBufferSourceNode.prototype.start = function (when) {
        scheduled.push({ when, rate: this.buffer.sampleRate, samples: [...this.buffer.getChannelData(0)] });
        start.call(this, when);
    };
    window.tracks = [];
    window.MediaRecorder = class extends MediaRecorder {
        constructor(stream) {
            super(stream);
            tracks.push(...stream.getTracks());
        }
    };
"""
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def microphone_file(tmp_path_factory):
    """The file that the browser plays each time that its microphone is opened."""
    file = tmp_path_factory.mktemp("microphone") / "speech.wav"
    file.write_bytes(encode_wav(np.zeros(24_000)))
    return file


@pytest.fixture(scope="module")
def browser(microphone_file):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on PATH: this test needs a browser")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone_file}%noloop",
        f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=flags) as chromium_browser,
    ):
        yield chromium_browser


@contextmanager
def open_page(browser, url, expected_error_statuses=(), routes=None, **options):
    """Fail on a console error, a request outside `url`, or error statuses other than `expected_error_statuses`."""
    requested_urls = []
    statuses = []
    errors = []
    with browser.new_context(**{"permissions": ["microphone"]} | options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.add_init_script(INSTRUMENTATION_SCRIPT)
        context.on("request", lambda request: requested_urls.append(request.url))
        context.on("response", lambda response: statuses.append(response.status))
        context.on("weberror", lambda failure: errors.append(str(failure.error)))
        context.on("console", lambda message: message.type == "error" and errors.append(message.text))
        for pattern, handler in (routes or {}).items():
            context.route(pattern, handler)
        page = context.new_page()
        page.goto(url)
        yield page
    assert [status for status in statuses if status >= 400] == list(expected_error_statuses)
    assert [error for error in errors if "responded with a status of" not in error] == []
    assert [address for address in requested_urls if not address.removeprefix("blob:").startswith(url)] == []


@pytest.fixture
def page(browser, nano):
    with open_page(browser, nano.url) as page:
        yield page


@pytest.fixture
def record_speech(nano, microphone_file):
    def record(panel, text):
        speech = np.pad(decode_audio(nano.speak(text, seed=0)), 12_000)
        microphone_file.write_bytes(encode_wav(speech))
        find_button(panel, "Record").click()
        sufficient_seconds = "|".join(map(str, range(len(speech) // 24_000 + 1, 60)))
        find_button(panel, re.compile(rf"Finish \(({sufficient_seconds}) s\)")).click()

    return record


def open_panel(page, name):
    expect(page.locator("#model")).not_to_be_empty()
    page.get_by_role("link", name=name, exact=True).click()
    panel = page.get_by_role("region", name=name)
    expect(panel).to_be_visible()
    if name in ("Draw", "Edit") and panel.get_by_label("Seed").is_enabled():
        panel.get_by_label("Seed").fill("0")
    return panel


def find_button(container, name):
    return container.get_by_role("button", name=name, exact=True)


def submit_prompt(panel, text):
    panel.locator("[name=prompt]").fill(text)
    panel.locator(".primary").press("Enter")


def upload_file(panel, media_type, contents, name="upload"):
    panel.get_by_label(f"Upload {media_type}").set_input_files({"name": name, "mimeType": "", "buffer": contents})


def upload_image(panel, image):
    upload_file(panel, "picture", encode_image(image))
    expect(find_button(panel, "Your picture")).to_have_attribute("aria-pressed", "true")


def wait_for_metrics(panel):
    """Wait for a request to succeed, and return the displayed metrics."""
    expect(panel.locator("dt:text-is('Finished'), .error:not(:empty)").first).to_be_visible()
    expect(find_button(panel, "Cancel")).to_be_hidden()
    assert panel.get_by_role("alert").text_content() == ""
    return dict(zip(panel.locator("dt").all_text_contents(), panel.locator("dd").all_text_contents(), strict=True))


def read_canvas(canvas):
    return Image.open(BytesIO(b64decode(canvas.evaluate("canvas => canvas.toDataURL()").split(",")[1])))


def wait_for_image(panel):
    wait_for_metrics(panel)
    return read_canvas(panel.get_by_role("img", name="The model's picture")).convert("RGB")


def get_played_samples(page):
    """Return the samples scheduled in Web Audio, and assert that their buffers do not overlap."""
    buffers = page.evaluate("scheduled")
    previous_end = 0
    for buffer in buffers:
        assert buffer["rate"] == 24_000
        assert buffer["when"] >= previous_end - 1e-6
        previous_end = buffer["when"] + len(buffer["samples"]) / 24_000
    return np.concatenate([buffer["samples"] for buffer in buffers])


def mock_event_stream(*events):
    body = "".join(f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n" for event in events)
    return lambda route: route.fulfill(body=body, content_type="text/event-stream")


def test_only_static_files_are_served(nano):
    assert "default-src 'none'" in nano.http.get("/").headers["content-security-policy"]
    assert nano.http.get("/playground/main.js").headers["content-type"].startswith("text/javascript")
    for name in ("__init__.py", "__pycache__", "..%2Fapp.py", "missing.js"):
        assert get_error_message(nano.http.get(f"/playground/{name}"), 404)
    assert not [path for path in nano.http.get("/openapi.json").json()["paths"] if path == "/" or "playground" in path]


def test_previews_show_progressive_unmasking(page, nano):
    panel = open_panel(page, "Draw")
    submit_prompt(panel, str(DESCRIPTION))
    metrics = wait_for_metrics(panel)
    image = wait_for_image(panel)
    assert list(metrics) == ["First preview", "Finished", "Seed"]
    assert re.fullmatch(r"\d+ ms|\d+\.\d s", metrics["Finished"])
    assert image.tobytes() == nano.draw(str(DESCRIPTION), seed=0).tobytes()
    frames = [np.asarray(read_canvas(frame).convert("RGB")) for frame in panel.locator(".frames canvas").all()]
    masked_fractions = [(frame == MASKED_CELL_COLOR).all(2).mean() for frame in frames]
    assert masked_fractions == pytest.approx(np.linspace(12 / 13, 0, 13), abs=0.05)
    find_button(panel, "Preview 1").click()
    assert (np.asarray(wait_for_image(panel)) == frames[0]).all()
    with page.expect_download() as download:
        panel.get_by_role("link", name="Save").click()
    assert Image.open(download.value.path()).tobytes() == image.tobytes()

    find_button(panel, "Ask about it").click()
    panel = page.get_by_role("region", name="Ask")
    submit_prompt(panel, "What is this?")
    wait_for_metrics(panel)
    assert read_canvas(panel.locator(".subject")).convert("RGB").tobytes() == image.tobytes()
    assert (classify_scene(image), panel.get_by_label("Answer", exact=True).text_content()) == (SCENE, SCENE.subject)


def test_recording_is_transcribed_and_drawn(page, record_speech):
    draw_panel = open_panel(page, "Draw")
    panel = open_panel(page, "Transcribe")
    record_speech(panel, str(DESCRIPTION))
    assert list(wait_for_metrics(panel)) == ["First words", "Finished"]
    assert page.evaluate("tracks.map(track => track.readyState)") == ["ended"]
    assert panel.get_by_label("Transcript").text_content() == str(DESCRIPTION)
    find_button(panel, "Draw it").click()
    assert classify_scene(wait_for_image(draw_panel)) == SCENE


def test_uploads_and_examples_are_transcribed(page, nano):
    panel = open_panel(page, "Transcribe")
    upload_file(panel, "audio", encode_wav(np.zeros(9_000)))
    expect(panel.get_by_text("No speech was heard.")).to_be_visible()
    upload_file(panel, "audio", nano.speak("nine one five", "mp3"))
    wait_for_metrics(panel)
    assert panel.get_by_label("Transcript").text_content() == "nine one five"
    find_button(panel, "four two seven").click()
    wait_for_metrics(panel)
    assert panel.get_by_label("Transcript").text_content() == "four two seven"


def test_speech_is_played_completely_and_in_order(page, nano):
    with page.expect_response("**/speech") as response:
        panel = open_panel(page, "Speak")
        submit_prompt(panel, "One two. Three four.")
    assert list(wait_for_metrics(panel)) == ["First audio", "Finished", "Length"]
    expected_pcm = nano.speak("One two. Three four.", "pcm", seed=int(response.value.headers["x-seed"]))
    assert get_played_samples(page) == pytest.approx(np.frombuffer(expected_pcm, "<i2") / 2**15, abs=1e-3)
    assert nano.transcribe(encode_wav(get_played_samples(page))) == "one two three four"


def test_sample_split_across_chunks_is_reassembled(page):
    script = """async () => {
        const player = new (await import("./playground/player.js")).Player(new AbortController().signal);
        for (const chunk of [[0], [64, 0], [192, 0, 32]]) player.play(Uint8Array.from(chunk));
    }"""
    page.evaluate(script)
    assert get_played_samples(page).tolist() == [0.5, -0.5, 0.25]


def test_inpainting_changes_only_the_painted_mask(page):
    panel = open_panel(page, "Edit")
    upload_image(panel, render_scene())
    submit_prompt(panel, "a red circle")
    expect(panel.get_by_role("alert")).to_contain_text("First paint")
    mask = panel.get_by_label("Mask", exact=True)
    mask.scroll_into_view_if_needed()
    box = mask.bounding_box()
    mask.hover(position={"x": box["width"] / 4, "y": box["height"] / 4})
    page.mouse.down()
    for x, y in [(0, 0), (0.45, 0), (0.45, 0.15), (0, 0.15), (0, 0.3), (0.45, 0.3), (0.45, 0.45), (0, 0.45)]:
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
    page.mouse.up()
    is_unmasked = np.asarray(read_canvas(mask))[..., 3] == 0
    assert not is_unmasked[:32, :32].any() and is_unmasked[40:].all() and is_unmasked[:, 40:].all()
    submit_prompt(panel, EDITED_SCENE.answer_question("describe the picture"))
    assert (np.asarray(wait_for_image(panel)) == np.asarray(render_scene()))[is_unmasked].all()
    assert classify_scene(wait_for_image(panel)) == EDITED_SCENE


def test_keyboard_mask_and_spoken_edit_on_large_image(page, nano):
    panel = open_panel(page, "Edit")
    upload_image(panel, render_scene().resize((2_048, 1_024)))
    expect(panel.get_by_text("Scaled down to 1024 \N{MULTIPLICATION SIGN} 512.")).to_be_visible()
    original_pixels = np.asarray(read_canvas(panel.locator(".original")))[..., :3]
    mask = panel.get_by_label("Mask", exact=True)
    for key in ["ArrowLeft"] * 3 + ["Shift+ArrowUp"] * 3:
        mask.press(key)
    is_unmasked = np.asarray(read_canvas(mask))[..., 3] == 0
    assert not is_unmasked[160:256, 320].any() and is_unmasked[:, 512:].all()
    upload_file(panel, "audio", nano.speak("a red circle in the top left"))
    is_changed = (np.asarray(wait_for_image(panel)) != original_pixels).any(2)
    assert is_changed.any() and not is_changed[is_unmasked].any()
    find_button(panel, "Clear mask").click()
    assert read_canvas(mask).getbbox() is None


def test_edit_example_sets_its_mask(page):
    panel = open_panel(page, "Edit")
    find_button(panel, "a white five in the top left on a blue background").click()
    assert classify_scene(wait_for_image(panel)) == scenes.Scene("white", "five", "blue", "top left")


def test_sample_images_are_nano_scenes(page):
    panel = open_panel(page, "Ask")
    find_button(panel, "A green square on black").click()
    find_button(panel, "Describe the picture.").click()
    wait_for_metrics(panel)
    sample_scenes = [classify_scene(read_canvas(sample)) for sample in panel.locator(".thumbnails canvas").all()]
    assert [scene and scene.subject for scene in sample_scenes] == ["circle", "triangle", "square"]
    assert panel.get_by_label("Answer", exact=True).text_content() == sample_scenes[2].answer_question(
        "describe the picture"
    )


def test_recorded_question_gets_audio_answer(page, nano, record_speech):
    panel = open_panel(page, "Ask")
    upload_image(panel, render_scene())
    panel.get_by_label("Answer aloud").check()
    record_speech(panel, "what colour is it")
    assert list(wait_for_metrics(panel)) == ["First word", "First audio", "Finished"]
    transcript = nano.transcribe(encode_wav(get_played_samples(page)))
    assert panel.get_by_label("Answer", exact=True).text_content() == transcript == SCENE.color


def test_examples_use_only_nano_vocabulary(page, nano):
    open_panel(page, "Draw")
    words = page.get_by_label("Known words").get_by_role("listitem").all_text_contents()
    assert words == nano.http.get("/v1/models/nano").json()["words"]
    example_words = re.findall(r"\w+", " ".join(page.locator(".examples button").all_text_contents()).lower())
    assert example_words and set(example_words) <= set(words)


def test_open_vocabulary_model_gets_other_examples_and_fewer_previews(browser, nano):
    models = nano.http.get("/v1/models").json()
    models["data"][0]["words"] = None
    with open_page(browser, nano.url, [400], {"**/v1/models": lambda route: route.fulfill(json=models)}) as page:
        with page.expect_request("**/generations") as request:
            panel = open_panel(page, "Draw")
            find_button(panel, re.compile("lighthouse")).click()
        assert request.value.post_data_json["partial_images"] == 4
        expect(panel.get_by_role("alert")).to_contain_text("does not know the word 'lighthouse'")
        expect(page.get_by_label("Known words")).to_be_hidden()


def test_markup_is_rendered_as_text(page):
    page.route("**/completions", mock_event_stream({"choices": [{"delta": {"content": MARKUP}}]}, "[DONE]"))
    panel = open_panel(page, "Ask")
    submit_prompt(panel, MARKUP)
    wait_for_metrics(panel)
    upload_file(panel, "picture", b"not a picture", MARKUP)
    expect(panel.get_by_role("alert")).to_contain_text(f"cannot read {MARKUP}")
    assert panel.locator(".question, .answer").all_text_contents() == [MARKUP, MARKUP]
    assert panel.locator("img, b").count() == 0


def test_failed_or_truncated_stream_shows_error(page):
    panel = open_panel(page, "Draw")
    for events, message in [([{"error": {"message": "Out of memory."}}], "Out of memory."), ([], "connection broke")]:
        page.route("**/generations", mock_event_stream(*events))
        submit_prompt(panel, "one")
        expect(panel.get_by_role("alert")).to_contain_text(message)


def test_new_job_aborts_previous_job(page):
    page.route("**/generations", lambda route: None)  # never answered
    with page.expect_request("**/generations"):
        draw_panel = open_panel(page, "Draw")
        submit_prompt(draw_panel, "one")
    with page.expect_event("requestfailed") as failed:
        panel = open_panel(page, "Transcribe")
        find_button(panel, "Record").click()
    assert (failed.value.url.split("/")[-1], failed.value.failure) == ("generations", "net::ERR_ABORTED")
    expect(find_button(panel, re.compile("Finish"))).to_be_visible()
    open_panel(page, "Draw")
    expect(draw_panel.get_by_role("status")).to_have_text("Cancelled.")
    expect(find_button(open_panel(page, "Transcribe"), "Record")).to_be_visible()
    assert page.evaluate("tracks.map(track => track.readyState)") == ["ended"]


@pytest.mark.parametrize(("host", "reason"), [("127.0.0.1", "was refused"), (INSECURE_HOST, "only over HTTPS")])
def test_unavailable_microphone_shows_reason(browser, nano, host, reason):
    with open_page(browser, nano.url.replace("127.0.0.1", host), permissions=[]) as page:
        panel = open_panel(page, "Transcribe")
        find_button(panel, "Record").click()
        expect(panel.get_by_role("alert")).to_contain_text(reason)


def test_dark_mobile_layout_behind_proxy_prefix(browser, nano):
    proxy_routes = {
        "**/omni/**": lambda route: route.fulfill(response=route.fetch(url=route.request.url.replace("/omni", "")))
    }
    mobile_options = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark", "has_touch": True}
    with open_page(browser, f"{nano.url}/omni/", routes=proxy_routes, **mobile_options) as page:
        find_button(page, "API key").tap()
        for name in ("Draw", "Edit", "Ask", "Transcribe", "Speak"):
            panel = open_panel(page, name)
            panel.locator(".examples button").last.tap()
            wait_for_metrics(panel)
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            assert panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
        assert np.asarray(Image.open(BytesIO(page.screenshot()))).mean() < 80


def test_audio_only_model_is_asked_about_a_clip(browser, small_diffa):
    with serve(*synthetic_diffa.get_cli_options(small_diffa), "--profile", "reference") as server:
        with open_page(browser, server.url) as page:
            expect(open_panel(page, "Speak").get_by_text("needs speech")).to_be_visible()
            panel = open_panel(page, "Ask")
            expect(panel.get_by_label("Answer aloud")).to_be_disabled()
            with page.expect_request("**/chat/completions") as request:
                upload_file(panel, "audio", encode_wav(np.zeros(2_400)))
            wait_for_metrics(panel)
        clip, question = request.value.post_data_json["messages"][0]["content"]
        assert (clip["type"], question["text"]) == ("input_audio", "What can you hear?")


def test_api_key_and_missing_image_modality(browser):
    with (
        serve("--model", "nano", "--modalities", "text,speech", OMNIMASK_API_KEY="sesame") as server,
        open_page(browser, server.url, [401, 401]) as page,
    ):
        for message, key in [("needs an API key", "barley"), ("refused that key", "sesame")]:
            expect(page.locator("#connection-error")).to_contain_text(message)
            page.keyboard.type(f"{key}\n")
        expect(page.get_by_role("region", name="Ask")).to_be_visible()
        page.reload()
        expect(open_panel(page, "Draw").get_by_text("needs images")).to_be_visible()
        expect(find_button(page, "Draw")).to_be_disabled()
        panel = open_panel(page, "Speak")
        submit_prompt(panel, "one")
        assert "First audio" in wait_for_metrics(panel)
        assert page.context.storage_state() == {"cookies": [], "origins": []}
