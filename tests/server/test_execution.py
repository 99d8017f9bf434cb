"""Execute, the action cache and Operations, as build tools see them."""

import pytest
from google.rpc import error_details_pb2

from matchyard.protos import bots_pb2, dialect, jobs_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import Digest
from tests.harness import wait_until
from tests.server.wire import Code, Stage, Wire, action_of, active, completed, platform, refusal, response, stage

pytestmark = pytest.mark.xdist_group("server-execution")
ABSENT = Digest.of(b"never uploaded").to_proto()


def cached(wire, action):
    return wait_until(lambda: _lookup(wire, action), "the result to be cached")


def _lookup(wire, action):
    try:
        return wire.GetActionResult(action_digest=action)
    except Exception as error:
        assert error.code() == Code.NOT_FOUND
        return None


def test_an_action_goes_through_each_stage_and_is_then_cached(wire):
    action = wire.action()
    stream = wire.Execute(action_digest=action)
    first = next(stream)
    assert stage(first) == Stage.QUEUED and first.name.startswith(f"{wire.instance}/operations/")
    bot = wire.bot()
    lease = bot.take()
    assert action_of(lease) == action
    assert stage(next(stream)) == Stage.EXECUTING
    stdout = wire.upload(b"hello")
    assert bot.update([completed(lease, stdout_digest=stdout)]) == []

    ran = response(stream)
    metadata = ran.result.execution_metadata
    assert (ran.status.code, ran.cached_result, ran.result.stdout_digest, metadata.worker) == (0, False, stdout, bot.id)
    times = [metadata.queued_timestamp, metadata.worker_start_timestamp, metadata.worker_completed_timestamp]
    assert 0 < times[0].ToNanoseconds() <= times[1].ToNanoseconds() <= times[2].ToNanoseconds()

    again = response(wire.Execute(action_digest=action, inline_stdout=True))
    assert again.cached_result and again.result.stdout_raw == b"hello"
    assert cached(wire, action) == ran.result
    assert response(wire.WaitExecution(name=first.name)) == ran == response(wire.GetOperation(name=first.name))


@pytest.mark.parametrize(
    ("fields", "report"),
    [
        ({}, {"exit_code": 1}),
        ({}, {"code": 4, "stdout_raw": b"so far"}),
        ({}, {"code": 9}),
        ({"do_not_cache": True}, {}),
    ],
    ids=["failed", "timed out", "refused", "do_not_cache"],
)
def test_only_a_cacheable_success_is_cached(wire, fields, report):
    action, bot = wire.action(**fields), wire.bot()
    for _ in range(2):
        stream, name = wire.start(action)
        bot.run(**report)
        ended = response(stream)
        assert (ended.cached_result, ended.status.code) == (False, report.get("code", 0))
        assert ended.result.stdout_raw == report.get("stdout_raw", b"")
        assert len(wire.job(name).attempts) == 1
        assert (f"job {wire.job(name).id}" in ended.message) == bool(report)
    refusal(Code.NOT_FOUND, wire.GetActionResult, action_digest=action)


def test_skip_cache_lookup_runs_again_and_overwrites_the_entry(wire):
    action, bot = wire.action(), wire.bot()
    wire.UpdateActionResult(action_digest=action, action_result={"stdout_raw": b"old"})
    hit = response(wire.Execute(action_digest=action))
    assert hit.cached_result and hit.result.stdout_raw == b"old" and hit.result.HasField("execution_metadata")
    stream, _ = wire.start(action, skip_cache_lookup=True)
    bot.run(stdout_raw=b"new")
    assert not response(stream).cached_result
    assert response(wire.Execute(action_digest=action)).result.stdout_raw == b"new"


def test_a_clients_result_outlasts_the_one_that_a_bot_has_just_reported(wire):
    action, bot = wire.action(), wire.bot()
    stream, name = wire.start(action)
    bot.run(stdout_raw=b"older")
    response(stream)
    wire.UpdateActionResult(action_digest=action, action_result={"stdout_raw": b"newer"})
    wire.job(name)  # This folds the journal.
    assert wire.GetActionResult(action_digest=action, inline_stdout=True).stdout_raw == b"newer"


