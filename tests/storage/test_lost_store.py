"""Parts of a running server's blob store are deleted or damaged."""

import contextlib
import os
import shutil
import sqlite3

import pytest

from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import SHA256, Digest
from matchyard.storage.server.catalog.disk_tables import PAGE_BYTES
from tests.harness import wait_until
from tests.server.test_lost_database import healthz
from tests.server.wire import Wire
from tests.storage.wiring import KIB, refused


def missing(wire, digest):
    return bool(wire.FindMissingBlobs(blob_digests=[digest]).missing_blob_digests)


def read(wire, digest):
    return wire.BatchReadBlobs(digests=[digest]).responses[0].data


def assert_unhealthy(server, cause, cure):
    wait_until(lambda: healthz(server)[0] == 503, "the health check to fail", 10)
    assert not server.is_serving()
    for text in (healthz(server)[1], server.log):
        assert cause in text and cure in text


@pytest.mark.parametrize("lost", ["blobs/index.sqlite", "blobs/index.sqlite-wal", "blobs"])
def test_nothing_is_acknowledged_once_the_index_is_deleted(farm, lost):
    server = farm.start_server(http=True)
    with Wire(farm.address, "") as wire:
        wire.upload(b"before")
        (shutil.rmtree if lost == "blobs" else os.unlink)(server.data_dir / lost)
        for data in (b"after", os.urandom(200 * KIB), b"before"):
            with refused("UNAVAILABLE", "deleted"):
                wire.upload(data)
    assert_unhealthy(server, "blobs/index.sqlite", "restore or remove blobs/")
    server.kill()
    shutil.rmtree(server.data_dir / "blobs", ignore_errors=True)
    with Wire(server.start().address, "") as wire:
        assert read(wire, wire.upload(b"after")) == b"after"


async def test_memory_vouches_for_no_output_once_the_index_is_deleted(embedded, tmp_path):
    result = re_pb.ActionResult(stdout_digest=(await embedded.put(b"before")).to_proto())
    assert embedded.storage.has_outputs_at_hand(result, SHA256)
    (tmp_path / "blobs/index.sqlite").unlink()
    with refused("UNAVAILABLE", "deleted"):
        await embedded.put(b"after")
    assert not embedded.storage.has_outputs_at_hand(result, SHA256)


def test_a_server_notices_by_itself_that_the_index_is_gone_and_back(farm):
    server = farm.start_server(http=True)
    index = server.data_dir / "blobs/index.sqlite"
    moved = index.rename(index.with_name("elsewhere"))
    assert_unhealthy(server, "deleted or moved", "restore")
    moved.rename(index)
    wait_until(server.is_serving, "the health check to pass", 10)
    with Wire(farm.address, "") as wire:
        assert read(wire, wire.upload(b"again")) == b"again"


def test_the_catalog_of_a_bucket_is_watched_too(farm, s3):
    server = farm.start_server("--blobs", s3.new_bucket(), http=True, env=s3.env)
    (server.data_dir / "blobs/ledger.sqlite").unlink()
    with Wire(farm.address, "") as wire, refused("UNAVAILABLE", "deleted"):
        wire.upload(b"after")
    assert_unhealthy(server, "blobs/ledger.sqlite", "restore that file")


@pytest.mark.parametrize("lost", ["all files", "one shard"])
def test_blobs_whose_folder_is_deleted_can_be_uploaded_again(farm, lost):
    server, data = farm.start_server(http=True), os.urandom(200 * KIB)
    with Wire(farm.address, "") as wire:
        digest = wire.upload(data)
        shutil.rmtree(server.data_dir / "blobs/files" / ("" if lost == "all files" else digest.hash[:2]))
        wait_until(lambda: missing(wire, digest), "the blob to count as missing", 10)
        assert read(wire, wire.upload(data)) == data
    assert healthz(server)[0] == 200 and "a folder of blobs has been deleted" in server.log


def test_a_folder_that_cannot_be_made_again_fails_the_health_check(farm):
    server = farm.start_server(http=True)
    (incoming := server.data_dir / "blobs/incoming").rename(server.data_dir / "elsewhere")
    with contextlib.suppress(FileNotFoundError):
        incoming.rmdir()
    incoming.touch()
    assert_unhealthy(server, "incoming/ cannot be made", "make it a folder")
    incoming.unlink()
    wait_until(server.is_serving, "the health check to pass", 10)


@pytest.mark.parametrize("page", ["an index's root", "a leaf"])
def test_a_damaged_page_is_named_and_the_server_does_not_start_on_it(farm, page):
    server, blobs = farm.start_server(http=True), [b"blob %04d" % number * 100 for number in range(100)]
    with Wire(farm.address, "") as wire:
        digests = [wire.upload(data) for data in blobs]
    assert server.stop() == 0
    index = server.data_dir / "blobs/index.sqlite"
    whole = index.read_bytes()
    with contextlib.closing(sqlite3.connect(index)) as db:
        [(root,)] = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'uses_by_time'")
    start = (whole.index(blobs[50]) // PAGE_BYTES if page == "a leaf" else root - 1) * PAGE_BYTES
    index.write_bytes(whole[:start] + b"\xa5" * PAGE_BYTES + whole[start + PAGE_BYTES :])

    if page == "a leaf":  # The start does not read that far.
        with Wire(server.start().address, "") as wire:
            with refused("UNAVAILABLE", "damaged"):
                read(wire, digests[50])
            with refused("UNAVAILABLE", "damaged"):
                wire.upload(b"after")
        assert_unhealthy(server, "blobs/index.sqlite is damaged", "restore or remove blobs/")
        server.stop()
    assert server.start(wait=False).popen.wait(60) != 0
    assert "is damaged" in server.log.splitlines()[-1] and "restore that folder" in server.log.splitlines()[-1]

    index.write_bytes(whole)
    with Wire(server.start().address, "") as wire:
        assert read(wire, digests[50]) == blobs[50] and missing(wire, Digest.of(b"after").to_proto())
