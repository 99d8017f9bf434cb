"""Streams of build events, and what can be read of them, on each back end."""

import time
from datetime import timedelta

import pytest

from matchyard.client import Client
from matchyard.common.errors import BadRequest, NotFound
from matchyard.protos import dialect
from matchyard.protos import remote_execution_pb2 as re_pb
from tests.builds import events
from tests.builds.events import Stream, completed, configured, file_set, finished, metadata, printed, started
from tests.harness import wait_until
from tests.server.wire import Code, Wire, refusal, response
from tests.services import Postgres

pytestmark = pytest.mark.xdist_group("build-events")


def test_a_build_can_be_read_while_it_runs(wire, client):
    stream = Stream(wire).send(started("test"), configured("@@//a:one"), printed("Loading\n[1 / 2] one\n"))
    build = client.builds.get(stream.id)
    assert (build.status, build.command, build.targets) == ("RUNNING", "test", {"UNFINISHED": 1})
    stream.send(printed("\r\x1b[1A\x1b[K\x1b[32mINFO:\x1b[0m done\n"), completed("//a:one"))
    assert client.builds.console(stream.id) == "Loading\nINFO: done\n"
    stream.end(completed("//a:one", success=False, configuration="arm"), finished(1))
    build = client.builds.get(f"http://farm/builds/{stream.id.replace('-', '%2D')}#failure")
    assert (build.status, build.exit_code, build.targets) == ("FAILED", 1, {"BUILT": 1, "FAILED": 1})
    assert [(one.label, one.kind, one.status) for one in client.builds.targets(stream.id)] == [
        ("//a:one", "genrule", "BUILT"),
        ("//a:one", "genrule", "FAILED"),
    ]
    assert build.failures[0].output == "Loading\nINFO: done\n"


def test_a_cut_stream_shows_as_disconnected_and_resumes_without_repeats(wire, client):
    stream = Stream(wire).send(started(), printed("one\n"), printed("two\n"))
    stream.call.cancel()
    wait_until(lambda: client.builds.get(stream.id).status == "DISCONNECTED")
    assert [one.id for one in client.builds.list(status="disconnected")] == [stream.id]
    resumed = Stream(wire, stream.id, first=3).send(printed("two\n"))
    assert client.builds.get(stream.id).status == "RUNNING"
    resumed.end(printed("three\n"), finished())
    Stream(wire, stream.id, first=5).end(finished())
    assert client.builds.console(stream.id) == "one\ntwo\nthree\n"
    assert (client.builds.get(stream.id).status, client.builds.get(stream.id).notes) == ("SUCCEEDED", ())


def test_a_disconnected_build_says_that_a_later_one_had_its_id(wire, client):
    stream = Stream(wire).send(started())
    stream.call.cancel()
    wait_until(lambda: client.builds.get(stream.id).status == "DISCONNECTED")
    Stream(wire, stream.id, tool_build_id="another").end(started(), finished())
    build = client.builds.get(stream.id)
    assert (build.status, [note[:13] for note in build.notes]) == ("DISCONNECTED", ["A later build"])


def test_odd_streams_are_acknowledged_and_noted(wire, client):
    build_id = Stream(wire, first=7).end(b"\xff\xff", {}, printed("ERROR: unknown flag\n"))
    Stream(wire, build_id, tool_build_id="another").end(*[printed("not this\n")] * 20, finished())
    build = client.builds.get(build_id)
    assert (build.status, build.failures[0].output) == ("FAILED", "ERROR: unknown flag\n")
    assert [note.split()[:3] for note in build.notes] == [
        ["Some", "events", "never"],
        ["Some", "events", "could"],
        ["A", "later", "build"],
    ]
    assert "invocation id has 1 to 256" in refusal(Code.INVALID_ARGUMENT, Stream(wire, "x" * 257).send, started())
    with pytest.raises(NotFound, match="no build 'absent'"):
        client.builds.get("absent")
    assert "not a page token" in refusal(Code.INVALID_ARGUMENT, wire.ListBuilds, page_token="W10=")


