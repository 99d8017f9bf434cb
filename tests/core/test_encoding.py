"""Only the fields that differ from their defaults are written, so each has to survive alone."""

import dataclasses

import pytest

from matchyard.common.needs.language import Needs
from matchyard.protos import records_pb2
from matchyard.scheduler.core.model import Attempt, Caller, Usage
from matchyard.scheduler.engine.state.encoding import decode_job, new_job, progress_of

ATTEMPT_FIELDS = [
    ("devices", {"phone": "serial"}),
    ("ended_at", 3.0),
    ("cause", "it is being pre-empted"),
    ("handed_back", True),
    ("launch_failed", True),
    ("usage", Usage(cpu_seconds=0.0)),
    ("usage", Usage(None, 0)),
    ("usage", Usage(killer="kernel")),
    ("expected_memory", 5),
    ("retried", True),
    ("preempted_for", 7),
    ("awaited_restart", True),
    ("server_back_at", 2.0),
]


def restored(**fields):
    origin = records_pb2.JobOrigin()
    job = new_job(1, origin, Needs())
    for name, value in fields.items():
        setattr(job, name, value)
    return decode_job(1, origin, progress_of(job).SerializeToString(), Needs())


@pytest.mark.parametrize(("name", "value"), ATTEMPT_FIELDS)
def test_an_attempt_is_restored(name, value):
    attempt = dataclasses.replace(Attempt("bot", "lease", 1.0, {}), **{name: value})
    assert restored(attempts=(attempt,)).attempts == (attempt,)


@pytest.mark.parametrize("field", [{"detached": True}, {"cancelled": "why"}, {"deleted": True}, {"inline": b"x"}])
def test_a_caller_is_restored(field):
    caller = Caller("token", "ann", **field)
    assert [dataclasses.asdict(one) for one in restored(callers=(caller,)).callers] == [dataclasses.asdict(caller)]


def test_a_changed_priority_is_restored():
    assert restored(priority=-3).priority == -3
