"""What every action can count on, in every sandbox and for every user."""

import os
import sys

import pytest

from matchyard.common.errors import Code
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import BLAKE3, EMPTY, SHA256, Digest
from tests.harness import program, wait_until
from tests.worker.rig import Link, Program, sleepers, unique_sleep


def test_streams_exit_code_and_timings(each_bot):
    done = each_bot.run("echo one; echo two >&2; echo three > /dev/stderr; cat; exit 3")
    assert (done.code, done.result.exit_code, done.stdout, done.stderr) == (Code.OK, 3, "one\n", "two\nthree\n")
    times = done.result.execution_metadata
    assert times.worker == each_bot.bot.id
    phases = [
        f"{phase}_{end}" for phase in ("input_fetch", "execution", "output_upload") for end in ("start", "completed")
    ]
    stamps = [getattr(times, f"{name}_timestamp").ToNanoseconds() for name in phases]
    assert stamps[0] > 0
    assert stamps == sorted(stamps)


def test_a_signal_is_an_exit_code(each_bot):
    assert each_bot.run("kill -TERM $$").result.exit_code == 143


def test_a_command_inherits_nothing(each_bot):
    script = "ls /proc/$$/fd; grep -E 'SigBlk|SigIgn' /proc/self/status; umask; trap '' TERM; kill 0"
    *descriptors, _, blocked, _, ignored, umask = each_bot.run(script).ok().stdout.split()
    assert (descriptors, umask) == (["0", "1", "2"], "0022")
    # The signals from 32 up are the C library's own.
    assert (int(blocked, 16) | int(ignored, 16)) % 2**31 == 0


def test_the_environment_is_the_commands_and_a_few_defaults(each_bot):
    lines = each_bot.run(["env"], env={"A": "b c", "HOME": "/h"}).ok().stdout.splitlines()
    variables = dict(line.split("=", 1) for line in lines)
    assert variables.keys() - {"PWD"} == {"A", "HOME", "PATH", "TMPDIR"}
    assert (variables["A"], variables["HOME"]) == ("b c", "/h")


def test_the_input_tree_is_as_described(each_bot):
    inputs = {"src": {"部署.txt": "hi", "empty": "", "none": {}}, "tool": Program("x"), "alias": Link("../tool")}
    script = (
        "cat ../src/部署.txt; test -x ../tool -a ! -x empty -a ! -s empty -a -d none && readlink ../alias; touch new"
    )
    assert each_bot.run(script, inputs, working_directory="src").ok().stdout == "hi../tool\n"


def test_node_properties_go_both_ways(each_bot):
    node = re_pb.FileNode(name="f", digest=EMPTY[SHA256].to_proto())
    node.node_properties.mtime.seconds, node.node_properties.unix_mode.value = 1_000_000, 0o664
    done = each_bot.run("true", {"f": node}, output_paths=["f"], output_node_properties=["mtime", "unix_mode"])
    assert done.ok().result.output_files[0].node_properties == node.node_properties


@pytest.mark.parametrize("harm", ["true", "touch -h d/in link d .", "touch d/new; rm d/new", "rm -r d"])
def test_inputs_that_state_no_mtime_have_one_fixed_time_in_a_kept_tree_too(each_bot, harm):
    inputs = {"d": {"in": "a" * 300_000, "empty": {}}, "link": Link("d/in"), "small": ""}
    each_bot.run(harm, inputs).ok()
    for added in ({}, {"more": "x"}):
        done = each_bot.run("find . -printf '%Ts\\n'", inputs | added, output_paths=["d/made/for/output"]).ok()
        assert done.stdout.split() == ["946684800"] * (8 + len(added))


def test_make_finds_nothing_to_do_whichever_input_was_staged_last(each_bot):
    inputs = {"Makefile": "target: source folder\n\tfalse\n", "folder": {}, "target": "t" * 300_000}
    for source in ("old", "new"):
        each_bot.run([program("make"), "-q"], inputs | {"source": source}).ok()


@pytest.mark.parametrize(
    ("program", "options"),
    [
        ("run.sh", {"working_directory": "bin"}),
        ("../bin/run.sh", {"working_directory": "absent"}),
        ("run.sh", {"env": {"PATH": "/nowhere:bin"}}),
        ("bin/bare", {}),
    ],
)
def test_the_program_is_found(each_bot, program, options):
    inputs = {"bin": {"run.sh": Program("#!/bin/sh\necho ran"), "bare": Program("echo ran")}}
    assert each_bot.run([program], inputs, **options).ok().stdout == "ran\n"


