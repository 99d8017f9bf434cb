"""Our bot on another project's server."""

import subprocess
import uuid

import grpc
import pytest

from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import Digest
from tests.clients import tools
from tests.harness import free_port, wait_until
from tests.server.wire import Code, Wire, response
from tests.worker.rig import sleepers, unique_sleep

pytestmark = pytest.mark.xdist_group("buildgrid")

# BuildGrid refuses a cancellation that comes while it handles an update of the job's bot, and logs a traceback.
BOT_IS_LOCKED = "Cancel: failed to lock the bot"
CONFIGURATION = """
server:
  - !channel {{address: "{address}", insecure-mode: true}}
authorization: {{method: none}}
monitoring: {{enabled: false}}
thread-pool-size: 100
connections:
  - &database !sql-connection {{connection-string: "{database}"}}
storages:
  - &blobs !lru-storage {{size: 64M}}
schedulers:
  - &scheduler !sql-scheduler
    sql: *database
    storage: *blobs
    poll-interval: 0.1
    bot-poll-interval: 0.1
    property-set: !dynamic-property-set {{match-property-keys: [bot]}}
    assigners:
      - !priority-age-assigner {{count: 1, interval: 0.1, failure-backoff: 0.1}}
instances:
  - name: main
    services:
      - !execution {{scheduler: *scheduler}}
      - !cas {{storage: *blobs}}
      - !bytestream {{storage: *blobs}}
"""


@pytest.fixture(scope="module")
def address(postgres, tmp_path_factory):
    bgd, folder = tools.bgd(), tmp_path_factory.mktemp("buildgrid")
    address, database = f"127.0.0.1:{free_port()}", postgres.new_database()
    (folder / "server.yml").write_text(CONFIGURATION.format(address=address, database=database))
    subprocess.run([bgd, "migrate", "apply", database], check=True, stdin=subprocess.DEVNULL, cwd=folder)
    with (folder / "log").open("wb") as log:
        command = [bgd, "server", "start", "server.yml"]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder)

    def is_serving():
        assert server.poll() is None, (folder / "log").read_text()
        with Wire(address, "main") as wire:
            try:
                return wire.GetCapabilities(deadline=1)
            except grpc.RpcError:
                return False

    try:
        wait_until(is_serving, "BuildGrid to serve", 100)
        yield address
    finally:
        server.kill()
        server.wait()
    text = (folder / "log").read_text()
    assert text.count("Traceback") == text.count(f"DeadlockError: {BOT_IS_LOCKED}"), text[-8000:]


class Grid:
    """BuildGrid with one bot of ours, which gets all of the test's actions and no others."""

    def __init__(self, farm, wire, address):
        self.farm, self.wire, self.address, self.name = farm, wire, address, uuid.uuid4().hex[:8]

    def start_bot(self, *flags):
        self.farm.server = self
        # BuildGrid holds a registration open until it has work.
        return self.farm.start_bot(self.name, "--parent", "main", "-w", "bot", self.name, *flags, wait=False)

    def start(self, script, needs=(), **fields):
        command = re_pb.Command(arguments=["sh", "-c", script], output_paths=["out"])
        return self.wire.start(self.wire.action([*needs, ("bot", self.name)], command, **fields))

    def start_sleeping(self, then="true"):
        seconds = unique_sleep()
        stream, name = self.start(f"sleep {seconds}; {then}")
        return stream, name, wait_until(lambda: sleepers(seconds), "the action to start")[0]

    def try_to_cancel(self, name):
        try:
            self.wire.CancelOperation(name=name)
        except grpc.RpcError as error:
            assert error.details() == BOT_IS_LOCKED
            return False
        return True

    def read(self, digest):
        return self.wire.BatchReadBlobs(digests=[digest]).responses[0].data


@pytest.fixture
def grid(farm, address):
    with Wire(address, "main") as wire:
        yield Grid(farm, wire, address)


def test_it_is_matched_by_the_standard_keys_for_one_action_after_another(grid):
    bot = grid.start_bot("-w", "os", "plan9", "-w", "isa", "mips")
    for number in range(3):
        stream, _ = grid.start(f"echo {number} | tee out; exit {number}", [("ISA", "mips"), ("OSFamily", "plan9")])
        result = response(stream).result
        assert (result.exit_code, grid.read(result.stdout_digest)) == (number, b"%d\n" % number)
        assert result.output_files[0].digest == Digest.of(b"%d\n" % number).to_proto()
    assert bot.stop() == 0
    assert "warning" not in bot.log


def test_cancelling_one_action_leaves_the_other_running(grid):
    bot = grid.start_bot()
    _stream, name, cancelled = grid.start_sleeping()
    stream, _, other = grid.start_sleeping("echo kept")
    wait_until(lambda: grid.try_to_cancel(name), "BuildGrid to take the cancellation")
    wait_until(lambda: not cancelled.is_running(), "the action to be stopped")
    assert response(grid.start("true")[0]).status.code == 0
    other.kill()
    assert grid.read(response(stream).result.stdout_digest) == b"kept\n"
    assert "warning" not in bot.log


def test_a_timeout_comes_back_with_the_output(grid):
    grid.start_bot()
    ended = response(grid.start("echo begun; exec sleep 100", timeout={"seconds": 2})[0])
    assert ended.status.code == Code.DEADLINE_EXCEEDED.value[0]
    assert grid.read(ended.result.stdout_digest) == b"begun\n"


def test_an_action_that_failed_to_run_is_taken_again_under_its_old_lease_id(grid, tmp_path):
    grid.start_bot()
    stream, _ = grid.start(f"mkdir {tmp_path}/tried && kill -KILL $PPID && sleep 100; echo again")
    assert grid.read(response(stream).result.stdout_digest) == b"again\n"
