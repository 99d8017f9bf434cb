"""Servers that share a bucket and its catalog."""

import asyncio
import socket
import sys

import obstore
import pytest
from obstore.store import S3Store

from matchyard.common.errors import SetupError, Unavailable
from matchyard.common.sql import postgres_deadlines
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import BLAKE3, SHA256, Digest, MissingBlobs
from matchyard.storage.server import Copied, copy_blobs
from matchyard.storage.server.blobs import bucket
from matchyard.storage.server.catalog import bucket_postgres
from tests.harness import free_port
from tests.storage.wiring import KIB, MIB, action_on, churn, directory, eventually, noise, refused, serve, spoil


@pytest.fixture
def shared(aws, postgres, monkeypatch):
    for patience in ("_RETRY_SECONDS", "_BRIEF_RETRY_SECONDS"):
        monkeypatch.setattr(bucket, patience, 0.5)
    return {"remote": aws.new_bucket(), "ledger": postgres.new_database()}


@pytest.fixture
def objects(shared):
    return S3Store.from_url(shared["remote"], client_options={"allow_http": True})


def listed(objects):
    return {meta["path"]: meta["size"] for meta in obstore.list(objects, "blobs").collect()}


@pytest.fixture
async def pair(start, shared):
    """The one that evicts, and another."""
    return await start("a", max_bytes=4 * MIB, **shared), await start("b", max_bytes=4 * MIB, evicting=False, **shared)


async def test_what_one_replica_stores_another_serves(start, shared):
    writer, reader = await asyncio.gather(start("a", **shared), start("b", evicting=False, **shared))
    for size in (5, 200 * KIB, 17 * MIB):
        data = noise(size)
        digest = await writer.put(data, BLAKE3)
        assert await reader.read(digest, 3, size - 4) == data[3:-1]
        assert await reader.read(digest, size) == b""
        assert await reader.read(digest) == data


async def test_uploads_of_one_blob_at_once_leave_one_object(pair, objects):
    blobs = [noise(100, number) for number in range(30)]
    await asyncio.gather(*(replica.put_batch(*order) for replica in pair for order in (blobs, blobs[::-1])))
    await eventually(lambda: len(listed(objects)) == 30)
    assert [replica.storage.usage().bytes for replica in pair] == [3000, 3000]


async def test_pins_outputs_and_uses_hold_across_replicas(pair, objects):
    leader, other = pair
    pinned, output, used, unused = [await other.put(noise(200 * KIB, number)) for number in range(4)]
    await leader.storage.pin_inputs(await action_on(leader.storage, await other.put(directory([("f", pinned)]))))
    await other.storage.missing_outputs(re_pb.ActionResult(stdout_digest=output.to_proto()), SHA256)
    await churn(other, 3 * MIB)
    await other.read(used)
    await churn(other, 2 * MIB, seed=1)
    await eventually(lambda: sum(listed(objects).values()) <= 4 * MIB)
    for replica in pair:
        assert await replica.missing(pinned, output, used, unused) == [unused]
        with refused("NOT_FOUND"):
            await replica.read(unused)


async def test_a_use_saves_a_blob_that_was_already_chosen(pair):
    leader, other = pair
    saved, lost = await other.put_batch(b"saved", b"lost")
    chosen = await leader.storage._catalog.oldest(None)
    await other.missing(saved)
    assert await leader.storage._catalog.evict(chosen) == 1
    assert await other.missing(saved, lost) == [lost]


async def test_a_deposed_replica_cannot_evict_and_its_pins_are_checked_again(pair):
    old, new = pair
    first = await old.put(noise(MIB))
    opened = await action_on(old.storage, await old.put(directory([("f", first)])))
    await old.storage.pin_inputs(opened)
    await eventually(old.storage._catalog.refresh)
    new.storage.start_evicting()
    await churn(new, 5 * MIB)
    before = new.storage.usage().blobs
    with pytest.raises(Unavailable, match="taken over"):
        await old.storage._catalog.evict(await old.storage._catalog.oldest(None))
    assert old.storage.usage().blobs == before
    old.storage.stop_evicting()
    with pytest.raises(MissingBlobs) as caught:
        await old.storage.pin_inputs(opened)
    assert first in caught.value.digests


@pytest.mark.parametrize("size", [500, MIB])
@pytest.mark.parametrize("harm", ["deleted", "cut", "emptied", "changed"])
async def test_a_damaged_object_is_dropped(pair, objects, size, harm):
    writer, reader = pair
    read, checked = await writer.put(noise(size)), await writer.put(noise(size, 1))
    for path in listed(objects):
        if harm == "deleted":
            obstore.delete(objects, path)
        else:
            obstore.put(objects, path, bytes({"cut": 9, "emptied": 0, "changed": size}[harm]))
    with refused("NOT_FOUND"):
        await reader.read(read)
    assert await writer.storage.check([checked]) == [checked]
    assert await writer.missing(read, checked) == [read, checked]
    assert await reader.read(await writer.put(noise(size))) == noise(size)


