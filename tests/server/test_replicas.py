"""Several servers on one PostgreSQL and one bucket."""

import contextlib
import os
import re
import signal
import subprocess

import grpc
import psycopg
import pytest

from matchyard.protos import bots_pb2, jobs_pb2
from matchyard.scheduler.database.journal import Deposed
from matchyard.scheduler.database.postgres import Postgres
from tests.access.secured import new_token
from tests.assets.test_downloads import fetch, got
from tests.builds import events
from tests.harness import MATCHYARD, free_port, wait_until
from tests.origin import Origin, sri
from tests.server.wire import Code, Wire, active, completed, refusal, response

pytestmark = pytest.mark.xdist_group("server-replicas")
LEADS = "this replica now schedules"


@pytest.fixture
def store(postgres):
    return postgres.new_database()


@pytest.fixture
def flags(store, s3, farm):
    farm.env |= s3.env
    return ["--store", store, "--blobs", s3.new_bucket()]


@pytest.fixture
def pair(farm, flags):
    leader, follower = farm.start_server(*flags, name="leader"), farm.start_server(*flags, name="follower")
    assert LEADS in leader.log and LEADS not in follower.log
    with Wire(leader.address, "") as near, Wire(follower.address, "") as far:
        yield leader, follower, near, far


def test_callers_of_another_replica_ride_out_the_schedulers_death(pair):
    leader, follower, near, far = pair
    (running, name), (queued, _) = far.start(near.action()), far.start()
    bot = far.bot()
    lease = bot.take()
    leader.kill()
    # One call, which the follower holds until it has taken over.
    leases = bot.update([completed(lease, exit_code=3)], deadline=30)
    assert LEADS in follower.log
    [following] = leases or bot.update()  # The queued action starts only once its stream has been resumed.
    bot.update([completed(following)])
    assert (response(running).result.exit_code, response(queued).status.code) == (3, 0)
    assert len(far.job(name).attempts) == 1

    leader.start()
    assert near.job(name).exit_code == 3 and leader.log.count(LEADS) == 1


def test_a_result_stored_through_one_replica_at_once_replaces_a_bots_on_the_other(pair):
    _, _, near, far = pair
    action, bot = near.action(), near.bot()
    stream, _ = near.start(action)
    bot.run(stdout_raw=b"older")
    response(stream)
    assert near.GetActionResult(action_digest=action, inline_stdout=True).stdout_raw == b"older"
    far.UpdateActionResult(action_digest=action, action_result={"stdout_raw": b"newer"})
    for wire in (near, far):
        assert wire.GetActionResult(action_digest=action, inline_stdout=True).stdout_raw == b"newer"


def test_a_frozen_scheduler_that_returns_can_neither_lease_nor_write(pair):
    leader, follower, near, far = pair
    idle = near.bot({"kind": "idle"})
    stream, name = far.start(far.action({"kind": "*"}))
    os.kill(leader.pid, signal.SIGSTOP)
    # The frozen replica still has the job queued, and will find this update waiting when it wakes.
    stale = near.pool.submit(idle.update, deadline=14)
    taker = far.bot({"kind": "taker"})
    lease = taker.take()
    assert LEADS in follower.log
    os.kill(leader.pid, signal.SIGCONT)
    wait_until(lambda: "forwarding to" in leader.log, "the old scheduler to follow")
    assert [told.state for told in taker.update([active(lease)])] == [bots_pb2.ACTIVE]
    taker.update([completed(lease)])
    assert response(stream).status.code == 0
    later, _ = near.start(near.action({"kind": "idle"}))
    with contextlib.suppress(grpc.RpcError):
        stale.result()
    idle.run()
    assert response(later).status.code == 0
    assert [attempt.bot for attempt in near.job(name).attempts] == [taker.id]


async def test_a_write_under_an_old_fence_changes_nothing(postgres, store):
    database = await Postgres.open(store)
    old, new = database.another(0), database.another(1)
    await old.append(1, b"accepted")
    postgres.execute(store, "UPDATE leadership SET fence = 1")
    with pytest.raises(Deposed):
        await old.append(2, b"refused")
    with pytest.raises(Deposed):
        await old.write(lambda session: session.execute("DELETE FROM journal"))
    await new.append(3, b"new")
    assert postgres.execute(store, "SELECT entry FROM journal ORDER BY number") == [(b"accepted",), (b"new",)]
    for each in (old, new, database):
        await each.close()


