"""Names that clients push, on each back end."""

import os
import time

import pytest

from matchyard.common.errors import Code as Status
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos.records_pb2 import Asset
from matchyard.scheduler.assets.names import UNUSED_SECONDS_MAX, Names
from matchyard.scheduler.database.opening import open_database
from matchyard.storage.digests import Digest
from tests.origin import Origin, sri
from tests.server.conftest import server, wire  # noqa: F401
from tests.server.wire import Code, Wire, refusal

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("pushes")


def folder(wire, file):
    inner = wire.upload(re_pb.Directory(files=[{"name": "file", "digest": file}]))
    return wire.upload(re_pb.Directory(directories=[{"name": "inner", "digest": inner}]))


def test_each_uri_answers_alone_with_the_same_qualifiers_until_it_is_replaced(wire):
    old, new, pair = wire.upload(b"old"), wire.upload(b"new"), [{"name": "a", "value": "1"}, {"name": "b"}]
    wire.PushBlob(uris=["urn:one", "urn:two"], qualifiers=pair, blob_digest=old)
    wire.PushBlob(uris=["urn:two"], qualifiers=pair, blob_digest=new)
    replies = [wire.FetchBlob(uris=["urn:none", uri], qualifiers=pair[::-1]) for uri in ("urn:one", "urn:two")]
    assert [(reply.uri, reply.blob_digest) for reply in replies] == [("urn:one", old), ("urn:two", new)]
    later = {"seconds": int(time.time()) + 60}
    misses = [
        wire.FetchBlob(uris=["urn:one"]),
        wire.FetchBlob(uris=["urn:one"], qualifiers=pair, instance_name="another"),
        wire.FetchBlob(uris=["urn:one"], qualifiers=pair, oldest_content_accepted=later),
        wire.FetchDirectory(uris=["urn:one"], qualifiers=pair),
    ]
    assert [reply.status.code for reply in misses] == [Status.NOT_FOUND] * 4
    for expiry, code in [(later, Status.OK), ({"seconds": 9}, Status.NOT_FOUND)]:
        wire.PushBlob(uris=["urn:brief"], blob_digest=old, expire_at=expiry)
        assert wire.FetchBlob(uris=["urn:brief"]).status.code == code


def test_a_name_answers_only_while_all_that_it_refers_to_is_present(wire):
    deep, beside = os.urandom(9), os.urandom(9)
    root = folder(wire, Digest.of(deep).to_proto())
    wire.PushDirectory(uris=["urn:tree"], root_directory_digest=root)
    references = {"references_directories": [root], "references_blobs": [Digest.of(beside).to_proto()]}
    wire.PushBlob(uris=["urn:index"], blob_digest=wire.upload(b"index"), **references)

    def answers():
        return [
            not wire.FetchDirectory(uris=["urn:tree"]).status.code,
            not wire.FetchBlob(uris=["urn:index"]).status.code,
        ]

    assert answers() == [False, False]
    wire.upload(deep)
    assert answers() == [True, False]
    wire.upload(beside)
    assert answers() == [True, True] and wire.FetchDirectory(uris=["urn:tree"]).root_directory_digest == root


def test_no_origin_is_contacted_without_the_flag_but_an_upload_or_a_push_can_stand_in(wire):
    data = b"\xff" * 11 + os.urandom(9)  # It cannot be read as a Directory.
    with Origin({"/a": data}) as origin:
        asking = {"uris": [f"{origin.url}/a"], "qualifiers": [{"name": "checksum.sri", "value": sri(data)}]}
        assert f"start it with --fetch-from {origin.host}" in wire.FetchBlob(**asking).status.message
        assert "does not have the checksum" in refusal(
            Code.INVALID_ARGUMENT, wire.PushBlob, blob_digest=wire.upload(b"x"), **asking
        )
        digest = wire.upload(data)
        assert wire.FetchBlob(**asking).blob_digest == digest
        asking["qualifiers"].append({"name": "bazel.canonical_id", "value": "a"})
        assert wire.FetchBlob(**asking).status.code == Status.PERMISSION_DENIED
        wire.PushBlob(blob_digest=digest, **asking)
        assert wire.FetchBlob(**asking).blob_digest == digest and not origin.requests
    assert "not a Directory" in refusal(
        Code.INVALID_ARGUMENT, wire.PushDirectory, uris=["urn:x"], root_directory_digest=digest
    )


def test_a_fetch_keeps_all_of_a_name_from_eviction_and_a_kill_loses_no_name(farm):
    server = farm.start_server("--max-storage", "8MiB")
    with Wire(server.address) as wire:
        for name in ("used", "unused"):
            wire.PushDirectory(uris=[name], root_directory_digest=folder(wire, wire.upload(os.urandom(500_000))))
        server.restart()
        for _ in range(24):
            assert wire.FetchDirectory(uris=["used"]).status.code == Status.OK
            wire.upload(os.urandom(500_000))
        assert wire.FetchDirectory(uris=["unused"]).status.code == Status.NOT_FOUND


async def test_the_least_recently_used_names_are_forgotten(tmp_path):
    async with open_database(tmp_path) as database:
        names = Names(database, None)

        async def left_after(*arguments):
            await names.trim(*arguments)
            return [key for (key,) in await database.read(lambda session: session.execute("SELECT key FROM assets"))]

        for key in (b"a", b"b", b"c"):
            await names.store([key], Asset())
        assert await left_after(time.time()) == [b"a", b"b", b"c"]
        assert await left_after(time.time(), 250) == [b"b", b"c"]
        assert await left_after(time.time() + UNUSED_SECONDS_MAX) == []
