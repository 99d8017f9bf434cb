"""What a full record of a job has, and the values that Python callers may give."""

from datetime import timedelta

import pytest

from tests.cli.rig import on_terminal, sh

pytestmark = pytest.mark.xdist_group(__name__)


def test_a_job_shows_its_environment_timeout_inputs_and_phases(lab, api, tmp_path):
    (tmp_path / "a").write_text("a")
    env = {"SHARD": "3", "API_TOKEN": "hunter2"}
    job = api.jobs.wait(api.jobs.submit(sh("sleep 0.3", inputs=tmp_path, env=env, timeout=90)))
    assert (job.env, job.timeout, job.input_digest) == (env, 90, api.upload(tmp_path))
    assert list(job.phases) == ["queued", "fetch", "run", "upload", "lost"] and job.phases["run"] >= 0.3
    assert sum(job.phases.values()) == pytest.approx((job.ended_at - job.submitted_at) / timedelta(seconds=1), abs=1e-4)
    shown = lab.cli("job", "show", job.id).stdout
    assert all(text in shown for text in ("SHARD=3", "API_TOKEN=***", "1m30s", str(job.input_digest), ", run "))
    assert "\x1b[32mCOMPLETED" in on_terminal(lab, "job", "show", job.id)
