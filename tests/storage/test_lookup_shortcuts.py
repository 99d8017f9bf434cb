"""What spares FindMissingBlobs its queries and its parsing must never change its answer."""

import asyncio
import itertools

import pytest

from matchyard.common.errors import BadRequest
from matchyard.protos.unparsed_pb2 import UnparsedFindMissingBlobsRequest
from matchyard.scheduler.services.reapi import asked_digests
from matchyard.storage.digests import BLAKE3, EMPTY, SHA256, Digest
from matchyard.storage.server.catalog import known_absent, known_present, unrecorded_uses
from matchyard.storage.server.catalog.disk_tables import DiskTables
from matchyard.storage.server.catalog.interface import PAGE_ENTRIES_MAX
from tests.storage.wiring import MIB, eventually, noise, serve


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


def request(messages):
    return UnparsedFindMissingBlobsRequest(blob_digests=messages)


def serialized(asked):
    return [digest.to_proto().SerializeToString() for digest in asked]


async def test_found_digests_keep_their_function_and_their_checks(cas, monkeypatch):
    monkeypatch.setattr(asked_digests, "REMEMBERED_MAX", 2)
    await cas.put_batch(b"1", b"2", b"4")
    found, asked = asked_digests.FoundDigests(cas.storage), digests(1, 2, 1, 3, 4)
    sent = serialized(asked)
    padded = [each + b"\x7a\x40" + bytes(64) for each in serialized(digests(1, 5))]
    for _ in range(3):
        assert await found.missing(request(sent[:2]), SHA256) == []
        assert await found.missing(request([*padded, *sent, b"", *serialized([EMPTY[SHA256]])]), SHA256) == digests(
            5, 3
        )
        assert await found.missing(request(sent[:2]), BLAKE3) == [
            digest._replace(function=BLAKE3) for digest in asked[:2]
        ]
        for wrong in (Digest("xyz", 1).to_proto().SerializeToString(), b"\xff"):
            with pytest.raises(BadRequest):
                await found.missing(request([*sent, wrong]), SHA256)


@pytest.mark.parametrize(("number", "looked_up_again"), [(30, []), (640, [620])])
async def test_a_large_request_is_remembered_whole_only_once_it_is_repeated(
    embedded, monkeypatch, number, looked_up_again
):
    asked = await embedded.put_batch(*(b"%d" % each for each in range(number)))
    sizes, missing = [], embedded.storage.missing
    monkeypatch.setattr(embedded.storage, "missing", lambda some: sizes.append(len(some)) or missing(some))
    for _ in range(3):
        assert await embedded.missing(*asked) == []
    monkeypatch.setattr(asked_digests, "REMEMBERED_MAX", number - 1)
    assert await embedded.missing(*asked) == []
    assert sizes == [number, *looked_up_again, number]


async def test_a_large_request_whose_sample_keeps_moving_is_answered_rightly_and_soon_remembered(embedded, monkeypatch):
    shared = await embedded.put_batch(*(b"shared %d" % each for each in range(640)))
    sizes, missing = [], embedded.storage.missing
    monkeypatch.setattr(embedded.storage, "missing", lambda some: sizes.append(len(some)) or missing(some))
    for count in range(1, 35):
        own = digests(*range(count))
        assert await embedded.missing(*own, *shared) == own
    assert sizes[-1] == len(own)


async def test_each_repeated_lookup_counts_as_a_use_and_an_evicted_blob_is_missing_again(start, where):
    cas = await start(max_bytes=MIB, **where)
    wanted, dropped = await cas.put_batch(noise(100_000), noise(100_001))
    assert await cas.missing(wanted, dropped) == []
    for size in range(100_002, 100_030):
        await cas.put_batch(noise(size))
        assert await cas.missing(wanted) == []
    assert await cas.missing(wanted, dropped) == [dropped]


@pytest.mark.parametrize("was_found_before", [False, True])
async def test_a_blob_that_goes_during_a_lookup_is_not_remembered(embedded, monkeypatch, was_found_before):
    [blob], storage = await embedded.put_batch(b"1"), embedded.storage
    found, missing = asked_digests.FoundDigests(storage), storage.missing
    if was_found_before:
        assert await found.missing(request(serialized([blob])), SHA256) == []

    async def slow_lookup(some):
        answer = await missing(some)
        monkeypatch.undo()
        [page] = [page async for page in storage.blobs_by_use()]
        assert await storage._catalog.evict(page) == 1
        assert await found.missing(request(serialized(digests(2))), SHA256) == digests(2)
        return answer

    monkeypatch.setattr(storage, "missing", slow_lookup)
    # The real lookup holds a blob that it is asked about, so that one can go only after the answer.
    asked = serialized([blob, EMPTY[SHA256]])  # The empty one is never remembered, so there is a lookup.
    assert await found.missing(request(asked), SHA256) == ([blob] if was_found_before else [])
    assert await found.missing(request(serialized([blob])), SHA256) == [blob]


