"""Imports run one way, and the core does no IO."""

import ast
from importlib.util import resolve_name

import pytest

from tests.harness import ROOT

MAY_IMPORT = {
    "common": set(),
    "protos": {"common"},
    "storage": {"common", "protos"},
    "client": {"common", "protos", "storage"},
    "worker": {"common", "protos", "storage", "client"},
    "scheduler": {"common", "protos", "storage"},
    "cli": {"common", "protos", "storage", "client", "worker", "scheduler"},
}
PURE_LIBRARIES = {
    *("bisect", "collections", "dataclasses", "decimal", "difflib", "enum", "functools"),
    *("heapq", "itertools", "math", "operator", "posixpath", "re", "typing"),
}
PURE_MODULES = ["common/errors.py", "common/limits.py", "common/text.py", "common/units.py", "protos/dialect.py"]
PURE_MODULES += [str(path.relative_to(ROOT)) for path in (ROOT / "common/needs").glob("*.py")]


def imports(path):
    """The full name of everything that the file imports, anywhere in it."""
    package = ".".join(["matchyard", *path.relative_to(ROOT).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    for path in paths:
        used = {name.split(".")[1] for name in imports(path) if name.startswith("matchyard.")}
        assert used <= MAY_IMPORT[package] | {package}, path


def test_the_core_imports_no_grpc_asyncio_clock_or_store():
    ours = ("matchyard.scheduler.core.", *(f"matchyard.{name[:-3].replace('/', '.')}." for name in PURE_MODULES))
    paths = [*(ROOT / "scheduler/core").rglob("*.py"), *(ROOT / name for name in PURE_MODULES)]
    names = {name for path in paths for name in imports(path)}
    assert "heapq" in names
    assert {
        name for name in names if not f"{name}.".startswith(ours) and name.split(".")[0] not in PURE_LIBRARIES
    } == set()
