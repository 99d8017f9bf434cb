"""The folders for outputs and for temporary files pass from one action to the next, and look new to each."""

import os
import random

import pytest

from matchyard.common.errors import Code
from matchyard.common.limits import TREE_DEPTH_MAX
from matchyard.storage.digests import Digest
from matchyard.worker.inputs.added_folders import with_folders
from matchyard.worker.inputs.directories import InputTree, ParsedDirectory
from matchyard.worker.system.files import folder_attributes
from matchyard.worker.system.scratch_folders import ScratchFolders
from matchyard.worker.system.work_folder import WorkDir
from tests.harness import lacking, program
from tests.worker.rig import Link

LISTING = "find . ! -name input -printf '%P\\n'; find . -type d ! -perm 755; find . -newermt 2001-01-01"


def listing(yard, inputs, outputs):
    """Lists all but the input files. A folder that does not have the usual mode and time is listed twice."""
    return sorted(yard.run(LISTING, inputs, output_paths=outputs).ok().stdout.split())


def test_an_outputs_folder_is_not_made_again(yard):
    if "copied afresh" in yard.start_bot("--slots", "1", "--sandbox", "none").log:
        lacking("the temporary folder is on a file system, such as tmpfs, on which a bot keeps no trees")

    def run(output):
        return yard.run(f"touch {output}; realpath out/bin", output_paths=[output]).ok().stdout.strip()

    # While it is open, no new folder can get its inode number.
    folder = os.open(path := run("out/bin/a/1.o"), os.O_RDONLY)
    try:
        assert run("out/bin/b/2.o") == path
        assert os.path.samestat(os.fstat(folder), os.stat(path))
    finally:
        os.close(folder)


@pytest.mark.parametrize(
    "harm",
    [
        "touch out/bin/stray; mkdir out/bin/more",
        "touch out/bin out",
        "chmod 700 out/bin",
        "chmod 0 out",
        "rm -r out",
        "mv out moved; ln -s moved out",
        "rmdir out/bin; touch out/bin",
    ],
)
def test_an_outputs_folder_shows_nothing_of_the_action_before(each_bot, harm):
    for _ in range(2):
        each_bot.run(harm, output_paths=["out/bin/o"])
        assert listing(each_bot, {}, ["out/bin/o"]) == ["out", "out/bin"]


def test_an_action_has_exactly_the_folders_of_its_own_inputs_and_outputs(each_bot):
    chance = random.Random(1)

    def paths():
        return [chance.choices("ab", k=chance.randint(0, 3)) for _ in range(chance.randint(0, 3))]

    for _ in range(40):
        inputs, with_inputs, with_outputs = {}, paths(), paths()
        for parts in with_inputs:
            folder = inputs
            for name in parts:
                folder = folder.setdefault(name, {})
            folder |= chance.choice([{}, {"input": "1"}])
        expected = {"/".join(parts[:n]) for parts in with_inputs + with_outputs for n in range(1, len(parts) + 1)}
        outputs = sorted({"/".join([*parts, "o"]) for parts in with_outputs})
        assert listing(each_bot, inputs, outputs) == sorted(expected)


def test_a_folder_is_made_only_where_the_symlinks_on_its_path_lead(each_bot):
    inputs = {"deep": {"er": {}}, "link": Link("deep/er")}
    script = "cd -P ../..; find . -type d | sort"
    done = each_bot.run(script, inputs, working_directory="link", output_paths=["../beside/o", "within/o"]).ok()
    assert done.stdout.split() == [".", "./deep", "./deep/beside", "./deep/er", "./deep/er/within"]


@pytest.mark.parametrize(
    ("output", "words"),
    [("input/o", "in the way"), ("d/" * (TREE_DEPTH_MAX + 1) + "o", "folders deep"), ("n" * 300 + "/o", "too long")],
    ids=["file", "deep", "long"],
)
def test_a_folder_that_cannot_be_made_is_refused(each_bot, output, words):
    done = each_bot.run("true", {"input": "1"}, output_paths=[output])
    assert done.code == Code.INVALID_ARGUMENT and words in done.message


