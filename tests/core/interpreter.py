"""Removes redundant work from Triton's interpreter, which takes most of the time of the kernel tests on a CPU."""

from dataclasses import replace

import pytest
from triton.runtime import interpreter


def patch_interpreter(monkeypatch: pytest.MonkeyPatch) -> None:
    """Apply two speed patches to the interpreter. Neither alters what a kernel computes."""
    # The interpreter computes an overflow check for every integer operation, and discards it unless `debug` is set.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))

    # The interpreter patches `triton.language` on every device function call. Once per module per launch is enough.
    patch_language = interpreter._patch_lang
    launch_kernel = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None  # only the kernel launch uses the return value, and it is always the first caller
        patched_modules.add(function.__module__)
        return patch_language(function)

    def reset_and_launch(executor, *arguments, **keywords):
        patched_modules.clear()
        return launch_kernel(executor, *arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", reset_and_launch)
