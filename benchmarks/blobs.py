"""Blob traffic, beside buildbox-casd and the release."""

import os
import tempfile
import time
import uuid
from functools import partial

import uvloop

from benchmarks import servers
from benchmarks.calls import BLOBS_PER_BATCH, Calls, digest_of
from benchmarks.rows import LEVEL_WITH_RELEASE, Ratio, interleaved
from matchyard.common.limits import MIB
from matchyard.protos import bytestream_pb2 as bs_pb
from matchyard.protos import remote_execution_pb2 as re_pb

SMALL_BLOBS, SMALL_BYTES, LARGE_MIB = 100_000, 2048, 256
# Each set is written, asked about and read in turn. With only one, a single garbage collection would decide a row.
BLOBS_PER_SET = 20_000
DIGESTS_PER_QUERY = 2000
# One read takes a fraction of a second, much of which can go into the client's own page faults.
READS = 8
TARGETS = {
    "Batch write, 2 KiB blobs/s": 2,
    "FindMissingBlobs, digests/s": 1,
    "Batch read, blobs/s": 1,
    "Stream write, MiB/s": 0.9,
    "Stream write, just after memory was freed, MiB/s": 0.9,
    "Stream read, MiB/s": 1,
}


def warm_memory(data):
    """A virtual machine's first use of a page can cost more than the write that fills it. This pays that cost first."""
    with tempfile.TemporaryFile() as file:
        file.writelines([data] * 3)


async def timed(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def load(address, small, large):
    other = large[::-1]
    name, other_name = (f"blobs/{digest_of(blob).hash}/{len(blob)}" for blob in (large, other))

    async def find(digests):
        for start in range(0, len(digests), DIGESTS_PER_QUERY):
            request = re_pb.FindMissingBlobsRequest(blob_digests=digests[start : start + DIGESTS_PER_QUERY])
            assert not (await calls.FindMissingBlobs(request)).missing_blob_digests

    async def read_batches(digests, blobs):
        for start in range(0, len(digests), BLOBS_PER_BATCH):
            part = slice(start, start + BLOBS_PER_BATCH)
            reply = await calls.BatchReadBlobs(re_pb.BatchReadBlobsRequest(digests=digests[part]))
            assert {each.data for each in reply.responses} == set(blobs[part])

    def pieces(name, large):
        resource = f"uploads/{uuid.uuid4()}/{name}"
        for offset in range(0, len(large), MIB):
            data = large[offset : offset + MIB]
            yield bs_pb.WriteRequest(
                resource_name=resource, write_offset=offset, data=data, finish_write=offset + MIB >= len(large)
            )

    async def write(name, large):
        assert (await calls.Write(pieces(name, large))).committed_size == len(large)

    async def read():
        request = bs_pb.ReadRequest(resource_name=name)
        for _ in range(READS):
            assert sum([len(piece.data) async for piece in calls.Read(request)]) == len(large)

    async with Calls(address) as calls:
        await calls.upload([b"to open the connection"])
        batches = []
        for start in range(0, len(small), BLOBS_PER_SET):
            blobs = small[start : start + BLOBS_PER_SET]
            digests = [digest_of(blob) for blob in blobs]
            batches.append(
                (
                    await timed(calls.upload(blobs)),
                    await timed(find(digests)),
                    await timed(read_batches(digests, blobs)),
                )
            )
        streams = [await timed(write(name, large))]
        warm_memory(large)
        streams += await timed(write(other_name, other)), await timed(read()) / READS
    rates = [len(small) / sum(seconds) for seconds in zip(*batches, strict=True)]
    return dict(zip(TARGETS, rates + [LARGE_MIB / seconds for seconds in streams], strict=True))


def rows(options):
    small, large = [os.urandom(SMALL_BYTES) for _ in range(SMALL_BLOBS)], os.urandom(LARGE_MIB * MIB)

    def against(server):
        os.sync()  # So that nobody pays for the last contender's writes.
        with server() as address:
            return uvloop.run(load(address, small, large))

    contenders = {
        "ours": servers.matchyard,
        "buildbox-casd": servers.casd,
        "the release": partial(servers.matchyard, is_release=True),
    }
    values = interleaved(options.rounds, {name: partial(against, server) for name, server in contenders.items()})
    return [
        Ratio(work, values["ours", work], other, values[other, work], target)
        for work, must in TARGETS.items()
        for other, target in (("buildbox-casd", must), ("the release", LEVEL_WITH_RELEASE))
    ]
