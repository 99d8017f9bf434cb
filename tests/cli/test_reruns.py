"""Jobs that run again by themselves, after a failure or after giving way, and changing a job's priority."""

import pytest

from matchyard.common.errors import NotFound
from tests.cli.rig import sh, submit, until_printed, until_running
from tests.harness import wait_until

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.slow]


def test_a_failed_command_runs_again_on_another_device_and_every_log_is_kept(lab, api):
    line = "echo on $MATCHYARD_DEVICE_PHONE; echo oops >&2; exit 3"
    [job_id] = submit(lab, "--retries", 2, "--max-attempts", 1, "-p", "device:phone:model=*", line=line)
    job = api.jobs.wait(job_id)
    phones = [attempt.devices["phone"] for attempt in job.attempts]
    assert (job.exit_code, sorted(phones)) == (3, ["P6", "P8", "S23"])
    assert [attempt.retried for attempt in job.attempts] == [True, True, False]
    assert [api.jobs.output(job_id, attempt=n) for n in (1, 2, 3)] == [
        (f"on {p}\n".encode(), b"oops\n") for p in phones
    ]
    assert lab.cli("job", "logs", job_id, "--attempt", 1).stdout == f"on {phones[0]}\n"
    assert api.jobs.output(job_id) == api.jobs.output(job_id, attempt=3)
    with pytest.raises(NotFound, match="has had 3 attempts, not 4"):
        api.jobs.output(job_id, attempt=4)


def test_a_follower_gets_all_of_each_attempt_and_dependents_wait_for_the_last(api, gate, tmp_path):
    line = f"echo begun; {gate}; echo >> {tmp_path}/runs; n=$(wc -l < {tmp_path}/runs); echo run $n; [ $n = 3 ]"
    job_id = api.jobs.submit(sh(line), retries=5, bots="build")
    dependent = api.jobs.submit(sh("true"), after=job_id)
    heard = {}
    for chunk in api.jobs.logs(job_id, follow=True):
        heard[chunk.attempt] = heard.get(chunk.attempt, b"") + chunk.data
        gate.open()
    assert heard == {n: b"begun\nrun %d\n" % n for n in (1, 2, 3)}
    assert api.jobs.wait(dependent).state == "COMPLETED"


def test_a_command_that_times_out_is_retried_on_another_bot(api):
    job = api.jobs.wait(api.jobs.submit(sh("echo slow; exec sleep 60", timeout=0.3), retries=1))
    assert (job.reason, len({attempt.bot for attempt in job.attempts})) == ("Timeout", 2)
    assert api.jobs.output(job.id, attempt=1)[0] == b"slow\n"


def test_a_preemptible_job_gets_its_grace_gives_way_and_runs_again(lab, api, new_gate):
    saved, urgent_done, done = new_gate(), new_gate(), new_gate()
    line = f"trap 'echo saving; {saved}; echo saved; exit 0' TERM; echo begun; {done}; echo ended"
    phone = ("-p", "device:phone:id=P8")
    [soak] = submit(lab, *phone, "--preemptible", "--priority", 5, "--grace", "1m", "--max-attempts", 1, line=line)
    until_printed(api, soak, b"begun")
    urgent = api.jobs.submit(sh(urgent_done, needs={"device:phone:id": "P8"}))
    until_printed(api, soak, b"saving")
    assert f"it is being pre-empted by job {urgent}" in api.jobs.why(soak).summary
    assert f"1 pre-emptible job ({soak}) is being stopped on lab-2 to make room" in api.jobs.why(urgent).summary
    saved.open()
    until_running(api, urgent)
    assert api.jobs.why(soak).summary.startswith(f"it was pre-empted by job {urgent} on lab-2")
    assert api.jobs.output(soak)[0] == b"begun\nsaving\nsaved\n"
    urgent_done.open()
    done.open()
    job = api.jobs.wait(soak)
    assert (job.state, [attempt.preempted for attempt in job.attempts]) == ("COMPLETED", [True, False])
    assert job.attempts[0].cpu_seconds is not None
    assert [api.jobs.output(soak, attempt=n)[0] for n in (1, 2)] == [b"begun\nsaving\nsaved\n", b"begun\nended\n"]


def test_a_waiting_job_can_be_made_more_urgent(lab, api, gate):
    alone = {"bots": "build", "exclusive": True}
    running = until_running(api, api.jobs.submit(sh(gate), preemptible=True, **alone)).id
    first, second = (api.jobs.submit(sh("true"), **alone) for _ in range(2))
    refused = lab.cli("job", "update", running, "--priority", 1, check=False)
    assert (refused.returncode, refused.stdout) == (1, "") and f"job {running} is RUNNING" in refused.stderr
    assert lab.cli("job", "update", second, "--priority", -1).stdout == f"{second}\n"
    assert api.jobs.wait(second).priority == -1
    wait_until(lambda: len(api.jobs.get(running).attempts) == 2)
    assert api.jobs.get(first).state == "PENDING"
    assert api.jobs.update([first, second], priority=3) == [first]
