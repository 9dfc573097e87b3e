"""The contents of the wheel. All other tests run from the checkout, so they cannot detect a missing file."""

import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


def test_wheel_contains_exactly_the_package_files(tmp_path):
    # Build from a copy, because setuptools would include stale files from an earlier build.
    source = tmp_path / "source"
    for directory in ("omnimask", "recipes", "scripts"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {file.relative_to(source).as_posix() for file in (source / "omnimask").rglob("*") if file.is_file()}
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True)

    with ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        (scripts,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert b"omnimask = omnimask.cli:app" in wheel.read(scripts)
