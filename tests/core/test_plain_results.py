"""A result that is checked without a wait ends its job just as one that waits for the storage does."""

import pytest
from google.rpc import status_pb2

from matchyard.common.errors import Code
from matchyard.protos import bots_pb2, dialect, reports_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from tests.core.test_shared_commits import Farm


def packed(message, **fields):
    lease = bots_pb2.Lease(**{"state": bots_pb2.COMPLETED} | fields)
    lease.result.Pack(message)
    return lease


def pretended():
    status = status_pb2.Status()
    status.details.add().Pack(reports_pb2.NotRun())
    return packed(re_pb.ActionResult(), status=status)


USAGE = [{"key": dialect.CPU_SECONDS, "value": "1.5"}, {"key": dialect.PEAK_MEMORY_BYTES, "value": "4096"}]
PLAIN = {
    "success": packed(re_pb.ActionResult(stdout_raw=b"out")),
    "with usage": packed(re_pb.ActionResult(), requirements={"configs": USAGE}),
}
OTHERS = {
    "exit code": packed(re_pb.ActionResult(exit_code=3)),
    "timeout": packed(re_pb.ActionResult(), status={"code": Code.DEADLINE_EXCEEDED}),
    "cancelled": packed(re_pb.ActionResult(), state=bots_pb2.CANCELLED),
    "pretended": pretended(),
    "no ActionResult": packed(re_pb.Command()),
    "large": packed(re_pb.ActionResult(stdout_raw=bytes(100_000))),
}


def ending(reported, is_at_hand):
    """Returns what became of the job, and whether the storage was waited for."""
    farm, asked = Farm(), []

    async def missing_outputs(*_):
        asked.append(True)
        return []

    farm.server.actions.has_outputs_at_hand = lambda *_: is_at_hand
    farm.server.actions.missing_outputs = missing_outputs
    [job] = farm.server.core.jobs.live.values()
    reported.id = farm.lease.id
    farm.update(reported)
    farm.commit()
    farm.server.close()
    return (job.state, job.outcome, job.attempts), bool(asked)


@pytest.mark.parametrize("name", PLAIN)
def test_a_success_needs_no_wait_and_ends_the_same(name):
    (quick, has_waited), slow = ending(PLAIN[name], True), ending(PLAIN[name], False)
    assert not has_waited and slow == (quick, True)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_report_takes_the_long_way(name):
    assert ending(OTHERS[name], True) == ending(OTHERS[name], False)
