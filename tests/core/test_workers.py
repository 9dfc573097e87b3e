"""The codec workers. CUDA graphs are captured on a GPU, and simulated by tracing on a CPU."""

import asyncio
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from omnimask.layers.cuda_graph import BucketedGraphRunner, CudaGraphRunner
from omnimask.models.filterbank import FilterbankFrontend
from omnimask.models.sensevoice import SenseVoice
from omnimask.stats import StatsCollector
from omnimask.tokenizers.glm_voice_decoder import load_speech_decoder
from omnimask.tokenizers.glm_voice_decoder.config import count_mel_frames
from omnimask.tokenizers.glm_voice_decoder.flow import FlowInput
from omnimask.tokenizers.glm_voice_decoder.noise import NoiseGenerator
from omnimask.tokenizers.magvit import ImageCodec, ImageCodecConfig
from omnimask.workers.batcher import Batcher, create_codec_executor
from omnimask.workers.image import ImageCodecWorker
from omnimask.workers.speech import SpeechCodecWorker, SpeechEncoderWorker
from tests.support.goldens import CONFORMANCE_DIRECTORY, DEVICE
from tests.support.graphs import replace_capture_with_tracing
from tests.support.synthetic_speech_decoder import write_speech_decoder


@pytest.fixture
def captured_shapes(monkeypatch, caplog):
    """Record the shape of each graph capture's first input, and assert that no capture fell back to eager mode."""
    if DEVICE.type == "cpu":
        replace_capture_with_tracing(monkeypatch)
    shapes = []
    original_capture = CudaGraphRunner.capture

    def record_capture(runner, inputs):
        shapes.append(tuple(inputs[0].shape))
        return original_capture(runner, inputs)

    monkeypatch.setattr(CudaGraphRunner, "capture", record_capture)
    yield shapes
    assert not [record for record in caplog.get_records("call") if record.name == CudaGraphRunner.__module__]


@pytest.fixture
def stats():
    return StatsCollector()


@pytest.fixture
def stage_counts(stats):
    """Count the batches that each stage reports to `stats`."""
    counts = Counter()
    stats.stage_listeners.append(lambda stage, _: counts.update([stage]))
    return counts


@pytest.fixture(scope="module")
def decoder_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("speech_decoder")
    write_speech_decoder(directory, small=True)
    return directory


@pytest.fixture
def eager_decoder(decoder_directory):
    return load_speech_decoder(decoder_directory, DEVICE)


@pytest.fixture
def graph_decoder(decoder_directory):
    decoder = load_speech_decoder(decoder_directory, DEVICE)
    for runner in decoder.graph_runners:
        runner.enable_graphs()
    return decoder


@pytest.fixture(scope="module")
def image_codec():
    torch.manual_seed(0)
    config = ImageCodecConfig(
        num_bits=6,
        num_groups=2,
        encoder_channels=(4, 8),
        encoder_block_counts=(1, 1),
        decoder_channels=(4, 8),
        decoder_block_counts=(1, 1),
    )
    return ImageCodec(config).requires_grad_(False).to(DEVICE)


def run_concurrently(*coroutines):
    async def gather_results():
        return await asyncio.gather(*coroutines)

    return asyncio.run(gather_results())


def assert_close(actual, expected, atol):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def generate_codes(code_count):
    return np.random.default_rng(code_count).integers(16_384, size=code_count).tolist()


def generate_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(20, 30, 3), dtype=np.uint8))


def create_image_worker(codec, stats, cuda_graphs=False):
    return ImageCodecWorker(
        codec, input_grid_size=8, output_grid_size=4, device=DEVICE, stats=stats, cuda_graphs=cuda_graphs
    )


def test_buckets_are_captured_in_advance_and_larger_shapes_run_eagerly(captured_shapes):
    def sum_valid_positions(valid_mask, values):
        return (values if valid_mask is None else values * valid_mask).sum(1)

    def build_dummy_inputs(batch_size, length):
        return [torch.zeros(batch_size, length, device=DEVICE)]

    runner = BucketedGraphRunner(sum_valid_positions, build_dummy_inputs, length_buckets=(4, 16), max_positions=32)
    runner.enable_graphs()
    runner.capture_all()
    assert captured_shapes == [(2, 16), (8, 4), (1, 16), (4, 4), (2, 4), (1, 4)]

    rng = np.random.default_rng(0)
    for _ in range(200):
        lengths = rng.integers(1, rng.choice([5, 17, 40]), size=rng.integers(1, 11)).tolist()
        batch = torch.ones(len(lengths), runner.get_padded_length(lengths), device=DEVICE)
        assert runner(lengths, batch).tolist() == lengths
    assert len(captured_shapes) == 6


