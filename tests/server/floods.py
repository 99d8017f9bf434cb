"""Clients that ask too much of a server, or stop reading. The tests and the memory benchmark share them.

Each flood checks that others are served while it lasts, and that its own calls all end well once it behaves.
"""

import asyncio
import contextlib
import hashlib
import itertools
import random
import socket
import urllib.request
import uuid
from pathlib import Path

import grpc
import psutil
import zstandard
from prometheus_client.parser import text_string_to_metric_families

from matchyard.protos import bytestream_pb2 as bs_pb
from matchyard.protos import dialect
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos.methods import methods_of
from matchyard.storage.digests import Digest
from matchyard.storage.resource_names import read_name, write_name
from tests.harness import wait_until
from tests.server.wire import METHODS, Wire, response
from tests.storage.wiring import eventually

KIB, MIB = 1 << 10, 1 << 20
_METHODS = METHODS | {method.name: method for method in methods_of(bs_pb.DESCRIPTOR.services_by_name["ByteStream"])}
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 64 * MIB),
    # A reply that is not read then stays with the server, as it does when a client is frozen.
    ("grpc.http2.bdp_probe", 0),
]
FLOODS = {}


def flood(title):
    def register(function):
        FLOODS[title] = function
        return function

    return register


def peak_mib(server):
    return int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def gauge(server, name, part):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.http}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    [family] = [family for family in families if family.name == f"matchyard_in_flight_{name}"]
    return {sample.labels["part"]: sample.value for sample in family.samples}[part]


def has_one_queue(server):
    """Under h2corn, a reply that is not read holds up the later ones on its connection."""
    return "over h2corn" in server.log


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


class Caller:
    """One connection. Every call is opened as a stream, so that its replies are read only on demand."""

    def __init__(self, server, user="flood"):
        self._channel = grpc.aio.insecure_channel(server.address, _OPTIONS)
        self._headers = ((dialect.USER_HEADER, user.encode()),)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._channel.close()

    def open(self, name, raw=None, /, **fields):
        method = _METHODS[name]
        raw = raw or method.request(**fields).SerializeToString()
        return self._channel.unary_stream(method.path)(raw, metadata=self._headers, timeout=150)

    async def ask(self, name, /, **fields):
        [reply] = await replies(self.open(name, **fields), name)
        return reply

    def open_write(self):
        start = self._channel.stream_unary(
            _METHODS["Write"].path, bs_pb.WriteRequest.SerializeToString, bs_pb.WriteResponse.FromString
        )
        return start(metadata=self._headers, timeout=150)

    async def put(self, data):
        digest, call = Digest.of(data), self.open_write()
        await call.write(bs_pb.WriteRequest(resource_name=upload_name(digest), data=data, finish_write=True))
        assert (await call).committed_size == len(data)
        return digest

    async def read(self, digest):
        return await content(self.open("Read", resource_name=read_name("", digest)))


def upload_name(digest, compressed=False):
    return write_name("", digest, str(uuid.uuid4()), compressed)


async def replies(call, name):
    return [_METHODS[name].response.FromString(raw) async for raw in call]


async def content(call, name="Read"):
    return b"".join(reply.data for reply in await replies(call, name))


async def drain(calls, check):
    async def one(call):
        assert await check(call)

    await asyncio.gather(*map(one, calls))


async def others_are_served(server):
    """Large calls work for another user, and for the flood's own user on another connection."""
    for user in ("other", "flood"):
        async with Caller(server, user) as caller:
            data = random.randbytes(2 * MIB)
            digest = await caller.put(data)
            assert await caller.read(digest) == data
            assert (await caller.ask("BatchReadBlobs", digests=[digest.to_proto()])).responses[0].data == data


