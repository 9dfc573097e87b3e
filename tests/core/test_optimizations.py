"""Compare the engine's output with each optimization enabled and disabled."""

from dataclasses import replace
from random import Random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omnimask.engine import model_runner
from omnimask.engine.engine import Engine
from omnimask.engine.request import Canvas, MaskedPosition, StopCondition
from omnimask.engine.sampling_params import SamplingParams
from omnimask.kernels import select_backend
from omnimask.layers.cuda_graph import CudaGraphRunner
from omnimask.layers.quantization import supports_quantization
from omnimask.models.transformer import Transformer, TransformerConfig
from tests.support.goldens import DEVICE, TRAJECTORIES, build_expected_output, build_request
from tests.support.graphs import HOST_SYNC_OPERATORS

MASKED = MaskedPosition()
TINY_CONFIG = TransformerConfig(
    vocab_size=300,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    rms_norm_eps=1e-6,
    rope_theta=100.0,
    mask_token_id=299,
)
QUANTIZABLE_DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


@pytest.fixture
def start_tiny_engine():
    """A factory of engines on a random model, whose small vocabulary makes many steps cheap."""
    engines = []

    def create_engine(config=TINY_CONFIG, kernels="auto", dtype=torch.float32, **options):
        torch.manual_seed(0)
        transformer = Transformer(config).requires_grad_(False).to(DEVICE, dtype)
        transformer.lm_head.weight.mul_(8)
        engines.append(Engine(transformer, select_backend(kernels, DEVICE), **{"draft_tokens": 0} | options))
        return engines[-1]

    yield create_engine
    for engine in engines:
        engine.close()


def generate_requests(seed, count):
    rng = Random(seed)
    requests = []
    for _ in range(count):
        answer = [rng.choice([MASKED, MASKED, MASKED, 7]) for _ in range(rng.randint(2, 20))]
        prompt = [rng.randrange(299) for _ in range(rng.randint(6, 30))]
        negative_prompt = [rng.randrange(299) for _ in range(rng.randint(1, 6))]
        params = SamplingParams(
            steps=rng.randint(1, 20),
            temperature=rng.choice([0, 0, 1]),
            repeat_penalty=rng.choice([1, 1.3]),
            block_size=rng.choice([None, None, 6]),
            guidance=rng.choice([0, 1.5]),
            alignment=rng.choice(["aligned", "released"]),
        )
        stop_condition = rng.choice([None, StopCondition(frozenset(range(8, 30)))])
        canvas = Canvas(prompt, [MASKED, *answer], negative_prompt=negative_prompt, stop_condition=stop_condition)
        requests.append((canvas, params))
    return requests


def run_requests(engine, requests, **param_overrides):
    futures = engine.submit_all([(canvas, replace(params, **param_overrides)) for canvas, params in requests])
    return [future.result() for future in futures]


def record_passes(engine):
    """Return a list that receives the statistics of each later pass."""
    passes = []
    engine.stats.pass_listeners.append(passes.append)
    return passes


@pytest.mark.parametrize("logit_shift", [0, 1])
def test_kv_cache_reuse_is_exact_for_one_layer(start_tiny_engine, logit_shift):
    """With one layer, a key depends only on its token, so any difference means that `query_indices` omits a token."""
    engine = start_tiny_engine(replace(TINY_CONFIG, num_hidden_layers=1, logit_shift=logit_shift), token_budget=200)
    requests = generate_requests(seed=0, count=30)
    passes = record_passes(engine)
    expected = run_requests(engine, requests)
    uncached_token_count = sum(pass_stats.token_count for pass_stats in passes)
    passes.clear()
    assert run_requests(engine, requests, cache_refresh_interval=5) == expected
    assert sum(pass_stats.token_count for pass_stats in passes) < 0.7 * uncached_token_count


def test_kv_cache_is_refreshed_at_interval_and_block_start(start_tiny_engine):
    engine = start_tiny_engine()
    passes = record_passes(engine)
    run_requests(
        engine, [(Canvas([1] * 20, [MASKED] * 10), SamplingParams(10, block_size=5, cache_refresh_interval=3))]
    )
    assert [index for index, pass_stats in enumerate(passes) if pass_stats.token_count == 30] == [0, 3, 5, 8]


def test_speculative_decoding_matches_goldens(start_engine):
    engine = start_engine(draft_tokens=1_000)
    for name in ("entropy", "audio_embeddings", "guidance_released", "topk_margin"):
        assert engine.submit(*build_request(TRAJECTORIES[name])).result() == build_expected_output(TRAJECTORIES[name])


def test_speculative_decoding_matches_stepwise_in_fewer_passes(start_tiny_engine):
    def run_streaming(engine, canvas, params):
        streamed_answers = []
        output = engine.submit(replace(canvas, on_step=streamed_answers.append), params).result()
        return output, streamed_answers

    stepwise_engine = start_tiny_engine()
    speculative_engine = start_tiny_engine(draft_tokens=256)
    for request in generate_requests(seed=1, count=30):
        assert run_streaming(speculative_engine, *request) == run_streaming(stepwise_engine, *request)
    assert speculative_engine.pass_count < stepwise_engine.pass_count


