"""The task layer: retries on canvas overflow, segmentation, transcript formatting and concurrency."""

import asyncio
import threading
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnimask.errors import CutShortError
from omnimask.media import SAMPLE_RATE
from omnimask.media.silence import split_on_silence
from omnimask.tasks.chat import Message, stream_chat
from omnimask.tasks.config import TaskConfig
from omnimask.tasks.context import GenerationOptions
from omnimask.tasks.pipeline import MAX_CONCURRENT_ITEMS, map_ordered
from omnimask.tasks.speech import segment_text
from omnimask.tasks.subtitles import format_transcript
from omnimask.tasks.text_segmentation import split_first_clause, split_sentences, split_to_max_size
from omnimask.tasks.transcription import Segment, Transcript
from omnimask.workers.batcher import Batcher, create_codec_executor
from tests.support.media import DESCRIPTION, render_scene

hypothesis_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
text_strategy = st.text("ab 1.,!?\n\u4e2d\u3002\uff0c", max_size=200)
# Each span of audio is (sample_count, noise_amplitude).
audio_spans_strategy = st.lists(st.tuples(st.integers(1, 30_000), st.sampled_from([0, 0.3])), min_size=1, max_size=30)


@pytest.fixture
def override_task_config(omni, monkeypatch):
    def apply_overrides(**fields):
        config = replace(omni.context.config, **fields)
        monkeypatch.setattr(omni, "context", replace(omni.context, config=config))

    return apply_overrides


@pytest.fixture
def canvas_lengths(omni, monkeypatch):
    """Record the answer length of each canvas that is submitted to the engine."""
    lengths = []
    original_submit = omni.context.engine.submit

    def record_submit(canvas, sampling_params):
        lengths.append(len(canvas.answer))
        return original_submit(canvas, sampling_params)

    monkeypatch.setattr(omni.context.engine, "submit", record_submit)
    return lengths


def test_overflowing_answer_is_retried_on_longer_canvas(omni, override_task_config, canvas_lengths):
    override_task_config(text_answer_length=4)
    assert omni.ask("describe the picture", image=render_scene()) == str(DESCRIPTION)
    assert canvas_lengths == [4, 8, 16]


def test_overflow_after_last_retry_raises_cut_short_error(omni, override_task_config):
    override_task_config(text_answer_length=2)
    with pytest.raises(CutShortError):
        omni.ask("describe the picture", image=render_scene())


def test_retry_preserves_streamed_prefix(omni, override_task_config, canvas_lengths):
    async def collect_stream():
        messages = [Message("user", ["describe the picture", render_scene()])]
        return [item async for item in stream_chat(omni.context, messages, GenerationOptions())]

    override_task_config(text_answer_length=8)
    *deltas, output = asyncio.run(collect_stream())
    assert "".join(deltas) == output.text == str(DESCRIPTION)
    assert canvas_lengths == [8, 16]


def test_speech_retry_produces_identical_samples(omni, canvas_lengths, monkeypatch):
    expected = omni.speak("one two three four five").samples
    canvas_lengths.clear()
    monkeypatch.setattr(TaskConfig, "estimate_speech_length", lambda *_: 20)
    np.testing.assert_array_equal(omni.speak("one two three four five").samples, expected)
    assert canvas_lengths == [20, 40]


def test_long_first_sentence_is_split_after_first_clause(omni):
    text = "One two three, four five six seven eight, nine zero one. Two, three."
    assert segment_text(omni.context, text, GenerationOptions()) == [
        "One two three,",
        "four five six seven eight, nine zero one.",
        "Two, three.",
    ]
    assert len(segment_text(omni.context, text, GenerationOptions(profile="reference"))) == 2


@pytest.mark.parametrize(
    ("text", "expected_sentences", "expected_remainder"),
    [
        ('Dr. Who paid 3.50. "Why?" he', ["Dr. Who paid 3.50. ", '"Why?" '], "he"),
        (
            "See e.g. the U.S. note\nby J. R. Lee.\nSo do I. Yes",
            ["See e.g. the U.S. note\nby J. R. Lee.\n", "So do I. "],
            "Yes",
        ),
        ("It is 3.", [], "It is 3."),
        ("\u4f60\u597d\u3002\u518d\u89c1", ["\u4f60\u597d\u3002"], "\u518d\u89c1"),
    ],
)
def test_split_sentences(text, expected_sentences, expected_remainder):
    assert split_sentences(text) == (expected_sentences, expected_remainder)


