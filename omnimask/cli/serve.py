"""`omnimask serve`."""

from typing import Annotated

import typer

from omnimask.cli import options
from omnimask.cli.common import exit_with_error, load_model
from omnimask.errors import StartupError


def serve_model(
    model: options.Model = None,
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(show_default="8000")] = None,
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
    quantize: Annotated[
        bool | None,
        typer.Option(
            "--quantize/--no-quantize",
            help="Run fast requests on an 8-bit copy of the backbone.",
            show_default="with --profile fast",
        ),
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="Require this bearer token.")] = None,
    no_auth: Annotated[
        bool | None, typer.Option("--no-auth", help="Allow a non-loopback --host without an API key.")
    ] = None,
    replicas: Annotated[
        str | None, typer.Option(help="Run on Ray Serve, with one replica per GPU: a count, or a range such as 2-8.")
    ] = None,
) -> None:
    """Serve every task over HTTP and websockets."""
    # All other parameters are fields of `Settings`.
    overrides = {name: value for name, value in locals().items() if name != "replicas"}
    from omnimask.server.local_cluster import serve_replicas
    from omnimask.settings import read_settings, validate_network_exposure

    try:
        settings = read_settings(**overrides)
        validate_network_exposure(settings)  # fails early, because loading the model can take minutes
        if replicas is not None:
            serve_replicas(replicas, settings)
            return
    except StartupError as error:
        exit_with_error(error)

    with load_model(**overrides) as omni:
        from omnimask.server.lifecycle import run_server

        run_server(omni)
