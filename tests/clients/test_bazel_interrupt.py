"""After Ctrl-C in Bazel, the actions that it had queued do not start."""

import signal

import pytest

from matchyard.client import Client, Command
from tests.harness import wait_until

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

ACTIONS = 8


def test_queued_actions_wait_until_the_build_is_run_again(bazel, farm, tmp_path):
    farm.start_server("--unwatched-timeout", "10m")
    farm.start_bot("only", "--slots", "1")
    starts, gate = tmp_path / "starts", tmp_path / "gate"
    command = f"echo $@ >>{starts}; until test -e {gate}; do sleep 0.05; done; touch $@"
    bazel.load(
        {"BUILD": f'[genrule(name = str(n), outs = ["%d.out" % n], cmd = "{command}") for n in range({ACTIONS})]'}
    )
    arguments = ["build", "//...", f"--jobs={ACTIONS}"]

    with Client(farm.address) as client:
        build = bazel.start(*arguments, remote=farm.address)
        wait_until(lambda: starts.exists() and len(list(client.jobs.list())) == ACTIONS, "every action to be sent", 300)
        build.popen.send_signal(signal.SIGINT)
        assert "interrupted" in build.wait(check=False).output
        queued = [job.id for job in client.jobs.list(state="PENDING")]
        assert len(queued) == ACTIONS - 1
        wait_until(
            lambda: all("nobody is watching" in client.jobs.why(job_id).summary for job_id in queued),
            "the server to notice that Bazel has gone",
        )

        # This job is last in the queue, so the one slot reaches it only once nothing ahead of it can start.
        last = client.jobs.submit(Command(["true"]), priority=100)
        gate.touch()
        assert client.jobs.wait(last, timeout=120).exit_code == 0
        assert len(starts.read_text().splitlines()) == 1

    bazel.run(*arguments, remote=farm.address)
    assert len(set(starts.read_text().splitlines())) == ACTIONS
