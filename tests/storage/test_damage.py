"""The embedded store after things went wrong on its disk."""

import contextlib
import os
import sqlite3

import pytest

from matchyard.common.errors import SetupError
from matchyard.protos import reports_pb2
from matchyard.storage.digests import Digest, MissingBlobs
from matchyard.storage.server.catalog import disk as disk_catalog
from tests.storage.wiring import MIB, action_on, directory, eventually, noise, refused, serve, spoil


def file_of(folder, digest):
    return next(folder.rglob(f"*{digest.hash}*"))


def query(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "index.sqlite")) as db:
        return db.execute(statement).fetchall()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("size", [500, MIB])
async def test_a_reported_blob_is_checked_dropped_and_replaced(tmp_path, size):
    async with serve(tmp_path, fsync=True) as cas:
        bad, good = await cas.put(noise(size)), await cas.put(noise(size, 1))
    spoil(tmp_path, noise(size))
    async with serve(tmp_path) as cas:
        opened = await action_on(cas.storage, await cas.put(directory([("f", bad)])))
        await cas.storage.pin_inputs(opened)
        assert await cas.read(bad) != noise(size), "ordinary reads do not hash"
        absent = Digest.of(noise(size, 2))
        reply = await cas.CheckBlobs(reports_pb2.CheckBlobsRequest(digests=[d.to_proto() for d in (bad, good, absent)]))
        assert list(reply.missing) == [bad.to_proto(), absent.to_proto()]
        assert await cas.missing(bad, good) == [bad]
        with pytest.raises(MissingBlobs):
            await cas.storage.pin_inputs(opened)
        assert await cas.read(await cas.put(noise(size))) == noise(size)


@pytest.mark.parametrize("first_use", ["lookup", "read", "batch read", "write"])
async def test_a_file_that_a_power_cut_may_have_torn_is_hashed_before_its_first_use(tmp_path, first_use):
    async with serve(tmp_path) as cas:
        torn, whole = await cas.put(noise(MIB)), await cas.put(noise(MIB, 1))
    async with serve(tmp_path):
        pass  # The doubt outlasts a run that did not use the blob.
    file_of(tmp_path, torn).write_bytes(bytes(MIB))
    async with serve(tmp_path) as cas:
        if first_use == "lookup":
            assert await cas.missing(torn, whole) == [torn]
        elif first_use == "read":
            with refused("NOT_FOUND"):
                await cas.read(torn)
        elif first_use == "batch read":
            assert [reply.status.code for reply in await cas.read_batch(torn, whole)] == [5, 0]
        assert await cas.read(await cas.put(noise(MIB))) == noise(MIB)
        assert await cas.read(whole) == noise(MIB, 1)


async def test_a_file_is_no_longer_doubted_once_it_is_synced(tmp_path, monkeypatch):
    async with serve(tmp_path) as cas:
        await cas.put(noise(MIB))
        assert query(tmp_path, "SELECT * FROM unsynced")
        monkeypatch.setattr(disk_catalog, "_SYNC_AFTER_SECONDS", 0)
        await eventually(lambda: not query(tmp_path, "SELECT * FROM unsynced"))


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 1000)], ids=["deleted", "cut"])
async def test_a_cut_or_deleted_file_is_reported_missing(tmp_path, harm):
    async with serve(tmp_path, fsync=True) as cas:
        now, later = await cas.put(noise(MIB)), await cas.put(noise(MIB, 1))
        harm(file_of(tmp_path, now))
        harm(file_of(tmp_path, later))
        with refused("NOT_FOUND"):
            await cas.read(now)
        assert await cas.missing(now) == [now]
    async with serve(tmp_path) as cas:
        assert await cas.missing(later) == [later]
        assert cas.storage.usage().bytes == 0


@pytest.mark.parametrize("part", ["action", "directory"])
async def test_no_action_is_built_on_a_damaged_message(tmp_path, part):
    async with serve(tmp_path) as cas:
        tree = directory([("x" * 100, Digest.of(b""))])
        opened = await action_on(cas.storage, await cas.put(tree))
    data = opened.action_bytes if part == "action" else tree
    spoil(tmp_path, data)
    async with serve(tmp_path) as cas:
        with pytest.raises(MissingBlobs):
            await cas.storage.pin_inputs(await cas.storage.open_action(opened.digest))
        assert await cas.missing(Digest.of(data)) == [Digest.of(data)]


async def test_what_a_crash_left_is_cleared_away(tmp_path):
    data = next(data for n in range(10**4) if Digest.of(data := b"%200000d" % n).hash.startswith("ff"))
    async with serve(tmp_path) as cas:
        kept = file_of(tmp_path, await cas.put(data))
    leftovers = [tmp_path / "incoming/half", kept.with_name(f"sha256-{'f' * 64}-200000")]
    for path in leftovers:
        path.write_bytes(bytes(200_000))
    async with serve(tmp_path) as cas:
        await eventually(lambda: not any(path.exists() for path in leftovers))
        assert await cas.read(Digest.of(data)) == data


@pytest.mark.parametrize("fault", ["upgrade Matchyard", "damaged"])
async def test_a_newer_or_broken_store_is_refused_untouched(tmp_path, fault):
    async with serve(tmp_path) as cas:
        await cas.put(noise(MIB))
    (tmp_path / "incoming/half").write_text("half")
    if fault == "damaged":
        (tmp_path / "index.sqlite").write_bytes(noise(20_000))
    else:
        query(tmp_path, "PRAGMA user_version = 2")
    before = snapshot(tmp_path)
    with pytest.raises(SetupError, match=fault):
        async with serve(tmp_path):
            pass
    assert snapshot(tmp_path) == before
