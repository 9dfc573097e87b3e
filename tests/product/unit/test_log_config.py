"""Redaction of exception messages in the log."""

import importlib.util
import json
import logging

import pytest
import torch

from omnimask.errors import InputError
from omnimask.kernels import REFERENCE_BACKEND
from omnimask.server.log_config import SAFE_MESSAGE_MODULE_PREFIXES, LogFormatter

MESSAGE = "the text of the exception"


def format_error(error):
    """Return the `exception` field of the log entry for `error`."""
    record = logging.makeLogRecord({"msg": "failed", "levelname": "ERROR", "exc_info": (type(error), error, None)})
    return json.loads(LogFormatter().format(record))["exception"]


def raise_in_module(module_name):
    """Return an exception with `MESSAGE` whose innermost frame belongs to the existing module `module_name`."""
    assert importlib.util.find_spec(module_name)
    with pytest.raises(RuntimeError) as raised:
        exec("raise RuntimeError(message)", {"__name__": module_name, "message": MESSAGE})
    return raised.value


@pytest.mark.parametrize("prefix", [prefix for prefix in SAFE_MESSAGE_MODULE_PREFIXES if prefix.startswith("omnimask")])
def test_safe_prefix_names_existing_module(prefix):
    assert importlib.util.find_spec(prefix.removesuffix("."))


@pytest.mark.parametrize(
    "module_name",
    [
        "torch.nn.functional",
        "omnimask.checkpoint.weights",
        "omnimask.engine.model_runner",
        "omnimask.kernels.reference.sampling",
        "omnimask.layers.cuda_graph",
        "omnimask.layers.linear",
        "omnimask.models.transformer",
    ],
)
def test_message_from_tensor_module_is_logged(module_name):
    assert format_error(raise_in_module(module_name)).endswith(f"RuntimeError: {MESSAGE}")


@pytest.mark.parametrize(
    "module_name",
    [
        "json.decoder",
        "omnimask.media.audio_reader",
        "omnimask.server.routes.chat",
        "omnimask.tasks.chat_templates",
        "omnimask.tokenizers.text",
        "omnimask.workers.speech",
    ],
)
def test_message_from_other_module_is_omitted(module_name):
    formatted = format_error(raise_in_module(module_name))
    assert formatted.endswith("RuntimeError")
    assert MESSAGE not in formatted


def test_kernel_error_is_logged():
    with pytest.raises(RuntimeError) as raised:
        REFERENCE_BACKEND.rms_norm(torch.ones(2, 4), torch.ones(3), 1e-6)
    assert str(raised.value) in format_error(raised.value)


def test_tokenizer_error_that_quotes_prompt_is_omitted(omni):
    word = "lighthouse"
    with pytest.raises(InputError, match=word) as raised:
        omni.context.tokenizer.normalize_text(word)
    assert word not in format_error(raised.value)


def test_cause_is_redacted_separately():
    error = raise_in_module("omnimask.engine.engine")
    error.__cause__ = raise_in_module("omnimask.tokenizers.text")
    assert format_error(error).count(MESSAGE) == 1
    assert format_error(ExceptionGroup("group", [error])).count(MESSAGE) == 1
