"""Which replies wait a moment to share a call or a commit, and that none waits for longer."""

from types import SimpleNamespace

import pytest

from matchyard.protos import bots_pb2, jobs_pb2, records_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.core.model import Policy, State
from matchyard.scheduler.core.sessions import NEWS_HELD_SECONDS
from matchyard.scheduler.database.journal import RIDE_SECONDS
from tests.core.simulated_bot import Hardware, offer_of
from tests.core.simulated_server import ANYONE, SimulatedServer

WORKER = bots_pb2.Worker.FromString(offer_of(Hardware("os=linux", 1)).source)


class Farm:
    """One bot with one slot, which is running a job. No time passes unless a test says so."""

    def __init__(self):
        self.server = SimulatedServer(Policy(), SimpleNamespace(note_jobs=list, note_endings=list), lambda _: None)
        self.engine = self.server.engine
        session = bots_pb2.BotSession(bot_id="b", status=bots_pb2.OK, worker=WORKER)
        self.session = self.server.call(self.engine.bots.create("", session, ANYONE)).session.name
        poll = self.update()
        self.execute()
        self.commit()
        [self.lease] = poll.result().session.leases

    def update(self, *leases):
        session = bots_pb2.BotSession(status=bots_pb2.OK, leases=leases)
        return self.server.spawn(self.engine.bots.update(self.session, session, ANYONE))

    def report(self):
        lease = bots_pb2.Lease(id=self.lease.id, state=bots_pb2.COMPLETED)
        lease.result.Pack(re_pb.ActionResult())
        return self.update(lease)

    def _new_action(self):
        return self.server.actions.add(re_pb.Action(salt=b"%d" % len(self.server.actions.opened)))

    def execute(self):
        """Returns the list that the operations go into."""
        digest, heard = self._new_action(), []
        origin = records_pb2.JobOrigin(spec={"action_digest": digest.to_proto(), "skip_cache_lookup": True})

        async def listen():
            async for operation in self.engine.executions.execute(origin, digest, ANYONE):
                heard.append(operation)

        self.server.spawn(listen())
        return heard

    def submit(self):
        spec = {"action_digest": self._new_action().to_proto(), "skip_cache_lookup": True}
        return self.server.spawn(self.engine.submissions.submit(jobs_pb2.SubmitJobsRequest(jobs=[spec]), ANYONE))

    def commit(self):
        """Completes the commit that has begun, and returns the states of the jobs in it."""
        rows = [row for entry in self.server.tables.commit() for row in entry.jobs]
        self.server.run()
        return [records_pb2.JobProgress.FromString(row.progress).state for row in rows]


@pytest.fixture
def farm():
    farm = Farm()
    yield farm
    farm.server.close()


def test_a_report_is_answered_with_the_job_that_comes_just_after_it(farm):
    poll = farm.report()
    assert farm.commit() == [State.COMPLETED]
    farm.server.run(NEWS_HELD_SECONDS / 2)
    farm.execute()
    assert farm.commit() == [State.RUNNING]
    [lease] = poll.result().session.leases
    assert lease.id != farm.lease.id


def test_a_report_is_answered_soon_if_no_job_comes(farm):
    poll = farm.report()
    farm.commit()
    assert not poll.done()
    farm.server.run(NEWS_HELD_SECONDS)
    assert not poll.result().session.leases


def test_a_queued_action_is_committed_with_the_next_urgent_change(farm):
    heard = farm.execute()
    assert (farm.commit(), heard) == ([], [])
    farm.submit()
    assert farm.commit() == [State.PENDING, State.PENDING]
    assert len(heard) == 1


def test_it_is_committed_by_itself_if_no_such_change_comes(farm):
    heard = farm.execute()
    farm.server.run(RIDE_SECONDS)
    assert heard == []
    assert farm.commit() == [State.PENDING]
    assert len(heard) == 1


def test_it_does_not_wait_on_a_quiet_farm(farm):
    farm.server.run(RIDE_SECONDS)
    heard = farm.execute()
    assert farm.commit() == [State.PENDING]
    assert len(heard) == 1


def test_a_question_about_another_action_does_not_wait_for_it(farm):
    heard = farm.execute()
    farm.submit()
    farm.commit()
    farm.execute()
    asking = farm.server.spawn(farm.engine.operations.get(heard[0].name, ANYONE))
    assert farm.commit() == [State.PENDING]
    assert asking.result().name == heard[0].name


def test_a_submission_never_waits(farm):
    submitting = farm.submit()
    assert farm.commit() == [State.PENDING]
    assert len(submitting.result()) == 1
