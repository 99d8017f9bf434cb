"""What stays and what goes when the store is full."""

import asyncio
import random

import pytest

from matchyard.common.errors import Exhausted
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import SHA256, Digest, MissingBlobs
from matchyard.storage.server import storage as storage_module
from tests.storage.wiring import KIB, MIB, action_on, churn, directory, eventually, noise, refused, serve

STORE = 4 * MIB


@pytest.fixture
async def cas(start, where):
    return await start(max_bytes=STORE, **where)


async def action_with(cas, *blobs):
    files = [(f"f{number}", Digest.of(data)) for number, data in enumerate(blobs)]
    return await action_on(cas.storage, await cas.put(directory(files)))


async def finish_job(cas, data):
    digest = await cas.put(data)
    result = re_pb.ActionResult(output_files=[{"path": "out", "digest": digest.to_proto()}])
    assert await cas.storage.missing_outputs(result, SHA256) == []
    return digest


@pytest.mark.parametrize("size", [100 * KIB, 200 * KIB])
async def test_any_use_saves_the_oldest_blob(cas, size):
    found, read, batch_read, rewritten, unused = [await cas.put(noise(size, number)) for number in range(5)]
    await churn(cas, 2 * MIB)
    await cas.missing(found)
    await cas.read(read)
    await cas.read_batch(batch_read)
    await cas.put_batch(noise(size, 3))
    await churn(cas, 2 * MIB, seed=1)
    assert await cas.missing(found, read, batch_read, rewritten, unused) == [unused]
    usage = cas.storage.usage()
    assert STORE * 0.8 < usage.bytes <= STORE and usage.evicted


