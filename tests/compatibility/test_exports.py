"""`matchyard.client` exports all that a typed program needs to name."""

import ast
import tomllib

import matchyard.client
from matchyard.client import Client
from tests.compatibility.signatures import annotations, declarations, home
from tests.harness import ROOT


def mentioned(name):
    """Each of the client's own types that an exported name's signatures mention."""
    for declaration, module in declarations(name):
        for annotation in annotations(declaration):
            for node in ast.walk(annotation):
                if isinstance(node, ast.Name) and home(module, node.id):
                    yield node.id


def test_every_type_that_a_public_signature_mentions_is_exported():
    found = {kind for name in matchyard.client.__all__ for kind in mentioned(name)}
    assert {"JobOptions", "OnOutput", "Stream", "Digest"} <= found
    assert found <= set(matchyard.client.__all__)


def test_the_types_of_a_clients_parts_are_exported(tmp_path):
    with Client(f"unix:{tmp_path}/unused") as client:
        assert (type(client.jobs), type(client.fleet)) == (matchyard.client.Jobs, matchyard.client.Fleet)


def test_the_version_is_the_packages():
    assert matchyard.client.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
