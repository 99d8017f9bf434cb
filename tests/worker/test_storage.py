"""The cache, staged trees and the work folder."""

import contextlib
import math
import os
import random
import sys
from pathlib import Path

import psutil
import pytest

from matchyard.client.blobs import Blobs
from matchyard.common.errors import BadRequest, Code, SetupError
from matchyard.common.limits import MIB, TREE_DEPTH_MAX
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import EMPTY, SHA256, Digest, MissingBlobs
from matchyard.worker.inputs.blob_cache import BlobCache
from matchyard.worker.inputs.directories import DirectoryCache
from matchyard.worker.inputs.disk_budget import DiskBudget
from matchyard.worker.system.work_folder import WorkDir
from tests.harness import lacking, wait_until
from tests.worker.rig import Link, Program, sleepers, unique_sleep


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def bytes_in(folder):
    """It is infinite if a file goes meanwhile."""
    try:
        return sum(path.stat().st_size for path in files_in(folder))
    except FileNotFoundError:
        return math.inf


def test_any_tree_can_follow_any_other(yard):
    """Few names and contents, so that each tree overlaps the one that it is made from."""
    chance = random.Random(1)
    contents = ["", "x", "y" * 200_000, "z" * 200_000]

    def folder(depth):
        kinds = [
            lambda: chance.choice(contents),
            lambda: Program(chance.choice(contents)),
            lambda: Link(chance.choice("ab")),
            *[lambda: folder(depth - 1)] * depth,
        ]
        return {name: chance.choice(kinds)() for name in chance.sample("abcd", chance.randint(0, 4))}

    yard.start_bot("--slots", "1")
    harms = ["true", "echo 1 >> a", "rm -rf b", "mv a c", "chmod -R u+x .", "mkdir d; touch d/a d/new", "ln a new"]
    for _ in range(40):
        inputs = folder(3)
        done = yard.run("true", inputs, output_paths=["."], output_directory_format=re_pb.Command.DIRECTORY_ONLY).ok()
        assert done.result.output_directories[0].root_directory_digest == done.input_root
        yard.run(chance.choice(harms), inputs)


@pytest.mark.parametrize(
    "harm", ["touch d/e/new", "chmod 700 d/e", "rm d/e/f", "mv d/e d/x; mkdir d/e", "echo >> d/e/f"]
)
def test_a_tree_that_has_long_been_clean_is_still_checked(yard, harm):
    yard.start_bot("--slots", "1")
    inputs, look = {"d": {"e": {"f": "original"}}}, "sleep 0.03; stat -c '%n %a' $(find d); cat d/e/f"
    clean = [yard.run(look, inputs).ok().stdout for _ in range(4)]
    yard.run(f"{harm}; sleep 0.03", inputs).ok()
    assert {yard.run(look, inputs).ok().stdout, *clean} == {"d 755\nd/e 755\nd/e/f 644\noriginal"}


@pytest.mark.slow
def test_no_kind_of_change_escapes_the_watches_on_a_large_tree(yard):
    bot = yard.start_bot("--slots", "1")
    filler = {str(number): "" for number in range(2000)}
    inputs = {"filler": filler, "a": {"f": "first"}, "b": {"f": "other"}}
    mapping = "import mmap; file = open('a/f', 'r+b'); pages = mmap.mmap(file.fileno(), 0); pages[0] += 1"
    harms = [
        "echo >> a/f",
        "chmod 600 a/f",
        "truncate -s 1 a/f",
        "mkdir new; ln a/f new/link; echo >> new/link; rm -r new",
        "ln a/f $TMPDIR/link; echo >> $TMPDIR/link",
        "mv a c; mv b a; mv c b",
        "mv a/f b/f",
        f'{sys.executable} -c "{mapping}"',
        # More events than the kernel queues, with ours last.
        "for turn in 1 2 3 4 5 6 7 8 9; do touch filler/*; done; echo >> a/f",
    ]

    def watches():
        descriptors = Path(f"/proc/{bot.pid}/fdinfo").iterdir()
        with contextlib.suppress(FileNotFoundError):
            return sum(path.read_text().count("inotify wd:") for path in descriptors)

    for harm in harms:
        for _ in range(4):
            assert yard.run("sleep 0.02; stat -c %a a/f; cat a/f b/f", inputs).ok().stdout == "644\nfirstother", harm
        if sys.platform == "linux" and "copied afresh" not in bot.log:
            wait_until(lambda: watches() == len(filler) + 2, "every file to be watched", 5)
        yard.run(harm, inputs).ok()
    assert yard.run("cat a/f", inputs).ok().stdout == "first"


def test_many_slots_share_programs_through_a_cache_that_churns(yard):
    yard.start_bot("--slots", "8", "--max-storage", "1MiB", "--health-command", "true", "--health-period", "10ms")
    tools = [Program(f"#!/bin/sh\necho {number}; exit\n" + "#" * 200_000) for number in range(6)]
    waits = [yard.start("./tool; echo >> tool", {"tool": tools[turn % 6]}) for turn in range(48)]
    assert [wait().ok().stdout for wait in waits] == [f"{turn % 6}\n" for turn in range(48)]