async def test_the_order_of_use_outlasts_a_restart_and_eviction_waits_to_be_started(tmp_path, where):
    async with serve(tmp_path, **where) as cas:
        first, second = await cas.put(noise(MIB)), await cas.put(noise(MIB, 1))
        await cas.read(first)
    async with serve(tmp_path, max_bytes=3 * MIB // 2, evicting=False, **where) as cas:
        await cas.put(b"more")
        assert cas.storage.usage().blobs == 3
        cas.storage.start_evicting()
        await eventually(lambda: cas.storage.usage().evicted)
        assert await cas.missing(first, second) == [second]


async def test_pinned_inputs_stay_until_released(cas):
    inputs = [await cas.put(noise(size)) for size in (10, MIB)]
    opened = await action_with(cas, noise(10), noise(MIB))
    pin = await cas.storage.pin_inputs(opened)
    await churn(cas, 2 * STORE)
    parts = [Digest.from_proto(digest) for digest in (opened.action.command_digest, opened.action.input_root_digest)]
    assert await cas.missing(*inputs, opened.digest, *parts) == []
    cas.storage.release(pin)
    await churn(cas, STORE + MIB, seed=1)
    # What is cached about the action and its tree must not hide that they have gone.
    with pytest.raises(MissingBlobs) as caught:
        await cas.storage.pin_inputs(opened)
    assert set(caught.value.digests) == {*inputs, opened.digest, *parts}


async def test_work_and_writes_are_refused_while_pins_fill_the_store(cas):
    await cas.put(noise(3 * MIB))
    opened = await action_with(cas, noise(3 * MIB))
    pin = await cas.storage.pin_inputs(opened)
    await cas.put(noise(800 * KIB))
    other = await action_with(cas, noise(800 * KIB))
    with pytest.raises(Exhausted, match="--max-storage"):
        await cas.storage.pin_inputs(other)
    cas.storage.release(await cas.storage.pin_inputs(opened))
    with refused("RESOURCE_EXHAUSTED", "--max-storage"):
        await cas.put(noise(2 * MIB))
    await cas.put_batch(noise(3 * MIB))
    cas.storage.release(pin)
    await cas.put(noise(2 * MIB))


async def test_a_write_that_cannot_fit_evicts_nothing(cas):
    await cas.put(noise(2 * MIB))
    await cas.storage.pin_inputs(await action_with(cas, noise(2 * MIB)))
    bystander, output = await cas.put(noise(MIB)), await finish_job(cas, noise(200 * KIB))
    with refused("RESOURCE_EXHAUSTED", "--max-storage"):
        await cas.put(noise(3 * MIB))
    assert await cas.missing(bystander, output) == []


async def test_outputs_outlast_churn_for_their_time(cas, monkeypatch):
    kept = await finish_job(cas, noise(MIB))
    monkeypatch.setattr(storage_module, "OUTPUTS_KEPT_SECONDS", 0.001)
    lapsed = await finish_job(cas, noise(500 * KIB))
    await churn(cas, 2 * STORE)
    assert await cas.missing(kept, lapsed) == [lapsed]


async def test_outputs_that_memory_vouches_for_are_kept_too(start):
    cas = await start(max_bytes=STORE)
    kept, other = await cas.put(noise(MIB)), await cas.put(noise(500 * KIB))
    assert cas.storage.has_outputs_at_hand(re_pb.ActionResult(stdout_digest=kept.to_proto()), SHA256)
    await churn(cas, 2 * STORE)
    assert await cas.missing(kept, other) == [other]
    for lacking in (
        re_pb.ActionResult(stdout_digest=kept.to_proto(), stderr_digest=other.to_proto()),
        re_pb.ActionResult(output_files=[{"path": "out", "digest": other.to_proto()}]),
        re_pb.ActionResult(output_directories=[{"path": "out", "tree_digest": kept.to_proto()}]),
    ):
        assert not cas.storage.has_outputs_at_hand(lacking, SHA256)


async def test_outputs_that_overfill_the_store_give_way_oldest_first(cas):
    outputs = [await finish_job(cas, noise(200 * KIB, number)) for number in range(40)]
    await churn(cas, STORE)
    gone = await cas.missing(*outputs)
    assert 28 <= len(gone) <= 32 and gone == outputs[: len(gone)]


async def test_old_outputs_make_way_for_an_action_that_needs_most_of_the_store(cas):
    for number in range(20):
        await finish_job(cas, noise(200 * KIB, number))
    inputs = {Digest.of(data): data for data in (noise(200 * KIB, f"input {number}") for number in range(15))}

    async def execute():
        for digest in await cas.missing(*inputs):
            await cas.put(inputs[digest])
        return await cas.storage.pin_inputs(await action_with(cas, *inputs.values()))

    with pytest.raises(MissingBlobs):
        await execute()
    await execute()


async def test_jobs_always_find_their_inputs_while_the_store_churns(cas):
    async def client(seed):
        chance, ran = random.Random(seed), 0
        for _ in range(10):
            inputs = [noise(chance.choice([500, 60 * KIB, 150 * KIB]), chance.randrange(40)) for _ in range(3)]
            await cas.put_batch(*inputs)
            try:
                pin = await cas.storage.pin_inputs(await action_with(cas, *inputs))
            except MissingBlobs:
                continue
            await churn(cas, 400 * KIB, chance.random())
            assert [await cas.read(Digest.of(data)) for data in inputs] == inputs
            cas.storage.release(pin)
            ran += 1
        return ran

    assert sum(await asyncio.gather(*map(client, range(5)))) > 25
    await eventually(lambda: cas.storage.usage().bytes <= STORE)
    listed = await cas.storage._catalog.oldest(None)
    usage = cas.storage.usage()
    assert (usage.blobs, usage.bytes, usage.pinned_bytes) == (len(listed), sum(e.digest.size for e in listed), 0)


async def test_the_folder_stays_near_the_limit_whatever_the_sizes(start, tmp_path):
    cas = await start(max_bytes=16 * MIB)
    for batch in range(20):
        await cas.put_batch(*(noise(2 * KIB, f"{batch} {number}") for number in range(1000)))
    await churn(cas, 20 * MIB)
    await eventually(lambda: sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 20 * MIB)
