"""Folders of inputs pass from one action to the next, at any path, and bring nothing of the earlier action along."""

import os
import random
import sys

import pytest

from matchyard.common.limits import MIB
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.worker.inputs.spares import SPARE_BYTES_MIN, SPARE_ENTRIES_MIN
from tests.harness import lacking, wait_until
from tests.worker.rig import Link, Program, sleepers, unique_sleep

LARGE = "large" * (SPARE_BYTES_MIN // 4)


def library(name, files=SPARE_ENTRIES_MIN, size=1):
    """A folder that is just large enough to be kept as a spare."""
    return {"a": {"f": name, "link": Link("f")}, "b": {str(n): f"{name}{n}" * size for n in range(files)}}


def start_listing(yard, inputs):
    """Returns a function that checks that the action saw exactly its inputs, with the usual modes and times."""
    odd = "find . ! -type l ! -perm 644 ! -perm 755; find . -type f -links +1; find . -newermt 2001-01-01"
    wait = yard.start(odd, inputs, output_paths=["."], output_directory_format=re_pb.Command.DIRECTORY_ONLY)

    def check():
        done = wait().ok()
        assert (done.stdout, done.result.output_directories[0].root_directory_digest) == ("", done.input_root)

    return check


def test_a_folder_is_moved_to_wherever_it_is_wanted_and_not_copied(yard):
    if "copied afresh" in yard.start_bot("--slots", "1").log:
        lacking("the temporary folder is on a file system, such as tmpfs, on which a bot keeps no trees")
    # In a tree this large, the bot keeps even the files that it made last.
    python, numpy, tool = {str(n): "" for n in range(2000)}, library("numpy"), {"tool": LARGE}

    def ctime(path, inputs):
        """Each copy of a file has its own."""
        return yard.run(f"stat -c %z {path}", inputs).ok().stdout

    first = {"1.runfiles": {"main": "1", "python": python, "pip": {"numpy": numpy, "own": "1"}}}
    of_python, of_numpy = ctime("*/python/7", first), ctime("*/pip/numpy/a/f", first)
    # It goes deeper, and then takes the place of another folder.
    assert ctime("x/y/z/7", {"x": {"y": {"z": python}}, "bin": tool}) == of_python
    assert ctime("bin/7", {"bin": python, "x": tool}) == of_python
    # The last two actions did not want this one, so it comes out of the middle of a spare.
    assert ctime("n/a/f", {"n": numpy, "p": python}) == of_numpy
    assert ctime("n/7", {"p": numpy, "n": python}) == of_python
    start_listing(yard, {"one": numpy, "two": numpy, "three": {"a": numpy["a"]}, "p": python})()


MAPPING = "import mmap; file = open('a/f', 'r+b'); pages = mmap.mmap(file.fileno(), 0); pages[0] += 1"
HARMS = [
    "echo >> a/f; echo >> large",
    "cp -p a/f $TMPDIR; printf X | dd of=a/f conv=notrunc; touch -r $TMPDIR/f a/f",
    "chmod 600 a/f; chmod 700 b",
    "chmod 0 .",
    "touch a/f b; touch -h a/link",
    "mv a c; mv b a; mv c b",
    "mv b/1 a/f; ln -sf other a/link",
    "rm -r b a/f",
    "mv a ../moved; ln -s ../moved a",
    'mv "$PWD" ../moved; mkdir "$PWD"',
    "ln a/f b/new; ln -f b/1 b/2",
    "ln a/f ../link; echo >> ../link; rm ../link",
    "mkdir a/__pycache__; touch b/new",
]


def test_a_moved_folder_shows_nothing_that_the_action_before_did_to_it(each_bot):
    shared = library("shared") | {"large": LARGE}
    # A sandbox does not show the tests' own Python.
    mapping = [f'{sys.executable} -c "{MAPPING}"'] if "sandbox none" in each_bot.bot.log else []
    for number, harm in enumerate(HARMS + mapping):
        # By now the bot relies on its watches.
        each_bot.run(f"cd {number}/lib; {harm}", {str(number): {"lib": shared, "own": str(number)}}).ok()
        if number % 2:
            start_listing(each_bot, {"between": library("other")})()
        for place in ("here", "there"):
            start_listing(each_bot, {place: shared})()


def test_slots_that_trade_folders_never_see_each_others_changes(yard):
    """The budget is so small that spares are evicted while others are taken."""
    bot, chance = yard.start_bot("--slots", "4", "--max-storage", "2MiB"), random.Random(1)
    libraries = [library(str(number)) | {"tool": Program(LARGE + str(number))} for number in range(4)]

    def folder(depth):
        names = chance.sample("pqr", chance.randint(1, 2))
        return {
            name: folder(depth - 1) if depth and chance.random() < 0.5 else chance.choice(libraries) for name in names
        }

    checks = []
    for _ in range(30):
        harm = f"cd $(dirname $(find . -name tool | head -1)); {chance.choice(HARMS)}"
        checks += [yard.start(harm, folder(2)), start_listing(yard, folder(2))]
    for check in checks:
        check()
    assert "warning" not in bot.log


def disk_use(folder):
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
    return sum(os.lstat(path).st_size for path in paths)


def test_spare_folders_and_grown_inputs_stay_within_the_budget(yard):
    bot = yard.start_bot("--slots", "1", "--max-storage", "2MiB")
    for number in range(10):
        yard.run("true", {f"lib{number}": library(str(number), size=8000)}).ok()
        assert disk_use(bot.work_dir) <= 2 * MIB
    inputs = {"lib": library("grown")}
    for script in ("true", "true", f"head -c {3 * MIB} /dev/zero >> lib/a/f"):
        yard.run(script, inputs).ok()
    assert disk_use(bot.work_dir) <= 2 * MIB


@pytest.mark.parametrize("harm", ["changed", "deleted", "killed"])
def test_harm_to_a_spare_folder_reaches_no_action(yard, harm):
    bot, shared = yard.start_bot("--slots", "1"), library("shared")
    # With so large a file among the last that it made, the bot keeps all of them.
    shared["b"]["large"] = "x" * MIB
    if "copied afresh" in bot.log:
        lacking("the temporary folder is on a file system, such as tmpfs, on which a bot keeps no trees")

    for inputs in ({"lib": shared}, {"lib": shared}, {"other": "1"}):
        yard.run("true", inputs).ok()
    (file,) = bot.work_dir.glob("run/*/a/f")
    if harm == "deleted":
        file.parent.parent.rename(bot.work_dir / "gone")
    else:
        file.write_text("SHARED")
    if harm == "killed":
        yard.start(f"sleep {(seconds := unique_sleep())}", {"lib": library("running")}, timeout=1)
        wait_until(lambda: sleepers(seconds))
        bot.restart()
        wait_until(lambda: bot.log.count("registered") == 2 and not file.exists())
    start_listing(yard, {"elsewhere": shared})()
