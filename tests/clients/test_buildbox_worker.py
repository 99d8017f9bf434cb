"""Another project's bot on our server."""

import pytest

from matchyard.client import Client, Command
from matchyard.protos import remote_execution_pb2 as re_pb
from tests.clients.buildbox import buildbox_worker
from tests.harness import wait_until
from tests.server.wire import Wire, response
from tests.worker.rig import sleepers, unique_sleep

pytestmark = pytest.mark.xdist_group("buildbox-worker")


@pytest.fixture(scope="module")
def client(shared_farm):
    shared_farm.start_server()
    flags = ["--platform", "OSFamily=linux", "--platform", "colour=blue", "--concurrent-jobs=2"]
    with buildbox_worker(shared_farm, "box", *flags), Client(shared_farm.address) as client:
        yield client


def submit(client, script, bot="box", **fields):
    return client.jobs.submit(Command(["/bin/sh", "-c", f"PATH=/usr/bin:/bin; {script}"], **fields), bots=bot)


def sleeping_job(client, then="true", **fields):
    seconds = unique_sleep()
    job = submit(client, f"sleep {seconds}; {then}", **fields)
    wait_until(lambda: sleepers(seconds), "the job to start")
    return job, seconds


def test_it_is_matched_by_its_properties_and_returns_results(client, tmp_path):
    other = submit(client, "true", needs={"colour": "red"})
    for word in ("one", "two"):
        job = submit(
            client, f"echo {word}; echo {word} >out; exit 3", needs={"os": "linux", "colour": "blue"}, outputs=["out"]
        )
        assert client.jobs.wait(job, 60).exit_code == 3
        [path] = client.jobs.download(job, tmp_path / word)
        assert path.read_bytes() == client.jobs.output(job)[0] == f"{word}\n".encode()
    assert client.jobs.get(other).reason == "NoMatchingBot"
    assert client.fleet.get("box").slots == 2


def test_an_action_too_large_to_repeat_is_read_by_its_digest(shared_farm, client):
    with Wire(shared_farm.address, "") as wire:
        command = re_pb.Command(arguments=["/bin/sh", "-c", "exit 7"])
        action = re_pb.Action(command_digest=wire.upload(command), input_root_digest=wire.upload(b""), salt=bytes(5000))
        assert response(wire.start(wire.upload(action))[0]).result.exit_code == 7


def test_a_job_outlives_several_polls(client):
    job, seconds = sleeping_job(client, "echo done")
    polls = set()
    wait_until(lambda: polls.add(client.fleet.get("box").last_seen_at) or len(polls) > 3, "three updates")
    sleepers(seconds)[0].kill()
    assert len(client.jobs.wait(job, 60).attempts) == 1
    assert client.jobs.output(job)[0] == b"done\n"


def test_a_cancelled_job_is_killed_and_frees_its_slot(client):
    job, seconds = sleeping_job(client)
    client.jobs.cancel(job)
    wait_until(lambda: not sleepers(seconds) and client.fleet.get("box").state == "idle", "the job to be stopped")
    assert client.jobs.wait(submit(client, "true"), 60).exit_code == 0


def test_a_job_times_out(client):
    seconds = unique_sleep()
    job = client.jobs.wait(submit(client, f"exec sleep {seconds}", timeout=1), 60)
    assert (job.reason, len(job.attempts)) == ("Timeout", 1)
    assert not sleepers(seconds)


def test_after_sigterm_it_leaves_and_its_job_is_queued_again(shared_farm, client):
    with buildbox_worker(shared_farm, "leaving") as worker:
        job, seconds = sleeping_job(client, bot="leaving")
        assert worker.stop() == 0
    assert not sleepers(seconds)
    assert client.fleet.get("leaving").reason == "stopped"
    assert client.jobs.get(job).state == "PENDING"