async def stall(server, caller, calls):
    """Returns once the server has done what it will for `calls`. Small calls on their connection still work."""
    await until(lambda: gauge(server, "waiting_calls", "replies") > len(calls) // 2)
    await others_are_served(server)
    assert 0 < gauge(server, "bytes", "replies") <= 64 * MIB
    if has_one_queue(server):
        return
    digest = await caller.put(b"small")
    assert not (await caller.ask("FindMissingBlobs", blob_digests=[digest.to_proto()])).missing_blob_digests
    assert (await caller.ask("BatchReadBlobs", digests=[digest.to_proto()])).responses[0].data == b"small"


def _open_files(server):
    return psutil.Process(server.pid).num_fds()


async def _stalled_reads(server, compressed):
    async with Caller(server) as caller:
        data = random.randbytes(8 * MIB)
        name = read_name("", await caller.put(data), compressed)
        calls = [caller.open("Read", resource_name=name) for _ in range(400)]
        await until(lambda: _open_files(server) >= 400)
        await others_are_served(server)
        assert 0 < gauge(server, "bytes", "streams") <= 32 * MIB
        if has_one_queue(server):
            return
        # The last one has no room, and ends although those that have it are never read.
        for index in (-1, 0):
            got = await content(calls[index])
            assert (zstandard.ZstdDecompressor().decompressobj().decompress(got) if compressed else got) == data


@flood("400 stalled reads")
async def stalled_reads(server):
    await _stalled_reads(server, compressed=False)


@flood("400 stalled zstd reads")
async def stalled_zstd_reads(server):
    await _stalled_reads(server, compressed=True)


@flood("2,500 stalled reads")
async def countless_reads(server):
    async with Caller(server) as caller:
        name = read_name("", await caller.put(random.randbytes(8 * MIB)))
        _calls = [caller.open("Read", resource_name=name) for _ in range(2500)]
        await until(lambda: _open_files(server) >= 450)
        await others_are_served(server)
        assert _open_files(server) < 550


@flood("300 unread batch reads of 3 MiB")
async def unread_batches(server):
    async with Caller(server) as caller:
        data = random.randbytes(3 * MIB)
        digest = (await caller.put(data)).to_proto()
        calls = [caller.open("BatchReadBlobs", digests=[digest]) for _ in range(300)]
        await stall(server, caller, calls)

        async def check(call):
            return (await replies(call, "BatchReadBlobs"))[0].responses[0].data == data

        await drain(calls, check)


async def _huge_lookups(server, connections, answered):
    entry = re_pb.FindMissingBlobsRequest(blob_digests=[{"hash": "0" * 64, "size_bytes": 1}]).SerializeToString()
    template = entry.replace(b"0" * 64, b"%064x")
    raw = b"".join([template % number for number in range(60 * MIB // len(entry))])

    async def check(call):
        return [reply == raw async for reply in call] == [True]  # The digests have one field number in both.

    async with contextlib.AsyncExitStack() as stack:
        callers = [await stack.enter_async_context(Caller(server)) for _ in range(connections)]
        calls = [callers[number % connections].open("FindMissingBlobs", raw) for number in range(10)]
        await until(lambda: gauge(server, "waiting_calls", "requests") > 5)
        absent = Digest.of(b"absent").to_proto()
        asker = await stack.enter_async_context(Caller(server)) if has_one_queue(server) else callers[0]
        assert (await asker.ask("FindMissingBlobs", blob_digests=[absent])).missing_blob_digests == [absent]
        assert gauge(server, "waiting_calls", "requests")
        checks = [asyncio.create_task(check(call)) for call in calls]
        for ended in itertools.islice(asyncio.as_completed(checks), answered):
            assert await ended
        for task in checks:
            task.cancel()


@flood("Ten FindMissingBlobs of 60 MiB")
async def huge_lookups(server, answered=10):
    await _huge_lookups(server, 1, answered)


@flood("The same, on ten connections")
async def huge_lookups_apart(server):
    await _huge_lookups(server, 10, 10)


def wide_frame(data):
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=27, write_content_size=0)
    frame = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    packed = frame.compress(data) + frame.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 128 * MIB
    return packed


@flood("12 abandoned zstd uploads with 128 MiB windows")
async def abandoned_windows(server):
    zeros = bytes(128 * MIB)
    packed, hasher = wide_frame(zeros), hashlib.sha256(zeros)
    hasher.update(b"end")
    digest = Digest(hasher.hexdigest(), len(zeros) + 3)
    names = [upload_name(digest, compressed=True) for _ in range(12)]
    async with Caller(server) as caller:
        calls = [caller.open_write() for _ in names]
        for call, name in zip(calls, names, strict=True):
            await call.write(bs_pb.WriteRequest(resource_name=name, data=packed[:-3]))
        for name in names:
            await caller.ask("QueryWriteStatus", resource_name=name)
        await others_are_served(server)
        for call in calls:
            call.cancel()
        await until(lambda: gauge(server, "peak_bytes", "windows") and not gauge(server, "bytes", "windows"))
        offset = (await caller.ask("QueryWriteStatus", resource_name=names[0])).committed_size
        assert offset > 120 * MIB
        rest, call = wide_frame(zeros[offset:] + b"end"), caller.open_write()
        await call.write(bs_pb.WriteRequest(resource_name=names[0], write_offset=offset, data=rest, finish_write=True))
        await call
        assert (await caller.ask("QueryWriteStatus", resource_name=names[0])).complete


async def _batch_uploads(server, **item):
    raw = re_pb.BatchUpdateBlobsRequest(requests=[item]).SerializeToString()

    async def check(call):
        return not (await replies(call, "BatchUpdateBlobs"))[0].responses[0].status.code

    async with Caller(server) as caller:
        calls = [caller.open("BatchUpdateBlobs", raw) for _ in range(300)]
        await asyncio.gather(drain(calls, check), others_are_served(server))


@flood("300 batch uploads of 3 MiB")
async def batch_uploads(server):
    data = random.randbytes(3 * MIB)
    await _batch_uploads(server, digest=Digest.of(data).to_proto(), data=data)


@flood("300 tiny batches that each decompress to 3 MiB")
async def bombs(server):
    data = bytes(3 * MIB)
    item = {"digest": Digest.of(data).to_proto(), "data": wide_frame(data), "compressor": re_pb.Compressor.ZSTD}
    await _batch_uploads(server, **item)
    assert gauge(server, "peak_bytes", "replies") > 3 * MIB


async def _unfinished_writes(server, streams, chunks, chunk_bytes):
    data = random.randbytes(chunk_bytes)
    names = [upload_name(Digest(f"{number:064x}", 1 << 30)) for number in range(streams)]

    async def send(name):
        call = caller.open_write()
        for index in range(chunks):
            await call.write(bs_pb.WriteRequest(resource_name=name, write_offset=index * chunk_bytes, data=data))
        return call

    async def has_arrived(name):
        return (await caller.ask("QueryWriteStatus", resource_name=name)).committed_size == chunks * chunk_bytes

    async with Caller(server) as caller:
        calls = await asyncio.gather(*map(send, names))
        await others_are_served(server)
        for name in names:
            await eventually(lambda name=name: has_arrived(name))
        for call in calls:
            call.cancel()


@flood("200 uploads that stall after two chunks of 3 MiB")
async def many_chunks(server):
    await _unfinished_writes(server, 200, 2, 3 * MIB)


@flood("Ten uploads that stall after two chunks of 60 MiB")
async def huge_chunks(server):
    await _unfinished_writes(server, 10, 2, 60 * MIB)


@flood("400 uploads that stall after 900 KiB")
async def abandoned_uploads(server):
    await _unfinished_writes(server, 400, 9, 100 * KIB)


@flood("300 unread GetTree calls for 4 MiB")
async def unread_trees(server):
    async with Caller(server) as caller:
        root = re_pb.Directory()
        for folder in range(4):
            links = [{"name": f"{folder}-{number:04}", "target": "x" * 1000} for number in range(1000)]
            child = await caller.put(re_pb.Directory(symlinks=links).SerializeToString())
            root.directories.add(name=str(folder), digest=child.to_proto())
        digest = (await caller.put(root.SerializeToString())).to_proto()
        calls = [caller.open("GetTree", root_digest=digest) for _ in range(300)]
        await stall(server, caller, calls)

        async def check(call):
            return sum(len(page.directories) for page in await replies(call, "GetTree")) == 5

        await drain(calls, check)


def _finished(server, number=1, inline=False, **result):
    """Runs jobs that end with `result`. Returns the instance, the last action and operation, and the jobs' ids."""
    with Wire(server.address) as wire:
        bot, ids = wire.bot(), []
        for _ in range(number):
            action = wire.action()
            stream, name = wire.start(action, inline_stdout=inline)
            bot.run(**result)
            assert not response(stream).status.code
            ids.append(wire.ExplainJob(operation_name=name).job_id)
        return wire.instance, action, name, ids


@flood("One GetJobs that names a 1 MB command 1,000 times")
async def repeated_job(server):
    with Wire(server.address) as wire:
        action = wire.action(command=re_pb.Command(arguments=["x" * 1_000_000]))
        [job] = wire.SubmitJobs(jobs=[{"action_digest": action}]).ids
    async with Caller(server) as caller:
        try:
            await caller.ask("GetJobs", ids=[job] * 1000)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "ask for fewer" in error.details()
        else:
            raise AssertionError("the reply is over the limit")
        calls = [caller.open("GetJobs", ids=[job] * 30) for _ in range(30)]
        await stall(server, caller, calls)

        async def check(call):
            return len((await replies(call, "GetJobs"))[0].jobs) == 30

        await drain(calls, check)


@flood("300 unread listings and watches of 30 jobs with 1 MB results")
async def unread_listings(server):
    metadata = {"worker": "x" * 1_000_000}
    instance, _, _, ids = await asyncio.to_thread(_finished, server, 30, execution_metadata=metadata)
    async with Caller(server) as caller:
        asked = [
            ("ListJobs", {"with_timings": True}, "jobs"),
            ("ListOperations", {"name": f"{instance}/operations"}, "operations"),
            ("WatchJobs", {"ids": ids}, "jobs"),
        ]
        calls = {caller.open(name, **fields): (name, field) for name, fields, field in asked * 100}
        await stall(server, caller, calls)

        async def check(call):
            name, field = calls[call]
            return getattr((await replies(call, name))[0], field)

        await drain(calls, check)


@flood("300 unread results with 2.5 MiB inlined")
async def unread_results(server):
    async with Caller(server) as caller:
        data = random.randbytes(5 * MIB // 2)
        stdout = (await caller.put(data)).to_proto()
        instance, action, name, _ = await asyncio.to_thread(_finished, server, inline=True, stdout_digest=stdout)
        asked = [
            ("GetActionResult", {"instance_name": instance, "action_digest": action, "inline_stdout": True}),
            ("WaitExecution", {"name": name}),
            ("GetOperation", {"name": name}),
        ]
        calls = [caller.open(rpc, **fields) for rpc, fields in asked * 100]
        await stall(server, caller, calls)

        async def check(call):
            return [data in raw async for raw in call] == [True]

        await drain(calls, check)


@flood("400 stalled logs and 400 stalled dashboard downloads")
async def stalled_logs(server):
    async with Caller(server) as caller:
        data = random.randbytes(16 * MIB)
        stdout = (await caller.put(data)).to_proto()
        files = [{"path": "out", "digest": stdout}]
        *_, [job] = await asyncio.to_thread(_finished, server, stdout_digest=stdout, output_files=files)
        _calls = [caller.open("ReadLog", id=job) for _ in range(400)]
        await until(lambda: _open_files(server) >= 400)
        host, port = server.http.removeprefix("http://").split(":")
        with contextlib.ExitStack() as stack:
            for path in [f"/jobs/{job}/outputs?path=out&download=1", f"/jobs/{job}/log/stdout"] * 200:
                browser = stack.enter_context(socket.socket())
                browser.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
                browser.connect((host, int(port)))
                browser.sendall(f"GET {path} HTTP/1.1\r\nHost: {host}:{port}\r\n\r\n".encode())
                assert browser.recv(12) == b"HTTP/1.1 200"
            await others_are_served(server)
            async with Caller(server) as another:
                assert await content(another.open("ReadLog", id=job), "ReadLog") == data


async def run(flood, server, **options):
    """Runs a flood, and checks that it leaves the budget empty."""
    await flood(server, **options)
    for part in ("requests", "replies", "streams", "windows", "parked"):
        await until(lambda part=part: not gauge(server, "bytes", part) and not gauge(server, "waiting_calls", part))
