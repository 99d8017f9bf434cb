"""Streamed reads and writes."""

import asyncio

import pytest
import zstandard

from matchyard.protos import dialect
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import BLAKE3, EMPTY, SHA256, Digest
from matchyard.storage.resource_names import read_name
from matchyard.storage.server import uploads
from tests.storage.wiring import KIB, MIB, eventually, messages, noise, refused, upload_name

SIZES = [100, 100 * KIB, 3 * MIB + 1]


def from_tool(name):
    metadata = re_pb.RequestMetadata(tool_details={"tool_name": name})
    return {"metadata": [(dialect.REQUEST_METADATA_HEADER, metadata.SerializeToString())]}


def unpacked(data):
    return zstandard.ZstdDecompressor().decompressobj().decompress(data)


async def begin(cas, name, data, plain_size=None):
    """An open stream, whose `data` the server has."""
    call = cas.Write()
    for request in messages(name, data, finish=False):
        await call.write(request)

    async def arrived():
        return await cas.status(name) == (plain_size or len(data), False)

    await eventually(arrived)
    return call


def no_spools(cas):
    return not any(cas.storage._store.incoming.iterdir())


@pytest.mark.parametrize("size", SIZES)
async def test_reads_take_offsets_and_limits(cas, size):
    data = noise(size)
    digest = await cas.put(data)
    for offset, limit in [(0, 0), (7, 0), (7, 11), (size - 1, 50), (size, 0), (1, size - 2)]:
        assert await cas.read(digest, offset, limit) == data[offset:][: limit or None]
    for offset in (0, 7, size):
        assert unpacked(await cas.read(read_name("", digest, True), offset)) == data[offset:]
    for offset in (-1, size + 1, size + 2, -(2**63), 2**63 - 1):
        for compressed in (False, True):
            with refused("OUT_OF_RANGE"):
                await cas.read(read_name("", digest, compressed), offset)
    with refused("INVALID_ARGUMENT"):
        await cas.read(digest, 0, -1)
    with refused("INVALID_ARGUMENT"):
        await cas.read(read_name("", digest, True), 0, 1)


async def test_the_empty_blob_streams(embedded):
    assert await embedded.put(b"") == EMPTY[SHA256]
    assert zstandard.decompress(await embedded.read(read_name("", EMPTY[SHA256], True))) == b""
    with refused("INVALID_ARGUMENT"):
        await embedded.write(messages(upload_name(Digest("a" * 64, 0)), b""))


async def test_names_have_instances_functions_and_metadata(embedded):
    instance, digest = "projects/p/instances/default_instance", Digest.of(b"named", BLAKE3)
    await embedded.write(messages(f"{instance}/uploads/u/blobs/blake3/{digest.hash}/5/x/blobs/y", b"named"))
    assert await embedded.read(f"{instance}/blobs/blake3/{digest.hash}/5") == b"named"
    with refused("INVALID_ARGUMENT", "not supported"):
        await embedded.read(f"blobs/sha256tree/{digest.hash}/5")


async def test_what_a_write_has_committed(cas):
    data = noise(MIB) * 2
    digest, packed = Digest.of(data), zstandard.compress(data)
    assert await cas.write(messages(upload_name(digest, True), packed)) == len(packed)
    assert await cas.write(messages(upload_name(digest, True), packed)) == -1
    assert await cas.read(digest) == data


@pytest.mark.parametrize("size", [KIB, MIB])
async def test_a_compressed_write_has_committed_what_its_client_expects(embedded, size):
    siso = ["siso", "siso go.chromium.org/build/siso", "build/siso/linux-amd64"]
    want_plain = [*siso, "remote-client", "re-client", "please", "cas", "isolate"]
    for tool in [*want_plain, "bazel", "buck2", "buildbox-casd", ""]:
        data = noise(size, tool) * 2
        packed = zstandard.compress(data)
        requests = messages(upload_name(Digest.of(data), True), packed)
        first, again = [await embedded.write(requests, **from_tool(tool)) for _ in range(2)]
        if tool in want_plain:
            assert first == again == len(data), tool
        else:
            assert first == len(packed) and again in (len(packed), -1), tool


async def test_a_write_of_a_stored_blob_is_answered_early_except_to_buck2(embedded):
    data = noise(MIB)
    requests = messages(upload_name(await embedded.put(data)), data)
    patient, call = embedded.Write(**from_tool("buck2")), embedded.Write()
    await patient.write(requests[0])
    await call.write(requests[0])
    assert (await call).committed_size == MIB
    for request in requests[1:]:
        assert not patient.done()
        await patient.write(request)
    assert (await patient).committed_size == MIB


async def test_a_large_compressed_write_of_several_frames(embedded):
    pieces = [noise(KIB, number) * 39 * KIB for number in range(3)]
    digest = Digest.of(b"".join(pieces))
    await embedded.write(messages(upload_name(digest, True), b"".join(map(zstandard.compress, pieces)), chunk=1000))
    assert await embedded.read(digest, digest.size - KIB) == noise(KIB, 2)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("compressed", [False, True])
