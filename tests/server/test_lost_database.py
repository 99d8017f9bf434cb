"""A server whose database goes silent, fills its disk, or is deleted, replaced or damaged."""

import shutil
import sqlite3
import time
import urllib.error
import urllib.request
from contextlib import closing

import grpc
import psycopg
import pytest

from matchyard.common.errors import Unavailable
from matchyard.common.sql import postgres_deadlines
from matchyard.protos import dialect, jobs_pb2
from matchyard.scheduler.database.postgres import Postgres
from tests.cutting_proxy import CuttingProxy
from tests.harness import wait_until
from tests.server.wire import Code, Wire, active, completed, refusal, response
from tests.small_disk import SmallDisk

LEADS = "this replica now schedules"


def healthz(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(f"{server.http}/healthz", timeout=10)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def behind_proxy(postgres, store, kind=CuttingProxy):
    direct = f"127.0.0.1:{postgres.port}"
    proxy = kind(direct)
    return proxy, store.replace(direct, proxy.address)


class JournalSwallower(CuttingProxy):
    """After `swallow_journal`, the journal's connection hears nothing, and neither does any that replaces it."""

    is_on = False
    swallow_replies_after = property(lambda self: self.is_on and b"matchyard fence", lambda self, _: None)

    def swallow_journal(self, postgres, store):
        self.is_on = True
        ports = "SELECT client_port FROM pg_stat_activity WHERE application_name LIKE 'matchyard fence%'"
        ports = {port for (port,) in postgres.execute(store, ports)}
        for near, far in zip(self._sockets[::2], self._sockets[1::2], strict=True):
            if far.getsockname()[1] in ports:
                self._swallowed.update((near, far))


@pytest.mark.slow
def test_a_replica_that_cannot_commit_fails_its_health_check_and_makes_way(farm, postgres, s3):
    store, blobs = postgres.new_database(), s3.new_bucket()
    proxy, proxied = behind_proxy(postgres, store, JournalSwallower)
    with proxy:
        leader = farm.start_server("--store", proxied, "--blobs", blobs, name="leader", http=True, env=s3.env)
        other = farm.start_server("--store", store, "--blobs", blobs, name="other", env=s3.env)
        with Wire(other.address) as wire:
            stream, name = wire.start()
            bot = wire.bot()
            lease = bot.take()
            proxy.swallow_journal(postgres, store)
            reporting = wire.pool.submit(bot.update, [completed(lease, exit_code=3)])
            wait_until(lambda: healthz(leader)[0] == 503, "the health check to fail")
            assert "PostgreSQL cannot be used" in healthz(leader)[1]
            wait_until(lambda: LEADS in other.log, "the takeover")
            if reporting.exception():
                bot.update([completed(lease, exit_code=3)])
            assert response(wire.WaitExecution(name=name)).result.exit_code == 3
            assert len(wire.job(name).attempts) == 1
            stream.cancel()
        wait_until(leader.is_serving, "the old leader to forward")


@pytest.mark.slow
def test_a_lone_server_neither_loses_nor_repeats_a_commit_whose_reply_is_lost(farm, postgres):
    store = postgres.new_database()
    proxy, proxied = behind_proxy(postgres, store)

    def until_accepted(call, **fields):
        def attempt():
            try:
                return call(**fields)
            except grpc.RpcError as error:
                assert error.code() == Code.UNAVAILABLE

        return wait_until(attempt, "the server to accept the call")

    with proxy, Wire(farm.start_server("--store", proxied).address) as wire:
        jobs = [{"action_digest": wire.action(do_not_cache=True), "name": "a marked job"}]
        proxy.swallow_replies_after = b"a marked job"
        assert until_accepted(wire.SubmitJobs, jobs=jobs, request_id="one").ids == [1]
        assert "has not answered" in farm.server.log
        assert [job.id for job in wire.ListJobs().jobs] == [1]

        # The next transaction is the fold that stores the bot's event.
        bot = wire.bot()
        proxy.swallow_replies_after = b"COMMIT"
        assert [event.kind for event in until_accepted(wire.GetHistory, bot=bot.id).events] == ["registered"]
        assert farm.server.log.count("started again from the journal") == 2

        # This is not Matchyard's client, so its Execute has no request id of its own.
        action = wire.action({"kind": "a marked need"}, do_not_cache=True)
        proxy.swallow_replies_after = b"a marked need"
        stream, name = wire.start(action)
        assert "/2-" in name
        assert farm.server.log.count("started again from the journal") == 3
        assert [job.id for job in wire.ListJobs().jobs] == [2, 1]
        stream.cancel()
        bot.run()
        assert len(wire.GetJobs(ids=[1]).jobs[0].attempts) == 1


@pytest.fixture
def short_deadlines(monkeypatch):
    monkeypatch.setattr(postgres_deadlines, "SILENT_SECONDS", 0.2)
    monkeypatch.setattr(postgres_deadlines, "LOOK_EVERY_SECONDS", 0.05)
    monkeypatch.setattr(postgres_deadlines, "_working_limit", postgres_deadlines._WorkingLimit())


async def test_a_silent_connection_is_replaced_and_its_locks_are_freed(postgres, short_deadlines):
    store = postgres.new_database()
    proxy, proxied = behind_proxy(postgres, store)

    def go_silent(session):
        session.execute("LOCK TABLE tokens")
        proxy.swallow()
        session.execute("SELECT 1")

    with proxy:
        database = await Postgres.open(proxied)
        with pytest.raises(Unavailable, match="has not answered"):
            await database.write(go_silent)
        await database.write(lambda session: session.execute("LOCK TABLE tokens NOWAIT"))
        await database.close()


async def test_a_long_statement_is_not_taken_for_silence_nor_killed_at_every_try(
    postgres, short_deadlines, monkeypatch
):
    database = await Postgres.open(postgres.new_database())

    def long(session):
        return session.execute("SELECT 1 FROM pg_sleep(0.9)")

    assert await database.read(long) == [(1,)]
    monkeypatch.setattr(postgres_deadlines, "WORKING_SECONDS", 0.7)
    with pytest.raises(Unavailable, match=r"more than 0\.7 seconds"):
        await database.read(long)
    assert await database.read(long) == [(1,)]
    await database.close()


def test_a_lease_that_was_dated_by_a_wrong_clock_does_not_keep_the_seat(farm, postgres):
    server = farm.start_server("--store", store := postgres.new_database())
    server.kill()
    with psycopg.connect(store) as db:
        db.execute("UPDATE leadership SET expires_at = now() + '30 days'")
    assert server.start().log.count(LEADS) == 2


def change(wire, kind, action, bot):
    if kind == "execute":
        return next(wire.Execute(action_digest=action))
    return {
        "submit": lambda: wire.SubmitJobs(jobs=[{"action_digest": action}]),
        "retry": lambda: wire.RetryJobs(ids=[1]),
        "cancel": lambda: wire.CancelJobs(filter={"ids": [2]}),
        "drain": lambda: wire.SetHold(bot=bot.id, hold="DRAIN"),
        "reserve": lambda: wire.Reserve(name="mine", bots=[bot.id], until=4e9),
    }[kind]()


@pytest.mark.slow
def test_a_request_that_is_refused_for_a_full_disk_changes_nothing(farm):
    with SmallDisk(farm.folder / "server") as disk, Wire(farm.start_server().address) as wire:
        action, bot = wire.action(do_not_cache=True), wire.bot()
        wire.SubmitJobs(jobs=[{"action_digest": action}] * 2)
        bot.run()
        lease = bot.take()
        for kind in ("execute", "submit", "retry", "cancel", "drain", "reserve"):
            assert [job.state for job in wire.ListJobs().jobs] == [jobs_pb2.RUNNING, jobs_pb2.COMPLETED]
            disk.fill()
            assert "disk is full" in refusal(Code.UNAVAILABLE, change, wire, kind, action, bot)
            assert not farm.server.is_serving()
            disk.free()
            wait_until(farm.server.is_serving)
        assert [job.state for job in wire.ListJobs().jobs] == [jobs_pb2.RUNNING, jobs_pb2.COMPLETED]
        assert [event.kind for event in wire.GetHistory(bot=bot.id).events] == ["registered"]
        assert [told.id for told in bot.update([active(lease)], deadline=1)] == [lease.id]
        farm.server.kill()


def test_callers_that_wait_for_a_job_keep_their_streams_while_the_disk_is_full(farm):
    with SmallDisk(farm.folder / "server") as disk, Wire(farm.start_server().address) as wire:
        bot, (execution, name) = wire.bot(), wire.start()
        lease = bot.take()
        waiting, watching = wire.WaitExecution(name=name), wire.WatchJobs(ids=[1])
        assert not next(waiting).done and next(watching).jobs[0].state == jobs_pb2.RUNNING
        wire.ListJobs()  # No fold is left to meet the full disk before the result does.
        disk.fill()
        assert "disk is full" in refusal(Code.UNAVAILABLE, bot.update, [completed(lease, exit_code=1)])
        assert not next(waiting).done and not next(watching).jobs, "each gets a heartbeat, and no unstored result"
        disk.free()
        wait_until(farm.server.is_serving)
        bot.update([completed(lease, exit_code=2)])
        assert [response(stream).result.exit_code for stream in (execution, waiting)] == [2, 2]
        assert [job.state for reply in watching for job in reply.jobs][-1] == jobs_pb2.FAILED
        farm.server.kill()


@pytest.mark.slow
def test_a_write_that_stalls_costs_no_bot_its_job_and_its_request_is_safe_to_repeat(farm):
    server = farm.start_server("--bot-timeout", "2s")
    with Wire(server.address) as wire:
        jobs = [{"action_digest": wire.action({"kind": "absent"}, do_not_cache=True)}]
        stream, name = wire.start()
        wire.ListJobs()
        lease = (bot := wire.bot()).take()
        wire.ListJobs()
        with closing(sqlite3.connect(server.data_dir / "matchyard.sqlite", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            cause = refusal(Code.UNAVAILABLE, wire.SubmitJobs, jobs=jobs, request_id="one")
            assert "has not finished a write" in cause and "not known whether" in cause
            assert "has not finished a write" in refusal(Code.UNAVAILABLE, wire.SubmitJobs, jobs=jobs)
            assert not server.is_serving()
            time.sleep(2.5)  # The bot is silent for longer than its timeout.
        wait_until(server.is_serving)
        bot.update([completed(lease, exit_code=3)])
        assert response(stream).result.exit_code == 3 and len(wire.job(name).attempts) == 1
        assert wire.SubmitJobs(jobs=jobs, request_id="one").ids == [2]
        assert [job.id for job in wire.ListJobs().jobs] == [2, 1]


def test_nothing_is_acknowledged_while_the_database_is_not_in_its_place(farm):
    server = farm.start_server(http=True)
    path, aside = server.data_dir / "matchyard.sqlite", farm.folder / "aside"
    with Wire(server.address) as wire:
        action = wire.action(do_not_cache=True)
        submit = {"jobs": [{"action_digest": action}], "request_id": "once"}

        def check_refused(cause):
            assert cause in refusal(Code.UNAVAILABLE, wire.SubmitJobs, **submit)
            assert cause in refusal(Code.UNAVAILABLE, wire.UpdateActionResult, action_digest=action, action_result={})
            status, text = healthz(server)
            assert status == 503 and cause in text and "restore that file from a backup" in text
            assert not server.is_serving()

        path.rename(aside)
        check_refused("matchyard.sqlite has been deleted")
        path.write_bytes(b"")
        wait_until(lambda: "deleted" not in healthz(server)[1])
        check_refused("matchyard.sqlite has been replaced")
        aside.replace(path)
        wait_until(server.is_serving)
        assert wire.SubmitJobs(**submit).ids == [1] and len(wire.ListJobs().jobs) == 1

        # An idle server notices too.
        shutil.rmtree(server.data_dir)
        wait_until(lambda: "matchyard.sqlite has been deleted" in healthz(server)[1])


def test_damage_that_a_query_finds_fails_the_health_check_and_stops_acknowledgements(farm):
    server = farm.start_server(http=True)
    path = server.data_dir / "matchyard.sqlite"
    assert server.stop() == 0
    with closing(sqlite3.connect(path)) as db:
        [(page,)] = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'job_labels'")
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xa5" * 4096)
    with Wire(server.start().address) as wire:
        action = wire.action()
        assert "damaged" in refusal(Code.UNAVAILABLE, wire.ListJobs, filter={"tags": ["any"]})
        status, text = healthz(server)
        assert status == 503 and "matchyard.sqlite is damaged" in text and "backup" in text
        assert "damaged" in refusal(Code.UNAVAILABLE, wire.Execute, action_digest=action)


def test_a_file_that_is_copied_over_the_database_is_noticed_but_a_checkpoint_is_harmless(farm):
    server = farm.start_server(http=True)
    path = server.data_dir / "matchyard.sqlite"
    with Wire(server.address) as wire:
        jobs = [{"action_digest": wire.action(do_not_cache=True)}] * 200
        for _ in range(2):
            wire.SubmitJobs(jobs=jobs)
            wire.ListJobs()
            with closing(sqlite3.connect(path)) as db:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        wire.SubmitJobs(jobs=jobs[:1])
        with closing(sqlite3.connect(other := farm.folder / "other")) as db:
            db.execute("CREATE TABLE other (one)")
        shutil.copyfile(other, path)
        assert "damaged" in refusal(Code.UNAVAILABLE, wire.Execute, action_digest=jobs[0]["action_digest"])
        assert healthz(server)[0] == 503


@pytest.mark.slow
@pytest.mark.parametrize("sent", ["Execute", "Execute with an id", "SubmitJobs"])
def test_a_forwarded_action_runs_once_although_it_is_sent_again_after_a_takeover(farm, postgres, s3, sent):
    store, blobs = postgres.new_database(), s3.new_bucket()
    proxy, proxied = behind_proxy(postgres, store)
    with proxy:
        leader = farm.start_server("--store", proxied, "--blobs", blobs, name="leader", env=s3.env)
        other = farm.start_server("--store", store, "--blobs", blobs, name="other", env=s3.env)
        with Wire(other.address) as wire:
            action = wire.action({"kind": "a marked need"}, do_not_cache=True)
            proxy.swallow_replies_after = b"a marked need"
            if sent == "SubmitJobs":
                sending = wire.pool.submit(wire.SubmitJobs, jobs=[{"action_digest": action}])
            else:
                headers = [(dialect.REQUEST_ID_HEADER, "its own"), (dialect.FIRST_TRY_HEADER, "true")]
                sending = wire.pool.submit(wire.start, action, metadata=[] if sent == "Execute" else headers)
            wait_until(lambda: postgres.execute(store, "SELECT 1 FROM journal"), "the commit")
            leader.kill()
            reply = sending.result(60)
            assert reply.ids == [1] if sent == "SubmitJobs" else "/1-" in reply[1]
            assert LEADS in other.log and len(wire.ListJobs().jobs) == 1
