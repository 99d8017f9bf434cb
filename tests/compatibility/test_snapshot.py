"""Nothing that is public changes unnoticed."""

import difflib

import pytest

from tests.compatibility.snapshot import PATH, snapshot


@pytest.mark.timeout(600)
@pytest.mark.slow
@pytest.mark.timeout(400)
def test_what_is_public_is_what_the_record_says(farm):
    lines = [text.splitlines() for text in (PATH.read_text(), snapshot(farm))]
    changes = "\n".join(difflib.unified_diff(*lines, "recorded", "found", lineterm=""))
    assert not changes, f"What is public has changed. If that is meant, run `make public`.\n{changes}"
