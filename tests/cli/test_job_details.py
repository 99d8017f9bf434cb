"""What a full record of a job has, and the values that Python callers may give."""

from datetime import timedelta
from decimal import Decimal

import pytest

from matchyard.common.errors import BadRequest, TimedOut
from tests.cli.rig import on_terminal, sh

pytestmark = pytest.mark.xdist_group(__name__)


def test_a_job_shows_its_environment_timeout_inputs_and_phases(lab, api, tmp_path):
    (tmp_path / "a").write_text("a")
    env = {"SHARD": "3", "API_TOKEN": "hunter2"}
    job = api.jobs.wait(api.jobs.submit(sh("sleep 0.3", inputs=tmp_path, env=env, timeout=90)))
    assert (job.env, job.timeout, job.input_digest) == (env, 90, api.upload(tmp_path))
    assert list(job.phases) == ["blocked", "queued", "fetch", "run", "upload", "away", "lost", "restart"]
    assert job.phases["run"] >= 0.3
    assert sum(job.phases.values()) == pytest.approx((job.ended_at - job.submitted_at) / timedelta(seconds=1), abs=1e-4)
    shown = lab.cli("job", "show", job.id).stdout
    assert all(text in shown for text in ("SHARD=3", "API_TOKEN=***", "1m30s", str(job.input_digest), ", run "))
    assert "\x1b[32mCOMPLETED" in on_terminal(lab, "job", "show", job.id)


def test_numbers_are_needs_and_timedeltas_are_durations(api):
    minute = timedelta(minutes=1)
    needs = {"xcode": 15.0, "resources:cpu": 1, "device:phone:api": []}
    job_id = api.jobs.submit(sh("true", needs=needs, timeout=minute, grace=minute / 4), deadline=2 * minute)
    job = api.jobs.wait(job_id, minute)
    assert (job.bot, job.timeout, job.needs["termination-grace-period"]) == ("build", 60, ("15",))
    assert abs(job.deadline_at - job.submitted_at - 2 * minute) < minute / 600
    assert job_id in [one.id for one in api.jobs.list(since=minute)] and api.jobs.prune(60 * minute) == 0
    assert api.jobs.why(job_id, minute).state == "COMPLETED"
    with pytest.raises(TimedOut, match="after 10ms"):
        api.jobs.wait(api.jobs.submit(sh("true", needs={"gpu": 1})), timedelta(milliseconds=10))


def test_a_number_is_written_as_the_language_reads_it():
    given = {"a": [34, 0.5, 1e-7, 8 * 2**30, Decimal("15.10"), True]}
    assert " ".join(value for _, value in sh("", needs=given).needs) == "34 0.5 0.0000001 8589934592 15.10 true"
    for bad in (None, float("nan"), b"x", [[1]]):
        with pytest.raises(BadRequest, match="the need 'a' takes text or a number"):
            sh("", needs={"a": bad})