def test_an_untouched_input_is_not_copied_again(yard):
    if "copied afresh" in yard.start_bot().log:
        lacking("the temporary folder is on a file system, such as tmpfs, on which a bot keeps no trees")
    tool = random.Random(2).randbytes(2 * MIB)
    first = yard.run("ls -i tool", {"tool": tool, "source": "1"}).ok().stdout
    # Were it copied, the new files would take the number that it had freed.
    yard.run("touch 1 2 3", {"other": "2"}).ok()
    assert yard.run("cd bin; ls -i tool", {"bin": {"a": "3", "tool": tool}}).ok().stdout == first


@pytest.mark.parametrize("disk_bytes", [None, 64 * MIB], ids=["disk", "tmpfs"])
def test_a_write_through_a_memory_mapping_reaches_no_later_action(yard, disk_bytes):
    """On tmpfs, writing to a page that was read first changes none of the file's times."""
    yard.start_bot("--sandbox", "none", disk_bytes=disk_bytes)
    inputs = {"in": "a" * 2 * MIB}
    harm = "import mmap; file = open('in', 'r+b'); pages = mmap.mmap(file.fileno(), 0); pages[0] += 1"
    assert yard.run([sys.executable, "-c", harm + "; print(pages[:2].decode())"], inputs).ok().stdout == "ba\n"
    assert yard.run("head -c 2 in", inputs).ok().stdout == "aa"


def test_what_an_action_leaves_above_its_root_reaches_no_later_action(yard):
    yard.start_bot("--sandbox", "none")
    yard.run("mkdir ../node_modules", {"in": "a"}).ok()
    assert yard.run("ls ..", {"in": "a"}).ok().stdout == "root\n"


def test_the_work_folder_stays_within_its_bound(yard):
    bot, chance = yard.start_bot("--max-storage", "2MiB"), random.Random(3)
    for size in [300_000] * 10 + [5 * MIB]:
        data = chance.randbytes(size)
        assert yard.run("cat a b/c > o", {"a": data, "b": {"c": data}}, output_paths=["o"]).files == {"o": 2 * data}
        # The bot keeps a job's outputs until the reply to its report.
        wait_until(lambda: bytes_in(bot.work_dir) <= 2 * MIB, "the folder to be within its bound")
    assert len(files_in(bot.work_dir / "cache")) > 1
    yard.run("true", {f"many-{number}": "x" for number in range(600)}).ok()
    wait_until(lambda: not any(name.startswith("many-") for _, _, names in os.walk(bot.work_dir) for name in names))


@pytest.mark.parametrize("while_stopped", [False, True])
def test_damage_to_the_work_folder_reaches_no_action(yard, while_stopped):
    bot, inputs = yard.start_bot(), {"small": "good", "large": "good" * 300_000}
    before = yard.run("cksum *", inputs).ok().stdout
    if while_stopped:
        bot.kill()
    damaged = [path for path in files_in(bot.work_dir) if path.read_bytes().startswith(b"good")]
    assert len(damaged) >= (2 if "copied afresh" in bot.log else 4)
    for path in damaged:
        times = path.stat()
        with path.open("r+b") as file:
            file.write(b"evil")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    if while_stopped:
        bot.start()
        wait_until(lambda: bot.log.count("registered") == 2)
    assert yard.run("cksum *", inputs).ok().stdout == before


@pytest.mark.slow
def test_a_full_disk_is_the_bots_fault_and_it_recovers(yard):
    yard.start_bot("--sandbox", "none", disk_bytes=4 * MIB)
    chance = random.Random(4)
    for script, inputs in [
        ("cat /dev/zero > o", {}),
        ("cat /dev/zero", {}),
        ("true", {"a": chance.randbytes(5 * MIB)}),
    ]:
        assert "the bot's disk is full" in yard.run(script, inputs).message
    # The cache may grow past this disk, and has to give way.
    for _ in range(8):
        yard.run("true", {"a": chance.randbytes(MIB)}).ok()


def test_large_blobs_stream(yard):
    bot, size = yard.start_bot("--max-storage", "1MiB"), 160 * MIB
    process = psutil.Process(bot.pid)
    made = yard.run(f"head -c {size} /dev/zero").ok().result.stdout_digest
    wait = yard.start("wc -c < big", {"big": re_pb.FileNode(name="big", digest=made)})
    assert wait().ok().stdout.strip() == str(size)
    peak = process.memory_info().rss
    if os.path.exists(status := f"/proc/{bot.pid}/status"):
        with open(status) as lines:
            peak = next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))
    assert peak < size


@pytest.mark.slow
def test_an_action_with_80000_inputs(yard):
    """One blob is at more than 65,000 paths, in a Directory that is over gRPC's usual 4 MiB."""
    yard.start_bot(disk_bytes=512 * MIB)  # A real disk takes longer to free these files than the test takes.
    distinct = {f"d{folder}": {f"f{n}": f"{folder * 100 + n}\n" for n in range(100)} for folder in range(140)}
    inputs = distinct | {"same": {f"f{n}": "" if n % 100 else "1\n" for n in range(66_000)}}
    script = "find . -type f | wc -l; find . -type f -size +0 -exec cat {} + | awk '{ sum += $1 } END { print sum }'"
    assert yard.run(script, inputs).ok().stdout.split() == ["80000", str(sum(range(14_000)) + 660)]