async def test_wrong_data_is_refused_and_leaves_nothing(embedded, size, compressed):
    data = noise(size)
    digest, encode = Digest.of(data), zstandard.compress if compressed else bytes
    for wrong in (encode(noise(size, 1)), encode(data[:-1]), encode(data + bytes(20 * MIB)), encode(data)[:-9]):
        name = upload_name(digest, compressed)
        with refused("INVALID_ARGUMENT"):
            await embedded.write(messages(name, wrong))
        assert await embedded.status(name) == (0, False)
    await eventually(lambda: no_spools(embedded))


@pytest.mark.parametrize(
    ("change", "text"),
    [({"write_offset": 1}, "not 1"), ({"resource_name": "other"}, "name changed"), ({"finish_write": False}, "finish")],
)
async def test_a_write_that_breaks_the_rules_is_refused(embedded, change, text):
    digest = Digest.of(noise(MIB))
    requests = messages(upload_name(digest), noise(MIB))
    for name, value in change.items():
        setattr(requests[-1], name, value)
    with refused("INVALID_ARGUMENT", text):
        await embedded.write(requests)
    assert await embedded.missing(digest) == [digest]


async def test_oversized_blobs_are_refused_at_the_first_message(start):
    cas = await start(max_bytes=MIB)
    with refused("INVALID_ARGUMENT", "64 GiB"):
        await cas.write(messages(upload_name(Digest("a" * 64, 2**40)), b"x", finish=False))
    with refused("RESOURCE_EXHAUSTED", "--max-storage"):
        await cas.write(messages(upload_name(Digest("a" * 64, 2 * MIB)), b"x", finish=False))
    with refused("INVALID_ARGUMENT", "first message"):
        await cas.write([])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("compressed", [False, True])
async def test_a_broken_write_resumes(cas, size, compressed):
    data, half, encode = noise(size), size // 2, zstandard.compress if compressed else bytes
    name = upload_name(Digest.of(data), compressed)
    assert await cas.status(name) == (0, False)
    (await begin(cas, name, encode(data[:half]), half)).cancel()
    assert await cas.status(name) == (half, False)
    with refused("INVALID_ARGUMENT", f"has {half} bytes"):
        await cas.write(messages(name, encode(data[half + 1 :]), half + 1))
    rest = encode(data[half:])
    assert await cas.write(messages(name, rest, half)) == half + len(rest)
    assert await cas.status(name) == (size, True)
    assert await cas.read(Digest.of(data)) == data


async def test_a_retry_takes_over_from_a_stream_that_is_still_open(embedded):
    data = noise(3 * MIB)
    name = upload_name(Digest.of(data))
    stale = await begin(embedded, name, data[: 2 * MIB])
    assert await embedded.write(messages(name, data[MIB:-5], MIB, finish=False)) == len(data) - 5
    await stale.write(messages("", bytes(10), 2 * MIB, finish=False)[0])
    with refused("ABORTED"):
        await stale
    await embedded.write(messages(name, data[-5:], len(data) - 5))
    assert await embedded.read(Digest.of(data)) == data


async def test_broken_writes_are_kept_within_a_limit(embedded, monkeypatch):
    monkeypatch.setattr(uploads, "RESUMABLE_MAX", 2)
    names = [upload_name(Digest.of(noise(MIB))) for _ in range(3)]
    for name in names:
        await embedded.write(messages(name, noise(MIB)[:9], finish=False))
    assert [await embedded.status(name) for name in names] == [(0, False), (9, False), (9, False)]
    with refused("ABORTED"):
        await embedded.write(messages(names[0], noise(MIB)[9:], 9))


async def test_one_blob_written_many_times_at_once(cas):
    blobs = [noise(2 * MIB), noise(2 * MIB, 1), noise(50)]
    writes = [messages(f"uploads/same-id/blobs/{Digest.of(data)}", data) for data in blobs * 4]
    assert await asyncio.gather(*map(cas.write, writes)) == list(map(len, blobs * 4))
    assert [await cas.read(Digest.of(data)) for data in blobs] == blobs
    assert cas.storage.usage().bytes == sum(map(len, blobs))
    await eventually(lambda: no_spools(cas))


@pytest.mark.parametrize("size", SIZES)
async def test_a_write_ends_at_finish_write_with_the_stream_still_open(cas, size):
    call = cas.Write()
    for request in messages(upload_name(Digest.of(noise(size))), noise(size)):
        await call.write(request)
    assert (await call).committed_size == size


@pytest.mark.parametrize("size", SIZES)
async def test_a_write_is_stored_though_its_client_hangs_up_after_finish_write(embedded, size, monkeypatch):
    store, storing, hung_up = embedded.storage._store, asyncio.Event(), asyncio.Event()

    def delayed(put):
        async def wait_and_put(*arguments):
            storing.set()
            await hung_up.wait()
            await put(*arguments)

        return wait_and_put

    monkeypatch.setattr(store, "put", delayed(store.put))
    monkeypatch.setattr(store, "put_file", delayed(store.put_file))
    call, digest = embedded.Write(), Digest.of(noise(size))
    for request in messages(upload_name(digest), noise(size)):
        await call.write(request)
    await storing.wait()
    call.cancel()
    assert await embedded.missing(digest) == [digest]
    hung_up.set()
    await eventually(lambda: store.catalog.blobs)
    assert await embedded.read(digest) == noise(size)
