"""A server that sends states, reasons and verdicts which this client has never heard of.

It is a real server, behind a relay that adds 100 to each of them.
"""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from matchyard.cli.views import count_by_state
from matchyard.client import Availability, Client, Command, JobState, Reason
from matchyard.common.errors import NotReady, TimedOut
from matchyard.protos import fleet_pb2, jobs_pb2
from matchyard.protos.methods import methods_of
from tests.cli.rig import Gate, sh, until_running

pytestmark = pytest.mark.xdist_group(__name__)

SERVICES = [jobs_pb2.DESCRIPTOR.services_by_name["Jobs"], fleet_pb2.DESCRIPTOR.services_by_name["Fleet"]]
REPLIES = {method.path: method.response for service in SERVICES for method in methods_of(service)}


def renumber(message):
    if isinstance(message, jobs_pb2.Explanation.Row):
        message.verdict += 100
    for field, value in message.ListFields():
        if field.enum_type and field.name in ("state", "reason"):
            setattr(message, field.name, value + 100)
        elif field.name in ("jobs", "bots", "devices", "rows"):
            for item in value:
                renumber(item)
    return message


class Relay(grpc.GenericRpcHandler):
    def __init__(self, channel):
        self._channel = channel

    def service(self, details):
        def relay(requests, context):
            replies = self._channel.stream_stream(details.method)(requests)
            context.add_callback(replies.cancel)
            kind = REPLIES.get(details.method)
            try:
                for reply in replies:
                    yield renumber(kind.FromString(reply)).SerializeToString() if kind else reply
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(relay)


@pytest.fixture(scope="module")
def newer(shared_farm):
    """The relay's address."""
    shared_farm.start_server()
    shared_farm.start_bot("one", "--device", "P8", "model=pixel-8")
    with grpc.insecure_channel(shared_farm.address, [("grpc.enable_http_proxy", 0)]) as channel:
        server = grpc.server(ThreadPoolExecutor(16), [Relay(channel)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(None).wait()


@pytest.fixture
def api(newer):
    with Client(newer) as client:
        yield client


def test_a_job_in_an_unknown_state_is_waited_for_until_it_has_a_time_of_ending(api, shared_farm, tmp_path):
    gate = Gate(tmp_path / "gate")
    job_id = api.jobs.submit(sh(f"{gate}; exit 3"))
    with Client(shared_farm.address) as direct:
        until_running(direct, job_id)
    job = api.jobs.get(job_id)
    assert (job.state, job.state.is_known, job.reason, job.has_ended) == ("UNKNOWN_102", False, None, False)
    with pytest.raises(TimedOut):
        api.jobs.wait(job_id, timeout=0.2)
    with pytest.raises(NotReady, match="is UNKNOWN_102"):
        api.jobs.download(job_id, tmp_path)
    gate.open()
    job = api.jobs.wait(job_id)
    assert (job.state, job.reason, job.has_ended, job.exit_status) == ("UNKNOWN_104", "UNKNOWN_105", True, 3)
    assert isinstance(job.state, JobState) and isinstance(job.reason, Reason)
    assert pickle.loads(pickle.dumps(job)) == job
    assert (api.jobs.why(job_id).state, api.jobs.why(job_id).reason) == (job.state, job.reason)


def test_an_unknown_ending_is_not_taken_for_success(api):
    job = api.jobs.wait(api.jobs.submit(Command(["true"])))
    assert (job.exit_code, job.exit_status, count_by_state([job])) == (0, 1, "1 job: 1 unknown_103")


def test_a_bot_in_an_unknown_state_is_listed_and_left_out_of_a_rollout(api):
    [bot] = api.fleet.list()
    assert (bot.state, bot.devices[0].state, bot.state.takes_work) == ("UNKNOWN_101", "UNKNOWN_101", False)
    assert [row.verdict for row in api.fleet.explain().rows] == ["unknown"]
    assert [bot.id for bot in api.fleet.run(Command(["true"])).skipped] == ["one"]


def test_execute_needs_no_state(api):
    assert api.execute(sh("sleep 0.5; echo done")).stdout == b"done\n"


@pytest.mark.slow
def test_the_commands_print_what_they_do_not_know(api, newer, shared_farm):
    job_id = api.jobs.submit(Command(["false"]))
    waited = shared_farm.cli("job", "wait", job_id, "--remote", newer, check=False)
    assert waited.returncode == 1 and "UNKNOWN_104 (UNKNOWN_105)" in waited.stderr
    for command, word in {
        "job list": "UNKNOWN_105",
        f"job show {job_id}": "UNKNOWN_105",
        f"job why {job_id}": "UNKNOWN_104",
        "fleet list": "UNKNOWN_101",
        "fleet devices": "UNKNOWN_101",
        "fleet history one": "UNKNOWN_104",
        "explain": "unknown",
    }.items():
        assert word in shared_farm.cli(*command.split(), "--remote", newer).stdout, command
        assert f'"{word}"' in json.dumps(shared_farm.json(*command.split(), "--remote", newer)), command


@pytest.mark.parametrize("kind", [JobState, Reason, Availability])
def test_an_unknown_value_is_no_member_and_a_misspelt_one_is_still_refused(kind):
    assert not kind("UNKNOWN_7").is_known
    assert all(member.is_known for member in kind)
    with pytest.raises(ValueError):
        kind("UNKNOWN")
