"""Why a job waits, and for how long it may."""

import pytest

from matchyard.common.errors import Code
from matchyard.common.needs.language import parse_needs
from matchyard.scheduler.core.explain import ROWS_MAX, Verdict
from matchyard.scheduler.core.model import Demand, Reason, State
from tests.core.rig import Rig, where


def test_the_summary_counts_each_reason(rig):
    for i in range(8):
        rig.bot(f"linux-{i}", "os=linux")
    for i in range(3):
        rig.bot(f"old-{i}", "os=macos xcode=15.0")
    rig.bot("new", "os=macos xcode=15.4")
    jobs = [rig.submit("xcode=>=15.2 os=macos") for _ in range(4)]
    assert rig.why(jobs[3]) == (
        "0 of 12 bots can start it: 8 lack os=macos (they have os=linux); 3 have xcode=15.0, need >=15.2; "
        "1 fits and is busy (2 jobs ahead)"
    )


def test_a_dry_run_gives_rows_and_starts_nothing(rig):
    for name, properties in {"idle": "gpu=a100", "busy": "gpu=a100", "other": "gpu=t4"}.items():
        rig.bot(name, properties)
    rig.submit("id=busy")
    rows = rig.explain("gpu=a100").rows
    rig.settle()
    assert [(row.verdict, row.examples, row.key, row.instead) for row in rows] == [
        (Verdict.FITS, ["idle"], "", set()),
        (Verdict.BUSY, ["busy"], "", set()),
        (Verdict.UNFIT, ["other"], "gpu", {"t4"}),
    ]
    assert not rig.effects.jobs


def test_no_bot_at_all(rig):
    assert rig.explain("gpu=a100").summary == "no bot is connected to offer gpu=a100: start one with `matchyard bot`"


def test_a_pinned_job(rig):
    for name in "abcd":
        rig.bot(name)
    rig.submit(bots=["c"])
    assert rig.why(rig.submit(bots=["c"])) == "0 of 4 bots can start it: 3 lack id=c; 1 fits and is busy"


@pytest.mark.parametrize(
    ("needs", "hint"),
    [
        ("xcdoe=15.0", "No bot has the key 'xcdoe': did you mean 'xcode'?"),
        ("pools=lab", "No bot has the key 'pools': did you mean 'pool'?"),
        ("OSFamly=linux", "No bot has the key 'OSFamly': did you mean 'OSFamily'?"),
        ("gpu=A100", "No bot has gpu=A100: did you mean gpu=a100?"),
        ("os=linxu", "No bot has os=linxu: did you mean os=linux?"),
        ("id=bilder-1", "No bot has id=bilder-1: did you mean id=builder-1?"),
        ("resources:cpus=1", "No bot has the key 'resources:cpus': did you mean 'resources:cpu'?"),
        ("resource:cpu=1", "No bot has the key 'resource:cpu': did you mean 'resources:cpu'?"),
        ("device:p:modle=x", "No bot has the key 'device:p:modle': did you mean 'device:p:model'?"),
        ("device:p:model=pixel8", "No bot has device:p:model=pixel8: did you mean device:p:model=pixel-8?"),
        (
            "zebra=1",
            "No bot has the key 'zebra': start a bot with -w KEY VALUE, "
            "or list the key under pass-through in the server's configuration",
        ),
        ("gpu=a100", None),
    ],
)
def test_near_spellings(rig, needs, hint):
    rig.bot("builder-1", "os=linux xcode=15.0 gpu=a100 pool=lab resources:cpu=4", devices={"s1": "model=pixel-8"})
    explanation = rig.explain(needs)
    assert explanation.hints == ((hint,) if hint else ())
    assert explanation.summary.endswith(hint or "")


def test_a_varied_fleet_gives_a_short_and_printable_answer(rig):
    for i in range(50):
        rig.bot(f"b{i}", [("v", f"1.{i}"), ("note", "\x1b[2J" + "x" * 4000)])
    explanation = rig.explain("v=>=2")
    assert (len(explanation.rows), sum(row.count for row in explanation.rows)) == (ROWS_MAX + 1, 50)
    summary = rig.explain([("note", "\n" * 4000)]).summary
    assert summary.isprintable()
    assert len(summary) < 1000


