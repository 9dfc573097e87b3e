"""List the public names of the running code, one string per name, for comparison with `tests/data/release_1`."""

import inspect
import json
import re
from contextlib import redirect_stdout, suppress
from enum import EnumType
from io import StringIO
from pathlib import Path
from typing import get_args, get_type_hints
from unittest.mock import patch

import typer
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from omnimask import Omni, errors
from omnimask.bench import targets
from omnimask.cli import app
from omnimask.evaluation import metrics
from omnimask.settings import Settings

RELEASE_DIRECTORY = Path(__file__).parents[1] / "data/release_1"
INPUT_DIRECTORY = RELEASE_DIRECTORY / "inputs"


def run_command(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def list_openapi_names(server):
    """Yield each operation, parameter, field and enum value. Schema names are class names, so they are omitted."""
    document = server.http.get("/openapi.json").raise_for_status().json()
    schemas = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route
            for parameter in operation.get("parameters", []):
                yield f"{route} {parameter['in']} {parameter['name']}"
            bodies = {"request": operation.get("requestBody", {}), **operation["responses"]}
            for status, body in bodies.items():
                for media_type, content in body.get("content", {}).items():
                    prefix = f"{route} {status} {media_type} $"
                    yield prefix
                    yield from _list_schema_names(content.get("schema", {}), schemas, prefix)


def _list_schema_names(schema, schemas, path):
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    for value in [schema["const"]] if "const" in schema else schema.get("enum", []):
        yield f"{path}={value}"
    for variant in [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]:
        yield from _list_schema_names(variant, schemas, path)
    if "items" in schema:
        yield from _list_schema_names(schema["items"], schemas, f"{path}[]")
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _list_schema_names(field, schemas, f"{path}.{name}")


def list_metric_names(server):
    """Yield each metric with its type, its label names and the `stage` values, after requests that create them."""
    server.transcribe(server.speak("one two"))
    server.ask("what is this", server.draw("a red circle", steps=2))
    # The server caches image codes, so only an image that no other test sends is certain to run the encoder.
    server.ask("what is this", Image.effect_noise((64, 64), 50).convert("RGB"))
    assert server.http.post("/v1/denoise", json={}).status_code == 400
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        if not family.name.startswith("omnimask_") or family.name.endswith("_created"):
            continue
        yield f"{family.name} {family.type}"
        for sample in family.samples:
            for label in sample.labels.keys() - {"le"}:
                yield f"{family.name} label {label}"
            if "stage" in sample.labels:
                yield f"{family.name} label stage={sample.labels['stage']}"


def list_command_names():
    """Yield each command, flag and choice, and the index of each positional argument."""
    for name, command in typer.main.get_command(app).commands.items():
        yield f"omnimask {name}"
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for index in range(len(arguments)):
            yield f"omnimask {name} argument {index}"
        for option in command.params:
            if option in arguments:
                continue
            for flag in [*option.opts, *option.secondary_opts]:
                yield f"omnimask {name} {flag}"
            for choice in _list_choices(option.type_descriptor.annotation):
                yield f"omnimask {name} {option.opts[0]}={choice}"
    with redirect_stdout(StringIO()) as usage, suppress(SystemExit):
        targets.main(["--help"])
    for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*", usage.getvalue()):
        yield f"python -m omnimask.bench.targets {flag}"


def list_setting_names():
    """Yield each setting as a keyword and as an environment variable, with its choices."""
    for name, field in Settings.model_fields.items():
        yield name
        yield f"{Settings.model_config['env_prefix']}{name.upper()}"
        for choice in _list_choices(field.annotation):
            yield f"{name}={choice}"


def _list_choices(annotation):
    """Yield the values of each `Literal` and enum in a type annotation."""
    if isinstance(annotation, EnumType):
        yield from (member.value for member in annotation)
    for argument in get_args(annotation):
        if isinstance(argument, str):
            yield argument
        else:
            yield from _list_choices(argument)


def list_python_api_names(omni):
    """Yield the attributes and parameters of `Omni`, of the objects that it returns, and of `omnimask.errors`."""
    transcript = omni.transcript(INPUT_DIRECTORY / "digits.flac")
    spoken_answer = omni.ask_aloud("what is this", image=INPUT_DIRECTORY / "image.png")
    instances = {
        "Omni": omni,
        "Omni.transcript()": transcript,
        "Omni.transcript().segments[]": transcript.segments[0],
        "Omni.speak()": omni.speak("one two"),
        "Omni.ask_aloud()": spoken_answer,
    }
    for path, instance in instances.items():
        yield from _list_attribute_names(instance, path)
    for name in ("__enter__", "__exit__"):
        if hasattr(Omni, name):
            yield f"Omni.{name}"
    for name, error_class in inspect.getmembers(errors, inspect.isclass):
        for base in error_class.__mro__[1:]:
            yield f"errors.{name} extends {base.__name__}"
        for attribute in vars(error_class("message")):
            yield f"errors.{name}.{attribute}"


def _list_attribute_names(instance, path):
    for name, member in inspect.getmembers(instance):
        if name.startswith("_"):
            continue
        yield f"{path}.{name}"
        if inspect.ismethod(member):
            yield from _list_parameter_names(member, f"{path}.{name}")


def _list_parameter_names(method, path):
    for index, parameter in enumerate(inspect.signature(method).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            for typed_dict in get_args(parameter.annotation):  # the argument of `Unpack`
                for keyword in get_type_hints(typed_dict):
                    yield f"{path} keyword {keyword}"
            continue
        yield f"{path} keyword {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{path} argument {index} {parameter.name}"


def list_eval_keys(output_directory):
    """Yield the keys of `--json` and `--answers`, for one record of each task and one that fails."""
    answers_path = output_directory / "answers.jsonl"
    options = ["--model", "nano", "--profile", "standard", "--steps", 2, "--whisper", "openai/whisper-base"]
    with patch.object(metrics, "Clip") as clip, patch.object(metrics, "Whisper") as whisper:
        clip.return_value.compute_similarity.return_value = 0.5
        whisper.return_value.transcribe.return_value = "one two"
        result = run_command("eval", INPUT_DIRECTORY / "eval.jsonl", *options, "--json", "--answers", answers_path)
    yield from _list_json_paths(json.loads(result.stdout), "--json $")
    for line in answers_path.read_text().splitlines():
        yield from _list_json_paths(json.loads(line), "--answers $")


def list_bench_keys(output_directory):
    """Yield the keys that `omnimask bench` and `omnimask.bench.targets` write."""
    case = ["--tasks", "speak", "--inputs", "short", "--profiles", "standard", "--via", "http", "--clients", 1]
    result = run_command("bench", "--model", "nano", *case, "--requests", 1, "--output", "-")
    yield from _list_json_paths(json.loads(result.stdout), "bench $")
    report_path = output_directory / "targets.json"
    targets.main(["--small", "--device", "cpu", "--rows", "sampler", "--tasks", "tts", "--output", str(report_path)])
    yield from _list_json_paths(json.loads(report_path.read_text()), "bench.targets $")


def _list_json_paths(value, path):
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}.{key}"
            yield from _list_json_paths(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from _list_json_paths(child, f"{path}[]")
