"""Our protobuf stubs: beside another package's in one process, and mixed with Google's classes."""

import copy
import pickle
import subprocess
import sys

import pytest
from google.longrunning import operations_pb2
from google.protobuf import any_pb2, duration_pb2, field_mask_pb2, json_format, text_format, timestamp_pb2
from google.rpc import error_details_pb2, status_pb2

from matchyard.protos import bots_pb2, generate, jobs_pb2
from matchyard.protos import error_details_pb2 as our_error_details
from matchyard.protos import operations_pb2 as our_operations
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos.methods import methods_of
from tests.clients import tools
from tests.compatibility.reflection import reflect
from tests.harness import ROOT, clean_environment

pytestmark = pytest.mark.xdist_group(__name__)

OURS = """
import matchyard.client
from matchyard.client import *
from matchyard.protos import bots_pb2, bytestream_pb2, remote_execution_pb2 as ours, semver_pb2
"""
THEIRS = """
from {package}._protos.build.bazel.remote.execution.v2 import remote_execution_pb2 as theirs
from {package}._protos.build.bazel.semver import semver_pb2 as their_semver
from {package}._protos.google.bytestream import bytestream_pb2 as their_bytestream
from {package}._protos.google.longrunning import operations_pb2 as their_operations
"""
BUILDGRID_ONLY = """
from buildgrid._protos.google.devtools.remoteworkers.v1test2 import bots_pb2 as their_bots
from buildgrid._protos.google.rpc import error_details_pb2 as their_error_details
assert their_bots.Lease.DESCRIPTOR.full_name == "google.devtools.remoteworkers.v1test2.Lease"
"""
USE_BOTH = """
with Client() as client:
    assert client.execute(Command(["echo", "hello"])).stdout == b"hello\\n"
    assert client.jobs.wait(client.jobs.submit(Command(["false"]))).exit_code == 1

operation, response = their_operations.Operation(), theirs.ExecuteResponse()
operation.response.Pack(ours.ExecuteResponse(message="ours"))
assert operation.response.Unpack(response) and response.message == "ours"
operation.response.Pack(theirs.ExecuteResponse(message="theirs"))
response = ours.ExecuteResponse()
assert operation.response.Unpack(response) and response.message == "theirs"
assert semver_pb2.SemVer.DESCRIPTOR.full_name == their_semver.SemVer.DESCRIPTOR.full_name
assert bytestream_pb2.ReadRequest.DESCRIPTOR.full_name == their_bytestream.ReadRequest.DESCRIPTOR.full_name
"""


@pytest.fixture(scope="module")
def lab(shared_farm):
    shared_farm.start_server()
    shared_farm.start_bot("one")
    return shared_farm


@pytest.mark.parametrize("ours_first", [True, False], ids=["ours first", "theirs first"])
@pytest.mark.parametrize(
    ("package", "implementation"), [("buildgrid", "upb"), ("buildgrid", "python"), ("buildstream", "upb")]
)
def test_the_client_works_beside_another_packages_stubs(package, implementation, ours_first, lab, tmp_path):
    # Only the stubs: the rest of each package is installed for another Python.
    prefix = (tools.bgd() if package == "buildgrid" else tools.bst()).parent.parent
    (tmp_path / package).mkdir()
    (tmp_path / package / "_protos").symlink_to(next(prefix.glob(f"lib/python3*/site-packages/{package}/_protos")))
    imports = [OURS, THEIRS.format(package=package) + (BUILDGRID_ONLY if package == "buildgrid" else "")]
    script = "".join(imports if ours_first else reversed(imports)) + USE_BOTH
    env = clean_environment(MATCHYARD_REMOTE=lab.address, PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=implementation)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_messages_take_and_give_googles_own_classes():
    status, moment = status_pb2.Status(code=3), timestamp_pb2.Timestamp(seconds=5)
    lease = bots_pb2.Lease(status=status, expire_time=moment, payload=any_pb2.Any(type_url="a/b"))
    assert (lease.status, lease.expire_time) == (status, moment)
    assert re_pb.Action(timeout=duration_pb2.Duration(seconds=9)).timeout.ToSeconds() == 9
    job, operation = jobs_pb2.Job(result=re_pb.ActionResult(exit_code=1)), operations_pb2.Operation()
    job.status.CopyFrom(status)
    operation.error.CopyFrom(job.status)
    assert operation.error == status


