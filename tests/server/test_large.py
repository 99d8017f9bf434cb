"""Large requests are stored or refused, and stop neither the server nor a bot."""

import uuid

from matchyard.common.needs.language import Needs
from matchyard.protos import bots_pb2, records_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.database.journal import Commit
from matchyard.scheduler.engine.state.changes import Changes
from matchyard.scheduler.engine.state.encoding import new_job
from tests.server.wire import Code, Wire, active, refusal

MIB = 1 << 20


def padded_action(wire, size):
    command, root = wire.upload(re_pb.Command(arguments=["true"])), wire.upload(b"")
    return wire.upload(
        re_pb.Action(command_digest=command, input_root_digest=root, salt=uuid.uuid4().bytes.ljust(size))
    )


def test_no_journal_entry_grows_with_its_commit():
    origin = records_pb2.JobOrigin(action=re_pb.Action(salt=bytes(MIB)).SerializeToString())
    changes = Changes()
    for number in range(1, 21):
        changes.add_whole(new_job(number, origin, Needs()))
    changes.encode_into(commit := Commit())
    encoded = list(map(records_pb2.JournalEntry.FromString, commit.entries))
    assert [row.id for entry in encoded for row in entry.jobs] == list(range(1, 21))
    assert max(entry.ByteSize() for entry in encoded) < 6 * MIB


def test_large_actions_are_stored_and_reach_a_bot_in_replies_that_it_can_take(start):
    server = start()
    with Wire(server.address) as wire:
        action = padded_action(wire, MIB - 1000)
        ids = wire.SubmitJobs(jobs=[{"action_digest": action}] * 10).ids
        bot = wire.bot(configs={"capacity": "10"})
        while len(bot.session.leases) < 10:
            assert bot.session.ByteSize() < 4 * MIB
            bot.update([active(lease) for lease in bot.session.leases])
        leases = [active(lease) for lease in bot.session.leases]
        assert {lease.state for lease in bot.update(leases)} == {bots_pb2.ACTIVE}
        assert [len(job.attempts) for job in wire.GetJobs(ids=ids).jobs] == [1] * 10


def test_what_is_too_large_to_store_is_refused(farm):
    with Wire(farm.start_server().address) as wire:
        assert "limit of 1" in refusal(Code.INVALID_ARGUMENT, wire.Execute, action_digest=padded_action(wire, MIB))
        jobs = [{"action_digest": padded_action(wire, MIB - 1000)}] * 1100
        assert "at most 256 at once" in refusal(Code.INVALID_ARGUMENT, wire.SubmitJobs, jobs=jobs)
        assert not wire.ListJobs().jobs
        _stream = wire.start(inline_output_files=["x" * MIB] * 30)
        assert sum(file.stat().st_size for file in farm.server.data_dir.glob("matchyard.sqlite*")) < 10 * MIB
