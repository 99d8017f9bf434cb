"""Every RPC that a real server offers, against every role."""

import grpc
import pytest

from matchyard.common.errors import Denied
from matchyard.protos import bytestream_pb2, jobs_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.access import rules
from matchyard.scheduler.identity import Identity, Role
from matchyard.storage.digests import Digest
from tests.access.secured import new_token, served_methods

pytestmark = pytest.mark.xdist_group("rules")
Status = grpc.StatusCode

HEALTH = {"Check", "Watch"}
UNSERVED = {"SplitBlob", "SpliceBlob", "List"}
READ_BLOBS = {"GetCapabilities", "FindMissingBlobs", "BatchReadBlobs", "GetTree", "Read", "CheckBlobs"}
ANYONE = HEALTH | READ_BLOBS | {"ServerReflectionInfo"}
WRITE_BLOBS = {"BatchUpdateBlobs", "Write", "QueryWriteStatus"}
LOOK = {
    *("GetActionResult", "WaitExecution", "GetOperation", "WaitOperation", "ListOperations"),
    *("GetFeatures", "GetJobs", "ListJobs", "GetGroups", "WatchJobs", "ExplainJob", "ReadLog"),
    *("Explain", "GetPresets", "GetOverview", "ListBots", "GetHistory", "GetUsageReport"),
    *("ListBuilds", "GetBuild", "ListTargets", "ListOutputs", "ListTests", "GetConsole", "ListFlakyTests"),
    *("DiffJob", "ExplainBuild", "GetEntry", "FetchBlob", "FetchDirectory"),
}
RUN = {"Execute", "CancelOperation", "DeleteOperation", "SubmitJobs", "RetryJobs", "CancelJobs", "UpdateJobs"}
RUN |= {"PublishLifecycleEvent", "PublishBuildToolEventStream"}
RUN |= {"ReserveDevice"}
WRITE_CACHE = {"UpdateActionResult", "PushBlob", "PushDirectory"}
WORK = {"CreateBotSession", "UpdateBotSession", "PostBotEventTemp", "AppendLog"}
STEER = {"RemoveEntry", "PurgeEntries", "PruneJobs", "SetHold", "Reserve", "Forget"}
ALLOWED = {
    "viewer": ANYONE | LOOK,
    "client": ANYONE | LOOK | WRITE_BLOBS | RUN,
    "cache-writer": ANYONE | LOOK | WRITE_BLOBS | RUN | WRITE_CACHE,
    "bot": ANYONE | WRITE_BLOBS | WORK,
    "operator": ANYONE | LOOK | WRITE_BLOBS | RUN | WORK | STEER | WRITE_CACHE,
}


@pytest.fixture(scope="module")
def channel(shared_farm):
    shared_farm.start_server("--auth")
    with grpc.insecure_channel(shared_farm.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def bearer(farm, name, role, instances=None):
    return [("authorization", "Bearer " + new_token(farm, name, role, instances).read_text())]


@pytest.fixture(scope="module")
def methods(channel, shared_farm):
    return served_methods(channel, bearer(shared_farm, "lister", "viewer"))


def status(channel, method, headers, request=None):
    call = channel.stream_stream(method.path)(
        iter([request.SerializeToString() if request else b""]), metadata=headers, timeout=60
    )
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return Status.OK


def test_every_rpc_has_a_rule(methods):
    ruled = {(service, name) for service, names in rules.RULES.items() for name in names}
    assert {(method.service, method.name) for method in methods if method.name not in UNSERVED} == ruled


@pytest.mark.parametrize("service", ["matchyard.v1.Jobs", "matchyard.v1.Novel"])
def test_an_rpc_with_no_rule_is_denied_even_to_an_operator(service):
    with pytest.raises(Denied, match="no role may"):
        rules.check(Identity("root", Role.OPERATOR), service, "Novel")


@pytest.mark.parametrize("role", list(Role))
def test_a_role_may_call_its_rpcs_and_no_others(role, channel, methods, shared_farm):
    headers = bearer(shared_farm, role, role)
    got = {method.name: status(channel, method, headers) for method in methods if method.name not in UNSERVED}
    assert {name for name, code in got.items() if code != Status.PERMISSION_DENIED} == ALLOWED[role]
    assert not {Status.UNAUTHENTICATED, Status.INTERNAL} & set(got.values())


@pytest.mark.parametrize("header", [None, "", "Bearer", "Basic YTpi", "Bearer myd_" + "0" * 64, "Bearer a.b.c"])
def test_only_health_answers_a_stranger(header, channel, methods):
    headers = [("matchyard-user-bin", b"root")] + ([] if header is None else [("authorization", header)])
    for method in methods:
        expected = Status.UNIMPLEMENTED if method.name in UNSERVED else Status.UNAUTHENTICATED
        assert status(channel, method, headers) == (Status.OK if method.name in HEALTH else expected), method.name


def naming(method, instance):
    """A request that names the instance, if this RPC's requests can."""
    digest, request = Digest.of(b"x"), method.request()
    if hasattr(request, "instance_name"):
        request.instance_name = instance
    elif hasattr(request, "project_id"):
        request.project_id = instance
    elif hasattr(request, "resource_name"):
        upload = "" if method.request is bytestream_pb2.ReadRequest else "uploads/1/"
        request.resource_name = f"{instance}/{upload}blobs/{digest}"
    elif method.name == "CreateBotSession":
        request.parent, request.bot_session.bot_id = instance, "any"
    elif method.name == "ListOperations":
        request.name = instance
    elif isinstance(getattr(request, "filter", None), jobs_pb2.JobFilter):
        request.filter.instance_names.append(instance)
        request.filter.groups.append("any")
        if method.name == "UpdateJobs":
            request.priority = 0
    else:
        return None
    return request


def test_every_rpc_that_names_an_instance_keeps_to_the_callers(channel, methods, shared_farm):
    headers = bearer(shared_farm, "limited", "operator", ["team/a"])
    named = [method for method in methods if method.name not in UNSERVED and naming(method, "team/a")]
    assert {method.name for method in named} >= READ_BLOBS | WRITE_BLOBS | {"Execute", "SubmitJobs", "ListJobs"}
    for method in named:
        assert status(channel, method, headers, naming(method, "team/a")) != Status.PERMISSION_DENIED, method.name
        for other in ("team/b", "team", "team/a/b", ""):
            assert status(channel, method, headers, naming(method, other)) == Status.PERMISSION_DENIED, method.name


@pytest.mark.parametrize(("role", "may_update"), [("client", False), ("cache-writer", True)])
def test_capabilities_say_whether_the_caller_may_write_the_cache(role, may_update, channel, shared_farm):
    ask = channel.unary_unary("/build.bazel.remote.execution.v2.Capabilities/GetCapabilities")
    reply = re_pb.ServerCapabilities.FromString(ask(b"", metadata=bearer(shared_farm, f"asking-{role}", role)))
    assert reply.cache_capabilities.action_cache_update_capabilities.update_enabled == may_update
