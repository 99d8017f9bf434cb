"""Why an action ran, and the repair of the cache, with actions and results that a test writes by hand."""

from datetime import timedelta

import pytest

from matchyard.client import Digest
from matchyard.common.errors import BadRequest, NotFound
from matchyard.protos import dialect
from matchyard.protos import remote_execution_pb2 as re_pb
from tests.server.wire import Code, platform, refusal, response

pytestmark = pytest.mark.xdist_group("causes")


class Tool:
    """Runs actions as a build tool does. Its targets are like no other test's."""

    def __init__(self, wire):
        self.wire, self.bot, self.build = wire, wire.bot({"os": "linux"}), wire.instance

    def tree(self, files):
        directory, below = re_pb.Directory(), {}
        for path, text in sorted(files.items()):
            name, slash, rest = path.partition("/")
            if slash:
                below.setdefault(name, {})[rest] = text
            else:
                directory.files.add(name=name, digest=self.wire.upload(text.encode()))
        for name, inner in below.items():
            directory.directories.add(name=name, digest=self.tree(inner))
        return self.wire.upload(directory)

    def run(
        self,
        target,
        inputs=None,
        out="out",
        made="made",
        arguments=("cc",),
        env=None,
        exit_code=0,
        skip=False,
        **fields,
    ):
        variables = [{"name": name, "value": value} for name, value in (env or {}).items()]
        command = re_pb.Command(arguments=arguments, environment_variables=variables, output_paths=[out])
        action = re_pb.Action(
            command_digest=self.wire.upload(command), input_root_digest=self.tree(inputs or {}), **fields
        )
        sent = re_pb.RequestMetadata(tool_invocation_id=self.build, target_id=f"//{self.wire.instance}:{target}")
        header = dialect.REQUEST_METADATA_HEADER, sent.SerializeToString()
        stream, name = self.wire.start(self.wire.upload(action), metadata=[header], skip_cache_lookup=skip)
        digest = self.wire.upload(made.encode())
        outputs = {"output_files": [{"path": out, "digest": digest}]}
        if out.endswith(".dir"):
            tree = self.wire.upload(re_pb.Tree(root={"files": [{"name": "file", "digest": digest}]}))
            outputs = {"output_directories": [{"path": out, "tree_digest": tree}]}
        self.bot.run(exit_code=exit_code, **outputs)
        response(stream)
        return self.wire.job(name).id


@pytest.fixture
def tool(wire):
    return Tool(wire)


def test_each_kind_of_change_is_named(tool, client):
    params = {"x.params": "-c\na.c\n"}
    changes = [
        ({}, {"inputs": {"src/config.h": ""}}, "`src/config.h` was added"),
        ({"inputs": {"a/b": "1", "c": ""}}, {"inputs": {"a/b": "2", "c": ""}}, "`a/b` changed"),
        ({"env": {"BUILD_TIME": "1"}}, {"env": {"BUILD_TIME": "2"}}, "`BUILD_TIME` differs"),
        ({"arguments": ["sh", "cc -O1 a"]}, {"arguments": ["sh", "cc -O2 a"]}, "the argument `-O1` became `-O2`"),
        ({"arguments": "ab"}, {"arguments": "ba"}, "the order or the spacing of the arguments changed"),
        ({"inputs": params}, {"inputs": {"x.params": "-c\n-g\na.c\n"}}, "the argument `-g` was added"),
        ({}, {"arguments": ["cc", "b.c"], "inputs": {"b.c": ""}}, "`b.c` was added"),
        ({}, {"platform": platform({"os": "linux"})}, "the platform property `os` differs"),
        ({}, {"timeout": {"seconds": 9}}, "the timeout changed"),
        ({"exit_code": 1}, {}, "its last run did not succeed, and so was not cached"),
        ({}, {"skip": True}, "the client asked for a fresh run"),
        ({"do_not_cache": True}, {"do_not_cache": True}, "caching is off for it"),
        ({"out": "bazel-out/dbg/o"}, {"out": "bazel-out/opt/o"}, "the configuration changed from `dbg` to `opt`"),
    ]
    for index, (before, after, text) in enumerate(changes):
        tool.build, salt = f"{tool.wire.instance} before", b"%d" % index
        old = tool.run(index, salt=salt, **before)
        tool.build = tool.wire.instance
        diff = client.jobs.diff(tool.run(index, salt=salt, **after))
        assert (diff.other_id, diff.causes[0].text) == (old, text)
        assert client.jobs.diff(old).causes[0].kind == "FIRST_RUN"