@hypothesis_settings
@given(text=text_strategy, max_size=st.integers(1, 30))
def test_text_segmentation_is_lossless(text, max_size):
    sentences, remainder = split_sentences(text)
    segments = split_to_max_size(text, len, max_size)
    assert "".join(sentences) + remainder == text
    assert "".join(segments) == text
    assert "".join(split_first_clause(text)) == text
    assert all(len(segment) <= max_size for segment in segments)


@hypothesis_settings
@given(spans=audio_spans_strategy, chunk_count=st.integers(1, 40))
def test_split_on_silence_is_lossless_and_independent_of_chunking(spans, chunk_count):
    rng = np.random.default_rng(0)
    samples = np.concatenate([rng.normal(0, amplitude, length).astype(np.float32) for length, amplitude in spans])
    segments = list(split_on_silence(np.array_split(samples, chunk_count), max_duration_seconds=3))
    unchunked_segments = split_on_silence([samples], max_duration_seconds=3)
    np.testing.assert_array_equal(np.concatenate(segments), samples)
    assert all(0 < len(segment) <= 3 * SAMPLE_RATE for segment in segments)
    assert list(map(len, segments)) == list(map(len, unchunked_segments))


def test_subtitles_escape_markup():
    segment = Segment(
        start=3_599.9996, end=3_601.5, end_with_silence=3_602, speech_probability=1, text="a <b> -->\n\n{\\an8} & c"
    )
    transcript = Transcript([segment], duration_seconds=3_602, truncated=False)
    expected_vtt = "WEBVTT\n\n01:00:00.000 --> 01:00:01.500\na &lt;b&gt; --&gt; {\\an8} &amp; c\n\n"
    assert format_transcript(transcript, "vtt") == expected_vtt
    cue_number, _, cue_text = format_transcript(transcript, "srt").strip().split("\n")
    assert cue_number == "1"
    assert not any(markup in cue_text for markup in ("<b>", "-->", "{\\"))


def test_chinese_segments_are_joined_without_space():
    texts = ("\u4f60\u597d\u3002", "\u518d\u89c1", "Bye", "now")
    segments = [Segment(start=0, end=0, end_with_silence=0, speech_probability=1, text=text) for text in texts]
    assert Transcript(segments, duration_seconds=0, truncated=False).text == "\u4f60\u597d\u3002\u518d\u89c1 Bye now"


def test_map_ordered_bounds_concurrency_and_cancels_on_close():
    running_indices = set()

    async def process_index(index):
        running_indices.add(index)
        try:
            # The first three finish in reverse order, and the others outlast the test.
            await asyncio.sleep(0.01 * (3 - index) if index < 3 else 60)
            yield index
        finally:
            running_indices.remove(index)

    async def read_first_results():
        async with aclosing(map_ordered(process_index, range(1_000))) as results:
            assert [await anext(results) for _ in range(3)] == [0, 1, 2]
            assert 3 < len(running_indices) <= MAX_CONCURRENT_ITEMS
        await asyncio.sleep(0)
        assert not running_indices

    asyncio.run(read_first_results())


def test_batcher_batches_queued_calls():
    batches = []
    all_queued = threading.Event()

    def double_items(items):
        all_queued.wait()
        batches.append(items)
        return [2 * item for item in items]

    async def submit_items():
        batcher = Batcher(double_items, max_batch_size=3, executor=create_codec_executor(torch.device("cpu")))
        results = asyncio.gather(*map(batcher, range(7)))
        await asyncio.sleep(0)
        all_queued.set()
        return await results

    assert asyncio.run(submit_items()) == [0, 2, 4, 6, 8, 10, 12]
    assert len(batches) == 3
    assert max(map(len, batches)) == 3
