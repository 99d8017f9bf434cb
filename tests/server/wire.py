"""A client and a bot that speak the protocols by hand, so that a test decides every message."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.longrunning import operations_proto_pb2 as operations_pb
from google.rpc import status_pb2

from matchyard.protos import bots_pb2, builds_pb2, fleet_pb2, jobs_pb2, remote_asset_pb2, reports_pb2, usage_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos.methods import methods_of
from matchyard.storage.digests import Digest

METHODS = {
    method.name: method
    for module in (
        re_pb,
        bots_pb2,
        builds_pb2,
        remote_asset_pb2,
        operations_pb,
        jobs_pb2,
        fleet_pb2,
        reports_pb2,
        usage_pb2,
    )
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in methods_of(service)
}
Code = grpc.StatusCode
Stage = re_pb.ExecutionStage
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.max_receive_message_length", 64 << 20),
]


def refusal(code, call, *arguments, **fields):
    """The message with which the call is refused."""
    with pytest.raises(grpc.RpcError) as raised:
        reply = call(*arguments, **fields)
        next(reply)
    assert raised.value.code() == code, raised.value.details()
    return raised.value.details()


def platform(needs):
    pairs = needs.items() if isinstance(needs, dict) else needs
    return re_pb.Platform(properties=[{"name": key, "value": value} for key, value in pairs])


def stage(operation):
    metadata = re_pb.ExecuteOperationMetadata()
    assert operation.metadata.Unpack(metadata)
    return metadata.stage


def response(operations):
    """Reads a stream to its end, which has to be its only done operation."""
    *earlier, last = [operations] if isinstance(operations, operations_pb.Operation) else operations
    assert last.done and stage(last) == Stage.COMPLETED and not last.HasField("error")
    assert not any(operation.done for operation in earlier)
    unpacked = re_pb.ExecuteResponse()
    assert last.response.Unpack(unpacked)
    return unpacked


class Wire:
    """`wire.Method(field=…)` calls an RPC. Each Wire has an instance of its own, so tests can share a server."""

    def __init__(self, address, instance=None, options=()):
        self.instance = f"test/{uuid.uuid4().hex[:8]}" if instance is None else instance
        self.channel = grpc.insecure_channel(address, [*_OPTIONS, *options])
        self.pool = ThreadPoolExecutor(4)

    def close(self):
        self.channel.close()
        self.pool.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def rpc(self, name):
        method = METHODS[name]
        kind = self.channel.unary_stream if method.streams_responses else self.channel.unary_unary
        return kind(method.path, method.request.SerializeToString, method.response.FromString)

    def __getattr__(self, name):
        def call(*, deadline=60, metadata=(), **fields):
            request = METHODS[name].request
            if "instance_name" in request.DESCRIPTOR.fields_by_name:
                fields.setdefault("instance_name", self.instance)
            return self.rpc(name)(request(**fields), timeout=deadline, metadata=metadata, wait_for_ready=True)

        return call

    def upload(self, data):
        data = data if isinstance(data, bytes) else data.SerializeToString()
        digest = Digest.of(data).to_proto()
        assert self.BatchUpdateBlobs(requests=[{"digest": digest, "data": data}]).responses[0].status.code == 0
        return digest

    def action(self, needs=(), command=None, root=b"", **fields):
        """Uploads an action that is like no other."""
        action = re_pb.Action(
            command_digest=self.upload(command or re_pb.Command(arguments=["true"])),
            input_root_digest=self.upload(root),
            platform=platform(needs),
            salt=uuid.uuid4().bytes,
            **fields,
        )
        return self.upload(action)

    def start(self, action=None, **fields):
        """The open stream, and the operation's name."""
        stream = self.Execute(action_digest=action or self.action(), **fields)
        return stream, next(stream).name

    def job(self, operation_name):
        return self.GetJobs(ids=[self.ExplainJob(operation_name=operation_name).job_id]).jobs[0]

    def bot(self, properties=(), **options):
        return Bot(self, properties, **options)


class Bot:
    def __init__(self, wire, properties=(), bot_id=None, configs=(), parent=None):
        self.wire, self.id = wire, f"bot-{uuid.uuid4().hex[:8]}" if bot_id is None else bot_id
        self.worker = bots_pb2.Worker(configs=[{"key": key, "value": value} for key, value in dict(configs).items()])
        pairs = properties.items() if isinstance(properties, dict) else properties
        self.worker.devices.add(handle="host", properties=[{"key": key, "value": value} for key, value in pairs])
        self.session = wire.CreateBotSession(
            parent=wire.instance if parent is None else parent,
            bot_session={"bot_id": self.id, "status": bots_pb2.OK, "worker": self.worker},
        )
        self.name = self.session.name

    def update(self, leases=(), deadline=60, status=bots_pb2.OK, **fields):
        """Returns the reply's leases."""
        session = bots_pb2.BotSession(name=self.name, bot_id=self.id, status=status, leases=leases, **fields)
        self.session = self.wire.UpdateBotSession(name=self.name, bot_session=session, deadline=deadline)
        return list(self.session.leases)

    def take(self):
        """Waits for one lease, and starts it."""
        while not self.session.leases:
            self.update()
        [lease] = self.session.leases
        assert self.update([active(lease)])[0].state == bots_pb2.ACTIVE
        return lease

    def run(self, **result):
        lease = self.take()
        self.update([completed(lease, **result)])
        return lease


def active(lease):
    return bots_pb2.Lease(id=lease.id, state=bots_pb2.ACTIVE)


def completed(lease, code=0, message="", **result):
    report = bots_pb2.Lease(id=lease.id, state=bots_pb2.COMPLETED, status=status_pb2.Status(code=code, message=message))
    if result or not code:
        report.result.Pack(re_pb.ActionResult(**result))
    return report


def action_of(lease):
    assert lease.payload.Is(re_pb.Action.DESCRIPTOR)
    return Digest.of(lease.payload.value).to_proto()
