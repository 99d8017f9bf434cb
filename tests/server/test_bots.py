"""The Bots API, as a third party's bot sees it."""

import pytest

from matchyard.protos import bots_pb2, jobs_pb2, reports_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import Digest
from tests.harness import wait_until
from tests.server.wire import Code, action_of, active, completed, refusal, response

pytestmark = pytest.mark.xdist_group("server-bots")


def hold(bot, leases=()):
    """Opens an update, and returns once the server has it."""

    def last_seen():
        return bot.wire.ListBots(ids=[bot.id]).bots[0].last_seen_at

    before, poll = last_seen(), bot.wire.pool.submit(bot.update, leases)
    wait_until(lambda: last_seen() > before, "the update to arrive")
    assert not poll.done()
    return poll


def test_mistakes_have_their_codes(wire):
    assert "bot id" in refusal(Code.INVALID_ARGUMENT, wire.bot, bot_id="")
    assert "capacity" in refusal(Code.INVALID_ARGUMENT, wire.bot, configs={"capacity": "many"})
    assert "limit" in refusal(Code.INVALID_ARGUMENT, wire.bot, [("key", str(n)) for n in range(9000)])
    refusal(Code.UNIMPLEMENTED, wire.PostBotEventTemp)
    refusal(Code.INVALID_ARGUMENT, wire.UpdateBotSession, name="botSessions/unknown")
    refusal(Code.INVALID_ARGUMENT, wire.UpdateBotSession, name=wire.bot().name, bot_session={"bot_id": "another"})


def test_a_held_update_is_answered_by_new_work(wire):
    bot = wire.bot()
    poll, action = hold(bot), wire.action()
    _stream = wire.start(action)
    [lease] = poll.result()
    assert (action_of(lease), lease.state) == (action, bots_pb2.PENDING)
    assert (bot.session.name, bot.session.bot_id, bot.session.status) == (bot.name, bot.id, bots_pb2.OK)


def test_a_held_update_is_answered_before_its_deadline(wire):
    assert wire.bot().update(deadline=2.5) == []


def test_a_newer_update_takes_the_place_of_a_held_one(wire):
    bot = wire.bot()
    old = hold(bot)
    new = wire.pool.submit(bot.update)
    assert old.result() == []
    _stream = wire.start()
    assert len(new.result()) == 1


def test_the_actions_digest_also_travels_in_a_trailer(wire):
    bot, action = wire.bot(), wire.action()
    _stream = wire.start(action)
    _, call = wire.rpc("UpdateBotSession").with_call(bots_pb2.UpdateBotSessionRequest(name=bot.name), timeout=30)
    sent = dict(call.trailing_metadata())["executeoperationmetadata-bin"]
    assert re_pb.ExecuteOperationMetadata.FromString(sent).action_digest == action


def test_each_reply_is_the_whole_state_of_a_bot_that_is_not_ours(wire):
    bot, action = wire.bot({"gpu": "t4"}), wire.action()
    assert bot.session.worker == bot.worker
    _stream = wire.start(action)
    bot.take()
    assert (bot.session.worker, action_of(bot.session.leases[0])) == (bot.worker, action)


def test_a_lease_is_repeated_to_such_a_bot_as_it_was_first_sent_but_for_its_state(wire):
    _stream, name = wire.start()
    bot = wire.bot()
    [lease] = bot.session.leases
    lease.state = bots_pb2.ACTIVE
    assert lease.payload.value and bot.update([active(lease)]) == [lease]
    wire.CancelOperation(name=name)
    told = bot.update([active(lease)])
    lease.state = bots_pb2.CANCELLED
    assert told == [lease]


def test_our_bots_are_told_nothing_twice(wire):
    _stream = wire.start()
    bot = wire.bot(configs={"hold-while-busy": "true"})
    [lease] = bot.session.leases
    assert bot.update([active(lease)], deadline=2) == [active(lease)]
    assert not bot.session.HasField("worker")


def test_one_update_reports_results_and_collects_leases_up_to_capacity(wire):
    streams = [wire.start()[0] for _ in range(5)]
    bot = wire.bot(configs={"capacity": "3"})
    first = list(bot.session.leases)
    assert len(first) == 3
    second = bot.update([completed(first[0]), completed(first[1]), active(first[2])])
    assert [lease.state for lease in second] == [bots_pb2.ACTIVE, bots_pb2.PENDING, bots_pb2.PENDING]
    assert bot.update([completed(lease) for lease in second]) == []
    assert [response(stream).status.code for stream in streams] == [0] * 5


def test_a_lost_reply_is_sent_again_and_a_repeated_report_changes_nothing(wire):
    stream, name = wire.start()
    bot = wire.bot()
    [lease] = bot.session.leases
    assert bot.update() == [lease]
    bot.update([completed(lease, exit_code=3)])
    bot.update([completed(lease, exit_code=4)])
    assert response(stream).result.exit_code == wire.job(name).exit_code == 3