def test_outputs_are_found_through_nested_shared_and_huge_sets(wire, client):
    many = [f"file{number}" for number in range(2300)]
    sets = [file_set("0", ["shared"]), file_set("1", many, ["0"]), file_set("2", ["é\0"], ["0", "1", "2"])]
    build_id = Stream(wire).end(started(), *sets, completed("//:all", "2", "1"), finished())
    files = list(client.builds.outputs(build_id, "//:all"))
    assert sorted(file.name for file in files) == sorted([*many, "shared", "é\0"])
    assert str(files[0].digest) == "a" * 64 + "/1"


def test_targets_come_in_pages_with_the_worst_first(wire, client):
    labels = [f"//p:t{number:04}" for number in range(1100)]
    build_id = Stream(wire).end(*map(completed, labels), completed("//z:bad", success=False), finished(1))
    assert [one.label for one in client.builds.targets(build_id)] == ["//z:bad", *labels]
    assert [one.label for one in client.builds.targets(build_id, label="t109")] == labels[1090:]
    assert [one.label for one in client.builds.targets(build_id, status="failed")] == ["//z:bad"]


def test_a_long_console_is_read_whole_in_pieces(wire, client):
    lines = [f"line {number} é{'·' * 200}\n" for number in range(3000)]
    build_id = Stream(wire).end(printed("".join(lines[:2000])), *map(printed, lines[2000:]), finished())
    assert client.builds.console(build_id) == "".join(lines)
    pieces = [wire.GetConsole(build={"id": build_id}, offset=offset, max_bytes=9) for offset in range(6, 12)]
    assert all(
        "\ufffd" not in piece.text and piece.text.encode() == "".join(lines).encode()[piece.offset : piece.next_offset]
        for piece in pieces
    )
    assert wire.GetConsole(build={"id": build_id}, offset=-5).text == "··\n"


def test_builds_are_filtered_and_those_without_events_are_listed_too(wire, client):
    def build(code, **values):
        return Stream(wire).end(started(), metadata(**values), finished(code))

    first = build(0, USER="ann", COMMIT_SHA="ABC123", GIT_BRANCH="main", BUILD_URL="javascript:alert(1)")
    second = build(1, USER="RenÃ©", STABLE_GIT_COMMIT="def456", BUILD_URL="https://ci.example/7")
    header = (
        dialect.REQUEST_METADATA_HEADER,
        re_pb.RequestMetadata(tool_invocation_id=wire.instance, target_id="t").SerializeToString(),
    )
    stream, _ = wire.start(metadata=[header])
    wire.bot().run(exit_code=2, stderr_digest=wire.upload(b"it broke\n"))
    response(stream)

    def found(**filters):
        return [one.id for one in client.builds.list(**filters)]

    assert found() == [wire.instance, second, first]
    assert found(user="ann") == found(branch="main") == found(commit="abc") == found(status="succeeded") == [first]
    assert found(user="René") == found(commit=["0", "DEF456"]) == [second]
    assert found(status="failed", since=timedelta(hours=1)) == [wire.instance, second]
    assert found(until=timedelta(hours=1)) == []
    assert [one.ci_url for one in client.builds.list()] == ["", "https://ci.example/7", ""]
    page = wire.ListBuilds(filter={"instance_names": [wire.instance]}, page_size=2)
    rest = wire.ListBuilds(filter={"instance_names": [wire.instance]}, page_token=page.next_page_token)
    assert [one.id for one in rest.builds] == [first]
    bare = client.builds.get(wire.instance)
    assert (bare.has_events, bare.jobs) == (False, {"FAILED": 1})
    assert [(one.label, one.output) for one in bare.failures] == [("t", "it broke\n")]
    with pytest.raises(BadRequest, match="not a status"):
        found(status="green")