def test_batch_failure_affects_only_the_failing_item():
    executor = create_codec_executor(DEVICE)
    all_queued = threading.Event()
    batch_sizes = []

    def compute_reciprocals(items):
        batch_sizes.append(len(items))
        return [1 / item for item in items]

    async def submit_items():
        batcher = Batcher(compute_reciprocals, max_batch_size=4, executor=executor)
        executor.submit(all_queued.wait)
        results = asyncio.gather(*map(batcher, (1, 2, 0, 4)), return_exceptions=True)
        await asyncio.sleep(0)
        all_queued.set()
        return await results

    first, second, error, last = asyncio.run(submit_items())
    assert (first, second, type(error), last) == (1, 0.5, ZeroDivisionError, 0.25)
    assert batch_sizes == [4, 2, 2, 1, 1]


def test_failed_decode_step_leaves_streams_unmodified(eager_decoder, monkeypatch):
    def create_streams():
        streams = []
        for code_count in (1, 4):
            stream = eager_decoder.create_stream(seed=0, run_flow_per_chunk=False)
            stream.append_codes(torch.tensor(generate_codes(code_count)), is_last=True)
            streams.append(stream)
        return streams

    streams = create_streams()
    control_streams = create_streams()
    original_forward = eager_decoder.vocoder.forward

    def fail_on_short_stream(mels, sources):
        # The long stream is decoded first, so its step has already succeeded when this raises.
        if mels[0].shape[1] == count_mel_frames(1):
            raise torch.OutOfMemoryError
        return original_forward(mels, sources)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(eager_decoder.vocoder, "forward", fail_on_short_stream)
        eager_decoder.decode_next_chunks(streams)
    actual = eager_decoder.decode_next_chunks(streams)
    assert_close(actual, eager_decoder.decode_next_chunks(control_streams), atol=1e-5)


def test_flow_with_graphs_matches_unbatched_eager_output(eager_decoder, graph_decoder, captured_shapes):
    def build_flow_input(code_count):
        noise = NoiseGenerator(code_count, DEVICE).sample_flow_noise(0, count_mel_frames(code_count))
        return FlowInput(torch.tensor(generate_codes(code_count)), noise, prompt_mel=torch.empty(80, 0, device=DEVICE))

    for code_counts in ([13, 1, 18], [10, 17, 2, 11]):
        flow_inputs = [build_flow_input(code_count) for code_count in code_counts]
        expected = [eager_decoder.flow([flow_input])[0] for flow_input in flow_inputs]
        assert_close(graph_decoder.flow(flow_inputs), expected, atol=2e-4)
    assert captured_shapes == [(4, 32), (4, 128)]


def test_vocoder_with_graphs_matches_unbatched_eager_output(eager_decoder, graph_decoder, captured_shapes):
    for frame_counts in ([46, 6], [31, 48]):
        noise = NoiseGenerator(frame_counts[0], DEVICE)
        mels = [noise.sample_flow_noise(0, frame_count) for frame_count in frame_counts]
        sources = [0.1 * noise.sample_source_noise(0, frame_count)[:, 0] for frame_count in frame_counts]
        expected = [eager_decoder.vocoder([mel], [source])[0] for mel, source in zip(mels, sources, strict=True)]
        assert_close(graph_decoder.vocoder(mels, sources), expected, atol=1e-5)
    assert captured_shapes == [(2, 48)]


def test_no_graph_is_captured_after_warm_up(decoder_directory, eager_decoder, captured_shapes, stats, stage_counts):
    decoder = load_speech_decoder(decoder_directory, DEVICE)
    for runner in decoder.graph_runners:
        del runner._eligible_shapes[1:]  # keep one bucket per runner, because tracing is slow
    worker = SpeechCodecWorker(None, decoder, DEVICE, stats, decoder.graph_runners)
    asyncio.run(worker.capture_graphs())
    assert len(captured_shapes) == 3

    async def decode_as_stream(codes):
        stream = decoder.create_stream(seed=1, run_flow_per_chunk=False)
        return np.concatenate([chunk async for chunk in worker.stream_speech(stream, codes, is_last=True)])

    for code_count in (3, 6):
        codes = generate_codes(code_count)
        expected = eager_decoder.decode([torch.tensor(codes)], [1])[0].cpu().numpy()
        for samples in run_concurrently(worker.decode_speech(codes, seed=1), decode_as_stream(codes)):
            assert_close(samples, expected, atol=1e-2)  # rounding errors in the mel accumulate as phase error
    assert len(captured_shapes) == 3
    assert stage_counts == {"speech_decoder": 5}  # two complete clips, a one-chunk stream and a two-chunk stream


