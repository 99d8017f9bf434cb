"""What an update says when a message is too large, or the server is another project's."""

from matchyard.common.errors import Code, ProxyTooLarge
from matchyard.protos import bots_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.worker.session.held_lease import hand_back, status
from matchyard.worker.session.lease_table import LeaseTable


def reply(ids, **fields):
    return bots_pb2.BotSession(leases=[{"id": one, "state": bots_pb2.ACTIVE} for one in ids], **fields)


def update(leases):
    leases.list_in(session := bots_pb2.BotSession())
    return session


def test_only_a_result_that_is_too_large_by_itself_fails():
    leases, codes = LeaseTable(), {}
    sizes = {"a": 700, "b": 700, "huge": 1100, "c": 700}
    for held in leases.take(reply(sizes), reply([]), "", ""):
        held.finish(status(Code.OK, ""), re_pb.ActionResult(stdout_raw=bytes(sizes[held.id])))
    for _ in range(10):
        if (sent := update(leases)).ByteSize() > 1000:
            leases.send_less(sent, ProxyTooLarge("over 1000 bytes"))
        else:
            codes |= {lease.id: lease.status.code for lease in sent.leases if lease.state == bots_pb2.COMPLETED}
            leases.take(reply(sizes.keys() - codes), sent, "", "")
    assert codes == {"a": Code.OK, "b": Code.OK, "c": Code.OK, "huge": Code.FAILED_PRECONDITION}


def test_a_job_is_handed_back_to_buildgrid_with_a_code_that_it_retries():
    leases = LeaseTable()
    [held] = leases.take(reply(["a"], worker={}), reply([]), "", "")
    held.finish(hand_back("the bot is stopping"), None)
    assert update(leases).leases[0].status.code == Code.UNAVAILABLE