def test_a_result_with_missing_blobs_is_not_stored(wire):
    action = wire.action()
    result = {"output_files": [{"path": "out", "digest": ABSENT}]}
    assert ABSENT.hash in refusal(
        Code.FAILED_PRECONDITION, wire.UpdateActionResult, action_digest=action, action_result=result
    )
    refusal(Code.NOT_FOUND, wire.GetActionResult, action_digest=action)


def test_instances_keep_their_caches_and_queues_apart(server, wire):
    action = wire.action()
    wire.UpdateActionResult(action_digest=action, action_result={})
    with Wire(server.address) as other:
        refusal(Code.NOT_FOUND, other.GetActionResult, action_digest=action)
        stream, _ = other.start(action)
        assert not wire.bot().session.leases
        other.bot().run()
        assert not response(stream).cached_result


@pytest.mark.parametrize("part", ["action", "command", "root", "file"])
def test_a_missing_blob_is_reported_in_the_form_that_clients_recover_from(wire, part):
    root = wire.upload(re_pb.Directory(files=[{"name": "in", "digest": ABSENT}] if part == "file" else []))
    command = wire.upload(re_pb.Command(arguments=["true"]))
    action = re_pb.Action(
        command_digest=ABSENT if part == "command" else command, input_root_digest=ABSENT if part == "root" else root
    )
    status = response(wire.Execute(action_digest=ABSENT if part == "action" else wire.upload(action))).status
    failure = error_details_pb2.PreconditionFailure()
    assert status.code == Code.FAILED_PRECONDITION.value[0] and len(status.details) == 1
    assert status.details[0].Unpack(failure)
    assert [(v.type, v.subject) for v in failure.violations] == [
        ("MISSING", f"blobs/{ABSENT.hash}/{ABSENT.size_bytes}")
    ]


def test_identical_actions_share_a_run_but_each_caller_cancels_alone(wire):
    action = wire.action()
    (first, first_name), (second, second_name) = wire.start(action), wire.start(action, skip_cache_lookup=True)
    assert first_name != second_name and wire.job(first_name).id == wire.job(second_name).id
    bot = wire.bot()
    lease = bot.take()
    wire.CancelOperation(name=first_name)
    assert response(first).status.code == Code.CANCELLED.value[0]
    assert bot.update([active(lease)])[0].state == bots_pb2.ACTIVE
    bot.update([completed(lease)])
    assert response(second).status.code == 0
    assert response(wire.GetOperation(name=first_name)).status.code == Code.CANCELLED.value[0]


def test_do_not_cache_forbids_merging(wire):
    action = wire.action(do_not_cache=True)
    streams = [wire.start(action), wire.start(action)]
    assert len({wire.job(name).id for _, name in streams}) == 2
    assert len(wire.bot(configs={"capacity": "5"}).session.leases) == 2


def test_a_bot_gets_the_best_priority_job_that_fits_it(wire):
    wanted = [({"os": "macos"}, -9), ({"os": "linux"}, 5), ({"OSFamily": "Linux", "ISA": "amd64"}, -1), ({}, 0)]
    actions = [wire.action(needs) for needs, _ in wanted]
    streams = [wire.start(a, execution_policy={"priority": p}) for a, (_, p) in zip(actions, wanted, strict=True)]
    bot = wire.bot({"os": "linux", "isa": "x86_64"})
    assert [action_of(bot.run()) for _ in range(3)] == [actions[2], actions[3], actions[1]]
    assert not bot.session.leases
    assert "lacks os=macos" in wire.ExplainJob(operation_name=streams[0][1]).summary


def test_the_commands_platform_counts_only_if_the_action_has_none(wire):
    command = re_pb.Command(arguments=["true"], platform=platform({"gpu": "t4"}))
    only_command, both = wire.action(command=command), wire.action({"gpu": "a100"}, command)
    _streams = wire.start(only_command), wire.start(both)
    assert not wire.bot().session.leases
    assert action_of(wire.bot({"gpu": "a100"}).take()) == both
    assert action_of(wire.bot({"gpu": "t4"}).take()) == only_command


