"""`matchyard cas` and the blob client against real servers: ours, and another project's."""

import hashlib
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from matchyard.client.blobs import Blobs
from matchyard.client.connection import Connection, Remote
from matchyard.common.limits import MIB
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import BLAKE3, Digest
from tests.clients import tools
from tests.harness import MATCHYARD, free_port, wait_until
from tests.transfer.folders import contents, make_folder

pytestmark = pytest.mark.xdist_group("transfer")
ABSENT = f"{'0' * 64}/5"


@pytest.fixture(scope="module")
def yard(shared_farm):
    shared_farm.start_server()
    return shared_farm


def test_files_make_the_round_trip(yard, tmp_path):
    (tmp_path / "a").write_text("one")
    (tmp_path / "b").write_text("three")
    digests = yard.cli("cas", "upload-file", tmp_path / "a", tmp_path / "b", tmp_path / "a").stdout.split()
    assert digests == [f"{hashlib.sha256(data).hexdigest()}/{len(data)}" for data in (b"one", b"three", b"one")]
    assert yard.json("cas", "upload-file", tmp_path / "b") == [{"digest": digests[1], "path": str(tmp_path / "b")}]
    yard.cli("cas", "download-file", digests[1], tmp_path / "new" / "copy")
    assert contents(tmp_path / "new") == {"copy": ("file", b"three")}
    assert yard.cli("cas", "download-file", digests[0], "/dev/stdout").stdout == "one"


def test_a_folder_makes_the_round_trip(yard, tmp_path):
    source = make_folder(tmp_path / "source")
    digest = yard.cli("cas", "--instance-name", "a/b", "upload-dir", source).stdout.strip()
    yard.cli("cas", "download-dir", digest, tmp_path / "copy", "--instance-name", "a/b")
    assert contents(tmp_path / "copy") == contents(source)


def test_the_dummy_is_an_uncached_empty_command(yard, tmp_path):
    yard.cli("cas", "download-file", yard.json("cas", "upload-dummy")["digest"], tmp_path / "action")
    action = re_pb.Action.FromString((tmp_path / "action").read_bytes())
    assert action.do_not_cache
    assert Digest.from_proto(action.command_digest) == Digest.of(re_pb.Command().SerializeToString())


def test_a_blake3_digest_names_its_function(yard, tmp_path):
    content = {Digest.of(data, BLAKE3): data for data in (b"small", bytes(2 * MIB))}
    with Connection(Remote(yard.address)) as connection:
        Blobs(connection, function=BLAKE3).upload(content)
    for digest, data in content.items():
        yard.cli("cas", "download-file", digest, tmp_path / "out")
        assert (tmp_path / "out").read_bytes() == data


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["upload-file", "absent"], "cannot read absent: No such file"),
        (["upload-file", "."], "it is a folder"),
        (["upload-dir", "server.log"], "Not a directory"),
        (["download-file", "abc", "out"], "'abc' is not a digest"),
        (["download-file", ABSENT, "out"], "missing from the store"),
        (["download-file", ABSENT, "."], "Is a directory"),
        (["download-dir", ABSENT, "out"], "missing from the store"),
        (["upload-dummy", "--instance-name", "a/blobs"], "has the reserved word 'blobs'"),
        (["download-file", ABSENT, "file", "--instance-name", "blobs"], "has the reserved word 'blobs'"),
        (["upload-dummy", "--remote", "unix:no-server"], "cannot reach a server"),
    ],
)
def test_a_mistake_gets_one_clear_line(yard, arguments, message):
    done = yard.cli("cas", *arguments, check=False)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert message in done.stderr.splitlines()[-1]


def test_help_does_not_load_grpc():
    command = [sys.executable, "-X", "importtime", *MATCHYARD[1:], "cas", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "upload-dir" in done.stdout
    assert "verify" in done.stdout
    assert "grpc" not in done.stderr


@pytest.mark.slow
def test_transfers_ride_out_a_restart(farm):
    server = farm.start_server()
    rng = random.Random(0)
    before, during = rng.randbytes(64 * MIB), rng.randbytes(8 * MIB)
    with Connection(Remote(farm.address)) as connection, ThreadPoolExecutor() as pool:
        blobs = Blobs(connection)
        blobs.upload({Digest.of(before): before})
        chunks = blobs.stream(Digest.of(before))
        first = next(chunks)
        server.kill()
        rest = pool.submit(b"".join, chunks)
        upload = pool.submit(blobs.upload, {Digest.of(during): during})
        server.start()
        assert Digest.of(first + rest.result()) == Digest.of(before)
        upload.result()
        assert blobs.read(Digest.of(during)) == during


@pytest.mark.clients
def test_another_projects_server(farm, tmp_path):
    remote = f"--remote=127.0.0.1:{(port := free_port())}"
    casd = subprocess.Popen([tools.buildbox_casd(), f"--bind=127.0.0.1:{port}", tmp_path / "casd"])
    try:
        wait_until(lambda: farm.cli("cas", "upload-dummy", remote, check=False).returncode == 0, "buildbox-casd")
        source = make_folder(tmp_path / "source")
        farm.cli("cas", "download-dir", farm.json("cas", "upload-dir", source, remote)["digest"], "copy", remote)
        assert contents(tmp_path / "copy") == contents(source)
    finally:
        casd.kill()
        casd.wait()


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_a_download_to_stdout_adds_to_the_file_that_is_there(yard, tmp_path, name):
    (tmp_path / "a").write_text("blob\n")
    digest = yard.cli("cas", "upload-file", tmp_path / "a").stdout.strip()
    download = [*MATCHYARD, "--remote", yard.address, "cas", "download-file", digest, name]
    line = '{ echo head; "$@"; "$@"; echo foot; } > all'
    subprocess.run(["sh", "-c", line, "sh", *download], cwd=tmp_path, env=yard.env, check=True, timeout=100)
    assert contents(tmp_path) == {"a": ("file", b"blob\n"), "all": ("file", b"head\nblob\nblob\nfoot\n")}


def test_a_download_that_is_terminated_leaves_nothing(yard, tmp_path):
    (tmp_path / "a").write_text("blob")
    digest, folder = yard.cli("cas", "upload-file", tmp_path / "a").stdout.strip(), tmp_path / "into"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        remote = f"127.0.0.1:{silent.getsockname()[1]}"
        command = [*MATCHYARD, "--remote", remote, "cas", "download-file", digest, folder / "a"]
        with subprocess.Popen(command, env=yard.env) as download, silent.accept()[0]:
            assert list(folder.iterdir())
            download.terminate()
            assert download.wait(60) == 128 + signal.SIGTERM
    assert not list(folder.iterdir())
