"""The speed targets of an H100 in bfloat16. The code runs on any device."""

import asyncio
import gc
import resource
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from omnimask.bench.baseline import Baseline
from omnimask.bench.end_to_end import EndToEndPipeline, Profile, Request, create_codec_workers
from omnimask.bench.kernel_profile import profile_kernels
from omnimask.bench.load_generator import compute_throughput, run_clients
from omnimask.bench.random_model import RandomModel, denoise
from omnimask.bench.target_result import TargetResult, compute_speedup
from omnimask.bench.timing import measure_seconds
from omnimask.engine.engine import Engine
from omnimask.layers.quantization import supports_quantization

ROW_NAMES = ("pass", "baseline", "latency", "throughput", "tasks", "memory")
CODEC_ROW_NAMES = {"latency", "throughput", "tasks", "memory"}  # the rows that need the codec workers
MIN_SPEEDUPS = {"picture": 5, "asr": 3, "tts": 3, "vqa": 1.5}  # over the baseline at equal settings, by workload
MAX_MEMORY_GIGABYTES = 24
CLIENT_COUNT = 32
DEFAULT_REPEATS = 5
TOKEN_BUDGET = 2_048  # the default of `Settings.token_budget`
REPORTED_KERNEL_COUNT = 10

type Timer = Callable[[Callable[[], object]], float]  # returns the median duration of a function, in seconds


@dataclass(frozen=True)
class ProfileTargets:
    pass_ms: Mapping[str, float]  # by workload
    image_ms: float
    first_audio_ms: float
    throughput_speedup: float


TARGETS: dict[Profile, ProfileTargets] = {
    "standard": ProfileTargets(
        pass_ms={"tts": 6, "picture": 8, "vqa": 26}, image_ms=450, first_audio_ms=150, throughput_speedup=10
    ),
    "fast": ProfileTargets(
        pass_ms={"tts": 3.5, "picture": 5, "vqa": 7}, image_ms=250, first_audio_ms=90, throughput_speedup=25
    ),
}


def measure_targets(
    model: RandomModel, row_names: Collection[str], workload_names: Collection[str], repeats: int
) -> Iterator[TargetResult]:
    """Measure the `standard` and `fast` profiles. Backbone rows are yielded first, in case a codec then fails."""
    timer = partial(measure_seconds, device=model.device, repeats=repeats, warmup_count=min(repeats, 2))
    requests = {name: model.build_request(workload, "reference") for name, workload in model.spec.workloads.items()}
    min_speedups = {name: target for name, target in MIN_SPEEDUPS.items() if name in workload_names}
    if "baseline" not in row_names:
        min_speedups = {}

    transformer = model.build_transformer()
    baseline = Baseline(transformer)
    baseline_workload_names = min_speedups.keys() | (["tts"] if "throughput" in row_names else [])
    baseline_seconds = {name: timer(partial(baseline.denoise, *requests[name])) for name in baseline_workload_names}
    del baseline

    codec_workers = None
    for profile in TARGETS:
        quantize = profile == "fast" and supports_quantization(model.device, model.dtype)
        _reset_memory_stats(model.device)
        with closing(model.build_engine(transformer, token_budget=TOKEN_BUDGET, quantize=quantize)) as engine:
            _reset_memory_stats(model.device)  # excludes the unfused weights from the peak
            engine.warm_up()
            if "pass" in row_names:
                yield from _measure_passes(model, engine, profile, workload_names, timer)
            if profile == "standard":
                for name, target in min_speedups.items():
                    duration = timer(partial(denoise, engine, *requests[name]))
                    case = f"Equal settings against the baseline, {name}"
                    yield compute_speedup(case, baseline_seconds[name], duration, target)
            if CODEC_ROW_NAMES.isdisjoint(row_names):
                continue

            codec_workers = codec_workers or create_codec_workers(model)
            pipeline = EndToEndPipeline(model, engine, profile, *codec_workers)
            if "latency" in row_names:
                yield from _measure_latencies(pipeline, timer)
            if "throughput" in row_names:
                yield from _measure_throughputs(pipeline, baseline_seconds["tts"], timer, repeats)
            if "tasks" in row_names:
                yield from _profile_tasks(pipeline, timer)
            if "memory" in row_names and profile == "standard":
                asyncio.run(pipeline.run_peak_load())
                yield _measure_peak_memory(model.device)


