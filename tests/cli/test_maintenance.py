"""Taking bots out for maintenance, and finding out what ran on them."""

import pytest

from matchyard.common.errors import NotReady, TimedOut
from tests.cli.rig import sh, started, until_running

pytestmark = pytest.mark.xdist_group(__name__)


def test_drain_waits_until_the_last_job_has_ended(lab, api, gate):
    job_id = until_running(api, api.jobs.submit(sh(gate), bots="build")).id
    with started(lab, "fleet", "drain", "build", "lab-2", "--wait") as process:
        assert process.stderr.readline() == f"waiting for 1 job ({job_id})\n"
        gate.open()
        assert process.wait() == 0 and process.stdout.read() == "build is draining\nlab-2 is draining\n"
    assert api.jobs.get(job_id).state == "COMPLETED"


def test_a_wait_for_a_drain_covers_one_device_and_ends_at_a_timeout_or_a_resume(api, gate):
    until_running(api, api.jobs.submit(sh(gate, needs={"device:phone:id": "P8"})))
    assert api.fleet.drain("lab-2", device="P6", wait=True, timeout=60).job_ids
    with pytest.raises(TimedOut, match="the drain stays in force"):
        api.fleet.drain("lab-2", device="P8", wait=True, timeout=0)
    with pytest.raises(NotReady, match="P8 on lab-2 is in service"):
        api.fleet.wait_drained("lab-2", device="P8", on_progress=lambda _: api.fleet.resume("lab-2", device="P8"))


def test_the_job_that_starts_as_a_pair_ends_is_no_intruder(api, gate):
    first, second = api.jobs.submit_group([sh(gate), sh("true")], back_to_back=True, bots="build")
    until_running(api, first)
    later = api.jobs.submit(sh("true"), bots="build")
    gate.open()
    assert api.jobs.wait(later).started_at == api.jobs.get(second).ended_at
    assert [job.id for job in api.fleet.history("build", between=(first, second)).jobs] == [first, second]
    assert [job.id for job in api.fleet.history("build", between=(second, later)).jobs] == [second, later]