@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_an_input_that_is_lost_while_its_job_is_queued_is_asked_for_again(yard, harm):
    yard.start_bot("--slots", "1")
    seconds, data = unique_sleep(), harm * 100_000
    blocker = yard.start(f"sleep {seconds}; true")
    (sleeper,) = wait_until(lambda: sleepers(seconds))
    queued, digest = yard.start("wc -c < in", {"in": data}), Digest.of(data.encode())
    (stored,) = yard.farm.folder.rglob(f"files/*/sha256-{digest.hash}-*")
    if harm == "deleted":
        stored.unlink()
    else:
        stored.write_text(data.upper())
    sleeper.kill()
    blocker().ok()
    status = queued().status
    assert (status.code, status.details) == (Code.FAILED_PRECONDITION, MissingBlobs([digest]).to_status().details)
    assert Blobs(yard.client.connection).find_missing([digest]) == {digest}
    assert yard.run("wc -c < in", {"in": data}).ok().stdout.strip() == str(digest.size)


def test_an_mtime_that_a_timestamp_cannot_hold_is_refused(yard):
    yard.start_bot("--sandbox", "none", disk_bytes=4 * MIB)  # Unlike ext4, tmpfs keeps such a time.
    node = re_pb.FileNode(name="f", digest=EMPTY[SHA256].to_proto())
    node.node_properties.mtime.seconds, node.node_properties.mtime.nanos = 2**63 - 1, 2**31 - 1
    given = yard.run("true", {"f": node})
    made = yard.run("touch -d @999999999999 f", output_paths=["f"], output_node_properties=["mtime"])
    assert (given.code, made.code) == (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION)
    assert all("'f' has an mtime outside" in done.message for done in (given, made))


def test_names_are_utf8_whatever_the_bots_locale(yard):
    yard.start_bot(env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    data = "部署" * 100_000
    done = yard.run("cp 部署.txt 出/😀", {"源": {"部署.txt": data}}, working_directory="源", output_paths=["出/😀"])
    assert done.ok().files == {"出/😀": data.encode()}


def test_the_cache_evicts_what_was_least_recently_used(tmp_path):
    (folder := tmp_path / "cache").mkdir()
    cache = BlobCache(folder, DiskBudget(3 * 4096))

    def add(data):
        (tmp_path / "new").write_bytes(data)
        assert cache.adopt(Digest.of(data), bytes(tmp_path / "new"))

    def has(cache, data):
        if (descriptor := cache.open(Digest.of(data))) is not None:
            os.close(descriptor)
        return descriptor is not None

    for data in (b"a", b"b", b"c"):
        add(data)
    assert has(cache, b"a")
    add(b"d")
    for reader in (cache, BlobCache(folder, DiskBudget(3 * 4096))):
        assert [has(reader, data) for data in (b"a", b"b", b"c", b"d")] == [True, False, True, True]
    BlobCache(folder, DiskBudget(4096))
    assert len(files_in(folder)) == 1


def store_chain(blobs, depth, width):
    digest, sources = EMPTY[SHA256], {}
    for _ in range(depth):
        nodes = [re_pb.DirectoryNode(name=str(number), digest=digest.to_proto()) for number in range(width)]
        data = re_pb.Directory(directories=nodes).SerializeToString()
        sources[digest := Digest.of(data)] = data
    blobs.upload(sources)
    return digest


def test_the_bot_checks_trees_itself(yard):
    """Our server refuses these first; another may not."""
    blobs, listings = Blobs(yard.client.connection), DirectoryCache()
    assert listings.fetch(blobs, store_chain(blobs, TREE_DEPTH_MAX, 1), [])[0].entries == TREE_DEPTH_MAX
    for reader in (listings, DirectoryCache()):
        with pytest.raises(BadRequest, match="folders deep"):
            reader.fetch(blobs, store_chain(blobs, TREE_DEPTH_MAX + 1, 1), [])
    with pytest.raises(BadRequest, match="more than 2,000,000"):
        listings.fetch(blobs, store_chain(blobs, 12, 10), [])
    with pytest.raises(MissingBlobs):
        listings.fetch(blobs, Digest.of(b"never stored"), [])


def test_a_work_folder_has_one_owner_and_a_version(tmp_path):
    (tmp_path / "project" / "run").mkdir(parents=True)
    with pytest.raises(SetupError, match="no bot made"):
        WorkDir(tmp_path / "project")
    assert (tmp_path / "project" / "run").exists()

    first = WorkDir(tmp_path / "work")
    with pytest.raises(SetupError, match="another bot"):
        WorkDir(tmp_path / "work")
    first.close()
    (tmp_path / "work" / "matchyard-bot").write_text("2\n")
    with pytest.raises(SetupError, match="newer"):
        WorkDir(tmp_path / "work")
