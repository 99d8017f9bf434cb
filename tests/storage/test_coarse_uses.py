"""A bucket's catalog writes few uses down, and eviction keeps its promises all the same."""

import asyncio

import pytest

from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import SHA256, Digest
from matchyard.storage.server.stores import s3
from tests.storage.wiring import KIB, MIB, action_on, churn, directory, eventually, noise


@pytest.fixture
def replicas(start, aws, postgres, monkeypatch):
    """Starts a small store's evicting server and another one, each with the grain of a large store."""
    shared = {"remote": aws.new_bucket(), "ledger": postgres.new_database(), "max_bytes": MIB}

    async def start_both(leaders_grain, others_grain):
        monkeypatch.setattr(s3, "grain_seconds", lambda _: leaders_grain)
        leader = await start("a", **shared)
        monkeypatch.setattr(s3, "grain_seconds", lambda _: others_grain)
        return leader, await start("b", evicting=False, **shared)

    start_both.execute = lambda statement: postgres.execute(shared["ledger"], statement)
    start_both.url = shared["ledger"]
    return start_both


def output(digest):
    return re_pb.ActionResult(stdout_digest=digest.to_proto())


async def test_repeated_uses_write_no_row_and_then_ask_nothing(replicas):
    import psycopg

    leader, other = await replicas(30, 30)
    digest = await leader.put(b"popular")
    await leader.storage.missing_outputs(output(digest), SHA256)
    versions = replicas.execute("SELECT xmin::text, xmax::text FROM blob_ledger")

    async def use():
        for replica in (leader, other):
            assert await replica.missing(digest) == await replica.storage.missing_outputs(output(digest), SHA256) == []
            assert await replica.read(await replica.put(b"popular")) == b"popular"

    await use()
    assert replicas.execute("SELECT xmin::text, xmax::text FROM blob_ledger") == versions
    with psycopg.connect(replicas.url) as blocker:
        blocker.execute("LOCK TABLE blob_ledger")
        await asyncio.wait_for(use(), 10)


async def test_memory_vouches_for_an_output_only_once_its_row_says_to_keep_it(replicas):
    leader, other = await replicas(30, 30)
    result = output(await leader.put(b"output"))
    assert not leader.storage.has_outputs_at_hand(result, SHA256)
    assert await leader.storage.missing_outputs(result, SHA256) == []
    assert leader.storage.has_outputs_at_hand(result, SHA256)
    assert not other.storage.has_outputs_at_hand(result, SHA256)


async def test_a_blob_that_another_replica_vouches_for_from_memory_is_not_evicted(replicas):
    leader, other = await replicas(0, 30)
    vouched, unused = await leader.put_batch(b"vouched", b"unused")
    assert await other.missing(vouched) == []
    assert await leader.missing(vouched) == [], "a finer grain does not shorten the other's promise"
    catalog = leader.storage._catalog
    assert await catalog.evict(await catalog.oldest(None)) == 1
    await churn(leader, 2 * MIB)
    assert await leader.missing(vouched, unused) == [unused]
    assert await other.read(vouched) == b"vouched"


async def test_a_blob_pinned_from_memory_is_safe_from_an_eviction_that_was_delayed(replicas):
    leader, _ = await replicas(1, 1)
    opened = await action_on(leader.storage, await leader.put(directory([("f", await leader.put(b"input"))])))
    chosen = await leader.storage._catalog.oldest(None)
    await leader.storage.pin_inputs(opened)
    await asyncio.sleep(2.1)
    assert await leader.storage._catalog.evict(chosen) == 0


async def test_blobs_in_steady_use_and_outputs_outlast_the_rest(replicas):
    leader, other = await replicas(1, 1)
    used, kept, unused = [await other.put(noise(200 * KIB, number)) for number in range(3)]
    assert await other.storage.missing_outputs(output(kept), SHA256) == []

    async def is_within_the_limit():
        assert await other.missing(used) == []
        return leader.storage.usage().evicted and leader.storage.usage().bytes <= MIB

    await churn(leader, 2 * MIB)
    await eventually(is_within_the_limit)
    assert await leader.missing(used, kept, unused) == [unused]


async def test_a_use_dated_by_a_wrong_clock_protects_nothing(replicas):
    leader, _ = await replicas(0, 0)
    corrected, evicted = await leader.put_batch(b"corrected", b"evicted")
    replicas.execute("UPDATE blob_ledger SET used = used + 30 * 86400 * 1000000::bigint")
    await leader.missing(corrected)
    entries = await leader.storage._catalog.oldest(None)
    assert [entry.digest for entry in entries] == [corrected, evicted]
    assert await leader.storage._catalog.evict(entries) == 2


async def test_every_replica_forgets_a_damaged_blob(replicas):
    leader, other = await replicas(30, 30)
    digest = await leader.put(b"doomed")
    replicas.execute("UPDATE blob_ledger SET serial = 1")
    assert await other.storage.check([digest]) == [digest]
    await eventually(lambda: leader.missing(digest), 10)
    assert await other.read(await leader.put(b"doomed")) == b"doomed"


async def test_a_catalog_in_sqlite_spares_blobs_in_use_too(start, aws, monkeypatch):
    monkeypatch.setattr(s3, "grain_seconds", lambda _: 30)
    cas = await start(remote=aws.new_bucket())
    await cas.put(b"new")
    assert await cas.storage.missing_outputs(output(Digest.of(b"new")), SHA256) == []
    [entry] = await cas.storage._catalog.oldest(None)
    assert entry.kept and await cas.storage._catalog.evict([entry]) == 0