@pytest.mark.parametrize(
    "harm",
    [
        "echo printed; echo printed >&2",
        "touch $TMPDIR/left $TMPDIR/.hidden",
        "touch -d 1999-01-01 $TMPDIR",
        "chmod 777 $TMPDIR",
        "chmod 0 $TMPDIR",
        "cd $TMPDIR; seq 1000 | xargs touch; rm *",
        "rmdir $TMPDIR; ln -s $PWD $TMPDIR",
    ],
)
def test_tmp_shows_nothing_of_the_action_before(each_bot, harm):
    look = "cd $TMPDIR; stat -c '%F %a %s' . $TMPDIR; ls -A; find . -mmin +10"
    new = each_bot.run(look).ok().stdout
    assert new.startswith("directory 755") and len(new.splitlines()) == 2
    each_bot.run(harm)
    done = each_bot.run(look).ok()
    assert (done.stdout, done.stderr) == (new, "")


def test_a_folders_flags_reach_no_later_action(each_bot):
    program("chattr")
    inputs, options = {"in": {"input": "1"}}, {"output_paths": ["out/o"]}
    look = "lsattr -d $TMPDIR in out | cut -d ' ' -f 1"
    new = each_bot.run(look, inputs, **options).stdout
    if each_bot.run("chattr +Sd $TMPDIR in out", inputs, **options).result.exit_code:
        lacking("the temporary folder is on a file system that has no such flags")
    assert each_bot.run(look, inputs, **options).ok().stdout == new


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs Linux")
def test_the_value_of_an_extended_attribute_counts_as_an_acls_does(tmp_path):
    seen = []
    for value in (b"1", b"2"):
        os.setxattr(tmp_path, "user.colour", value)
        seen.append(folder_attributes(bytes(tmp_path)))
    assert seen[0] != seen[1]


def test_no_folder_is_staged_whose_name_a_disk_may_take_for_another():
    """Those are made afterwards, if the disk turns out to lack them."""
    empty = ParsedDirectory({}, {}, {}, {b".": 0}, 0, frozenset())
    root, src = Digest.of(b"root"), Digest.of(b"src")
    inputs = InputTree(root, {root: empty._replace(folders={b"src": src}), src: empty}, 1, 0)
    staged = with_folders(inputs, [(name.encode(),) for name in ("Src", "out", "OUT", "\xe9", "E\u0301")])
    assert set(staged.directories[staged.root].folders) == {b"src", b"out", "\xe9".encode()}


@pytest.fixture
def scratch(tmp_path):
    work_dir = WorkDir(tmp_path / "work")
    yield ScratchFolders(work_dir)
    work_dir.close()


def is_given_again(scratch, *, during=lambda tmp: None, after=lambda tmp: None, is_reusable=True):
    """Also checks that the next run's folder is as good as new, and that nothing else is left."""
    tmp = (path := scratch.take()) + b"/tmp"
    held = os.open(path, os.O_RDONLY)
    try:
        os.close(os.open(path + b"/stdout", os.O_CREAT))
        during(tmp)
        scratch.put_back(path, is_reusable=is_reusable)
        after(tmp)
        again = scratch.take()
        assert (os.listdir(again), os.listdir(again + b"/tmp")) == ([b"tmp"], [])
        assert again != path and os.listdir(os.path.dirname(path)) == [os.path.basename(again)]
        return os.path.samestat(os.fstat(held), os.stat(again))
    finally:
        os.close(held)


def test_a_clean_scratch_folder_is_given_again_under_a_new_name(scratch):
    assert is_given_again(scratch)


@pytest.mark.parametrize(
    "harm",
    [
        {"is_reusable": False},
        {"during": lambda tmp: os.mkdir(tmp + b"-beside")},
        {"during": lambda tmp: os.chmod(os.path.dirname(tmp), 0o755)},
        {"after": os.rmdir},
        {"after": lambda tmp: os.mkdir(tmp + b"/stray")},
    ],
    ids=["survivors", "folder beside", "opened up", "deleted while idle", "used while idle"],
)
def test_any_other_scratch_folder_is_replaced(scratch, harm):
    assert not is_given_again(scratch, **harm)
