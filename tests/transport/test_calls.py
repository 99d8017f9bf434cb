"""What a service can count on from either transport, seen by a real grpcio client."""

import asyncio
import contextlib
import os
import socket
import sys
from collections import Counter

import grpc
import psutil
import pytest

from matchyard.common.errors import NotFound, SetupError
from matchyard.common.limits import MESSAGE_BYTES_MAX
from matchyard.protos import bytestream_pb2 as bs_pb
from matchyard.scheduler.transport.addresses import parse_listen
from matchyard.scheduler.transport.interface import Tuning
from matchyard.scheduler.transport.routes import routes_of
from matchyard.scheduler.transport.selection import new_transport
from tests.storage.wiring import MIB, eventually, noise, refused

PATH = "/google.bytestream.ByteStream/"
OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
]


class Probe:
    """A service that does what each request's name says, and keeps what it saw."""

    DESCRIPTOR = bs_pb.DESCRIPTOR.services_by_name["ByteStream"]

    def __init__(self):
        self.calls, self.cancelled, self.sent, self.received = [], 0, 0, []
        self.go_on = asyncio.Event()

    async def _wait(self):
        try:
            await self.go_on.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def QueryWriteStatus(self, request, call):
        self.calls.append((call.user, call.seconds_left, call.header("plain"), call.header("raw-bin")))
        if raw := call.header("raw-bin"):
            call.set_trailers([("raw-bin", raw), ("raw-bin", raw[1:])])
        if request.resource_name == "wait":
            await self._wait()
        if request.resource_name.startswith("fail"):
            raise NotFound(request.resource_name)
        return bs_pb.QueryWriteStatusResponse(committed_size=len(request.resource_name))

    async def Read(self, request, call):
        for _ in range(request.read_limit):
            yield bs_pb.ReadResponse(data=bytes(request.read_offset))
            self.sent += 1
        if request.resource_name == "wait":
            await self._wait()
        if request.resource_name == "fail":
            raise NotFound("after the data")

    async def Write(self, requests, call):
        async for request in requests:
            self.received.append(request.data)
            if "wait" in request.resource_name:
                await self._wait()
            if "enough" in request.resource_name:
                break
        return bs_pb.WriteResponse(committed_size=len(self.received))


class Caller:
    def __init__(self, channel):
        self.channel = channel

    def query(self, name="", **options):
        send = self.channel.unary_unary(PATH + "QueryWriteStatus", None, bs_pb.QueryWriteStatusResponse.FromString)
        return send(bs_pb.QueryWriteStatusRequest(resource_name=name).SerializeToString(), **options)

    def read(self, count, size, name="", **options):
        send = self.channel.unary_stream(PATH + "Read", None, bs_pb.ReadResponse.FromString)
        request = bs_pb.ReadRequest(resource_name=name, read_limit=count, read_offset=size)
        return send(request.SerializeToString(), **options)

    def write(self, pieces, name="", **options):
        send = self.channel.stream_unary(PATH + "Write", None, bs_pb.WriteResponse.FromString)
        requests = (bs_pb.WriteRequest(resource_name=name, data=data).SerializeToString() for data in pieces)
        return send(requests, **options)


@pytest.fixture(params=["grpcio", "h2corn"])
def transport(request):
    return request.param


@contextlib.asynccontextmanager
async def serving(transport, listen="127.0.0.1:0", **tuning):
    server, probe = new_transport(transport, Tuning(**tuning)), Probe()
    try:
        probe.address = server.listen(parse_listen(listen, "--listen"), None)
        await server.start(routes_of([probe]))
        yield probe
    finally:
        await server.stop()


@contextlib.asynccontextmanager
async def calling(address):
    async with grpc.aio.insecure_channel(str(address), OPTIONS) as channel:
        yield Caller(channel)


@pytest.fixture
async def probe(transport):
    async with serving(transport) as probe:
        yield probe


@pytest.fixture
async def caller(probe):
    async with calling(probe.address) as caller:
        yield caller


async def settled(value):
    """Waits until `value()` has stopped growing."""
    last = None
    while (now := value()) != last or not now:
        last = now
        await asyncio.sleep(0.2)
    return now


