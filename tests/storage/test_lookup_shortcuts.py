"""What spares FindMissingBlobs its queries and its parsing must never change its answer."""

import asyncio
import operator

import pytest

from matchyard.common.errors import BadRequest
from matchyard.scheduler.services.reapi import asked_digests
from matchyard.storage.digests import BLAKE3, EMPTY, SHA256, Digest
from matchyard.storage.server.catalog import known_absent
from matchyard.storage.server.catalog.disk_tables import DiskTables
from matchyard.storage.server.catalog.interface import PAGE_ENTRIES_MAX
from tests.storage.wiring import MIB, noise, serve


def digests(*numbers):
    return [Digest.of(b"%d" % number) for number in numbers]


async def test_after_a_restart_a_miss_needs_no_query_and_no_blob_is_hidden(tmp_path, monkeypatch):
    async with serve(tmp_path) as cas:
        stored = await cas.put_batch(*(b"%d" % number for number in range(PAGE_ENTRIES_MAX + 10)), noise(MIB))
    queries, present = [], DiskTables.present
    monkeypatch.setattr(DiskTables, "present", lambda self, asked: queries.extend(asked) or present(self, asked))
    async with serve(tmp_path) as cas, asyncio.timeout(60):
        for number in range(-1, -1_000_000, -1):
            assert await cas.missing(*digests(number)) == digests(number)
            if digests(number)[0] not in queries:
                break
        for digest in stored:
            assert await cas.storage.missing([digest]) == []


async def test_a_blob_that_is_added_while_a_new_filter_is_filled_is_not_hidden(monkeypatch):
    monkeypatch.setattr(known_absent, "_BYTES_MIN", 4096)
    table, (late, evicted, never) = set(digests(1)), digests(2, 3, 4)

    async def hashes_after(last):
        page = sorted(digest.hash for digest in table if digest.hash > last)
        if not page:
            absent.note_added([late])
        return page

    absent = known_absent.KnownAbsent(hashes_after)
    assert not absent.covers([never])
    await absent.refresh(1)
    absent.note_added([evicted] * 4096)
    assert [absent.covers([digest]) for digest in (*table, late, evicted, never)] == [False, False, False, True]
    await absent.refresh(1)
    assert [absent.covers([digest]) for digest in (*table, late, evicted, never)] == [False, False, True, True]


def test_remembered_digests_keep_their_function_and_their_checks(monkeypatch):
    monkeypatch.setattr(asked_digests, "REMEMBERED_MAX", 2)
    remembered, asked = asked_digests.RememberedDigests(), digests(1, 2, 1, 3)
    serialized = [digest.to_proto().SerializeToString() for digest in asked]
    padded = serialized[0] + b"\x7a\x40" + bytes(64)
    for _ in range(2):
        assert remembered.read(serialized[:2], SHA256) == asked[:2]
        assert remembered.read([padded, *serialized, b""], SHA256) == [asked[0], *asked, EMPTY[SHA256]]
        assert remembered.read(serialized, BLAKE3) == [digest._replace(function=BLAKE3) for digest in asked]
        for wrong in (Digest("xyz", 1).to_proto().SerializeToString(), b"\xff"):
            with pytest.raises(BadRequest):
                remembered.read([*serialized, wrong], SHA256)


@pytest.mark.parametrize(("number", "kept_at_first"), [(30, 30), (640, 20)])
def test_a_large_request_is_remembered_whole_only_once_it_is_repeated(number, kept_at_first):
    remembered, asked = asked_digests.RememberedDigests(), digests(*range(number))
    serialized = [digest.to_proto().SerializeToString() for digest in asked]
    first, second, third = (remembered.read(serialized, SHA256) for _ in range(3))
    assert first == second == third == asked
    assert sum(map(operator.is_, first, second)) == kept_at_first
    assert all(map(operator.is_, second, third))