async def test_a_damaged_cache_is_filled_again_from_the_bucket(tmp_path, shared):
    async with serve(tmp_path, **shared) as cas:
        digests = [await cas.put(noise(size)) for size in (500, MIB)]
    for digest in digests:
        spoil(tmp_path, noise(digest.size))
    async with serve(tmp_path, **shared) as cas:
        assert await cas.storage.check(digests) == []
        assert [await cas.read(digest) for digest in digests] == [noise(500), noise(MIB)]


async def test_a_bucket_that_is_out_of_sight_does_not_empty_the_catalog(pair, objects):
    digest = await pair[0].put(b"still there")
    obstore.delete(objects, [meta["path"] for meta in obstore.list(objects).collect()])
    with refused("UNAVAILABLE"):
        await pair[1].read(digest)
    assert await pair[1].missing(digest) == []


async def test_calls_are_unavailable_while_postgresql_is_away(pair, postgres):
    cas, digest = pair[0], await pair[0].put(b"before")
    with postgres.stopped():
        for call in (
            cas.missing(digest),
            cas.read(digest),
            cas.put(b"new"),
            cas.put_batch(b"new"),
            cas.put(noise(MIB)),
        ):
            with refused("UNAVAILABLE", "PostgreSQL"):
                await call
    assert await pair[1].read(digest) == b"before"
    postgres.restart()
    await churn(pair[1], 5 * MIB)
    await eventually(lambda: cas.storage.usage().evicted)


async def test_a_statement_that_gets_no_answer_is_given_up(pair, shared, monkeypatch):
    import psycopg

    digest = await pair[0].put(b"locked away")
    monkeypatch.setattr(postgres_deadlines, "LONGER_LIMIT_LASTS_SECONDS", -1)
    with psycopg.connect(shared["ledger"]) as blocker, monkeypatch.context() as patch:
        patch.setattr(postgres_deadlines, "WORKING_SECONDS", 0.3)
        blocker.execute("LOCK TABLE blob_ledger")
        with refused("UNAVAILABLE"):
            await pair[0].missing(digest)
    assert await pair[0].missing(digest) == []


async def test_calls_are_unavailable_while_s3_is_away(pair, aws):
    writer, reader = pair
    cached, uncached = await writer.put(noise(MIB)), await writer.put(b"small")
    await reader.read(cached)
    with aws.stopped():
        for call in (reader.read(uncached), reader.put_batch(b"new"), reader.put(noise(MIB, 1))):
            with refused("UNAVAILABLE", "S3"):
                await call
        assert await reader.read(cached) == noise(MIB)
    assert await reader.missing(uncached, Digest.of(b"new")) == [Digest.of(b"new")]
    assert await reader.read(uncached) == b"small"
    assert await writer.read(await reader.put(noise(MIB, 1))) == noise(MIB, 1)


async def test_mistakes_in_the_set_up_are_named(start, shared, aws, postgres, objects, monkeypatch):
    await (await start(**shared)).put(b"something")

    async def fails(kind, text, **changes):
        with pytest.raises(kind, match=text) as caught:
            await start("other", **shared | changes)
        assert "hunter2" not in str(caught.value)

    await fails(SetupError, "s3://BUCKET", remote="s3://user:hunter2@bucket")
    await fails(SetupError, "blobs are not in", remote=aws.new_bucket())
    await fails(SetupError, "not a valid URL", ledger="postgresql://u:hunter2@127.0.0.1/db?nonsense")
    await fails(Unavailable, "PostgreSQL", ledger=f"postgresql://u:hunter2@127.0.0.1:{free_port()}/db")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
        await fails(SetupError, "access is denied")
    with monkeypatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        await fails(Unavailable, "cannot reach")
    for package, module, extra in (("obstore", bucket, "s3"), ("psycopg", bucket_postgres, "postgres")):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, package, None)
            patch.delitem(sys.modules, module.__name__)
            await fails(SetupError, rf"pip install .\.\[{extra}\]")
    obstore.put(objects, "format", b"2\n")
    await fails(SetupError, "s3://.* has format 2")
    postgres.execute(shared["ledger"], "UPDATE blob_state SET version = 2")
    await fails(SetupError, "PostgreSQL has format 2")


async def test_copying_goes_on_after_an_interruption(tmp_path, start, where):
    blobs = [noise(size, number) for size in (300, 500 * KIB, 9 * MIB) for number in range(3)]
    async with serve(tmp_path / "source", fsync=True) as source:
        digests = [await source.put(data, BLAKE3 if n % 2 else SHA256) for n, data in enumerate(blobs)]
    for data in blobs[2::3]:
        spoil(tmp_path / "source", data)
    source, target = await start("source", evicting=False), await start("target", evicting=False, **where)

    def interrupt(done, total):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        await copy_blobs(source.storage, target.storage, interrupt)
    shown = []
    counts = await copy_blobs(source.storage, target.storage, lambda *numbers: shown.append(numbers))
    assert (counts, shown[-1]) == (Copied(copied=2, already_there=4, damaged=1), (7, 7))
    assert [await target.read(d) for n, d in enumerate(digests) if n % 3 < 2] == [
        b for n, b in enumerate(blobs) if n % 3 < 2
    ]
    assert await copy_blobs(source.storage, target.storage) == Copied(already_there=6)