@pytest.mark.parametrize("raw", [b"\xff\x00", b"\xff\x00\xfe", b"\xff\x00\xfe\x01"])
async def test_headers_trailers_the_deadline_and_the_callers_address_get_through(probe, caller, raw):
    call = caller.query("four", metadata=[("plain", "a b"), ("raw-bin", raw)], timeout=50)
    assert (await call).committed_size == 4
    assert (await call.trailing_metadata()).get_all("raw-bin") == [raw, raw[1:]]
    assert (await caller.query()).committed_size == 0
    assert probe.calls == [("127.0.0.1", pytest.approx(45, abs=6), "a b", raw), ("127.0.0.1", None, None, None)]


async def test_headers_have_a_limit(probe, caller):
    await caller.query(metadata=[("plain", "x" * 30_000)])
    with pytest.raises(grpc.RpcError):
        await caller.query(metadata=[("plain", "x" * 40_000)])
    assert len(probe.calls) == 1


async def test_an_error_keeps_its_code_and_its_text(caller):
    with refused("NOT_FOUND", text := "fail: 100% «größer»\r\n%41"):
        await caller.query(text)
    replies = caller.read(1, 10, "fail")
    assert (await replies.read()).data == bytes(10)
    with refused("NOT_FOUND", "after the data"):
        await replies.read()
    with refused("UNIMPLEMENTED"):
        await caller.channel.unary_unary(PATH + "Erase")(b"")
    with refused("INVALID_ARGUMENT", "not a valid QueryWriteStatusRequest"):
        await caller.channel.unary_unary(PATH + "QueryWriteStatus")(b"\xff")


