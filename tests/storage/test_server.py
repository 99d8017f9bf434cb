"""The store within a real server process: kills, a full disk, and `cas verify`."""

import asyncio
import contextlib
import itertools
import json
import resource

import grpc
import psutil
import pytest

from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import Digest
from tests.storage.wiring import KIB, MIB, Cas, connect, noise, refused, spoil


@contextlib.asynccontextmanager
async def client(server):
    async with connect(server.address) as channel:
        yield Cas(channel, server.address)


async def test_what_was_acknowledged_outlasts_a_kill(farm):
    server, stored = farm.start_server(), {}

    async def write(cas, lane, enough):
        with contextlib.suppress(grpc.RpcError):
            for number in itertools.count():
                data = noise((50, 20 * KIB, 300 * KIB)[number % 3], f"{lane} {number}")
                stored[await cas.put(data)] = data
                if len(stored) == enough:
                    server.kill()

    async with client(server) as cas:
        await asyncio.gather(*(write(cas, lane, 150) for lane in range(6)))
    assert len(stored) >= 150
    torn = next(digest for digest in stored if digest.size == 300 * KIB)
    spoil(server.data_dir / "blobs", stored.pop(torn))
    async with client(server.start()) as cas:
        assert await cas.missing(*stored, torn) == [torn]
        assert {digest: await cas.read(digest) for digest in stored} == stored


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs another process's limits")
async def test_a_disk_that_takes_no_more_is_resource_exhausted_until_it_does(farm):
    server = farm.start_server()
    process = psutil.Process(server.pid)
    roomy = process.rlimit(resource.RLIMIT_FSIZE)
    async with client(server) as cas:
        before = [await cas.put(noise(size)) for size in (5 * KIB, MIB)]
        process.rlimit(resource.RLIMIT_FSIZE, (4 * KIB, roomy[1]))
        for size in (100, MIB, 5 * MIB):
            with refused("RESOURCE_EXHAUSTED", "disk is full"):
                await cas.put(noise(size, 1))
        item = {"digest": Digest.of(b"batch").to_proto(), "data": b"batch"}
        reply = await cas.BatchUpdateBlobs(re_pb.BatchUpdateBlobsRequest(requests=[item]))
        assert reply.responses[0].status.code == grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
        assert await cas.missing(*before, Digest.of(b"batch")) == [Digest.of(b"batch")]
        assert [await cas.read(digest) for digest in before] == [noise(5 * KIB), noise(MIB)]

        process.rlimit(resource.RLIMIT_FSIZE, roomy)
        for size in (100, MIB, 5 * MIB):
            assert await cas.read(await cas.put(noise(size, 1))) == noise(size, 1)


async def test_verify_finds_and_drops_damage(farm):
    def verify(*flags, folder=farm.folder / "server"):
        return farm.cli("cas", "verify", "--data-dir", folder, *flags, check=False)

    done = verify(folder=farm.folder / "nowhere")
    assert done.returncode and "no blob store" in done.stderr and not (farm.folder / "nowhere").exists()
    server = farm.start_server()
    async with client(server) as cas:
        digests = [await cas.put(noise(size, number)) for number in range(2) for size in (500, MIB)]
    done = verify()
    assert done.returncode and "in use" in done.stderr
    assert server.stop() == 0

    spoil(server.data_dir, noise(500))
    spoil(server.data_dir, noise(MIB))
    done = verify("--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["blobs"], report["bytes"]) == (1, 4, 2 * MIB + 1000)
    assert sorted(report["damaged"]) == sorted(map(str, digests[:2]))
    done = verify()
    assert (done.returncode, done.stdout) == (0, "Checked 2 blobs (1 MiB): none damaged.\n")
    async with client(server.start()) as cas:
        assert await cas.missing(*digests) == digests[:2]