def test_service_resumes_by_itself_after_postgresql_was_away(pair, postgres):
    leader, follower, near, far = pair
    _stream, name = far.start(metadata=[("matchyard-detached", "1")])
    bot, action = far.bot(), far.action()
    lease = bot.take()
    with postgres.stopped():
        calls = [
            near.pool.submit(refusal, Code.UNAVAILABLE, wire.Execute, action_digest=action) for wire in (near, far)
        ]
        refusal(Code.UNAVAILABLE, bot.update, [completed(lease, exit_code=2)])
        for call in calls:
            call.result()
        assert not leader.is_serving() and not follower.is_serving()
    wait_until(lambda: leader.is_serving() and follower.is_serving(), "both to serve again")
    bot.update([completed(lease, exit_code=2)])
    assert response(near.WaitExecution(name=name)).result.exit_code == 2
    assert len(far.job(name).attempts) == 1


def test_a_scheduler_that_stops_cleanly_hands_over(pair):
    leader, follower, _, far = pair
    stream, _ = far.start()
    assert leader.stop() == 0
    far.bot().run()
    assert response(stream).status.code == 0 and LEADS in follower.log


def test_a_slow_restore_keeps_the_seat(farm, postgres, store):
    def expiry():
        return postgres.execute(store, "SELECT extract(epoch FROM expires_at) FROM leadership")[0][0]

    new_token(farm, "ada", "client", store=store)  # Makes the tables.
    with psycopg.connect(store) as blocker:
        blocker.execute("LOCK TABLE facts")
        server = farm.start_server("--store", store, wait=False)
        claimed = wait_until(lambda: max(expiry(), 0), "the seat to be claimed")
        wait_until(lambda: expiry() > claimed, "the seat to be renewed")
        assert LEADS not in server.log
    wait_until(lambda: LEADS in server.log, "the restore to end")


def test_a_replica_with_other_blobs_is_refused_but_a_restart_is_not(farm, store):
    first = farm.start_server("--store", store)
    done = farm.cli("server", "--listen", "127.0.0.1:0", "--http", "off", "--store", store, check=False)
    assert done.returncode == 1 and "the same --blobs" in done.stderr.splitlines()[-1]
    first.restart()


def test_the_widest_identity_is_forwarded(farm, flags, store):
    instances = [str(number).ljust(256, "x") for number in range(256)]
    token = new_token(farm, "ada", "client", instances, store).read_text()
    farm.start_server(*flags, "--auth")
    with Wire(farm.start_server(*flags, "--auth", name="follower").address) as wire:
        headers = [("authorization", f"Bearer {token}")]
        assert not wire.ListOperations(name=instances[-1], metadata=headers).operations
        refusal(Code.PERMISSION_DENIED, wire.ListOperations, name="other", metadata=headers)


def test_the_replicas_port_refuses_others(pair, postgres, store):
    [(address, certificate)] = postgres.execute(store, "SELECT address, certificate FROM leadership")
    options = [("grpc.ssl_target_name_override", "replica.matchyard.invalid"), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate), options) as channel:
        refusal(Code.UNAUTHENTICATED, channel.unary_unary("/matchyard.v1.Jobs/ListJobs"), b"", timeout=10)


def test_mistakes_in_the_store_url_are_one_line_without_the_password(farm, postgres):
    newer = postgres.new_database()
    postgres.execute(newer, "CREATE TABLE store_format AS SELECT 99 AS version")
    urls = {
        postgres.url("absent").replace("@", ":hunter2@"): 'database "absent" does not exist',
        "postgresql://user:hunter2%zz@127.0.0.1/db": "not a valid URL",
        "mysql://user:hunter2@127.0.0.1/db": "postgresql://",
        newer: "format 99",
    }
    for url, cause in urls.items():
        done = farm.cli("server", "--listen", "127.0.0.1:0", "--http", "off", "--store", url, check=False)
        assert done.returncode == 1 and cause in done.stderr.splitlines()[-1] and "hunter2" not in done.stderr


def test_a_second_migration_drops_tokens_revoked_since_the_first(farm, store):
    folder = farm.folder / "server"
    new_token(farm, "gone", "client")
    new_token(farm, "native", "client", store=store)
    farm.cli("migrate", "--data-dir", folder, "--store", store)
    farm.cli("token", "revoke", "gone", "--data-dir", folder)
    farm.cli("migrate", "--data-dir", folder, "--store", store)
    assert [token["name"] for token in farm.json("token", "list", "--store", store)] == ["native"]
    new_token(farm, "native", "operator")
    assert "token named 'native'" in farm.cli("migrate", "--data-dir", folder, "--store", store, check=False).stderr