def test_a_cancelled_lease_holds_its_slot_until_the_bot_confirms(wire):
    _stream, name = wire.start()
    bot = wire.bot(configs={"hold-while-busy": "true"})
    [lease] = bot.session.leases
    poll = hold(bot, [active(lease)])
    wire.CancelOperation(name=name)
    assert [(told.id, told.state) for told in poll.result()] == [(lease.id, bots_pb2.CANCELLED)]
    following = wire.action()
    _stream = wire.start(following)
    assert [told.state for told in bot.update([active(lease)])] == [bots_pb2.CANCELLED]
    [new] = bot.update([bots_pb2.Lease(id=lease.id, state=bots_pb2.CANCELLED)])
    assert action_of(new) == following


@pytest.mark.parametrize("state", [bots_pb2.CANCELLED, bots_pb2.COMPLETED], ids=["stopped", "finished meanwhile"])
def test_a_cancelled_jobs_result_is_kept_but_never_cached(wire, state):
    _stream, name = wire.start(action := wire.action())
    bot = wire.bot()
    report = completed(bot.take(), stdout_raw=b"so far")
    report.state = state
    wire.CancelOperation(name=name)
    assert wire.job(name).stopping
    bot.update([report])
    job = wire.job(name)
    assert (job.state, job.stopping, job.result.stdout_raw) == (jobs_pb2.CANCELLED, False, b"so far")
    assert not job.HasField("exit_code")
    refusal(Code.NOT_FOUND, wire.GetActionResult, action_digest=action)


def test_a_late_result_is_taken_only_from_the_jobs_own_bot_and_only_whole(wire):
    _stream, name = wire.start()
    bot = wire.bot()
    lease = bot.take()
    wire.CancelOperation(name=name)
    forged = completed(lease, stdout_raw=b"forged")
    forged.requirements.CopyFrom(lease.requirements)
    wire.bot().update([forged])
    bot.update([completed(lease, stdout_digest=Digest.of(b"not uploaded").to_proto())])
    assert not (wire.job(name).HasField("result") or wire.job(name).stopping)


def test_registering_again_closes_the_old_session_and_requeues_its_job(wire):
    stream, name = wire.start()
    old = wire.bot()
    lost = old.take()
    new = wire.bot(bot_id=old.id)
    refusal(Code.ABORTED, old.update, [completed(lost, exit_code=9)])
    assert new.run().id != lost.id
    assert response(stream).result.exit_code == 0
    assert [attempt.cause for attempt in wire.job(name).attempts] == ["the bot started again", "exit code 0"]


def test_attempts_are_capped_and_the_last_real_error_is_told(wire):
    stream, name = wire.start()
    bot = wire.bot()
    for number in range(3):
        bot.run(code=Code.INTERNAL.value[0], message=f"staging broke {number}")
    assert "staging broke 2" in response(stream).status.message
    assert (wire.job(name).reason, len(wire.job(name).attempts)) == (jobs_pb2.JobLaunchFailure, 3)


def _with_any(message):
    def report(lease):
        report = bots_pb2.Lease(id=lease.id, state=bots_pb2.COMPLETED)
        if message is not None:
            report.result.Pack(message)
        return report

    return report


@pytest.mark.parametrize(
    "report",
    [
        _with_any(None),
        _with_any(re_pb.Digest()),
        _with_any(re_pb.ActionResult(stdout_digest=Digest.of(b"not uploaded").to_proto())),
        _with_any(re_pb.ActionResult(stdout_digest={"hash": "short", "size_bytes": 1})),
    ],
    ids=["no result", "another type", "missing output", "bad digest"],
)
def test_an_unusable_result_is_never_passed_on(wire, report):
    stream, name = wire.start()
    bot = wire.bot()
    bot.update([report(bot.take())])
    bot.run(stdout_raw=b"good")
    assert response(stream).result.stdout_raw == b"good"
    assert "unusable" in wire.job(name).attempts[0].cause


def test_a_bot_that_asks_gets_and_returns_small_blobs_with_its_leases(wire):
    command, root = re_pb.Command(arguments=["make"]), re_pb.Directory(symlinks=[{"name": "a", "target": "b"}])
    stream, name = wire.start(wire.action(command=command, root=root))
    bot, carried = wire.bot(configs={"carry-blobs": "true"}), reports_pb2.CarriedBlobs()
    for output in (bytes(70_000), wire.instance.encode()):
        lease = bot.take()
        assert lease.inline_assignment.Unpack(carried)
        assert carried.blobs == [command.SerializeToString(), root.SerializeToString()]
        report = completed(lease, stdout_digest=Digest.of(output).to_proto())
        report.inline_assignment.Pack(reports_pb2.CarriedBlobs(blobs=[output]))
        bot.update([report])
    assert wire.BatchReadBlobs(digests=[response(stream).result.stdout_digest]).responses[0].data == output
    assert "65,536 bytes" in wire.job(name).attempts[0].cause


def test_only_a_bot_that_is_ok_gets_work_and_its_properties_may_change(wire):
    bot = wire.bot({"gpu": "t4"})
    _stream = wire.start(wire.action({"gpu": "a100", "pool": "lab"}))
    bot.worker.devices[0].properties.add(key="gpu", value="a100")
    bot.worker.properties.add(key="pool", value="lab")
    assert bot.update(status=bots_pb2.UNHEALTHY, worker=bot.worker) == []
    assert len(bot.update()) == 1
