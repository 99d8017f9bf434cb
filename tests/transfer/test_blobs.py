"""The blob client, against a store that breaks, lies and lacks features."""

import random
import tracemalloc

import pytest

from matchyard.client.blobs import CHUNK_BYTES
from matchyard.common.errors import SetupError, Unavailable
from matchyard.common.limits import MIB
from matchyard.storage.digests import Digest, MissingBlobs

SMALL, LARGE = 100, 5 * MIB + 1


def made(*sizes):
    rng = random.Random(1)
    return {Digest.of(data): data for data in map(rng.randbytes, sizes)}


def test_every_size_makes_the_round_trip(blobs, tmp_path):
    content = made(0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES, LARGE)
    blobs.upload(content)
    assert blobs.find_missing(content) == set()
    assert blobs.read_many(content) == content
    targets = {digest: tmp_path / digest.hash for digest in content}
    for path in targets.values():
        path.write_text("what was here before")
    blobs.download(targets)
    assert {digest: path.read_bytes() for digest, path in targets.items()} == content


def test_the_empty_blob_needs_no_call(blobs, store):
    empty = Digest.of(b"")
    blobs.upload({empty: b""})
    assert (blobs.find_missing([empty]), blobs.read(empty), list(blobs.stream(empty))) == (set(), b"", [])
    assert store.calls == []


def test_tiny_blobs_take_one_call_and_present_ones_are_not_sent(blobs, store):
    blobs.upload(made(10, 20, 30))
    assert store.calls == ["BatchUpdateBlobs"]
    present = made(MIB, LARGE)
    store.blobs |= present
    blobs.upload(present)
    assert store.calls == ["BatchUpdateBlobs", "FindMissingBlobs"]


@pytest.mark.slow
def test_a_batch_allows_for_its_digests(blobs, store):
    # The bytes would fit one message; with a digest each, they do not.
    content = made(*[16] * 60_000)
    blobs.upload(content)
    assert blobs.read_many(content) == content
    assert not {"Write", "Read"} & set(store.calls)
    assert len(store.calls) < 20


def test_a_server_without_batches_gets_streams(blobs, store):
    store.unimplemented = {"BatchUpdateBlobs", "BatchReadBlobs"}
    content = made(1, SMALL)
    blobs.upload(content)
    assert blobs.read_many(content) == content


def test_broken_streams_resume_where_they_stopped(blobs, store):
    [(digest, data)] = made(LARGE).items()
    store.breaks = [2, 0, 1]
    blobs.upload({digest: data})
    store.breaks = [3, 0, 5]
    assert blobs.read(digest) == data
    assert (store.calls.count("Write"), store.calls.count("Read")) == (4, 4)
    assert store.streamed_bytes == 2 * LARGE


@pytest.mark.parametrize(
    "fault",
    [
        {"unimplemented": {"QueryWriteStatus"}},
        {"forgets_partial_uploads": True},
        {"forgets_partial_uploads": True, "wrong_offset_code": "ABORTED"},
    ],
)
def test_an_upload_that_cannot_resume_starts_again(blobs, store, fault):
    vars(store).update(fault, breaks=[2])
    content = made(LARGE)
    blobs.upload(content)
    assert store.blobs == content


def test_streams_that_never_advance_are_given_up(blobs, store):
    blobs.connection.patience_seconds = 0.2
    store.breaks = [0] * 1000
    content = made(LARGE)
    with pytest.raises(Unavailable, match="connection broke"):
        blobs.upload(content)
    store.blobs |= content
    with pytest.raises(Unavailable, match="connection broke"):
        blobs.read_many(content)


def test_every_missing_blob_is_named(blobs, store, tmp_path):
    absent = made(1, SMALL, LARGE, LARGE)
    wanted = [store.put(b"here"), *absent]
    with pytest.raises(MissingBlobs) as reading:
        blobs.read_many(wanted)
    with pytest.raises(MissingBlobs) as downloading:
        blobs.download({digest: tmp_path / digest.hash for digest in wanted})
    assert sorted(reading.value.digests) == sorted(downloading.value.digests) == sorted(absent)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"here"]


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("damage", [lambda d: d[::-1], lambda d: d[:-1], lambda d: d + b"x"])
def test_a_damaged_blob_is_reported_and_not_kept(blobs, store, tmp_path, size, damage):
    [(digest, data)] = made(size).items()
    store.blobs[digest] = damage(data)
    with pytest.raises(MissingBlobs):
        blobs.download({digest: tmp_path / "out"})
    assert store.reported == [digest]
    assert not (tmp_path / "out").exists()

    store.unimplemented = {"CheckBlobs"}
    with pytest.raises(MissingBlobs):
        blobs.read(digest)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_file_that_changed_is_named(blobs, store, tmp_path, size):
    [(digest, data)] = made(size).items()
    path = tmp_path / "busy.log"
    for changed in (data[::-1], data[:-1]):
        path.write_bytes(changed)
        with pytest.raises(SetupError, match=r"busy\.log changed while it was being uploaded"):
            blobs.upload({digest: path})
    path.unlink()
    with pytest.raises(SetupError, match=r"cannot read .*busy\.log: No such file"):
        blobs.upload({digest: path})
    assert digest not in store.blobs


def test_a_download_is_not_held_in_memory(blobs, store, tmp_path):
    digest = store.put(bytes(32 * MIB))
    tracemalloc.start()
    try:
        blobs.download({digest: tmp_path / "out"})
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out").stat().st_size == digest.size
    assert peak_bytes < digest.size / 4
