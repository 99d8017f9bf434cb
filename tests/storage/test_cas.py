"""The batch calls, GetTree and Capabilities."""

import pytest
import zstandard

from matchyard.common.errors import Code
from matchyard.common.limits import BATCH_BYTES_MAX
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import BLAKE3, EMPTY, SHA256, Digest
from tests.storage.wiring import KIB, MIB, directory, noise, refused, serve

ZSTD = re_pb.Compressor.ZSTD


@pytest.mark.parametrize("function", [SHA256, BLAKE3])
async def test_batches_of_every_size_outlast_a_restart(tmp_path, where, function):
    blobs = [b"", b"\0", b"\0\0a\xff\0", *(noise(n) for n in (KIB, KIB + 1, 128 * KIB, 128 * KIB + 1, MIB))]
    async with serve(tmp_path, **where) as cas:
        digests = await cas.put_batch(*blobs, blobs[1], function=function)
        await cas.put_batch(*blobs[:4], function=function)
    async with serve(tmp_path, **where) as cas:
        absent = Digest.of(b"never sent", function)
        assert await cas.missing(*digests, absent) == [absent]
        replies = await cas.read_batch(*digests, absent)
        assert [reply.digest for reply in replies] == [digest.to_proto() for digest in (*digests, absent)]
        assert [reply.data for reply in replies] == [*blobs, blobs[1], b""]
        assert [reply.status.code for reply in replies] == [Code.OK] * len(digests) + [Code.NOT_FOUND]
        usage = cas.storage.usage()
        assert (usage.blobs, usage.bytes) == (len(blobs) - 1, sum(map(len, blobs)))


async def test_the_empty_blob_is_always_there_and_size_0_is_not_enough(cas):
    impostor = Digest("a" * 64, 0)
    assert await cas.missing(EMPTY[SHA256], impostor) == [impostor]
    assert await cas.missing(EMPTY[BLAKE3]) == []
    assert await cas.read(EMPTY[SHA256]) == b""
    assert [reply.status.code for reply in await cas.read_batch(EMPTY[SHA256], impostor)] == [0, Code.NOT_FOUND]


@pytest.mark.parametrize("function", [SHA256, BLAKE3])
async def test_a_digest_with_nothing_set_asks_for_the_empty_blob(cas, function):
    unset, absent, present = Digest("", 0, function), Digest.of(b"absent", function), await cas.put(b"here", function)
    assert await cas.missing(unset) == []
    assert await cas.missing(present, unset, absent, unset) == [absent]
    replies = await cas.read_batch(unset, present, unset._replace(size=1))
    assert [(reply.digest.hash, reply.status.code, reply.data) for reply in replies] == [
        ("", Code.OK, b""),
        (present.hash, Code.OK, b"here"),
        ("", Code.INVALID_ARGUMENT, b""),
    ]
    for wrong in (unset._replace(size=1), unset._replace(hash="xyz")):
        with refused("INVALID_ARGUMENT", "hex digits"):
            await cas.missing(unset, wrong)


async def test_size_and_function_are_part_of_a_digest(cas):
    digest = await cas.put(b"hello")
    for other in (digest._replace(size=4), digest._replace(size=10**17), digest._replace(function=BLAKE3)):
        assert await cas.missing(other) == [other]
        with refused("NOT_FOUND"):
            await cas.read(other)


async def test_items_of_a_batch_fail_one_by_one(cas):
    text = b"compress me " * 1000
    good, packed, other = Digest.of(b"good"), Digest.of(text), Digest.of(b"else")
    request = re_pb.BatchUpdateBlobsRequest()
    for digest, data, compressor in [
        (good, b"good", 0),
        (packed, zstandard.compress(text), ZSTD),
        (other, b"evil", 0),
        (other._replace(size=10**12), b"else", 0),
        (other._replace(hash=other.hash.upper()), b"else", 0),
        (other, b"not zstd at all", ZSTD),
        (other, zstandard.compress(bytes(200 * MIB)), ZSTD),
        (other, b"else", re_pb.Compressor.DEFLATE),
    ]:
        request.requests.add(digest=digest.to_proto(), data=data, compressor=compressor)
    replies = (await cas.BatchUpdateBlobs(request)).responses
    assert [reply.status.code for reply in replies] == [0, 0] + [Code.INVALID_ARGUMENT] * 6
    assert await cas.missing(good, packed, other) == [other]

    replies = await cas.read_batch(packed, good, Digest("xyz", 1), acceptable_compressors=[ZSTD])
    assert [(reply.compressor, reply.status.code) for reply in replies] == [(ZSTD, 0), (0, 0), (0, 3)]
    assert (zstandard.decompress(replies[0].data), replies[1].data) == (text, b"good")
    assert (await cas.read_batch(packed, acceptable_compressors=[re_pb.Compressor.BROTLI]))[0].data == text


