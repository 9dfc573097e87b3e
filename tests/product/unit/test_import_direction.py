"""Imports point in one direction, so the package list in docs/architecture.md is also the dependency order."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[3]
# Each entry may import only from itself and from the entries after it.
IMPORT_ORDER = [
    "tests.product",
    "tests.core",
    "scripts",
    "tests",
    "examples",
    "recipes",
    "omnimask.__main__",
    "omnimask.cli",
    "omnimask.bench",
    "omnimask.evaluation",
    "omnimask.training",
    "omnimask.server",
    "omnimask.check",
    "omnimask.__init__",
    "omnimask.omni",
    "omnimask.loading",
    "omnimask.tasks",
    "omnimask.workers",
    "omnimask.engine",
    "omnimask.tokenizers",
    "omnimask.models",
    "omnimask.checkpoint",
    "omnimask.layers",
    "omnimask.kernels",
    "omnimask.records",
    "omnimask.media",
    "omnimask.device",
    "omnimask.settings",
    "omnimask.stats",
    "omnimask.memory",
    "omnimask.errors",
]
TOP_LEVEL_PACKAGES = {entry.partition(".")[0] for entry in IMPORT_ORDER}


def get_layer_index(module):
    if module == "omnimask.Omni":
        module = "omnimask.__init__"
    indices = [index for index, entry in enumerate(IMPORT_ORDER) if f"{module}.".startswith(f"{entry}.")]
    assert indices, f"Add {module} to IMPORT_ORDER."
    return indices[0]


def list_project_imports(path):
    """Return the qualified names that `path` imports from this project, including local and type-only imports."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import."
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if "." in name and name.partition(".")[0] in TOP_LEVEL_PACKAGES]


def test_no_module_imports_from_a_higher_layer():
    imports = [
        (".".join(path.relative_to(ROOT).with_suffix("").parts), imported_name)
        for package in sorted(TOP_LEVEL_PACKAGES)
        for path in (ROOT / package).rglob("*.py")
        for imported_name in list_project_imports(path)
    ]
    assert ("omnimask.__init__", "omnimask.omni.Omni") in imports
    assert [(module, name) for module, name in imports if get_layer_index(name) < get_layer_index(module)] == []