@pytest.mark.parametrize("compression", list(grpc.Compression))
async def test_messages_of_every_size_arrive_whole(probe, caller, compression):
    sizes = [0, 1, 0, 0, *range(16_370, 16_390), *range(65_520, 65_540), 3 * MIB, 0]
    pieces = [noise(size // 2).hex().encode() + b"!" * (size % 2) for size in sizes]
    await caller.write(pieces, compression=compression)
    assert probe.received == pieces
    for size in (0, 16_384, 5 * MIB):
        assert [reply.data async for reply in caller.read(2, size)] == [bytes(size)] * 2
    assert [reply async for reply in caller.read(0, 0)] == []


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
async def test_a_request_has_a_limit_also_when_it_is_compressed(probe, caller, compression):
    with refused("RESOURCE_EXHAUSTED", "larger than max"):
        await caller.query("x" * MESSAGE_BYTES_MAX, compression=compression)
    assert not probe.calls


async def test_a_deadline_cancels_the_service(probe, caller):
    await caller.query()
    with refused("DEADLINE_EXCEEDED"):
        await caller.query("wait", timeout=0.5)
    await eventually(lambda: probe.cancelled == 1)


async def test_a_cancelled_call_and_a_closed_connection_cancel_the_service(probe, caller):
    calls = [caller.query("wait"), caller.read(1, 1, "wait"), caller.write([b"x"], "wait"), caller.query("wait")]
    await eventually(lambda: len(probe.calls) == 2 and probe.sent and probe.received)
    for call in calls[:3]:
        call.cancel()
    await eventually(lambda: probe.cancelled == 3)
    await caller.channel.close()
    await eventually(lambda: probe.cancelled == 4)


async def test_a_caller_that_cancels_hundreds_of_calls_is_served_again(probe, caller):
    calls = [caller.query("wait") for _ in range(500)]
    await eventually(lambda: len(probe.calls) == 500)
    for call in calls:
        call.cancel()
    await eventually(lambda: probe.cancelled == 500)
    assert (await caller.query("a", wait_for_ready=True)).committed_size == 1


async def test_writes_that_are_answered_early_do_not_cost_the_connection(probe, caller):
    waiting = caller.query("wait")
    send = caller.channel.stream_unary(PATH + "Write")
    for _ in range(300):
        call = send()
        with contextlib.suppress(asyncio.InvalidStateError):
            await call.write(bs_pb.WriteRequest(resource_name="enough").SerializeToString())
        await call.code()
    probe.go_on.set()
    assert (await waiting).committed_size == 4


async def test_hundreds_of_writes_are_answered_early_at_the_same_moment(probe, caller):
    calls = [caller.channel.stream_unary(PATH + "Write")() for _ in range(300)]
    for call in calls:
        await call.write(bs_pb.WriteRequest(resource_name="wait, then enough").SerializeToString())
    await eventually(lambda: len(probe.received) == 300)
    unread = caller.read(20, MIB)
    await eventually(lambda: probe.sent)
    probe.go_on.set()
    assert len([reply async for reply in unread]) == 20
    assert {(await call.code()).name for call in calls} == {"OK"}


@pytest.mark.parametrize("name", ["", "wait"])
async def test_many_uploads_on_one_connection_advance_in_step(probe, caller, name):
    """As Bazel's do. With "wait", their bytes pile up first."""
    pieces = [noise(16 * 1024, seed) for seed in range(20)]
    calls = [caller.write(pieces, name) for _ in range(150)]
    await settled(lambda: len(probe.received))
    probe.go_on.set()
    await asyncio.gather(*calls)
    assert Counter(probe.received) == dict.fromkeys(pieces, 150)


async def test_stalled_uploads_do_not_stop_others_on_their_connection(probe, caller):
    stalled = [caller.channel.stream_unary(PATH + "Write")() for _ in range(40)]
    for call in stalled:
        await call.write(bs_pb.WriteRequest(data=bytes(300_000)).SerializeToString())
    await eventually(lambda: len(probe.received) == 40)
    await caller.write(pieces := [noise(MIB, seed) for seed in range(4)])
    assert probe.received[40:] == pieces
    for call in stalled:
        await call.done_writing()
    assert {(await call.code()).name for call in stalled} == {"OK"}


async def test_a_caller_that_does_not_read_holds_the_service_back_and_no_other_caller(probe, caller):
    replies = caller.read(200, MIB)
    assert await settled(lambda: probe.sent) < 40
    async with calling(probe.address) as other:
        assert len([reply async for reply in other.read(3, MIB)]) == 3
    assert sum([len(reply.data) async for reply in replies]) == 200 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about the server's socket")
async def test_h2corn_queues_little_in_the_kernel_ahead_of_a_connections_other_replies():
    async with serving("h2corn") as probe, calling(probe.address) as caller:
        await caller.query()
        open_ones = [each for each in psutil.Process().net_connections() if each.raddr]
        [served] = [each for each in open_ones if each.laddr.port == probe.address.port]
        with socket.socket(fileno=os.dup(served.fd)) as connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT) == 16 * 1024


async def test_a_service_that_does_not_read_holds_the_caller_back_and_no_other_call(probe, caller):
    taken = []
    writing = caller.write((taken.append(number) or bytes(MIB) for number in range(100)), "wait")
    assert await settled(lambda: len(taken)) < 40
    assert (await caller.query("a")).committed_size == 1
    probe.go_on.set()
    assert (await writing).committed_size == 100


async def test_a_wider_window_lets_a_caller_send_further_ahead(transport):
    async def sent_ahead(window_bytes):
        taken = []
        async with serving(transport, window_bytes=window_bytes) as probe, calling(probe.address) as caller:
            writing = caller.write((taken.append(number) or bytes(MIB) for number in range(100)), "wait")
            ahead = await settled(lambda: len(taken))
            probe.go_on.set()
            await writing
        return ahead

    assert await sent_ahead(16 * MIB) > await sent_ahead(MIB) + 10


async def test_a_unix_socket_replaces_a_stale_one_but_not_a_live_one(transport, tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    async with serving(transport, f"unix:{path}") as probe, calling(probe.address) as caller:
        await caller.query()
        assert probe.calls[0][0] == "local"
        with pytest.raises(SetupError, match="is in use"):
            async with serving(transport, f"unix:{path}"):
                pass
    assert not path.exists()


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
async def test_a_wildcard_serves_ipv4_and_ipv6(transport, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6")
    async with serving(transport, f"{host}:0") as probe:
        for ip in ("127.0.0.1", "::1"):
            async with calling(probe.address._replace(host=ip)) as caller:
                await caller.query()
        assert [user for user, *_ in probe.calls] == ["127.0.0.1", "::1"]


async def test_a_stop_cancels_what_still_runs(transport):
    async with contextlib.AsyncExitStack() as stack:
        async with serving(transport) as probe:
            caller = await stack.enter_async_context(calling(probe.address))
            waiting = caller.query("wait")
            await eventually(lambda: probe.calls)
        await eventually(lambda: probe.cancelled == 1)
        assert (await waiting.code()).name in ("UNAVAILABLE", "CANCELLED")
