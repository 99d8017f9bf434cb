"""What the pages show of sweeps, inputs from other jobs and earlier attempts."""

import re

import pytest

from matchyard.client import Client, InputFrom
from tests.cli.rig import sh
from tests.web.visits import Site

pytestmark = pytest.mark.slow


def test_a_job_shows_its_value_its_sources_and_each_attempts_log(farm):
    site = Site(farm.start_server(http=True).http)
    farm.start_bot("only")
    with Client(farm.address) as api:
        source = api.jobs.submit(sh("true"))
        command = sh(f"mkdir {farm.folder}/ran && echo flaked && exit 1; echo passed", outputs=["chart.png"])
        options = {"retries": 2, "preemptible": True, "input_from": InputFrom(source, "in", by_id=True), "name": "fuzz"}
        job = api.jobs.wait(*api.jobs.submit_group([command], each_env={"SEED": "<b>7"}, **options))
    assert "SEED= <b>7 fuzz" in site.get("/jobs").text
    page = site.get(f"/jobs/{job.id}")
    facts = ["Sweep SEED= <b>7", "Retries 1 of 2 used", f"Input from #{source} into in/ID", "Not made chart.png"]
    assert [fact for fact in [*facts, "Pre-emptible Gives way"] if fact not in page.text] == []
    links = re.findall(r'href="([^"]*/log/stdout[^"]*)"', page.body.decode())
    assert [site.get(link).body for link in links] == [b"passed\n", b"flaked\n"]
    assert site.get(f"/jobs/{job.id}/log/stdout?attempt={10**15}").status == 404