def test_flaky_tests_are_counted_across_builds_without_cached_results(wire, client):
    runs = [("FAILED", "PASSED"), ("PASSED",), ("FAILED",), ("FAILED", "PASSED")]
    ids = [
        Stream(wire).end(*events.tested("//:f", *one), *events.tested("//:ok", "PASSED"), finished()) for one in runs
    ]
    Stream(wire).end(*events.tested("//:f", "FAILED", "PASSED", cached=True), finished())
    [flaky] = client.builds.flaky_tests()
    assert (flaky.label, flaky.runs, flaky.flaky, flaky.failed) == ("//:f", 4, 2, 1)
    assert [(run.build_id, run.status) for run in flaky.recent] == list(
        zip(ids[::-1], ["FLAKY", "FAILED", "PASSED", "FLAKY"], strict=True)
    )
    assert list(client.builds.flaky_tests(label="other")) == []


def test_what_was_acknowledged_survives_a_kill_and_so_does_knowledge_of_secrets(start):
    server = start()
    with Wire(server.address) as wire, Client(server.address) as client:
        options = {"options_parsed": {"cmd_line": ["--action_env=API_TOKEN=hunter2hunter2"]}}
        stream = Stream(wire).send(started(), options, printed("before\n"), completed("//:a"))
        server.restart()
        assert client.builds.get(stream.id).targets == {"BUILT": 1}
        Stream(wire, stream.id, first=5).end(printed("got hunter2hunter2.\n"), finished())
        assert client.builds.console(stream.id) == "before\ngot ***.\n"


@pytest.mark.slow
def test_a_build_goes_on_through_another_replica(farm, postgres, s3):
    flags = ["--store", postgres.new_database(), "--blobs", s3.new_bucket()]
    leader, follower = (farm.start_server(*flags, env=s3.env, name=name) for name in ("leader", "follower"))
    with Wire(leader.address, "") as near, Wire(follower.address, "") as far, Client(follower.address) as client:
        moved, stayed = (Stream(one).send(started(), printed("one\n")) for one in (near, far))
        leader.kill()
        Stream(far, moved.id, first=2).end(printed("one\n"), printed("two\n"), finished())
        stayed.end(printed("two\n"), finished())
        assert {client.builds.console(one.id) for one in (moved, stayed)} == {"one\ntwo\n"}
        assert [one.status for one in client.builds.list()] == ["SUCCEEDED"] * 2


@pytest.mark.slow
def test_a_build_resumes_after_an_outage_of_the_database(farm, s3):
    with Postgres() as postgres:
        server = farm.start_server("--store", postgres.new_database(), "--blobs", s3.new_bucket(), env=s3.env)
        with Wire(server.address, "") as wire, Client(server.address) as client:
            stream = Stream(wire).send(started(), printed("one\n"))
            postgres.stop()
            refusal(Code.UNAVAILABLE, stream.send, printed("two\n"))
            postgres.start()
            wait_until(server.is_serving)
            Stream(wire, stream.id, first=3).end(printed("two\n"), finished())
            assert (client.builds.console(stream.id), client.builds.get(stream.id).notes) == ("one\ntwo\n", ())


@pytest.mark.slow
def test_past_its_size_a_build_loses_events_and_still_succeeds(farm):
    with Wire(farm.start_server().address) as wire, Client(farm.address) as client:
        flood = [printed(("x" * 1023 + "\n") * 1024)] * 18
        build_id = Stream(wire).end(started(), *flood, printed("the end\n"), completed("//:a"), finished())
        build, console = client.builds.get(build_id), client.builds.console(build_id)
    assert (build.status, build.targets) == ("SUCCEEDED", {"BUILT": 1})
    assert build.notes == ("Some console lines are left out, because they took over 16 MiB.",)
    assert len(console) < 17 << 20 and console.endswith("the end\n")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--job-retention", "1s"), ("--job-retention", "30s", "--max-builds", "1MiB")])
def test_the_oldest_builds_are_forgotten_but_not_one_that_runs(start, flags):
    server = start(*flags)
    with Wire(server.address) as wire, Client(server.address) as client:
        running, began = Stream(wire).send(started()), time.monotonic()
        Stream(wire).end(*map(completed, map(str, range(1200))), printed("x y\n" * 300_000), finished())
        wait_until(
            lambda: [one.id for one in client.builds.list()] == [running.id], seconds=25 - (time.monotonic() - began)
        )
        running.end(finished())