def test_an_any_carries_the_standard_name():
    operation, response = operations_pb2.Operation(), re_pb.ExecuteResponse()
    operation.response.Pack(re_pb.ExecuteResponse(message="done"))
    assert operation.response.type_url == "type.googleapis.com/build.bazel.remote.execution.v2.ExecuteResponse"
    assert operation.response.Is(re_pb.ExecuteResponse.DESCRIPTOR)
    assert operation.response.Unpack(response) and response.message == "done"
    assert not operation.response.Unpack(re_pb.Action())
    printed = json_format.MessageToDict(operation, descriptor_pool=re_pb.DESCRIPTOR.pool)
    assert printed["response"] == {"@type": operation.response.type_url, "message": "done"}


@pytest.mark.parametrize(
    "message",
    [
        re_pb.Platform.Property(name="os", value="linux"),
        re_pb.Command(arguments=["a"], platform={"properties": [{"name": "os"}]}, output_directory_format=2),
        jobs_pb2.Job(state=jobs_pb2.FAILED, status={"code": 3}, attempts=[{"devices": {"phone": "P8"}}]),
        bots_pb2.Lease(expire_time={"seconds": 5}, state=bots_pb2.ACTIVE),
    ],
    ids=lambda message: type(message).__qualname__,
)
def test_protobufs_helpers_work(message):
    kind = type(message)
    assert pickle.loads(pickle.dumps(message)) == copy.deepcopy(message) == message
    assert json_format.Parse(json_format.MessageToJson(message), kind()) == message
    assert text_format.Parse(text_format.MessageToString(message), kind()) == message
    mask, merged = field_mask_pb2.FieldMask(paths=[field.name for field, _ in message.ListFields()]), kind()
    mask.MergeMessage(message, merged)
    assert merged == message


def test_rpcs_have_their_standard_paths_and_the_classes_that_programs_import():
    execute, _ = methods_of(re_pb.DESCRIPTOR.services_by_name["Execution"])
    assert execute.path == "/build.bazel.remote.execution.v2.Execution/Execute"
    assert (execute.request, execute.response) == (re_pb.ExecuteRequest, operations_pb2.Operation)


@pytest.mark.parametrize(
    ("ours", "googles"),
    [
        (our_operations.Operation, operations_pb2.Operation),
        (our_operations.CancelOperationRequest, operations_pb2.CancelOperationRequest),
        (our_error_details.PreconditionFailure, error_details_pb2.PreconditionFailure),
        (our_error_details.PreconditionFailure.Violation, error_details_pb2.PreconditionFailure.Violation),
    ],
)
def test_the_stand_ins_agree_with_googles_files(ours, googles):
    def layout(kind):
        return kind.DESCRIPTOR.full_name, [(field.name, field.number, field.type) for field in kind.DESCRIPTOR.fields]

    assert layout(ours) == layout(googles)


def test_reflection_gives_the_standard_names_and_googles_whole_files(lab):
    _, pool = reflect(lab.address)
    execute = pool.FindServiceByName("build.bazel.remote.execution.v2.Execution").methods_by_name["Execute"]
    assert "ListOperations" in execute.output_type.file.services_by_name["Operations"].methods_by_name
    needs = pool.FindMessageTypeByName("matchyard.v1.Job").fields_by_name["needs"]
    assert needs.message_type.full_name == "build.bazel.remote.execution.v2.Platform"


def test_the_stubs_are_what_their_generator_writes(tmp_path):
    pytest.importorskip("grpc_tools")
    generate.generate(ROOT / "protos", tmp_path)
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written == {path.name: path.read_text() for path in ROOT.glob("protos/*_pb2.py*")}, "run `make protos`"
