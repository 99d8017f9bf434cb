"""Inputs that were just uploaded travel inside the lease, so that the bot need not fetch them."""

import os
import uuid

import pytest

from benchmarks.cpp import calls_by_method
from matchyard.common.limits import CARRIED_BLOBS_MAX, CARRIED_BYTES_MAX
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos import reports_pb2
from tests.server.wire import completed
from tests.worker.rig import Yard


@pytest.fixture(scope="module")
def server(shared_farm):
    """A lone server. A replica carries only the inputs that were uploaded to itself."""
    return shared_farm.start_server(http=True)


def folder(wire, files=(), folders=()):
    return re_pb.Directory(
        files=[{"name": f"f{number}", "digest": wire.upload(data)} for number, data in enumerate(files)],
        directories=[{"name": f"d{number}", "digest": wire.upload(data)} for number, data in enumerate(folders)],
    ).SerializeToString()


def carried_with(wire, bot, root):
    _stream = wire.start(wire.action(root=root))
    lease, carried = bot.take(), reports_pb2.CarriedBlobs()
    assert lease.inline_assignment.Unpack(carried)
    bot.update([completed(lease)])
    return list(carried.blobs)


def test_a_new_input_travels_with_the_first_lease_that_needs_it(wire):
    bot = wire.bot(configs={"carry-blobs": "true"})
    header, source, _of_another_action = os.urandom(100), os.urandom(100), wire.upload(os.urandom(100))
    headers = folder(wire, [header])
    first = folder(wire, folders=[headers])
    assert carried_with(wire, bot, first)[1:] == [first, headers, header]
    outer = folder(wire, folders=[inner := folder(wire, [source])])
    second = re_pb.Directory.FromString(first)
    second.directories.add(name="src", digest=wire.upload(outer))
    second = second.SerializeToString()
    assert carried_with(wire, bot, second)[1:] == [second, outer, inner, source]


def test_a_lease_carries_no_more_than_its_limits(wire):
    bot = wire.bot(configs={"carry-blobs": "true"})
    large = carried_with(wire, bot, folder(wire, [os.urandom(20_000) for _ in range(5)]))
    assert CARRIED_BYTES_MAX - 20_000 < sum(map(len, large)) <= CARRIED_BYTES_MAX
    many = carried_with(wire, bot, folder(wire, [os.urandom(10) for _ in range(CARRIED_BLOBS_MAX)]))
    assert len(many) == CARRIED_BLOBS_MAX


def test_our_bot_runs_an_action_with_small_new_inputs_without_reading_a_blob(shared_farm, server):
    yard, text = Yard(shared_farm), uuid.uuid4().hex
    yard.start_bot()
    done = yard.run("cat a/b/source", {"a": {"b": {"source": text}}})
    calls = calls_by_method(server)
    assert calls["BatchUpdateBlobs"] and (calls["BatchReadBlobs"], calls["Read"]) == (0, 0)
    assert done.ok().stdout == text
    yard.close()
