"""A request whose outcome is unknown says so, and repeating it queues nothing twice."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from matchyard.client import Client, Command
from matchyard.common.errors import BadRequest, MatchyardError, Unavailable
from matchyard.protos import dialect
from tests.cutting_proxy import CuttingProxy
from tests.harness import MATCHYARD, wait_until
from tests.server.test_recovery import planted
from tests.server.wire import Wire


@pytest.fixture(scope="module")
def direct(shared_farm):
    shared_farm.start_server()
    shared_farm.start_bot("bot")
    with Client(shared_farm.address) as client:
        yield client


def count_jobs(client):
    return len(list(client.jobs.list()))


@pytest.mark.parametrize("kind", ["submit", "group", "rollout", "retry", "execute"])
def test_the_error_gives_an_id_with_which_a_repeat_is_safe(shared_farm, direct, kind):
    command = Command(["echo", kind])
    direct.jobs.wait(ended := direct.jobs.submit(command))
    rpc, send = {
        "submit": ("SubmitJobs", lambda client, **given: client.jobs.submit(command, **given)),
        "group": ("SubmitJobs", lambda client, **given: client.jobs.submit_group([command], **given)[0]),
        "rollout": ("SubmitJobs", lambda client, **given: _only_job(client, client.fleet.run(command, **given))),
        "retry": ("RetryJobs", lambda client, **given: client.jobs.retry(ended, **given)[0]),
        "execute": ("Execute", lambda client, **given: client.execute(command, **given).job_id),
    }[kind]
    with (
        ThreadPoolExecutor() as pool,
        CuttingProxy(shared_farm.address) as proxy,
        Client(proxy.address, patience_seconds=0) as client,
    ):
        proxy.swallow_replies_after = f"/{rpc}".encode()
        sending = pool.submit(send, client)
        wait_until(lambda: count_jobs(direct) > ended, "the job to be queued")
        proxy.cut()
        error = sending.exception(60)
    assert isinstance(error, Unavailable) and "outcome is unknown" in str(error) and error.request_id in str(error)
    assert send(direct, request_id=error.request_id) == ended + 1 == count_jobs(direct)


def _only_job(client, rollout):
    [job] = client.jobs.list(group=rollout.group)
    return job.id


def test_the_command_line_says_how_to_repeat(shared_farm, direct):
    ended = direct.jobs.wait(direct.jobs.submit(Command(["true"]))).id
    with CuttingProxy(shared_farm.address) as proxy:
        proxy.swallow_replies_after = b"/RetryJobs"
        command = [*MATCHYARD, "--remote", proxy.address, "job", "retry", str(ended)]
        with subprocess.Popen(command, env=shared_farm.env, stderr=subprocess.PIPE, text=True) as first:
            wait_until(lambda: count_jobs(direct) > ended, "the job to be queued")
            proxy.cut()
            flag = re.search(r"--request-id \S+", first.communicate(timeout=100)[1])[0].split()
    assert shared_farm.cli("job", "retry", ended, *flag).stdout == f"{ended + 1}\n"
    for _ in range(2):
        shared_farm.cli("job", "submit", "--request-id", "mine", "--", "true")
        assert shared_farm.cli("execute", "command", "--request-id", "mine", "--", "echo", "hi").stdout == "hi\n"
    assert count_jobs(direct) == ended + 3


def test_a_malformed_id_is_refused(direct):
    with pytest.raises(BadRequest, match="not a request id"):
        direct.execute(Command(["true"]), request_id="with a space")


def test_a_first_try_that_arrives_twice_makes_one_job(shared_farm, direct):
    headers = [(dialect.REQUEST_ID_HEADER, "copied"), (dialect.FIRST_TRY_HEADER, "true")]
    with Wire(shared_farm.address) as wire:
        action = wire.action({"kind": "absent"}, do_not_cache=True)
        assert wire.start(action, metadata=headers)[1] == wire.start(action, metadata=headers)[1]


def test_only_a_repeat_looks_its_id_up(farm):
    """The function that looks ids up is taken away."""
    env = planted(farm, "from matchyard.scheduler.database import history\nhistory.labelled = None")
    server = farm.start_server(env=env)
    farm.start_bot("bot")
    with Client(farm.address) as client:
        assert client.execute(Command(["true"])).exit_code == 0
        with pytest.raises(MatchyardError, match="hit a bug"):
            client.execute(Command(["true"]), request_id="mine")
    server.kill()
    server.log_path.write_text("")  # The traceback was asked for.
