"""Imports run one way, within packages too. Only the engine sees the core, and the core does no IO."""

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
# Within each of these folders, what each part may import of the others.
PARTS_MAY_IMPORT = {
    "scheduler": {
        "identity": set(),
        "core": set(),
        "database": {"identity"},
        "engine": {"identity", "core", "database"},
        "autoscaling": {"engine"},
        "assets": {"database"},
        "builds": {"identity", "database"},
        "transport": {"identity"},
        "access": {"identity", "database", "transport"},
        "services": {"identity", "assets", "engine", "builds", "transport", "access"},
        "replicas": {"identity", "database", "engine", "transport", "services"},
        "web": {"identity", "engine", "transport", "access"},
        "startup": {
            "identity",
            "assets",
            "database",
            "engine",
            "autoscaling",
            "builds",
            "transport",
            "access",
            "services",
            "replicas",
            "web",
        },
    },
    "scheduler/engine": {
        "paging": set(),
        "state": set(),
        "views": {"state"},
        "jobs": {"paging", "state", "views"},
        "bots": {"state", "jobs"},
        "fleet": {"paging", "state", "views"},
        "engine": {"state", "jobs", "bots", "fleet"},
    },
    "worker": {
        "settings": set(),
        "system": set(),
        "session": {"settings", "system"},
        "inputs": {"system"},
        "execution": {"settings", "system", "inputs"},
        "devices": {"settings", "system", "session"},
        "outputs": {"system", "session", "inputs"},
        "secret_variables": {"devices"},
        "checked_action": {"system", "outputs"},
        "self_test": {"system", "session", "execution"},
        "persistent": {"settings", "system", "session", "inputs", "execution", "outputs", "checked_action"},
        "runner": {
            "persistent",
            "self_test",
            "settings",
            "system",
            "session",
            "inputs",
            "execution",
            "devices",
            "outputs",
            "secret_variables",
            "checked_action",
        },
        "bot": {
            "persistent",
            "self_test",
            "settings",
            "system",
            "session",
            "inputs",
            "execution",
            "devices",
            "outputs",
            "secret_variables",
            "runner",
        },
        "reloading": {"settings", "bot"},
    },
}
# Code outside these packages uses only the names that their `__init__.py` exports.
CLOSED = ["scheduler/engine", "scheduler/engine/views", "storage/server"]
PURE_LIBRARIES = {
    *("bisect", "collections", "copy", "dataclasses", "decimal", "difflib", "enum", "functools"),
    *("heapq", "ipaddress", "itertools", "math", "operator", "posixpath", "re", "typing"),
}
PURE_MODULES = [f"common/{name}.py" for name in ("errors", "limits", "lru", "text", "units")] + ["protos/dialect.py"]
PURE_MODULES += [str(path.relative_to(ROOT)) for path in (ROOT / "common/needs").glob("*.py")]


def _walk(node, with_types):
    yield node
    if with_types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from _walk(child, with_types)


def imports(path, with_types=True):
    """The full name of everything that the file imports, anywhere in it."""
    package = ".".join(["matchyard", *path.relative_to(ROOT).parts[:-1]])
    for node in _walk(ast.parse(path.read_text()), with_types):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_within(folder, path):
    """What the file imports from that folder, each name split at its dots."""
    prefix = f"matchyard.{folder.replace('/', '.')}."
    return [name.removeprefix(prefix).split(".") for name in imports(path) if name.startswith(prefix)]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    for path in paths:
        used = {name.split(".")[1] for name in imports(path) if name.startswith("matchyard.")}
        assert used <= MAY_IMPORT[package] | {package}, path


@pytest.mark.parametrize("folder", PARTS_MAY_IMPORT)
def test_imports_run_one_way_between_the_parts_of_a_package(folder):
    allowed = PARTS_MAY_IMPORT[folder]
    for index, part in enumerate(allowed):
        assert allowed[part] <= set(list(allowed)[:index]), "a part may import only those listed before it"
    paths = [path for path in (ROOT / folder).rglob("*.py") if path != ROOT / folder / "__init__.py"]
    parts = {path: path.relative_to(ROOT / folder).parts[0].removesuffix(".py") for path in paths}
    assert set(parts.values()) == allowed.keys()
    for path, part in parts.items():
        assert {name[0] for name in imports_within(folder, path)} <= allowed[part] | {part}, path


@pytest.mark.parametrize("folder", CLOSED)
def test_a_closed_package_is_used_only_through_what_it_exports(folder):
    modules = {path.stem for path in (ROOT / folder).iterdir()}
    outside = [path for package in MAY_IMPORT for path in (ROOT / package).rglob("*.py")]
    used = {
        (path, name[0])
        for path in outside
        if ROOT / folder not in path.parents
        for name in imports_within(folder, path)
    }
    assert used
    assert {(path, name) for path, name in used if name in modules} == set()


def test_the_servers_storage_has_layers_of_its_own():
    order = ["blobs", "catalog", "stores"]
    for index, folder in enumerate(order):
        paths = (ROOT / "storage/server" / folder).glob("*.py")
        used = {name[0] for path in paths for name in imports_within("storage/server", path)}
        assert folder in used and used <= set(order[: index + 1])


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("scheduler/core/matching", "scheduler/core/placement"),
        ("scheduler/services/reapi", "scheduler/services/matchyard"),
    ],
)
def test_a_folder_does_not_import_the_one_that_builds_on_it(folder, forbidden):
    paths = list((ROOT / folder).glob("*.py"))
    assert paths
    assert [path for path in paths if imports_within(forbidden, path)] == []


def test_only_the_server_uses_the_servers_storage():
    paths = [path for package in ("client", "worker") for path in (ROOT / package).rglob("*.py")]
    paths += (ROOT / "storage").glob("*.py")
    assert [path for path in paths if imports_within("storage/server", path)] == []


def test_the_core_imports_no_grpc_asyncio_clock_or_store():
    ours = ("matchyard.scheduler.core.", *(f"matchyard.{name[:-3].replace('/', '.')}." for name in PURE_MODULES))
    paths = [*(ROOT / "scheduler/core").rglob("*.py"), *(ROOT / name for name in PURE_MODULES)]
    names = {name for path in paths for name in imports(path, with_types=False)}
    assert "heapq" in names
    assert {
        name for name in names if not f"{name}.".startswith(ours) and name.split(".")[0] not in PURE_LIBRARIES
    } == set()