def _measure_passes(
    model: RandomModel, engine: Engine, profile: Profile, workload_names: Collection[str], timer: Timer
) -> Iterator[TargetResult]:
    for name, target in TARGETS[profile].pass_ms.items():
        if name in workload_names:
            workload = model.spec.workloads[name]
            duration = timer(partial(denoise, engine, *model.build_request(workload, profile)))
            case = f"A pass of {workload.token_count:,} tokens, {profile}"
            yield TargetResult(case, 1e3 * duration / workload.step_count, "ms", "at most", target)


def _measure_latencies(pipeline: EndToEndPipeline, timer: Timer) -> Iterator[TargetResult]:
    targets = TARGETS[pipeline.profile]
    workload = pipeline.model.spec.workloads["picture"]
    duration = timer(lambda: asyncio.run(pipeline.generate_image(workload)))
    case = f"A {workload.step_count}-step picture from text, {pipeline.profile}"
    yield TargetResult(case, 1e3 * duration, "ms", "at most", targets.image_ms)

    duration = timer(lambda: asyncio.run(pipeline.stream_first_audio_chunk()))
    case = f"First audio of a six-word sentence, {pipeline.profile}"
    yield TargetResult(case, 1e3 * duration, "ms", "at most", targets.first_audio_ms)


def _measure_throughputs(
    pipeline: EndToEndPipeline, baseline_seconds: float, timer: Timer, round_count: int
) -> Iterator[TargetResult]:
    """Measure TTS throughput, without and then with the speech decoder.

    `baseline_seconds` is the baseline's time for one request, without decoding its speech codes.
    """
    workload = pipeline.model.spec.workloads["tts"]

    def measure_speedup(label: str, baseline_request_seconds: float, send: Callable[[], object]) -> TargetResult:
        def send_request(_: int) -> None:
            send()

        clients = [send_request] * CLIENT_COUNT
        run_clients(clients, range(CLIENT_COUNT))  # warms up the batch shapes
        requests_per_second = compute_throughput(run_clients(clients, range(CLIENT_COUNT * round_count)))
        case = f"TTS throughput with {CLIENT_COUNT} clients, {label}, {pipeline.profile}"
        target = TARGETS[pipeline.profile].throughput_speedup
        return compute_speedup(case, baseline_request_seconds, 1 / requests_per_second, target)

    request = pipeline.model.build_request(workload, pipeline.profile)
    yield measure_speedup("codes only", baseline_seconds, partial(denoise, pipeline.engine, *request))

    tokens = asyncio.run(pipeline.generate_tokens(workload))
    decode_seconds = timer(lambda: asyncio.run(pipeline.decode_speech(tokens)))
    yield measure_speedup(
        "decoded", baseline_seconds + decode_seconds, lambda: asyncio.run(pipeline.synthesize_speech(workload))
    )


def _profile_tasks(pipeline: EndToEndPipeline, timer: Timer) -> Iterator[TargetResult]:
    """Time one request of each task, then run it again under the profiler if the device is a GPU."""
    for name, request in pipeline.get_requests().items():
        send_request = partial(_run_request, request)
        duration = timer(send_request)
        kernels = profile_kernels(send_request) if pipeline.model.device.type == "cuda" else []
        components = {"kernels_ms": sum(kernel.total_ms for kernel in kernels)}
        case = f"One request, {name}, {pipeline.profile}"
        yield TargetResult(case, 1e3 * duration, "ms", "at most", None, components, kernels[:REPORTED_KERNEL_COUNT])


def _run_request(request: Request) -> None:
    asyncio.run(request())


def _reset_memory_stats(device: torch.device) -> None:
    """Release unused memory, and restart the tracking of peak usage."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _measure_peak_memory(device: torch.device) -> TargetResult:
    components = {}
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        # Memory outside PyTorch's allocator: the CUDA context, and any other process.
        external_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(device)
        peak_bytes = torch.cuda.max_memory_reserved(device) + external_bytes
        components["tensors_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
        components["beside_pytorch_gb"] = external_bytes / 1e9
    else:
        peak_bytes = 1_024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # reported in KiB
    return TargetResult("Peak memory, all tasks", peak_bytes / 1e9, "GB", "at most", MAX_MEMORY_GIGABYTES, components)