def test_bad_requests_are_refused_with_their_cause(wire):
    def refused(**fields):
        return refusal(Code.INVALID_ARGUMENT, wire.Execute, **fields)

    assert "xcode" in refused(action_digest=wire.action({"xcode": ">=new"}))
    assert "timeout" in refused(action_digest=wire.action(timeout={"seconds": 8 * 86400}))
    assert "timeout" in refused(action_digest=wire.action(timeout={"seconds": -1}))
    assert "limit is 256" in refused(action_digest=wire.action([(f"k{n}", "v") for n in range(257)]))
    assert "hex" in refused(action_digest={"hash": "xyz", "size_bytes": 3})
    assert "not an Action" in refused(action_digest=wire.upload(b"\xff\xff"))
    assert "MD5" in refused(action_digest=wire.action(), digest_function=re_pb.DigestFunction.MD5)
    assert "reserved" in refused(action_digest=wire.action(), instance_name="a/blobs")


def test_a_build_tools_action_is_a_tagged_job(wire):
    metadata = re_pb.RequestMetadata(tool_invocation_id="inv-1", target_id="//a:b", action_mnemonic="Link")
    _stream, name = wire.start(metadata=[(dialect.REQUEST_METADATA_HEADER, metadata.SerializeToString())])
    job = wire.job(name)
    assert (job.spec.name, job.spec.group, job.user, job.arguments) == ("//a:b", "inv-1", "127.0.0.1", ["true"])
    chosen = jobs_pb2.JobFilter(
        instance_names=[wire.instance], tags=["mnemonic=Link", "invocation=inv-1", "target=//a:b"]
    )
    assert [listed.id for listed in wire.ListJobs(filter=chosen).jobs] == [job.id]


def test_operations_are_listed_waited_for_and_deleted(wire):
    started = [wire.start() for _ in range(3)]
    names = [name for _, name in started]
    assert not wire.WaitOperation(name=names[0], timeout={"nanos": 10**7}).done
    waiting = wire.pool.submit(wire.WaitOperation, name=names[0])
    wire.bot().run()
    assert waiting.result().done

    def listed(**fields):
        return [operation.name for operation in wire.ListOperations(name=wire.instance, **fields).operations]

    assert listed() == names[::-1]
    assert listed(filter="done = true") == names[:1]
    token = wire.ListOperations(name=wire.instance, page_size=2).next_page_token
    assert listed(page_size=2) + listed(page_size=2, page_token=token) == names[::-1]
    assert "done=true" in refusal(Code.INVALID_ARGUMENT, wire.ListOperations, name=wire.instance, filter="stage=1")

    for name in (names[0], names[2]):
        job_id = wire.job(name).id
        wire.DeleteOperation(name=name)
        refusal(Code.NOT_FOUND, wire.GetOperation, name=name)
        assert wire.GetJobs(ids=[job_id]).jobs[0].state in (jobs_pb2.COMPLETED, jobs_pb2.PENDING)
    assert listed() == [names[1]]


@pytest.mark.parametrize("name", ["", "nonsense", "operations/1-0", "operations/999999999999999999-ab"])
def test_an_unknown_operation_is_not_found(wire, name):
    for call in (wire.WaitExecution, wire.GetOperation, wire.CancelOperation, wire.DeleteOperation):
        refusal(Code.NOT_FOUND, call, name=name)


def test_a_result_over_four_mebibytes_arrives(wire):
    stream, _ = wire.start()
    empty = Digest.of(b"").to_proto()
    wire.bot().run(output_files=[{"path": f"{'d' * 200}/{n}", "digest": empty} for n in range(25_000)])
    result = response(stream).result
    assert len(result.output_files) == 25_000 and result.ByteSize() > 6 << 20


def test_a_page_of_operations_keeps_to_its_size_when_callers_share_a_job(wire):
    action = wire.action()
    started = [wire.start(), *(wire.start(action) for _ in range(5))]
    pages, token = [], ""
    while token or not pages:
        reply = wire.ListOperations(name=wire.instance, page_size=2, page_token=token)
        pages.append([operation.name for operation in reply.operations])
        token = reply.next_page_token
    alone, *shared = (name for _, name in started)
    assert pages == [shared[:2], shared[2:4], [shared[4], alone]]
