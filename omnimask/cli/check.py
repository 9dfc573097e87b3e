"""`omnimask check`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from omnimask.cli import options
from omnimask.cli.common import load_model


def check_model(
    model: options.Model = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The directory for the results.")] = Path("out/check"),
    device: options.Device = None,
    dtype: options.Dtype = None,
    kernels: options.Kernels = None,
    profile: options.Profile = None,
    modalities: options.Modalities = None,
    image_codec: options.ImageCodec = None,
    speech_decoder: options.SpeechDecoder = None,
    speech_frontend: options.SpeechFrontend = None,
    speech_encoder: options.SpeechEncoder = None,
    backbone: options.Backbone = None,
) -> None:
    """Verify that a model works on this machine. The exit status is 1 if it does not."""
    # All other parameters are fields of `Settings`.
    overrides = {name: value for name, value in locals().items() if name != "output"}
    import torch

    if not find_spec("triton"):
        overrides["kernels"] = kernels or "torch"
    elif not torch.cuda.is_available() or (device or os.environ.get("OMNIMASK_DEVICE")) == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

    with load_model(**overrides) as omni:
        from omnimask.check import describe_model, run_checks

        output.mkdir(parents=True, exist_ok=True)
        report_lines = list(describe_model(omni))
        typer.echo("\n".join(report_lines))
        all_passed = True
        for result in run_checks(omni, output):
            typer.echo(result)
            report_lines.append(str(result))
            all_passed &= result.passed
        (output / "report.txt").write_text("\n".join(report_lines) + "\n", encoding="utf-8")
    raise typer.Exit(0 if all_passed else 1)