@pytest.mark.parametrize(("program", "reason"), [("absent", "not found"), ("./data", "Permission denied")])
def test_a_program_that_cannot_start_is_final(each_bot, program, reason):
    done = each_bot.run([program], {"data": "x"})
    assert done.code == Code.FAILED_PRECONDITION
    assert program in done.message
    assert reason in done.message


def test_twenty_thousand_arguments(each_bot):
    words = [f"it's {n}" for n in range(20_000)]
    assert each_bot.run(["printf", "%s\\n", *words]).ok().stdout.splitlines() == words


def test_outputs_of_each_kind(each_bot):
    script = "mkdir a/b a/b/e empty; echo 1 > a/b/f; chmod +x a/b/f; ln -s /nix/x a/b/l; ln -s nowhere link"
    paths = ["a/b", "a/b/f", "absent", "empty", "link"]
    done = each_bot.run(script, output_paths=paths, output_files=["a/b"]).ok()
    assert done.files == {"a/b/f": b"1\n"}
    assert done.result.output_files[0].is_executable
    assert [(link.path, link.target) for link in done.result.output_symlinks] == [("link", "nowhere")]
    assert done.tree("empty").SerializeToString() == b"\x0a\x00"
    root = done.tree("a/b").root
    assert (root.directories[0].name, root.files[0].name, root.symlinks[0].target) == ("e", "f", "/nix/x")


def test_a_tree_is_canonical_with_parents_first(each_bot):
    script = "mkdir -p a/x z/deep/x; touch a/x/f z/deep/x/f ～ 😀"
    done = each_bot.run(
        script,
        working_directory="w",
        output_paths=["../w"],
        output_directory_format=re_pb.Command.DIRECTORY_ONLY,
        function=BLAKE3,
    ).ok()
    tree, entry = done.tree("../w"), done.result.output_directories[0]
    assert [file.name for file in tree.root.files] == ["～", "😀"]
    order = [Digest.of(folder.SerializeToString(), BLAKE3).hash for folder in (tree.root, *tree.children)]
    assert len(order) == len(set(order)) == 4
    for place, folder in enumerate((tree.root, *tree.children)):
        assert all(order.index(child.digest.hash) > place for child in folder.directories)
    assert done.read(entry.root_directory_digest) == tree.root.SerializeToString()


def test_the_old_output_fields(each_bot):
    script = "echo 1 > f; ln -s f lf; ln -s d ld; ln -s nowhere dangling"
    fields = {"output_files": ["dangling", "f", "lf"], "output_directories": ["", "d", "ld"]}
    result = each_bot.run(script, {"d": {}}, **fields).ok().result
    assert [entry.path for entry in result.output_directories] == ["", "d"]
    assert [link.path for link in result.output_file_symlinks] == ["dangling", "lf"]
    assert [link.path for link in result.output_directory_symlinks] == ["ld"]
    assert not result.output_symlinks


def test_a_path_in_both_old_fields_may_be_of_either_kind(each_bot):
    paths = ["d", "dangling", "f", "ld", "lf"]
    script = "mkdir d; echo 1 > f; ln -s f lf; ln -s d ld; ln -s nowhere dangling"
    done = each_bot.run(script, output_files=paths, output_directories=paths).ok()
    assert done.files == {"f": b"1\n"}
    assert [entry.path for entry in done.result.output_directories] == ["d"]
    assert [link.path for link in done.result.output_file_symlinks] == ["dangling", "lf"]
    assert [link.path for link in done.result.output_directory_symlinks] == ["ld"]
    assert not done.result.output_symlinks


@pytest.mark.parametrize(
    ("script", "fields", "code", "words"),
    [
        ("mkdir o", {"output_files": ["o"]}, Code.FAILED_PRECONDITION, "is a directory"),
        ("touch f; ln -s f o", {"output_directories": ["o"]}, Code.FAILED_PRECONDITION, "symlink to a file"),
        ("mkfifo o", {"output_paths": ["o"]}, Code.FAILED_PRECONDITION, "FIFO"),
        ("mkdir o; touch o/$(printf '\\377')", {"output_paths": ["o"]}, Code.FAILED_PRECONDITION, "not UTF-8"),
        ("rmdir d; ln -s /etc d", {"output_paths": ["d/passwd"]}, Code.FAILED_PRECONDITION, "out of the input root"),
        ("true", {"output_paths": ["up/made/o"]}, Code.INVALID_ARGUMENT, "out of the input root"),
        ("true", {"working_directory": "up"}, Code.INVALID_ARGUMENT, "out of the input root"),
        ("true", {"output_paths": ["file/o"]}, Code.INVALID_ARGUMENT, "in the way"),
        ("true", {"env": {"A=B": ""}}, Code.INVALID_ARGUMENT, "A=B"),
        ("yes", {}, Code.FAILED_PRECONDITION, "printed more than"),
        ("truncate -s 17M o", {"output_paths": ["o"]}, Code.FAILED_PRECONDITION, "--max-output"),
    ],
)
def test_refusals(each_bot, script, fields, code, words):
    done = each_bot.run(script, {"up": Link(".."), "file": "x"}, **fields)
    assert done.code == code
    assert words in done.message


