"""S3 hangs, asks for fewer requests, or refuses to delete in bulk."""

import asyncio
import itertools
import os
import time

import obstore
import pytest
from obstore.store import S3Store

from matchyard.client import Client, Command
from matchyard.client.blobs import Blobs
from matchyard.common.errors import Unavailable
from matchyard.storage.digests import SHA256, Digest
from matchyard.storage.server.blobs import bucket
from tests.clients.buildbox import buildbox_worker
from tests.harness import wait_until
from tests.server.wire import Wire
from tests.storage.s3_proxy import S3Proxy
from tests.storage.wiring import KIB, MIB, noise


@pytest.fixture
def proxy(aws, monkeypatch):
    with S3Proxy(aws) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.env["AWS_ENDPOINT_URL"])
        yield proxy


@pytest.mark.slow
def test_no_bot_loses_its_job_while_s3_hangs(farm, aws, proxy, released, tmp_path):
    farm.start_server("--blobs", aws.new_bucket(), "--bot-timeout", "4s", env=proxy.env)
    farm.start_bot("new")
    farm.start_bot("released", env=released)
    go, bots = tmp_path / "go", ["new", "released", "box"]
    with buildbox_worker(farm, "box", "--concurrent-jobs=2"), Client(farm.address) as client:

        def submit(bot, size):
            script = (
                f"PATH=/usr/bin:/bin; echo ran >>{tmp_path}/runs-{bot}-{size}; until [ -e {go} ]; do sleep 0.05; done; "
                f"echo {bot} {size}; head -c {size} /dev/urandom >out"
            )
            return client.jobs.submit(Command(["/bin/sh", "-c", script], outputs=["out"]), bots=bot)

        # A small output travels inside our bots' updates, and a large one is uploaded.
        jobs = {(bot, size): submit(bot, size) for bot in bots for size in (10, MIB)}
        wait_until(lambda: len(list(tmp_path.glob("runs-*"))) == len(jobs), "all jobs to start")
        with proxy.hanging():
            go.touch()
            time.sleep(10)
            assert {job.state for job in client.jobs.get_many(list(jobs.values()))} == {"RUNNING"}
        for (bot, size), job in jobs.items():
            ended = client.jobs.wait(job, 60)
            assert (ended.exit_code, len(ended.attempts)) == (0, 1)
            assert client.jobs.output(job)[0] == f"{bot} {size}\n".encode()
            assert (tmp_path / f"runs-{bot}-{size}").read_text() == "ran\n"


@pytest.mark.slow
def test_another_projects_bot_keeps_a_result_that_cannot_be_checked(farm, aws, postgres, tmp_path):
    """Its outputs are stored already, so it is only the server's check of them that hangs."""
    import psycopg

    store = postgres.new_database()
    flags = ["--blobs", aws.new_bucket(), "--store", store, "--max-storage", "1GiB", "--bot-timeout", "3s"]
    farm.start_server(*flags, env=aws.env)
    runs = tmp_path / "runs"
    command = Command(["/bin/sh", "-c", f"echo ran >>{runs}; echo done"])
    with buildbox_worker(farm, "box"), Client(farm.address) as client, psycopg.connect(store) as blocker:
        # A lookup that keeps its blobs, as a check of outputs does, waits for the lock. No other statement does.
        blocker.execute("""
            CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN new; END';
            CREATE TRIGGER hang BEFORE UPDATE ON blob_ledger FOR EACH ROW
                WHEN (new.kept_until IS NOT NULL) EXECUTE FUNCTION hang();
            SELECT pg_advisory_lock(1)""")
        blocker.commit()
        job = client.jobs.submit(command)
        wait_until(lambda: postgres.execute(store, "SELECT 1 FROM pg_locks WHERE NOT granted"), "the check to hang")
        time.sleep(7)
        blocker.execute("SELECT pg_advisory_unlock(1)")
        ended = client.jobs.wait(job, 60)
        assert (ended.exit_code, len(ended.attempts), runs.read_text()) == (0, 1, "ran\n")
        assert client.jobs.output(job)[0] == b"done\n"


def test_slow_down_is_met_with_growing_pauses(farm, aws, proxy):
    farm.start_server("--blobs", aws.new_bucket(), env=proxy.env)
    with Wire(farm.address, "") as wire:
        proxy.requests.clear()
        proxy.slow_until = time.monotonic() + 2.5
        digest = wire.upload(b"patience")  # This client tries only once.
    times = [at for at, method, _ in proxy.requests if method == "PUT"]
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert times[-1] >= proxy.slow_until and min(pauses) >= 0.09 and max(pauses) > 0.2
    with Client(farm.address) as client:
        assert Blobs(client.connection).read(Digest.from_proto(digest)) == b"patience"


@pytest.mark.parametrize("status", [403, 404, pytest.param(501, marks=pytest.mark.slow)])
def test_objects_are_deleted_one_by_one_where_bulk_delete_is_refused(farm, aws, proxy, status):
    place, proxy.bulk_delete_status = aws.new_bucket(), status
    server = farm.start_server("--blobs", place, "--max-storage", "1MiB", env=proxy.env)
    objects = S3Store.from_url(place, client_options={"allow_http": True})
    with Wire(farm.address, "") as wire:
        for _ in range(20):
            wire.upload(os.urandom(100 * KIB))
    wait_until(lambda: sum(meta["size"] for meta in obstore.list(objects, "blobs").collect()) <= MIB, "deletion", 20)
    wait_until(lambda: server.log.count("one by one") == 1, "the log to say so", 20)


async def test_every_call_ends_while_s3_hangs_however_many_are_queued(start, aws, proxy, monkeypatch):
    monkeypatch.setattr(bucket, "_REQUESTS_MAX", 2)
    storage = (await start(remote=aws.new_bucket())).storage
    stored = await storage.write(b"stored", SHA256)
    monkeypatch.setattr(bucket, "_TRY_SECONDS", 0.2)
    monkeypatch.setattr(bucket, "_RETRY_SECONDS", 0.2)
    with proxy.hanging():
        proxy.requests.clear()
        calls = [storage.write(noise(200 * KIB if number % 2 else 10, number), SHA256) for number in range(50)]
        errors = await asyncio.wait_for(asyncio.gather(storage.check([stored]), *calls, return_exceptions=True), 20)
    assert {type(error) for error in errors} == {Unavailable}
    assert len(proxy.requests) < 20
    assert await storage.check([stored, await storage.write(b"after", SHA256)]) == []
