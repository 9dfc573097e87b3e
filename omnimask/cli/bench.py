"""`omnimask bench`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from omnimask.cli import options
from omnimask.cli.common import STDIO_PATH, exit_with_error, validate_output_path
from omnimask.errors import OmnimaskError

TASK_CHOICES = "transcribe,speak,draw,draw-from-speech,ask,ask-about-audio"
INPUT_SIZE_CHOICES = "short,long"
PROFILE_CHOICES = "standard,reference,fast"
INTERFACE_CHOICES = "engine,http,websocket"


def benchmark_model(
    model: Annotated[
        str | None,
        typer.Option(
            help="A hub id, a directory, nano, random or random-diffa.", show_default="lijiang/Omni-Diffusion"
        ),
    ] = None,
    tasks: Annotated[
        str | None, typer.Option(help=f"Any of {TASK_CHOICES}.", show_default="all that the model supports")
    ] = None,
    inputs: Annotated[str, typer.Option(help="Input sizes.")] = INPUT_SIZE_CHOICES,
    profiles: Annotated[str, typer.Option(help=f"Any of {PROFILE_CHOICES}.")] = "standard,fast",
    via: Annotated[str, typer.Option(help="The interfaces to send requests through.")] = INTERFACE_CHOICES,
    clients: Annotated[str, typer.Option(help="Client counts. Long inputs run only with the lowest.")] = "1,8,32",
    requests: Annotated[int, typer.Option(min=1, help="The minimum request count of each case.")] = 5,
    layers: Annotated[
        int | None, typer.Option(min=1, help="The layer count of a random model.", show_default="full depth")
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    kernels: options.Kernels = None,
    quantize: Annotated[
        bool | None, typer.Option(help="Run fast requests on 8-bit weights.", show_default="if fast is measured")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A JSON file to write; - is standard output.")
    ] = None,
) -> None:
    """Measure latency, time to first audio and throughput. Lists are separated by commas."""
    if output:
        validate_output_path(output, [".json"])
    client_counts = _parse_client_counts(clients)
    task_names = _parse_choices("--tasks", tasks or TASK_CHOICES, TASK_CHOICES)
    input_sizes = _parse_choices("--inputs", inputs, INPUT_SIZE_CHOICES)
    profile_names = _parse_choices("--profiles", profiles, PROFILE_CHOICES)
    interfaces = _parse_choices("--via", via, INTERFACE_CHOICES)

    from omnimask.bench import grid, runner
    from omnimask.settings import read_settings

    cases = grid.build_cases(task_names, input_sizes, profile_names, interfaces, client_counts)
    if not cases:
        exit_with_error("No case matches these options: only speak has a websocket, and draw tasks have no long input.")
    # `quantize` defaults to true only if the server's profile is "fast".
    default_profile = "fast" if "fast" in profile_names else "standard"
    report_to_stdout = output == STDIO_PATH
    try:
        settings = read_settings(
            model=model, device=device, dtype=dtype, kernels=kernels, profile=default_profile, quantize=quantize
        )
        with runner.load_model(settings, layers) as omni:
            report = runner.run_benchmark(
                omni,
                cases if tasks else runner.filter_supported_cases(omni, cases),
                min_request_count=requests,
                table_file=sys.stderr if report_to_stdout else sys.stdout,
                report_path=None if report_to_stdout else output,
            )
    except (OmnimaskError, OSError) as error:
        exit_with_error(error)
    if report_to_stdout:
        print(report)


def _split_list(value: str) -> list[str]:
    return [item.strip() for item in value.split(",")]


def _parse_client_counts(value: str) -> set[int]:
    items = _split_list(value)
    if not all(item.isdecimal() and int(item) > 0 for item in items):
        exit_with_error(f"--clients must be a list of positive integers, not {value}.")
    return {int(item) for item in items}


def _parse_choices(flag: str, value: str, choices: str) -> list[str]:
    items = _split_list(value)
    if not set(items) <= set(_split_list(choices)):
        exit_with_error(f"{flag} must be a subset of {choices}, not {value}.")
    return items
