"""The moments that the core records so that a job's time can be split into phases."""

from tests.core.rig import Rig


def test_a_job_waits_for_a_bot_only_once_its_dependencies_have_ended():
    rig = Rig()
    rig.bot("a", "pool=a")
    first = rig.submit("pool=a")
    second, third = rig.submit("pool=b", after=(first.id,)), rig.submit("pool=b", after=(first.id,))
    rig.advance(10)
    rig.cancel(third)
    rig.advance(10)
    rig.finish(first)
    assert (first.ready_at, second.waiting_since, third.ready_at) == (0, 1020, 1010)


def test_only_an_attempt_that_spans_an_outage_records_it():
    rig = Rig()
    rig.bot("a")
    first, second = rig.submit(), rig.submit()
    rig.advance(5)
    rig.core.note_stall(rig.now, 4)
    rig.advance(1)
    rig.finish(first)
    rig.finish(second)
    assert [job.attempts[0].server_back_at for job in (first, second)] == [1005, 0]
