"""A server with a deleted folder, a damaged database, a frozen replica, a lost reply or an oversized one."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from matchyard.client import Client, Command
from matchyard.client.blobs import Blobs
from matchyard.client.logs import JOBS
from matchyard.common.errors import Exhausted, TimedOut
from matchyard.common.limits import MIB
from matchyard.protos import jobs_pb2
from matchyard.storage.digests import Digest
from tests.cutting_proxy import CuttingProxy
from tests.harness import wait_until


def test_uploads_go_on_after_their_folder_is_deleted(farm):
    server, data = farm.start_server(), os.urandom(5 * MIB)
    shutil.rmtree(server.data_dir / "blobs" / "incoming")
    with Client(farm.address) as client:
        blobs = Blobs(client.connection)
        blobs.upload({Digest.of(data): data})
        assert blobs.read(Digest.of(data)) == data


def test_a_damaged_database_is_named_at_the_start_and_left_as_it_is(farm):
    server = farm.start_server()
    assert server.stop() == 0
    path = server.data_dir / "matchyard.sqlite"
    whole = path.read_bytes()
    path.write_bytes(damaged := whole[:4096] + b"\xa5" * (len(whole) - 4096))
    assert server.start(wait=False).popen.wait(60) != 0
    assert "matchyard.sqlite is damaged" in server.log
    assert path.read_bytes() == damaged


def test_jobs_with_long_commands_are_fetched_a_few_at_a_time(farm):
    farm.start_server()
    arguments = ("true", *["x" * 100_000] * 10)
    with Client(farm.address) as client:
        ids = client.jobs.submit_group([Command(arguments)] * 70)
        with pytest.raises(Exhausted, match="ask for fewer"):
            client.connection.call(JOBS, "GetJobs", jobs_pb2.JobIds(ids=ids * 14))
        assert [job.command for job in client.jobs.get_many(ids)] == [arguments] * 70


def test_a_caller_whose_deadline_passes_moves_to_the_next_address(farm):
    frozen, other = farm.start_server(), farm.start_server(name="other")
    with Client(f"{frozen.address},{other.address}") as client:
        request = jobs_pb2.ListJobsRequest()
        client.connection.call(JOBS, "ListJobs", request)
        os.kill(frozen.pid, signal.SIGSTOP)
        with pytest.raises(TimedOut):
            client.connection.call(JOBS, "ListJobs", request, timeout=1)
        assert not client.connection.call_once(JOBS, "ListJobs", request, 5).jobs


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_command_runs_once_although_the_first_reply_is_lost(farm, tmp_path, has_ended):
    farm.start_server()
    farm.start_bot("bot")
    runs, go = tmp_path / "runs", tmp_path / "go"
    command = Command(["sh", "-c", f"echo ran >> {runs}; until [ -e {go} ]; do sleep 0.05; done; echo done"])
    with (
        ThreadPoolExecutor() as pool,
        CuttingProxy(farm.address) as proxy,
        Client(proxy.address) as client,
        Client(farm.address) as direct,
    ):
        proxy.swallow_replies_after = b"Execution/Execute"
        result = pool.submit(client.execute, command)
        wait_until(runs.exists)
        assert proxy.swallow_replies_after is None
        if has_ended:
            go.touch()
            direct.jobs.wait(1, 30)
        proxy.cut()
        proxy.is_refusing = False
        go.touch()
        assert (result.result(60).stdout, result.result().job_id) == (b"done\n", 1)
        assert runs.read_text() == "ran\n"
        assert client.execute(command).job_id == 2