async def test_a_batch_filled_to_the_advertised_limit_works_and_one_byte_more_does_not(embedded):
    limit = (await embedded.GetCapabilities(re_pb.GetCapabilitiesRequest())).cache_capabilities
    blobs = [noise(KIB, number) for number in range(limit.max_batch_total_size_bytes // KIB)]
    digests = await embedded.put_batch(*blobs)
    assert [reply.data for reply in await embedded.read_batch(*digests)] == blobs
    with refused("INVALID_ARGUMENT", "ByteStream"):
        await embedded.put_batch(*blobs, b"x")
    with refused("INVALID_ARGUMENT", "ByteStream"):
        await embedded.read_batch(*digests, Digest.of(b"x"), Digest("a" * 64, -BATCH_BYTES_MAX))


async def test_a_lookup_of_80000_digests(cas):
    present = await cas.put_batch(*(b"%d" % number for number in range(0, 80_000, 2000)))
    digests = [Digest.of(b"%d" % number) for number in range(80_000)]
    # In halves, because a default client cannot take a longer reply.
    missing = await cas.missing(*digests[:40_000]) + await cas.missing(*digests[40_000:])
    assert missing == [digest for number, digest in enumerate(digests) if number % 2000]
    assert await cas.missing(*present * 2000) == []


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"blob_digests": [{"hash": "a" * 63}, {"hash": "a" * 65}]}, "64 lowercase hex"),
        ({"blob_digests": [{"hash": "é" * 64}]}, "64 lowercase hex"),
        ({"blob_digests": [{"hash": "a" * 64, "size_bytes": -1}]}, "0 or more"),
        ({"digest_function": "MD5"}, "MD5 is not supported"),
        ({"instance_name": "a/blobs"}, "reserved word"),
    ],
)
async def test_a_malformed_lookup_is_refused(embedded, fields, text):
    with refused("INVALID_ARGUMENT", text):
        await embedded.FindMissingBlobs(re_pb.FindMissingBlobsRequest(**fields))


async def pages(cas, root, **fields):
    return [page async for page in cas.GetTree(re_pb.GetTreeRequest(root_digest=root.to_proto(), **fields))]


async def test_get_tree_pages_resumes_and_leaves_out_what_is_missing(cas):
    leaves = [directory([(f"file{number}", EMPTY[SHA256])]) for number in range(5)]
    children = [*await cas.put_batch(*leaves), EMPTY[SHA256], Digest.of(b"missing")]
    top = directory(directories=[(f"d{number}", child) for number, child in enumerate(children * 2)])
    root = await cas.put(top)

    found = await pages(cas, root, page_size=3)
    assert [d.SerializeToString() for page in found for d in page.directories] == [top, *leaves, b""]
    assert [(len(page.directories), bool(page.next_page_token)) for page in found] == [(3, True), (3, True), (1, False)]
    assert await pages(cas, root, page_size=3, page_token=found[0].next_page_token) == found[1:]
    with refused("NOT_FOUND"):
        await pages(cas, children[-1])
    with refused("INVALID_ARGUMENT", "page token"):
        await pages(cas, root, page_token="next")


async def test_get_tree_keeps_pages_within_a_default_client_limit(embedded):
    files = [[(f"{number}-{file:0200}", EMPTY[SHA256]) for file in range(2000)] for number in range(12)]
    children = [(f"d{number}", await embedded.put(directory(some))) for number, some in enumerate(files)]
    found = await pages(embedded, await embedded.put(directory(directories=children)))
    assert sum(page.ByteSize() for page in found) > 4 * MIB
    assert sum(len(page.directories) for page in found) == 13


async def test_capabilities_suit_old_and_new_clients(embedded):
    reply = await embedded.GetCapabilities(re_pb.GetCapabilitiesRequest(instance_name="any/name"))
    versions = [(version.major, version.minor) for version in (reply.low_api_version, reply.high_api_version)]
    assert versions == [(2, 0), (2, 3)]
    cache, execution = reply.cache_capabilities, reply.execution_capabilities
    assert execution.exec_enabled and execution.digest_function == SHA256
    assert set(cache.digest_functions) == set(execution.digest_functions) == {SHA256, BLAKE3}
    assert list(cache.supported_compressors) == list(cache.supported_batch_update_compressors) == [ZSTD]