def test_a_timeout_keeps_partial_output_and_kills_everything(each_bot):
    seconds = unique_sleep()
    done = each_bot.run(f"echo hi; echo part > o; setsid sleep {seconds} & wait", timeout=0.5, output_paths=["o"])
    assert (done.code, done.stdout, done.files) == (Code.DEADLINE_EXCEEDED, "hi\n", {"o": b"part\n"})
    assert not sleepers(seconds)


def test_a_command_leads_a_session_if_this_python_can_start_one(yard):
    try:
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", ":"], {}, setsid=True), 0)
        can = True
    except NotImplementedError:
        can = False
    yard.start_bot()
    code = "import os; print(os.getpgid(0) == os.getpid(), os.getsid(0) == os.getpid())"
    assert yard.run([sys.executable, "-c", code]).ok().stdout == f"True {can}\n"


def test_a_daemon_does_not_outlive_its_action(each_bot):
    seconds = unique_sleep()
    daemon = f"setsid sh -c 'cd /; env -i sleep {seconds} & echo $! > $HOME/pid'"
    each_bot.run(f"{daemon}; until grep -q ^sleep /proc/$(cat $HOME/pid)/cmdline; do :; done").ok()
    assert not sleepers(seconds)


@pytest.mark.parametrize(
    "harm",
    [
        "chmod +w d/in; echo more >> d/in",
        "cp -p d/in was; printf X | dd of=d/in conv=notrunc; touch -r was d/in",
        "chmod +x d/in; chmod 500 d",
        "touch d/new; ln -sf elsewhere link",
        "mv d e; ln -s e d",
        "rm d/in link; mkdir -p d/in/x link; chmod 000 d/in/x d/in d .",
        "n=$(printf '%0200d' 0); for i in $(seq 25); do mkdir $n; cd -P $n; done; chmod 000 .",
    ],
)
@pytest.mark.parametrize("size", [10, 300_000])
def test_an_action_cannot_change_what_the_next_one_sees(each_bot, harm, size):
    inputs = {"d": {"in": "a" * size}, "link": Link("d/in")}
    look = "find . -printf '%p %y %m %l\\n' | sort; cksum link"
    before = each_bot.run(look, inputs).ok().stdout
    each_bot.run(harm, inputs).ok()
    assert each_bot.run(look, inputs).ok().stdout == before


def test_an_action_cannot_change_what_one_beside_it_sees(each_bot):
    inputs, seconds = {"in": "original"}, unique_sleep()
    reader = each_bot.start(f"sleep {seconds}; cat in", inputs)
    (sleeper,) = wait_until(lambda: sleepers(seconds))
    writer = each_bot.start(f"chmod +w in; echo changed > in; sleep {seconds}1; true", inputs)
    (second,) = wait_until(lambda: sleepers(seconds + "1"))
    sleeper.kill()
    assert reader().ok().stdout == "original"
    second.kill()
    writer().ok()


def test_outputs_are_found_from_where_a_linked_working_directory_leads(each_bot):
    inputs = {"w": Link("a/b"), "a": {"b": {}}}
    done = each_bot.run("echo 1 > ../o; touch f", inputs, working_directory="w", output_paths=[".", "../o"]).ok()
    assert done.files == {"../o": b"1\n"}
    assert [file.name for file in done.tree(".").root.files] == ["f"]


def test_an_action_may_remove_its_own_root(each_bot):
    assert each_bot.run('rm -r "$PWD"; echo done', {"o": "x"}, output_paths=["o"]).ok().files == {}


def test_locked_outputs_are_still_collected(each_bot):
    script = "mkdir d/e; echo 1 > d/e/f; echo 2 > p/g; chmod 000 d/e/f d/e d p/g p"
    done = each_bot.run(script, {"d": {}}, output_paths=["d", "p/g"]).ok()
    assert done.files == {"p/g": b"2\n"}
    assert done.read(done.tree("d").children[0].files[0].digest) == b"1\n"
