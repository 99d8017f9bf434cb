"""Folders and action outputs, to blobs and back."""

import os

import pytest

from matchyard.client import files
from matchyard.client.files import download_directory, download_file, download_outputs, scan_directory, upload_directory
from matchyard.common.errors import BadRequest, SetupError
from matchyard.common.limits import TREE_DEPTH_MAX
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import Digest, MissingBlobs
from tests.transfer.folders import contents, make_folder


def node(name, digest, **fields):
    return {"name": name, "digest": digest.to_proto(), **fields}


def output(path, digest, **fields):
    return {"path": path, "digest": digest.to_proto(), **fields}


def nest(store, depth, names):
    digest = store.put(re_pb.Directory())
    for _ in range(depth):
        digest = store.put(re_pb.Directory(directories=[node(name, digest) for name in names]))
    return digest


def test_a_folder_makes_the_round_trip_twice(blobs, tmp_path):
    source = make_folder(tmp_path / "source")
    root = upload_directory(blobs, source)
    for _ in range(2):
        download_directory(blobs, root, tmp_path / "copy")
        assert contents(tmp_path / "copy") == contents(source)


def test_directories_are_canonical(tmp_path):
    for name in ("é", "b", "Z", "a"):
        (tmp_path / name).touch()
    expected = re_pb.Directory(files=[node(name, Digest.of(b"")) for name in ("Z", "a", "b", "é")])
    assert scan_directory(tmp_path)[0] == Digest.of(expected.SerializeToString())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: folder.rmdir(), "cannot read the folder .*: No such file"),
        (lambda folder: os.mkfifo(folder / "pipe"), "pipe: it is a FIFO"),
        (lambda folder: (folder / os.fsdecode(b"\xff")).touch(), "its name is not UTF-8"),
        (lambda folder: (folder / "link").symlink_to(os.fsdecode(b"\xff")), "link: its target is not UTF-8"),
        (lambda folder: folder.joinpath(*"d" * (TREE_DEPTH_MAX + 1)).mkdir(parents=True), "more than 256 deep"),
        (lambda folder: [(folder / str(number)).touch() for number in range(301)], "more than 300 files"),
    ],
)
def test_what_cannot_be_uploaded_is_named(tmp_path, monkeypatch, make, message):
    monkeypatch.setattr(files, "TREE_ENTRIES_MAX", 300)
    (folder := tmp_path / "folder").mkdir()
    make(folder)
    with pytest.raises(SetupError, match=message):
        scan_directory(folder)


def test_tree_limits_hold_before_anything_is_written(blobs, store, tmp_path):
    with pytest.raises(BadRequest, match="more than 2,000,000 files"):
        download_directory(blobs, nest(store, 40, "ab"), tmp_path)
    with pytest.raises(BadRequest, match="more than 256 deep"):
        download_directory(blobs, nest(store, TREE_DEPTH_MAX + 1, "d"), tmp_path)
    assert contents(tmp_path) == {}
    download_directory(blobs, nest(store, TREE_DEPTH_MAX, "d"), tmp_path)
    assert len(contents(tmp_path)) == TREE_DEPTH_MAX


@pytest.mark.parametrize("links_field", ["output_symlinks", "output_file_symlinks", "output_directory_symlinks"])
def test_outputs_of_every_kind(blobs, store, tmp_path, links_field):
    text = store.put(b"text")
    child = re_pb.Directory(files=[node("leaf", text)])
    root = re_pb.Directory(directories=[node("child", Digest.of(child.SerializeToString()))])
    result = re_pb.ActionResult(
        output_files=[output("bin/tool", text, is_executable=True), output("plain", text)],
        output_directories=[
            {"path": "tree", "tree_digest": store.put(re_pb.Tree(root=root, children=[child])).to_proto()},
            {"path": "rooted", "root_directory_digest": store.put(re_pb.Directory(files=[node("f", text)])).to_proto()},
        ],
        **{links_field: [{"path": "link", "target": "bin/tool"}]},
    )
    written = download_outputs(blobs, result, tmp_path)
    assert written == [tmp_path / path for path in ("bin/tool", "plain", "tree", "rooted", "link")]
    assert {path: what for path, what in contents(tmp_path).items() if what != "folder"} == {
        "bin/tool": ("executable", b"text"),
        "plain": ("file", b"text"),
        "tree/child/leaf": ("file", b"text"),
        "rooted/f": ("file", b"text"),
        "link": ("symlink", "bin/tool"),
    }


def test_nothing_is_written_outside_the_target(blobs, store, tmp_path):
    new, outside, target = store.put(b"new"), tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    (outside / "file").write_text("mine")
    escaping = store.put(re_pb.Directory(files=[node("../../outside/file", new)]))
    link = {"path": "link", "target": str(outside)}
    for fields in (
        {"output_files": [output("../outside/file", new)]},
        {"output_files": [output(str(outside / "file"), new)]},
        {"output_directories": [{"path": "d", "root_directory_digest": escaping.to_proto()}]},
        {"output_symlinks": [link, {"path": "link/file", "target": "elsewhere"}]},
        # The link from the case above is there by now.
        {"output_files": [output("link/file", new)]},
    ):
        with pytest.raises((BadRequest, SetupError), match=r"not a path within|one path segment|through the symlink"):
            download_outputs(blobs, re_pb.ActionResult(**fields), target)

    (target / "soft").symlink_to(outside / "file")
    (target / "hard").hardlink_to(outside / "file")
    download_outputs(blobs, re_pb.ActionResult(output_files=[output("soft", new), output("hard", new)]), target)
    assert (target / "soft").read_text() == (target / "hard").read_text() == "new"
    assert contents(outside) == {"file": ("file", b"mine")}


def test_a_failed_download_leaves_what_was_there(blobs, store, tmp_path):
    (tmp_path / "a").write_text("old")
    absent = Digest.of(b"absent")
    with pytest.raises(MissingBlobs):
        root = store.put(re_pb.Directory(files=[node("a", store.put(b"new")), node("b", absent)]))
        download_directory(blobs, root, tmp_path)
    with pytest.raises(MissingBlobs):
        download_file(blobs, absent, tmp_path / "a")
    assert contents(tmp_path) == {"a": ("file", b"old")}