def test_speculative_job_continues_when_another_job_joins(start_tiny_engine):
    engine = start_tiny_engine(draft_tokens=256)
    canvas = Canvas([1, 2, 3], [MASKED] * 30)
    params = SamplingParams(30)
    short_request = Canvas([4], [MASKED] * 2), params
    short_futures = []

    def submit_short_request(tokens):
        if tokens.count(TINY_CONFIG.mask_token_id) % 10 == 5:
            short_futures.append(engine.submit(*short_request))

    outputs = run_requests(engine, [(replace(canvas, on_step=submit_short_request), params)])
    assert outputs == run_requests(start_tiny_engine(), [(canvas, params)])
    assert [future.result() for future in short_futures] == run_requests(start_tiny_engine(), [short_request]) * 3


def test_restricted_lm_head_equals_masking_other_logits(start_tiny_engine):
    position = MaskedPosition(range(40, 90), (3, 250))
    logit_bias = torch.full((TINY_CONFIG.vocab_size,), -1e4, device=DEVICE)
    logit_bias[[*position.allowed_range, *position.extra_token_ids]] = 0
    engine = start_tiny_engine()
    biased_engine = start_tiny_engine()
    kernels = biased_engine.kernels
    biased_engine.model_runner.kernels = kernels._replace(
        sample_tokens=lambda logits, *rest: kernels.sample_tokens(logits + logit_bias, *rest)
    )
    params = SamplingParams(6, repeat_penalty=1.5)
    requests = [(Canvas([1, token_id], [position, 3, *[position] * 9]), params) for token_id in range(8)]
    expected = run_requests(biased_engine, requests)
    assert run_requests(engine, requests, restrict_lm_head=True) == expected
    assert run_requests(engine, requests) != expected


@pytest.mark.parametrize("rule", [{"threshold": 0.3}, {"factor": 3}], ids=str)
def test_parallel_decoding_never_exceeds_scheduled_passes(start_tiny_engine, rule):
    engine = start_tiny_engine()
    requests = [
        (replace(canvas, stop_condition=None), params) for canvas, params in generate_requests(seed=2, count=30)
    ]
    outputs = run_requests(engine, requests, **rule)
    scheduled_outputs = run_requests(engine, requests)
    for output, scheduled_output in zip(outputs, scheduled_outputs, strict=True):
        assert output.pass_count <= scheduled_output.pass_count
        assert TINY_CONFIG.mask_token_id not in output.tokens
    assert sum(output.pass_count for output in outputs) < sum(output.pass_count for output in scheduled_outputs)


@pytest.mark.skipif(not supports_quantization(DEVICE, QUANTIZABLE_DTYPE), reason="requires 8-bit matmuls")
def test_quantized_weights_are_used_only_on_request(start_tiny_engine):
    quantized_engine = start_tiny_engine(dtype=QUANTIZABLE_DTYPE, quantize=True)
    unquantized_engine = start_tiny_engine(dtype=QUANTIZABLE_DTYPE)
    requests = [
        (replace(canvas, return_logprobs=True), params) for canvas, params in generate_requests(seed=3, count=6)
    ]
    quantized_requests = [(canvas, replace(params, quantized=True)) for canvas, params in requests]
    outputs = run_requests(quantized_engine, requests + quantized_requests)
    expected = run_requests(unquantized_engine, requests)
    assert outputs[:6] == expected
    assert run_requests(unquantized_engine, quantized_requests) == expected
    assert [output.logprobs for output in outputs[6:]] != [output.logprobs for output in expected]


class OperatorTracer(TorchDispatchMode):
    """Records the name and input shapes of every dispatched operator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((str(operator), [argument.shape for argument in args if isinstance(argument, torch.Tensor)]))
        return operator(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows are uninitialized
def test_one_graph_serves_every_batch_in_its_bucket(start_tiny_engine, triton_kernels, monkeypatch):
    """On a CPU, each replay reruns the function, which must dispatch the same operators on the same shapes."""
    traces = []

    def emulate_capture(graph_runner, inputs):
        def replay_graph():
            with OperatorTracer() as tracer:
                hidden_states = graph_runner._function(*inputs)
            traces.append(tracer.calls)
            return hidden_states

        return replay_graph

    monkeypatch.setattr(model_runner, "TOKEN_BUCKETS", (96,))
    engine = start_tiny_engine(kernels="triton")
    if DEVICE.type != "cuda":
        monkeypatch.setattr(CudaGraphRunner, "capture", emulate_capture)
        slot_count = engine.model_runner.slot_count
        engine.model_runner = model_runner.ModelRunner(engine.transformer, triton_kernels, slot_count, cuda_graphs=True)
    engine.warm_up()
    requests = [
        (Canvas([5] * 66, [MASKED] * 3), SamplingParams(3, cache_refresh_interval=2)),
        (Canvas([1, 2, 3], [MASKED] * 2, negative_prompt=[4]), SamplingParams(2, guidance=1)),
        (Canvas([6, 7], [MASKED]), SamplingParams(1)),
    ]
    assert run_requests(engine, requests) == run_requests(start_tiny_engine(kernels="torch"), requests)
    if DEVICE.type != "cuda":
        assert len(traces) == 4
        assert all(trace == traces[0] for trace in traces)
        assert not HOST_SYNC_OPERATORS & {part for name, _ in traces[0] for part in name.split(".")}
