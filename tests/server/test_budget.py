"""The budget for bytes in flight: who gets room, who waits, and what a flood does to a real server."""

import asyncio
import json
import random

import pytest
import zstandard
from google.protobuf.message import DecodeError

from matchyard.client import Client
from matchyard.common.budget import Holder, Pool, Room
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos.field_encoding import skip_fields
from matchyard.storage.digests import BLAKE3, Digest
from tests.server import floods
from tests.server.floods import MIB
from tests.server.wire import Code, Wire, refusal
from tests.storage.wiring import messages, serve, upload_name

PEAK_MIB_MAX = 700  # The benchmark holds the same floods to 600.


def rooms(pool, user, connection, number):
    return [Room(pool, Holder(user, connection)) for _ in range(number)]


def test_a_connection_gets_a_quarter_and_a_user_half_of_what_others_leave():
    pool = Pool(128)
    taken = [sum(room.take(1) for room in rooms(pool, "ann", str(number), 200)) for number in range(4)]
    assert taken == [32, 24, 8, 0]
    assert Room(pool, Holder("bob", "0")).take(64)
    assert not Room(pool, Holder("cy", "0")).take(1)


async def test_connections_take_turns_and_a_stalled_one_holds_up_nobody():
    pool, order = Pool(100), []
    (blocker,) = rooms(pool, "blocker", "0", 1)
    blocker.take(100)

    async def work(room):
        await room.wait(60)
        order.append(room.holder.user)
        room.set(0)

    tasks = [asyncio.create_task(work(room)) for room in rooms(pool, "ann", "1", 3) + rooms(pool, "bob", "2", 2)]
    await asyncio.sleep(0)
    assert pool.waiting == 5
    blocker.set(0)
    await asyncio.gather(*tasks)
    assert order == ["ann", "bob", "ann", "bob", "ann"]

    stalled, behind = rooms(pool, "ann", "1", 2)
    stalled.take(25)
    waiting = asyncio.create_task(behind.wait(10))
    await asyncio.sleep(0)
    assert Room(pool, Holder("ann", "3")).take(10) and not waiting.done()
    waiting.cancel()


@pytest.mark.parametrize("seed", range(10))
async def test_calls_that_grow_and_are_cancelled_at_random_all_end_and_leave_nothing(seed):
    pool, chance = Pool(100), random.Random(seed)

    async def call():
        room = Room(pool, Holder(chance.choice("ab"), chance.choice("xyz")))
        try:
            for size in sorted(chance.sample(range(1, 101), 3)):
                await room.wait(size)
                assert room.size == size
                await asyncio.sleep(0)
        finally:
            room.set(0)

    tasks = [asyncio.create_task(call()) for _ in range(100)]
    for task in chance.sample(tasks, 50):
        await asyncio.sleep(0)
        task.cancel()
    await asyncio.wait(tasks, timeout=30)
    assert all(task.cancelled() or task.result() is None for task in tasks)
    assert (pool.used, pool.waiting) == (0, 0) and 50 < pool.peak <= 100


def test_a_message_is_cut_only_between_its_fields():
    digests = [{"hash": "a" * size, "size_bytes": size} for size in (0, 64, 200, 20_000)]
    raw = re_pb.FindMissingBlobsRequest(instance_name="x", blob_digests=digests, digest_function=9).SerializeToString()
    raw += b"\x79" + bytes(8) + b"\xfd\x01" + bytes(4)  # Unknown fields of fixed sizes.
    ends = [skip_fields(raw, 0, count) for count in range(1, 10)]
    found = [len(re_pb.FindMissingBlobsRequest.FromString(raw[:end]).blob_digests) for end in ends]
    assert found == [0, 1, 2, 3, 4, 4, 4, 4, 4] and ends[-3] < ends[-2] == len(raw)
    with pytest.raises(DecodeError):
        skip_fields(b"\x12\x80", 0, 1)


async def test_a_large_lookup_names_its_function_last_and_a_later_frame_may_widen_its_window(tmp_path):
    async with serve(tmp_path) as cas:
        present = await cas.put(b"present", BLAKE3)
        absent = [Digest.of(b"%d" % number, BLAKE3) for number in range(12_000)]
        assert await cas.missing(*absent, present) == absent

        head, tail = random.randbytes(2 * MIB), bytes(130 * MIB)
        digest, packed = Digest.of(head + tail), zstandard.compress(head) + floods.wide_frame(tail)
        assert await cas.write(messages(upload_name(digest, compressed=True), packed)) == len(packed)
        assert not await cas.missing(digest)


def test_a_request_with_millions_of_empty_entries_is_refused_unparsed(farm):
    with Wire(farm.start_server().address) as wire:
        send = wire.channel.unary_unary("/build.bazel.remote.execution.v2.ContentAddressableStorage/BatchUpdateBlobs")
        assert "over 1,000,000 entries" in refusal(Code.INVALID_ARGUMENT, send, b"\x12\x00" * (15 * MIB))
    assert floods.peak_mib(farm.server) < 400


@pytest.mark.slow
def test_many_jobs_with_long_commands_can_be_listed_and_waited_for(farm):
    with Wire(farm.start_server().address, instance="") as wire:
        action = wire.action(command=re_pb.Command(arguments=["true", *["x" * 100_000] * 4]))
        ids = list(wire.SubmitJobs(jobs=[{"action_digest": action}] * 200).ids)
        wire.CancelJobs(filter={"ids": ids})
    waited = json.loads(farm.cli("job", "wait", "--json", *ids, check=False).stdout)
    assert [job["id"] for job in waited] == ids
    assert {len("".join(job["command"])) for job in waited} == {400_004}
    assert len(farm.json("job", "list", "--limit", 200)) == 200
    with Client(farm.address) as client:
        assert len(list(client.jobs.wait_many(ids))) == 200
    assert floods.peak_mib(farm.server) < PEAK_MIB_MAX


@pytest.mark.slow
@pytest.mark.parametrize(
    "flood", [one for one in floods.FLOODS.values() if one not in (floods.huge_lookups, floods.huge_lookups_apart)]
)
def test_a_flood_leaves_memory_bounded_and_other_callers_served(farm, flood):
    server = farm.start_server(http=True)
    asyncio.run(floods.run(flood, server))
    assert floods.peak_mib(server) < PEAK_MIB_MAX


@pytest.mark.slow
def test_huge_lookups_cost_no_bot_its_life(farm):
    server = farm.start_server("--bot-timeout", "6", http=True)
    farm.start_bot("steady")
    with Wire(server.address) as wire:
        before = wire.GetHistory(bot="steady").events
        asyncio.run(floods.run(floods.huge_lookups, server, answered=2))
        assert wire.GetHistory(bot="steady").events == before
    assert floods.peak_mib(server) < PEAK_MIB_MAX


@pytest.mark.slow
def test_a_replica_keeps_what_it_forwards_within_its_own_budget(farm, postgres, s3):
    flags = ["--store", postgres.new_database(), "--blobs", s3.new_bucket()]
    leader = farm.start_server(*flags, env=s3.env)
    follower = farm.start_server(*flags, env=s3.env, name="follower", http=True)
    assert "forwarding to" in follower.log
    asyncio.run(floods.run(floods.unread_results, follower))
    assert max(floods.peak_mib(leader), floods.peak_mib(follower)) < PEAK_MIB_MAX
