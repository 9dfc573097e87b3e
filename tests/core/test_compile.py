"""Every Triton kernel compiles for each supported GPU architecture. No GPU is required."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.marks import mark_slow

# Shared memory per thread block, by compute capability, from the CUDA programming guide.
MAX_SHARED_KIB = {80: 163, 89: 99, 90: 227}


@pytest.mark.parametrize("architecture", mark_slow(MAX_SHARED_KIB, 80, 90))
def test_kernels_compile_and_fit_shared_memory(architecture, pytestconfig):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.core.compile_kernels", str(architecture)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=pytestconfig.rootpath)
    shared_bytes = json.loads(output)
    assert len(shared_bytes) == 12 + 2 * (architecture >= 89)
    assert max(shared_bytes.values()) <= 1_024 * MAX_SHARED_KIB[architecture]
