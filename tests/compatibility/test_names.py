"""Every released import path, name, signature, message, command and flag still works."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import clean_environment

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def inventory(*flags, env=None):
    command = [sys.executable, "-P", Path(__file__).with_name("inventory.py"), *flags]
    return json.loads(subprocess.check_output(command, env=clean_environment(**(env or {}))))


def takes_every_call(old, new):
    """Each parameter is a name, a kind and a default, which is None if the parameter is required."""
    by_name = {name: (kind, default) for name, kind, default in new}
    old_order, new_order = ([name for name, kind, _ in side if kind in POSITIONAL] for side in (old, new))
    for name, kind, default in old:
        if name not in by_name or default not in (None, by_name[name][1]):
            return False
        if by_name.pop(name)[0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            return False
    added_are_optional = all(default is not None or kind.startswith("VAR_") for kind, default in by_name.values())
    return added_are_optional and new_order[: len(old_order)] == old_order


def is_compatible(old, new):
    if new is None:
        return False
    if "parameters" in old:
        return "parameters" in new and takes_every_call(old["parameters"], new["parameters"])
    if "required" in old:
        return set(new["required"]) <= set(old["required"])
    return old.items() <= new.items()


def test_all_that_was_released_is_still_there(released):
    before, now = inventory(env=released), inventory("--with-imported")
    some = {"matchyard.client.Client.execute", "matchyard.protos.jobs_pb2.Job.id", "matchyard job list --all"}
    assert some <= set(before)
    assert "matchyard job submit --grace" in set(now) - set(before), "the two inventories are of one version"
    assert {key: (old, now.get(key)) for key, old in before.items() if not is_compatible(old, now.get(key))} == {}


A, B = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ([A, B, ["c", "KEYWORD_ONLY", "0"]], True),
        ([[*A[:2], "0"], B], True),
        ([A], False),
        ([B, A], False),
        ([A, [*B[:2], "2"]], False),
        ([A, ["b", "KEYWORD_ONLY", "1"]], False),
        ([A, B, ["c", "KEYWORD_ONLY", None]], False),
    ],
)
def test_only_a_signature_that_takes_every_old_call_is_compatible(new, expected):
    assert takes_every_call([A, B], new) == expected