def test_migration_moves_everything_and_can_be_run_again(farm, flags, postgres, store):
    old = farm.start_server(name="old")
    with Wire(old.address, "") as wire:
        action, bot = wire.action(), wire.bot()
        (_a, finished), (_b, running) = wire.start(action), wire.start()
        bot.run(stdout_digest=wire.upload(b"output"))
        lease = bot.take()
        wire.SetHold(bot=bot.id, hold="DRAIN")
        wire.PushBlob(uris=["urn:action"], blob_digest=action)
        build_id = events.Stream(wire).end(events.printed("hello"), events.finished())
        many = wire.SubmitJobs(jobs=[{"action_digest": wire.action(do_not_cache=True), "tags": ["many"]}] * 5000).ids
    migrate = ["migrate", "--data-dir", old.data_dir, *flags]
    assert "in use" in farm.cli(*migrate, check=False).stderr
    old.kill()

    def has_begun():
        with contextlib.suppress(Exception):
            return postgres.execute(store, "SELECT 1 FROM leadership WHERE address != ''")

    with subprocess.Popen([*MATCHYARD, *map(str, migrate)], env=farm.env) as interrupted:
        wait_until(has_begun, "the migration to begin")
        interrupted.kill()
    for _ in range(2):
        assert re.match("Moved 5,002 jobs, 1 cached result, 0 tokens and 5 blobs", farm.cli(*migrate).stdout)

    new = farm.start_server(*flags, name="new")
    with Wire(new.address, "") as bot.wire:
        wire = bot.wire
        assert wire.GetActionResult(action_digest=action, inline_stdout=True).stdout_raw == b"output"
        assert wire.FetchBlob(uris=["urn:action"]).blob_digest == action
        assert wire.GetConsole(build={"id": build_id}).text == "hello"
        assert response(wire.WaitExecution(name=finished)).status.code == 0
        assert bot.update([completed(lease, exit_code=4)]) == []
        assert wire.job(running).exit_code == 4
        [newest] = wire.ListJobs(filter={"tags": ["many"]}, page_size=1).jobs
        assert (newest.id, newest.state) == (many[-1], jobs_pb2.PENDING)
        assert [event.kind for event in wire.GetHistory(bot=bot.id).events] == ["registered", "drained"]
        assert wire.job(wire.start()[1]).id == many[-1] + 1
    assert "server is running" in farm.cli(*migrate, check=False).stderr
    new.stop()
    assert "already has jobs" in farm.cli(*migrate, check=False).stderr


def test_what_one_replica_downloaded_another_serves_once_it_and_the_origin_are_gone(farm, flags):
    files = {f"/{size}": os.urandom(size) for size in (0, 9, 3_000_000)}
    with Origin(files) as origin:
        leader, follower = (farm.start_server(*flags, "--fetch-from", origin.host, name=name) for name in "ab")
        with Wire(follower.address, "") as wire:
            for path, data in files.items():
                assert got(fetch(wire, origin.url + path, checksum=sri(data, "sha384")), data)
    follower.kill()
    with Wire(leader.address, "") as wire:
        for path, data in files.items():
            reply = fetch(wire, origin.url + path, checksum=sri(data, "sha384"))
            assert got(reply, data) and wire.BatchReadBlobs(digests=[reply.blob_digest]).responses[0].data == data
        assert got(fetch(wire, origin.url + path, checksum=sri(data)), data)


def test_a_replica_that_cannot_reach_the_scheduler_says_so_and_fails_its_health_check(farm, flags):
    nowhere = f"127.0.0.1:{free_port()}"
    leader = farm.start_server(*flags, "--advertise", nowhere, name="leader")
    follower = farm.start_server(*flags, name="follower")
    wait_until(lambda: not follower.is_serving(), "the follower to fail its health check")
    complaint = f"cannot be reached at {nowhere}: check its --peer-listen and --advertise"
    assert complaint in follower.log
    assert complaint in farm.cli("--remote", follower.address, "job", "list", check=False).stderr
    assert leader.stop() == 0
    wait_until(follower.is_serving, "the follower to take over")
