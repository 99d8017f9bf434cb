"""The examples in docs/matching.md are true."""

import re
from pathlib import Path

from tests.core.rig import Rig

MANUAL = (Path(__file__).parents[2] / "docs" / "matching.md").read_text(encoding="utf-8")


def test_the_table_of_needs():
    rows = re.findall(r"^\| `(.+?)` \| .+? \| `(.+?)` \| `(.+?)` \|$", MANUAL, re.MULTILINE)
    assert len(rows) > 10
    for row in rows:
        needs, fitting, unfit = (cell.replace(r"\|", "|") for cell in row)
        rig = Rig()
        rig.bot("unfit", unfit)
        job = rig.submit(needs)
        assert not job.lease, row
        rig.bot("fitting", fitting)
        assert job.lease, row


def test_the_misspelt_key(rig):
    rig.bot("b", "gpu=a100")
    assert f"\n{rig.explain('gpus=a100').summary}\n" in MANUAL