async def test_a_lookup_of_known_blobs_keeps_none_of_the_objects_that_it_was_given(embedded):
    await embedded.put_batch(b"1", b"2")
    asked = digests(1, 2, 3)
    assert await embedded.storage.missing(asked) == digests(3)
    used = embedded.storage._catalog.uses.latest()
    assert set(used) == set(asked[:2])
    assert set(map(id, used)).isdisjoint(map(id, asked))


async def test_a_blob_that_only_a_query_finds_counts_as_used(embedded):
    [blob], catalog = await embedded.put_batch(b"1"), embedded.storage._catalog
    oldest = await catalog.oldest(None)
    catalog._known.discard(blob)
    assert await catalog.missing([blob]) == []
    assert (len(oldest), await catalog.evict(oldest)) == (1, 0)


async def test_a_known_blob_is_not_evicted_while_the_others_of_its_lookup_are_queried(embedded, monkeypatch):
    (known, queried, _), catalog = await embedded.put_batch(b"1", b"2", b"3"), embedded.storage._catalog
    oldest, find = await catalog.oldest(None), catalog._find
    catalog._known.discard(queried)

    async def slow_find(some):
        await catalog.evict(oldest)
        return await find(some)

    monkeypatch.setattr(catalog, "_find", slow_find)
    assert await catalog.missing([known, queried]) == []
    assert {entry.digest for entry in await catalog.oldest(None)} == {known, queried}


def test_known_blobs_outlast_one_generation_unless_they_are_discarded(monkeypatch):
    monkeypatch.setattr(known_present, "_GENERATION_MAX", 2)
    known = known_present.KnownPresent()
    known.update(digests(1, 2, 3))
    known.update(digests(3, 4))
    assert known.split(digests(5, 4, 1, 3, 1)) == (digests(4, 1, 3, 1), digests(5))
    known.discard(*digests(3))
    assert known.split(digests(1, 3)) == (digests(1), digests(3))
    known.update(digests(5, 6))
    assert known.split(digests(1, 4, 6)) == (digests(4, 6), digests(1))


async def test_reading_a_blob_that_was_never_stored_makes_nothing_be_forgotten(embedded):
    storage = embedded.storage
    await eventually(lambda: storage._catalog._absent.covers(digests(1)))
    assert await storage.read_many(digests(1)) == {}
    assert storage.removals == 0


def test_waiting_uses_keep_the_latest_time_however_they_are_merged(monkeypatch):
    monkeypatch.setattr(unrecorded_uses, "now", itertools.count(1).__next__)
    monkeypatch.setattr(unrecorded_uses, "_UNMERGED_MAX", 3)
    uses, (one, two, three) = unrecorded_uses.UnrecordedUses(), digests(1, 2, 3)
    uses.note(changed_later := [one, two], keep_seconds=1)
    changed_later.append(three)
    uses.note([two])
    taken = uses.take([one, two, three])
    assert taken == ({one: 1, two: 2}, {one: 1_000_001, two: 1_000_001})
    assert not uses.latest()
    uses.note([one, three, one, three])
    assert not uses._unmerged
    uses.note([three])
    uses.put_back(*taken)
    assert uses.latest() == {one: 3, two: 2, three: 4}


@pytest.mark.parametrize("number", [3, 40])
async def test_a_commit_of_new_and_stored_blobs_counts_each_once_across_restarts(tmp_path, number):
    blobs = [b"%d" % each for each in range(number + 1)]
    stored = {Digest.of(blob): blob for blob in blobs}
    for some in (blobs[:1], blobs[-2::-1], blobs[-1:]):
        async with serve(tmp_path) as cas:
            await cas.put_batch(*some)
            before = cas.storage.usage()
    async with serve(tmp_path) as cas:
        assert cas.storage.usage() == before
        assert (before.blobs, before.bytes) == (len(blobs), sum(map(len, blobs)))
        assert await cas.storage.read_many(stored) == stored
        assert sorted([entry.digest async for page in cas.storage.blobs_by_use() for entry in page]) == sorted(stored)