def test_an_execute_that_no_bot_could_fit_fails_with_the_reason(rig):
    rig.bot("b", "gpu=t4")
    job = rig.execute("gpu=a100")
    reason = rig.why(job)
    rig.advance(59)
    assert (job.state, job.reason) == (State.PENDING, Reason.NoMatchingBot)
    rig.advance(1)
    assert (job.state, job.reason) == (State.FAILED, Reason.NoMatchingBot)
    assert job.outcome[:2] == (Code.FAILED_PRECONDITION, reason)


def test_a_job_that_waits_for_a_busy_bot_waits_and_so_does_a_submitted_one(rig):
    jobs = [rig.execute(), rig.execute(), rig.submit("gpu=a100")]
    rig.advance(50)
    rig.bot("b")
    rig.advance(1000)
    assert [job.state for job in jobs] == [State.RUNNING, State.PENDING, State.PENDING]


def test_a_dead_bot_is_known_for_fifteen_minutes(rig):
    rig.silence(rig.bot("b", "gpu=a100"))
    job = rig.execute("gpu=a100")
    rig.advance(899)
    assert rig.why(job) == "0 of 1 bot can start it: 1 fits but is dead (silent for too long)"
    rig.advance(60)
    assert (job.state, rig.core.fleet.bots) == (State.PENDING, {})
    rig.advance(1)
    assert job.state == State.FAILED


@pytest.mark.parametrize("needs", ["gpu=a100", "id=cloud"])
def test_a_bot_declared_on_demand_is_waited_for(needs):
    rig = Rig(on_demand={"cloud": "gpu=a100"})
    job, hopeless = rig.execute(needs), rig.execute("gpu=h100")
    rig.advance(2000)
    assert rig.why(job) == "0 of 1 bot can start it: 1 fits and is started on demand"
    assert hopeless.state == State.FAILED
    rig.bot("cloud", "gpu=a100")
    assert where(job) == "cloud"


def test_the_deadline_is_for_starting(rig):
    rig.bot("b")
    started, late = rig.submit(deadline=rig.now + 10), rig.submit(deadline=rig.now + 10)
    rig.advance(10)
    assert (started.state, late.state, late.reason) == (State.RUNNING, State.FAILED, Reason.Deadline)
    assert late.outcome.message == "it did not start within 10s: 0 of 1 bot can start it: 1 fits and is busy"


def test_a_retry_may_wait_as_long_again_and_no_longer(rig):
    bot = rig.bot("b")
    job = rig.submit(deadline=rig.now + 40)
    rig.silence(bot)
    rig.advance(69)
    assert (job.state, job.start_by) == (State.PENDING, rig.now + 1)
    rig.advance(1)
    assert (job.reason, job.start_by) == (Reason.Deadline, rig.now)
    assert "did not start again within 40s" in job.outcome.message


def test_the_attempt_that_runs_or_ends_a_job_leaves_its_deadline_alone(rig):
    rig.bot("b")
    job = rig.submit(deadline=(deadline := rig.now + 40))
    rig.advance(5)
    assert (job.state, job.start_by) == (State.RUNNING, deadline)
    rig.core.jobs.cancel(job, "enough", rig.now)
    assert job.start_by == deadline


def test_what_bots_have_instead_is_said_only_of_those_that_have_it(rig):
    rig.bot("plain")
    rig.bot("old", "gpu=t4")
    assert rig.explain("gpu=a100").summary.endswith("2 lack gpu=a100 (1 has gpu=t4)")
    rig.bot("older", "gpu=k80")
    assert rig.explain("gpu=a100").summary.endswith("3 lack gpu=a100 (2 have gpu=k80, t4)")


def test_a_repeated_question_about_a_key_that_no_job_names_follows_the_fleet(rig):
    def able():
        shape = rig.core.fleet.preview(Demand(parse_needs([("rack", "3")], rig.vocabulary)))
        return {bot.id for bot in rig.core.fleet.bots_for(shape)}

    gone = rig.bot("a", "rack=3")
    rig.bot("b", "rack=4")
    assert able() == able() == {"a"}
    rig.bot("c", "rack=3")
    assert able() == {"a", "c"}
    rig.bot("b", "rack=3")
    assert able() == {"a", "b", "c"}
    rig.core.fleet.remove(gone, rig.now)
    assert able() == {"b", "c"}
