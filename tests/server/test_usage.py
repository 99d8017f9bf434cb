"""What the server does with the usage that a bot reports."""

import pytest

from matchyard.common.limits import GIB
from matchyard.protos import dialect
from matchyard.protos import remote_execution_pb2 as re_pb
from tests.access.secured import new_token
from tests.harness import wait_until
from tests.server.wire import Wire, completed, response

pytestmark = pytest.mark.xdist_group("server-usage")


def used(lease, seconds, size, killer="", **result):
    report = completed(lease, **result)
    for key, value in {
        dialect.CPU_SECONDS: seconds,
        dialect.PEAK_MEMORY_BYTES: size,
        dialect.MEMORY_KILL: killer,
    }.items():
        report.requirements.configs.add(key=key, value=str(value))
    return report


def test_impossible_figures_are_dropped_and_the_result_is_kept(farm):
    with Wire(farm.start_server().address) as wire:
        bot = wire.bot()
        for seconds, size in [("nan", 1), ("inf", 1), (-1, 1), (1, -1), (1, 2**64), (1, "1GiB"), ("", "")]:
            stream, name = wire.start()
            bot.update([used(bot.take(), seconds, size, "somebody", exit_code=3)])
            assert response(stream).result.exit_code == 3
            [attempt] = wire.job(name).attempts
            assert not (attempt.HasField("cpu_seconds") or attempt.HasField("peak_memory_bytes") or attempt.memory_kill)


class SignedWire(Wire):
    def __init__(self, address, instance, token):
        super().__init__(address, instance)
        self.header = ("authorization", f"Bearer {token.read_text()}")

    def __getattr__(self, name):
        call = super().__getattr__(name)
        return lambda metadata=(), **fields: call(metadata=[self.header, *metadata], **fields)


@pytest.mark.slow
def test_an_instances_estimates_are_its_own_and_pass_to_the_next_replica(farm, postgres, s3):
    store = postgres.new_database()
    farm.env |= s3.env
    tokens = {name: new_token(farm, name, "client", [name], store) for name in ("red", "blue")}
    tokens[""] = new_token(farm, "bots", "bot", store=store)
    flags = ["--store", store, "--blobs", s3.new_bucket(), "--auth"]
    leader, follower = farm.start_server(*flags, name="leader"), farm.start_server(*flags, name="follower")
    # Together, these names are too long for a key of PostgreSQL's, even when compressed.
    target, mnemonic = ("".join(chr(0x10000 + i * step % 50_000) for i in range(600)) for step in (7919, 104729))
    names = re_pb.RequestMetadata(target_id=target, action_mnemonic=mnemonic)
    metadata = [(dialect.REQUEST_METADATA_HEADER, names.SerializeToString())]
    red, blue, fleet = (SignedWire(follower.address, name, token) for name, token in tokens.items())
    with red, blue, fleet:
        bot = fleet.bot({"resources:memory": "8GiB"}, configs={"capacity": "4"})
        stream, name = red.start(metadata=metadata)
        bot.update([used(bot.take(), 1.5, 2 * GIB, "kernel", exit_code=137)])
        bot.update([used(bot.take(), 2.5, 5 * GIB)])
        assert response(stream).result.exit_code == 0
        leader.kill()
        wait_until(lambda: "this replica now schedules" in follower.log, "the takeover")

        attempts = [(a.cpu_seconds, a.memory_kill, a.expected_memory_bytes) for a in red.job(name).attempts]
        assert attempts == [(1.5, "kernel", 0), (2.5, "", 4 * GIB)]
        (_a, first), (_b, second), (_c, other) = (wire.start(metadata=metadata) for wire in (red, red, blue))
        assert len(bot.update()) == 2
        assert red.job(first).attempts[0].expected_memory_bytes == 6 * GIB
        assert blue.job(other).attempts[0].expected_memory_bytes == 0
        assert "too little memory is free for the 6 GiB" in red.ExplainJob(operation_name=second).summary