def test_a_changed_input_is_followed_back_and_a_build_is_grouped_by_first_cause(tool, client):
    def build(name, header, stamp):
        tool.build = f"{tool.wire.instance}-{name}"
        library = f"{tool.wire.instance} {header}"
        tool.run("lib", {"config.h": header}, "bazel-out/k8/lib.o", library)
        tool.run("app", {"bazel-out/k8/lib.o": library}, "bazel-out/k8/app", f"app {library}")
        test = tool.run("test", {"bazel-out/k8/t.runfiles/_main/app": f"app {library}"}, "log")
        stamp = f"{tool.wire.instance} {stamp}"
        tool.run("gen", {}, "bazel-out/k8/gen.h", stamp, do_not_cache=True)
        tool.run("user", {"bazel-out/k8/gen.h": stamp}, "user.o")
        return test

    build("old", "1", "noon")
    [cause] = client.jobs.diff(build("new", "2", "dusk")).causes
    assert (cause.text, [step.target.rpartition(":")[2] for step in cause.steps]) == (
        "`config.h` changed",
        ["app", "lib"],
    )
    why = client.builds.why(tool.build)
    assert [(group.actions, group.cause.text) for group in why.groups] == [
        (3, "`config.h` changed"),
        (1, "caching is off for it"),
        (1, f"`//{tool.wire.instance}:gen` gave different output for the same inputs"),
    ]
    assert why == client.builds.why(tool.build) and why.executed == 5


def test_the_time_in_a_stamp_is_not_the_first_cause(tool, client):
    for version in "12":
        job = tool.run("app", {"bazel-out/volatile-status.txt": version, "bazel-out/k8/lib.o": version})
    assert [cause.subject for cause in client.jobs.diff(job).causes] == [
        "bazel-out/k8/lib.o",
        "bazel-out/volatile-status.txt",
    ]


def test_a_folder_is_followed_to_the_job_that_made_that_content(tool, client):
    folder = f"bazel-out/{tool.wire.instance}.dir"
    tool.run("gen", {"mine": "1", "theirs": "1"}, folder, "old")
    tool.run("user", {f"{folder}/file": "old"})
    tool.run("gen", {"mine": "2", "theirs": "1"}, folder, "new")
    tool.run("gen", {"mine": "1", "theirs": "2"}, folder, "another branch's")
    assert client.jobs.diff(tool.run("user", {f"{folder}/file": "new"})).causes[0].text == "`mine` changed"


def test_any_two_jobs_can_be_compared_and_values_are_shown_only_on_request(tool, client):
    one = tool.run("one", env={"MODE": "a", "API_TOKEN": "x"})
    two = tool.run("two", env={"MODE": "b", "API_TOKEN": "y"})

    def values(**options):
        return [(found.name, found.before, found.after) for found in client.jobs.diff(two, one, **options).differences]

    assert values() == [("API_TOKEN", "***", "***"), ("MODE", "***", "***")]
    assert values(with_values=True) == [("API_TOKEN", "***", "***"), ("MODE", "a", "b")]
    with pytest.raises(NotFound, match="no job 999999"):
        client.jobs.diff(two, 999_999)
    with pytest.raises(BadRequest, match="with itself"):
        client.jobs.diff(two, two)


def test_a_removed_entry_is_gone_at_once_and_its_action_says_so(tool, wire, client):
    job = tool.run("a")
    entry = client.cache.get(job=job)
    assert (entry.job_id, entry.bot, entry.writer, entry.outputs[0].path) == (job, tool.bot.id, "127.0.0.1", "out")
    wire.GetActionResult(action_digest=entry.action.to_proto())
    assert client.cache.remove(str(entry.action)) and not client.cache.remove(job=job)
    refusal(Code.NOT_FOUND, wire.GetActionResult, action_digest=entry.action.to_proto())
    assert client.jobs.diff(tool.run("a")).causes[0].text == "its result was evicted or removed"


def test_a_retry_answers_from_the_cache_and_a_rerun_replaces_the_entry(tool, client):
    job = tool.run("a")
    [copy] = client.jobs.retry(job)
    assert client.jobs.get(copy).cached and client.jobs.diff(copy).causes[0].kind == "CACHE_HIT"
    [rerun] = client.jobs.retry(job, rerun=True)
    tool.bot.run(stdout_raw=b"again")
    assert client.cache.get(job=job).job_id == rerun
    assert client.jobs.diff(rerun).causes[0].kind == "CACHE_SKIPPED"
    assert client.jobs.get(client.jobs.retry(rerun)[0]).cached


def test_a_purge_takes_what_passes_every_filter(tool, wire, client):
    made = client.jobs.get(tool.run("a")).action_digest
    uploaded = Digest.of(b"uploaded")
    wire.UpdateActionResult(action_digest=uploaded.to_proto(), metadata=[(dialect.USER_HEADER, b"ci")])

    def would_take(**filters):
        return {one.action for one in client.cache.purge(dry_run=True, **filters).examples}

    assert would_take(everything=True) == would_take(since=timedelta(hours=1)) == {made, uploaded}
    assert (would_take(bot=tool.bot.id), would_take(writer="ci")) == ({made}, {uploaded})
    assert would_take(bot=tool.bot.id, writer="ci") == would_take(until=timedelta(hours=1)) == set()
    assert would_take(instance="another") == set()
    with pytest.raises(BadRequest, match="say which entries"):
        client.cache.purge()
    with pytest.raises(BadRequest, match="cannot be empty"):
        client.cache.purge(bot="")
    assert client.cache.purge(writer="ci").entries == 1
    refusal(Code.NOT_FOUND, wire.GetActionResult, action_digest=uploaded.to_proto())
    assert would_take(everything=True) == {made}