def test_batched_streams_at_different_offsets_match_unbatched_streams(eager_decoder):
    def decode_streams(cases):
        pending_cases = list(cases)
        chunks_by_stream = {}
        while pending_cases or any(stream.is_ready for stream in chunks_by_stream):
            if pending_cases:  # one stream joins the batch at each step
                code_count, run_flow_per_chunk = pending_cases.pop(0)
                stream = eager_decoder.create_stream(seed=code_count, run_flow_per_chunk=run_flow_per_chunk)
                stream.append_codes(torch.tensor(generate_codes(code_count), dtype=torch.long), is_last=True)
                chunks_by_stream[stream] = []
            ready_streams = [stream for stream in chunks_by_stream if stream.is_ready]
            for stream, samples in zip(ready_streams, eager_decoder.decode_next_chunks(ready_streams), strict=True):
                chunks_by_stream[stream].append(samples)
        return list(chunks_by_stream.values())

    cases = [(24, True), (16, False), (0, False), (12, False)]  # (code_count, run_flow_per_chunk)
    assert_close(decode_streams(cases), [decode_streams([case])[0] for case in cases], atol=1e-2)


def test_speech_encoder_with_graphs_matches_unbatched_eager_output(captured_shapes, stats, stage_counts):
    torch.manual_seed(0)
    with torch.device("meta"):
        encoder = SenseVoice(FilterbankFrontend.load(CONFORMANCE_DIRECTORY / "speech_encoder/synthetic.mvn"))
    del encoder.encoder.encoders[1:]
    del encoder.encoder.tp_encoders[1:]
    for weight in encoder.to_empty(device=DEVICE).requires_grad_(False).parameters():
        weight.normal_(mean=weight.ndim == 1, std=0.02)
    clips = [0.1 * torch.randn(sample_count) for sample_count in (1, 20_000, 9_000, 26_000, 400, 7_000)]
    expected = [encoder([clip])[0] for clip in clips]

    worker = SpeechEncoderWorker(encoder, DEVICE, stats, [encoder.graph_runner])
    assert_close(encoder(clips[:3]) + encoder(clips[3:]), expected, atol=2e-5)
    assert_close([asyncio.run(worker.encode_audio(clip.numpy())).embeddings for clip in clips], expected, atol=2e-5)
    assert captured_shapes == [(4, 32), (1, 32)]
    assert stage_counts == {"speech_encoder": 6}


def test_image_decoder_with_graphs_matches_eager_output(image_codec, captured_shapes, stats):
    eager_worker = create_image_worker(image_codec, stats)
    graph_worker = create_image_worker(image_codec, stats, cuda_graphs=True)
    run_concurrently(eager_worker.capture_graphs(), graph_worker.capture_graphs())
    batch_sizes = [1] if DEVICE.type == "cpu" else [4, 3, 2, 1]
    expected_shapes = [(batch_size, 4, 4) for batch_size in batch_sizes]
    assert captured_shapes == expected_shapes

    batch = np.random.default_rng(0).integers(64, size=(6, 16)).tolist()
    images = run_concurrently(*map(graph_worker.decode_image, batch))
    for codes, image in zip(batch, images, strict=True):
        expected = asyncio.run(eager_worker.decode_image(codes))
        assert np.abs(np.asarray(image, int) - np.asarray(expected)).max() <= 1
    assert captured_shapes == expected_shapes


def test_image_is_encoded_once_until_evicted_from_cache(image_codec, stats, stage_counts, monkeypatch):
    monkeypatch.setattr("omnimask.workers.image.MAX_CACHE_ENTRIES", 2)
    worker = create_image_worker(image_codec, stats)
    first_tokens, *repeated_tokens = run_concurrently(*(worker.encode_image(generate_image(0)) for _ in range(3)))
    assert repeated_tokens == [first_tokens, first_tokens]
    assert stage_counts == {"image_encoder": 1}

    for seed, expected_encode_count in [(1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]:
        image_tokens = asyncio.run(worker.encode_image(generate_image(seed)))
        assert (image_tokens == first_tokens) == (seed == 0)
        assert stage_counts == {"image_encoder": expected_encode_count}

    assert len(asyncio.run(worker.encode_image_for_edit(generate_image(1))).codes) == 16
    assert len(asyncio.run(worker.encode_image(generate_image(1))).codes) == 64
