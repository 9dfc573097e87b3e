"""The implementation of `omnimask bench`: load a model, measure each case, and report the results."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from omnimask.bench import report
from omnimask.bench.grid import BenchmarkCase, measure_cases
from omnimask.bench.inputs import REQUIRED_CAPABILITIES, RequestFactory, load_sample_speech, synthesize_dummy_speech
from omnimask.bench.model_specs import MODEL_SPECS
from omnimask.bench.random_loader import RandomLoader
from omnimask.bench.roofline import Roofline
from omnimask.bench.timing import get_hardware_info
from omnimask.errors import InputError
from omnimask.omni import Omni
from omnimask.settings import Settings


def load_model(settings: Settings, layer_count: int | None) -> Omni:
    """Load `settings.model`, which may name a random model. Only a random model accepts a `layer_count`."""
    if settings.model in MODEL_SPECS:
        spec = MODEL_SPECS[settings.model].override_layer_count(layer_count)
        return Omni(settings, RandomLoader(spec, settings).load())
    if layer_count:
        raise InputError("--layers requires --model random.")
    return Omni(settings)


def filter_supported_cases(omni: Omni, cases: Sequence[BenchmarkCase]) -> list[BenchmarkCase]:
    """Return the cases that `omni` supports, or all `cases` if none is, so that `run_benchmark` raises the error."""
    capabilities = set(omni.context.capabilities)
    return [case for case in cases if capabilities.issuperset(REQUIRED_CAPABILITIES[case.task])] or list(cases)


def run_benchmark(
    omni: Omni, cases: Sequence[BenchmarkCase], min_request_count: int, table_file: TextIO, report_path: Path | None
) -> str:
    """Measure `cases`, print a row for each to `table_file`, and return the JSON report.

    The report is also written to `report_path` after each case, since a long run may be interrupted.
    """
    for case in cases:
        for capability in REQUIRED_CAPABILITIES[case.task]:
            omni.context.require_capability(capability)

    transformer = omni.context.engine.transformer
    roofline = Roofline.measure(transformer.config, transformer.lm_head.weight.dtype, transformer.device)
    metadata = {
        "model": omni.name,
        "layers": transformer.config.num_hidden_layers,
        "dtype": str(transformer.dtype),
        "quantized": omni.context.engine.has_quantized_weights,
        **get_hardware_info(transformer.device),
    }
    print(report.format_table_header(metadata, roofline), file=table_file, flush=True)

    results: list[dict[str, Any]] = []
    document = metadata | {"floor": report.serialize_roofline(roofline), "results": results}
    for case, result in measure_cases(omni, _create_request_factory(omni), cases, min_request_count, roofline):
        print(report.format_table_row(case, result), file=table_file, flush=True)
        results.append(report.serialize_result(case, result))
        if report_path:
            report_path.write_text(json.dumps(document, indent=1))
    return json.dumps(document, indent=1)


def _create_request_factory(omni: Omni) -> RequestFactory:
    if "speech" not in omni.context.capabilities:
        return RequestFactory(load_sample_speech)
    if omni.settings.model in MODEL_SPECS:
        return RequestFactory(synthesize_dummy_speech)
    return RequestFactory(partial(omni.speak, profile="standard", seed=0))
