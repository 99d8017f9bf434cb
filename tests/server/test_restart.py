"""What has been acknowledged survives `kill -9`, on each back end."""

import os
import resource
import signal
import sqlite3
import subprocess
from contextlib import closing

import grpc
import psutil
import pytest

from matchyard.protos import bots_pb2, jobs_pb2
from tests.harness import MATCHYARD, wait_until
from tests.server.wire import Code, Wire, action_of, active, completed, response


def test_operations_leases_results_and_ids_survive(start):
    server = start()
    with Wire(server.address) as wire:
        actions = [wire.action() for _ in range(3)]
        finished, running, queued = (
            wire.start(action, metadata=[("matchyard-detached", "1")])[1] for action in actions
        )
        bot = wire.bot()
        bot.run(stdout_digest=wire.upload(b"kept"))
        lease = bot.take()
        server.restart()

        assert response(wire.WaitExecution(name=finished)).result.stdout_digest.size_bytes == 4
        assert wire.GetActionResult(action_digest=actions[0], inline_stdout=True).stdout_raw == b"kept"
        assert [(told.id, told.state) for told in bot.update([active(lease)])] == [(lease.id, bots_pb2.ACTIVE)]
        _merged, merged_name = wire.start(actions[2])
        assert wire.job(merged_name).id == wire.job(queued).id
        [following] = bot.update([completed(lease, exit_code=5)])
        server.restart()

        assert response(wire.WaitExecution(name=running)).result.exit_code == 5
        assert [told.id for told in bot.update()] == [following.id] and action_of(following) == actions[2]
        bot.update([completed(following)])
        assert [len(wire.job(name).attempts) for name in (finished, running, queued)] == [1, 1, 1]
        assert wire.PruneJobs().pruned == 3
        server.restart()
        assert wire.job(wire.start()[1]).id == 4


def test_real_clients_and_bots_reattach_and_nothing_runs_twice(start, farm):
    server = start()
    farm.start_bot("only", "--slots", "1")
    runs, go = farm.folder / "runs", farm.folder / "go"
    (farm.folder / "in").mkdir()

    def execute(word):
        script = f"echo {word} >> {runs}; until test -e {go}; do sleep 0.05; done; echo {word} done"
        command = [*MATCHYARD, "--remote", server.address, "execute", "command", "in", "--", "sh", "-c", script]
        return subprocess.Popen(command, cwd=farm.folder, env=farm.env, stdout=subprocess.PIPE, text=True)

    clients = [execute("first")]
    try:
        wait_until(runs.exists, "the first command to start")
        clients.append(execute("second"))
        wait_until(lambda: len(farm.json("job", "list")) == 2, "the second command to be queued")
        server.kill()
        go.touch()
        server.start()
        assert [client.communicate(timeout=90)[0] for client in clients] == ["first done\n", "second done\n"]
    finally:
        for client in clients:
            client.kill()
    assert [client.returncode for client in clients] == [0, 0]
    assert runs.read_text().split() == ["first", "second"]


def test_a_frozen_server_blames_no_bot_for_its_own_absence(farm):
    server = farm.start_server("--bot-timeout", "2s")
    with Wire(server.address) as wire:
        stream, name = wire.start()
        bot = wire.bot()
        lease = bot.take()
        os.kill(server.pid, signal.SIGSTOP)
        with pytest.raises(grpc.RpcError):
            wire.GetCapabilities(deadline=3)
        os.kill(server.pid, signal.SIGCONT)
        wire.start()
        bot.update([completed(lease)])
        assert response(stream).status.code == 0 and len(wire.job(name).attempts) == 1


def test_a_clean_stop_tells_clients_to_try_again(start):
    server = start()
    with Wire(server.address) as wire:
        stream, name = wire.start()
        assert server.stop() == 0
        with pytest.raises(grpc.RpcError) as raised:
            next(stream)
        assert raised.value.code() == Code.UNAVAILABLE
        server.start()
        assert wire.job(name).state == jobs_pb2.PENDING


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_nothing_is_acknowledged_while_it_cannot_be_written(farm):
    server = farm.start_server()
    with Wire(server.address) as wire:
        action, process = wire.action(), psutil.Process(server.pid)
        _stream, earlier = wire.start()
        process.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        with pytest.raises(grpc.RpcError) as raised:
            wire.start(action)
        assert raised.value.code() in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED)
        assert not server.is_serving()
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        wait_until(server.is_serving, "service to resume")
        _stream, later = wire.start(action)
        server.restart()
        assert wire.job(earlier).state == wire.job(later).state == jobs_pb2.PENDING


def test_a_job_that_a_new_configuration_cannot_read_is_ended_with_the_cause(farm):
    config = farm.folder / "config.toml"
    config.write_text('pass-through = ["note"]')
    server = farm.start_server("--config", config)
    with Wire(server.address) as wire:
        (_a, odd), (_b, plain) = wire.start(wire.action({"note": ">>"})), wire.start()
        config.write_text("")
        server.restart()
        assert "malformed need note" in response(wire.WaitExecution(name=odd)).status.message
        assert wire.job(plain).state == jobs_pb2.PENDING


def test_a_newer_format_is_refused_untouched(farm):
    server = farm.start_server()
    server.stop()
    path = server.data_dir / "matchyard.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    done = farm.cli(*server.arguments, check=False)
    assert done.returncode == 1 and "format 99" in done.stderr and "upgrade" in done.stderr
    assert path.read_bytes() == before
