"""The action cache and the job history keep to their sizes, share large results, and give disk space back."""

import os
import sqlite3
from contextlib import closing

import psycopg
import pytest

from matchyard.common.errors import SetupError
from matchyard.protos import jobs_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.startup.config import read_config
from tests.harness import wait_until
from tests.server.conftest import BACK_ENDS
from tests.server.wire import Code, Wire, refusal, response

pytestmark = pytest.mark.xdist_group("server-replicas")  # Shares its PostgreSQL.
MIB = 1 << 20


@pytest.fixture(params=BACK_ENDS)
def flags(request):
    return ["--store", request.getfixturevalue("postgres").new_database()] if request.param == "external" else []


def large_result(size=MIB):
    """Like no other, and it cannot be compressed."""
    result = re_pb.ActionResult()
    result.execution_metadata.auxiliary_metadata.add(type_url="test/padding", value=os.urandom(size))
    return result


def stored_bytes(server, flags):
    if not flags:
        return sum(file.stat().st_size for file in server.data_dir.glob("matchyard.sqlite*"))
    with psycopg.connect(flags[1]) as connection:
        sizes = "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relname = ANY(%s)"
        return connection.execute(sizes, [["jobs", "action_cache", "large_results"]]).fetchone()[0]


def store(wire, size=MIB):
    action, result = wire.action(), large_result(size)
    wire.UpdateActionResult(action_digest=action, action_result=result)
    return action, result


def is_cached(wire, action):
    request = re_pb.GetActionResultRequest(instance_name=wire.instance, action_digest=action)
    return wire.rpc("GetActionResult").future(request).code() == Code.OK


def count(server, flags, table):
    with closing(psycopg.connect(flags[1]) if flags else sqlite3.connect(server.data_dir / "matchyard.sqlite")) as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_the_cache_evicts_the_least_recently_used_and_jobs_keep_their_results(farm, flags):
    server = farm.start_server(*flags, "--max-action-cache", "1MiB")
    with Wire(server.address) as wire:
        in_history, result = store(wire, 200_000)
        [job_id] = wire.SubmitJobs(jobs=[{"action_digest": in_history}]).ids
        used, *unused = [store(wire, 200_000)[0] for _ in range(4)]
        assert is_cached(wire, used)
        newest, _ = store(wire, 500_000)
        wait_until(lambda: count(server, flags, "action_cache") <= 3, "the cache to be trimmed")
        # The server drops its copies in memory just after the commit that this test has seen.
        wait_until(lambda: not is_cached(wire, in_history), "the server to hear of that")
        kept = [action for action in (in_history, used, *unused, newest) if is_cached(wire, action)]
        assert kept == [used, unused[-1], newest]
        assert wire.GetJobs(ids=[job_id]).jobs[0].result == result

        wire.UpdateActionResult(action_digest=newest, action_result=re_pb.ActionResult())
        wait_until(lambda: count(server, flags, "large_results") == 3, "the replaced result to go")
        assert wire.GetJobs(ids=[job_id]).jobs[0].result == result


@pytest.mark.slow
def test_hits_share_one_result_and_a_prune_gives_the_disk_back(farm, flags):
    server = farm.start_server(*flags)
    with Wire(server.address) as wire:
        action, result = store(wire)
        for _ in range(10):
            assert response(wire.Execute(action_digest=action)).cached_result
        ids = wire.SubmitJobs(jobs=[{"action_digest": action}] * 40).ids
        assert wire.PruneJobs(older_than_seconds=3600).pruned == 0
        assert stored_bytes(server, flags) < 2 * MIB
        server.restart()
        hit = wire.GetJobs(ids=ids[-1:]).jobs[0]
        assert (hit.state, hit.cached, hit.result) == (jobs_pb2.COMPLETED, True, result)

        bot = wire.bot()
        for _ in range(8):
            wire.SubmitJobs(jobs=[{"action_digest": wire.action(do_not_cache=True)}])
            bot.run(execution_metadata=large_result().execution_metadata)
        wire.ListJobs()
        assert stored_bytes(server, flags) > 9 * MIB
        assert wire.PruneJobs().pruned == 58
        assert stored_bytes(server, flags) < 2 * MIB
        assert wire.GetActionResult(action_digest=action) == result


def test_history_is_trimmed_oldest_first_to_the_configured_size(farm, flags, tmp_path):
    (config := tmp_path / "matchyard.toml").write_text('[storage]\nmax-history = "1MiB"')
    with Wire(farm.start_server(*flags, "--config", config).address) as wire:
        [unfinished] = wire.SubmitJobs(jobs=[{"action_digest": wire.action()}]).ids
        actions = [store(wire, 300_000)[0] for _ in range(6)]
        ids = wire.SubmitJobs(jobs=[{"action_digest": action} for action in actions]).ids
        wait_until(lambda: len(wire.ListJobs().jobs) <= 4, "the history to be trimmed")
        assert [job.id for job in wire.ListJobs().jobs] == [*ids[:2:-1], unfinished]
        refusal(Code.NOT_FOUND, wire.GetJobs, ids=ids[:1])
        assert all(is_cached(wire, action) for action in actions)


def test_a_small_store_has_a_small_cache_and_keeps_its_history(farm):
    server = farm.start_server("--max-storage", "1MiB")
    with Wire(server.address) as wire:
        [job_id] = wire.SubmitJobs(jobs=[{"action_digest": store(wire)[0]}]).ids
        for _ in range(30):
            store(wire)
        wait_until(lambda: stored_bytes(server, []) < 10 * MIB, "the database to shrink")
        assert wire.GetJobs(ids=[job_id]).jobs[0].result.ByteSize() > MIB


def test_a_migration_takes_large_results_along(farm, postgres):
    server = farm.start_server()
    with Wire(server.address) as wire:
        action, result = store(wire)
        ids = wire.SubmitJobs(jobs=[{"action_digest": action}]).ids
        server.kill()
        server.arguments += ["--store", url := postgres.new_database()]
        farm.cli("migrate", "--data-dir", server.data_dir, "--store", url)
        server.start()
        assert wire.GetJobs(ids=ids).jobs[0].result == wire.GetActionResult(action_digest=action) == result


@pytest.mark.parametrize(("size", "fault"), [('"5KiB"', "at least 1MiB"), ('"lots"', "lots"), ("true", "line 2")])
def test_a_bad_size_is_named(tmp_path, size, fault):
    (config := tmp_path / "matchyard.toml").write_text(f"[storage]\nmax-action-cache = {size}")
    with pytest.raises(SetupError, match=fault):
        read_config(config)
