"""Print each speed target of this device with its measured value: `python -m omnimask.bench.targets`.

The model is full size, with random weights. Nothing is downloaded, and the command runs on a minimal CUDA image.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from omnimask.bench import cpu_passes, cpu_targets, gpu_targets
from omnimask.bench.model_specs import DIFFA, RELEASED, SMALL, SMALL_DIFFA, ModelSpec
from omnimask.bench.random_model import RandomModel
from omnimask.bench.report import serialize_target_result
from omnimask.bench.target_result import TargetResult
from omnimask.bench.timing import get_hardware_info

TARGET_MODULES = {"cpu": cpu_targets, "gpu": gpu_targets}  # by the value of `--table`
DEFAULT_TABLE_NAMES = {"cpu": "cpu", "cuda": "gpu"}  # by the value of `--device`


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    device = torch.empty(0, device=args.device).device  # resolves "cuda" to "cuda:N"
    spec = (SMALL if args.small else RELEASED).override_layer_count(args.layers)
    is_full_size = spec == RELEASED

    metadata = get_hardware_info(device) | {"layers": spec.backbone.num_hidden_layers, "full_size": is_full_size}
    print(", ".join(f"{key} {value}" for key, value in metadata.items()), flush=True)
    targets_apply = is_full_size and not args.layers and args.table == DEFAULT_TABLE_NAMES[args.device]
    if not targets_apply:
        print("The targets are for another model size or device, so no row is checked against its target.")

    args.output.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for result in _measure_targets(args, spec, device):
        print(result.format_row(show_status=targets_apply), flush=True)
        rows.append(serialize_target_result(result) | {"met": result.meets_target if targets_apply else None})
        # The report is rewritten after every row, so that a later failure does not lose earlier results.
        args.output.write_text(json.dumps(metadata | {"rows": rows}, indent=1))


def _measure_targets(args: argparse.Namespace, spec: ModelSpec, device: torch.device) -> Iterator[TargetResult]:
    if "forward_pass" in args.rows:
        yield from cpu_passes.measure_targets(RandomModel(spec, device), args.tasks, args.repeats, args.llama_bench)
    yield from TARGET_MODULES[args.table].measure_targets(
        RandomModel(spec, device), args.rows, args.tasks, args.repeats
    )
    if "diffa" in args.rows:
        diffa_spec = (SMALL_DIFFA if args.small else DIFFA).override_layer_count(args.layers)
        yield from cpu_targets.measure_diffa_targets(RandomModel(diffa_spec, device), args.repeats)


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse `argv`, and resolve the defaults that depend on other arguments."""
    parser = argparse.ArgumentParser("python -m omnimask.bench.targets", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--table", choices=TARGET_MODULES, help="the table of targets to measure; default: that of --device"
    )
    parser.add_argument("--rows", nargs="+", metavar="ROW", help="; ".join(map(_format_row_names, TARGET_MODULES)))
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=RELEASED.workloads,
        default=RELEASED.workloads,
        help="the workloads to measure, in the rows that have several",
    )
    parser.add_argument("--layers", type=int, choices=range(1, 100), metavar="N", help="override the layer count")
    parser.add_argument(
        "--repeats",
        type=int,
        choices=range(1, 100),
        metavar="N",
        help="number of timed runs (GPU) or of timed denoising steps (CPU)",
    )
    parser.add_argument(
        "--llama-bench",
        type=Path,
        metavar="FILE",
        help="llama-bench's JSON output, the baseline of the `forward_pass` rows",
    )
    parser.add_argument("--small", action="store_true", help="use a tiny model, as a smoke test")
    parser.add_argument("--output", "-o", type=Path, default=Path("runs/targets.json"), help="default: %(default)s")

    args = parser.parse_args(argv)
    args.table = args.table or DEFAULT_TABLE_NAMES[args.device]
    target_module = TARGET_MODULES[args.table]
    args.rows = args.rows or target_module.ROW_NAMES
    args.repeats = args.repeats or target_module.DEFAULT_REPEATS
    if not set(args.rows) <= set(target_module.ROW_NAMES):
        parser.error(f"Invalid --rows {args.rows}. Valid values {_format_row_names(args.table)}")
    return args


def _format_row_names(table_name: str) -> str:
    return f"for a {table_name.upper()}: {', '.join(TARGET_MODULES[table_name].ROW_NAMES)}"


if __name__ == "__main__":
    main()
