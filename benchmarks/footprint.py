"""Start-up times and memory."""

import asyncio
import compileall
import hashlib
import socket
import subprocess
import time

import psutil
import uvloop

from benchmarks import servers
from benchmarks.calls import Calls
from benchmarks.rows import LEVEL_WITH_RELEASE, Bound, Ratio, interleaved
from benchmarks.scheduling import load
from matchyard.common.limits import GIB, MIB
from matchyard.common.needs.language import Needs
from matchyard.protos import bytestream_pb2, records_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.core.model import Attempt, Outcome, State
from matchyard.scheduler.database import folding
from matchyard.scheduler.database.journal import Commit
from matchyard.scheduler.database.opening import open_database
from matchyard.scheduler.engine.state.changes import Changes
from matchyard.scheduler.engine.state.encoding import new_job
from matchyard.storage.digests import Digest
from matchyard.storage.server import open_storage
from tests import released
from tests.harness import MATCHYARD, wait_until

STORED, STEP = 1_000_000, 5000
ACTIONS, ACTIONS_PER_STEP = 200_000, 10_000
LARGE_BLOB_BYTES = 4 * GIB
MB = 1e6


def _finished_job(job_id, now):
    origin = records_pb2.JobOrigin(user=f"user-{job_id % 20}", submitted_at=now, cacheable=True)
    origin.spec.action_digest.CopyFrom(Digest.of(b"%d" % job_id).to_proto())
    origin.spec.group, origin.spec.name = f"build-{job_id // 1000}", f"//pkg:target{job_id % 5000}"
    origin.spec.tags.extend([f"invocation={origin.spec.group}", f"target={origin.spec.name}", "mnemonic=CppCompile"])
    job = new_job(job_id, origin, Needs())
    job.attempts = (Attempt(f"bot-{job_id % 100}", f"{job_id:036}", now, {}, now, "exit code 0"),)
    job.state, job.ended_at, job.outcome = State.COMPLETED, now, Outcome(exit_code=0, result=re_pb.ActionResult())
    return job


async def fill(data_dir):
    """Through the server's own store, with its network left out."""
    async with (
        open_database(data_dir) as database,
        open_storage(data_dir / "blobs", max_bytes=20 * GIB, fsync=False) as content,
    ):
        for start in range(1, STORED, STEP):
            ids, now = range(start, start + STEP), time.time()
            changes = Changes({job_id: _finished_job(job_id, now) for job_id in ids}, set(ids))
            changes.encode_into(commit := Commit())
            await database.write(lambda session, commit=commit: folding.fold(session, commit.entries, 0))
            await content.write_verified({Digest.of(data := b"%0100d" % number): data for number in ids})


def start(server):
    """Seconds from starting the process to its first answer."""

    def accepts():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(server.address.rpartition(":")[2]))) == 0

    started = time.perf_counter()
    server.start(wait=False)
    wait_until(accepts, "the server's port")
    wait_until(server.is_serving, "the server")
    return time.perf_counter() - started


def seconds_of(*arguments):
    started = time.perf_counter()
    subprocess.run([*MATCHYARD, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def resident_mb(process):
    return psutil.Process(process.pid).memory_info().rss / MB


def empty_start(env=None):
    with servers.farm() as farm:
        farm.start_server(http=True, wait=False, name="unused", env=env).kill()
        server = farm.server
        server.arguments[server.arguments.index("--data-dir") + 1] = str(farm.folder / "empty")
        seconds = start(server)
        time.sleep(2)  # Whatever it loads after it begins to serve counts too.
        return {"s": seconds, "MB": resident_mb(server)}


def full_start(server):
    server.kill()
    seconds = start(server)
    filters = [[], ["--user", "user-7", "--bot", "bot-7"], ["--group", "build-3"], ["--state", "failed"]]
    return {"s": seconds, "list s": max(seconds_of("--remote", server.address, "job", "list", *f) for f in filters)}


def growth(env=None):
    """Resident memory after each step of a long run."""
    with servers.farm() as farm:
        server, sizes = farm.start_server(http=True, env=env), []
        for _ in range(ACTIONS // ACTIONS_PER_STEP):
            uvloop.run(load(server.address, actions=ACTIONS_PER_STEP, bots=4, slots=32, clients=256))
            sizes.append(resident_mb(server))
        print("  MB after each 10,000 actions:", *(f"{size:.0f}" for size in sizes), flush=True)
        return sizes


async def _through_a_bot(address):
    """Uploads a large input, which an action copies to its output."""
    block, hasher = bytes(range(256)) * (MIB // 256), hashlib.sha256()
    for _ in range(LARGE_BLOB_BYTES // MIB):
        hasher.update(block)
    digest = re_pb.Digest(hash=hasher.hexdigest(), size_bytes=LARGE_BLOB_BYTES)
    name = f"uploads/large/blobs/{digest.hash}/{LARGE_BLOB_BYTES}"
    async with Calls(address) as calls:
        await calls.Write(
            bytestream_pb2.WriteRequest(
                resource_name=name, write_offset=at, data=block, finish_write=at + MIB == digest.size_bytes
            )
            for at in range(0, LARGE_BLOB_BYTES, MIB)
        )
        root = re_pb.Directory(files=[{"name": "in", "digest": digest}]).SerializeToString()
        [action] = await calls.new_actions(1, root=root, arguments=["/bin/sh", "-c", "echo changed; cat in"])
        await asyncio.wait_for(calls.run(action), 900)


def peak_mb(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / MB


def large_blob(env=None):
    with servers.farm() as farm:
        server, bot = farm.start_server(http=True, env=env), farm.start_bot("bot", env=env)
        uvloop.run(_through_a_bot(server.address))
        return peak_mb(server), peak_mb(bot)


def rows(options):
    with servers.farm() as farm:
        uvloop.run(fill(farm.folder / "server"))
        server = farm.start_server(http=True)
        release = released.unpack(farm.folder / "release")
        compileall.compile_dir(farm.folder / "release", quiet=1)
        contenders = {
            "empty": empty_start,
            "the release": lambda: empty_start(release),
            "full": lambda: full_start(server),
            "help": lambda: {"s": seconds_of("--help")},
        }
        values = interleaved(options.rounds, contenders)
        server.kill()
        sizes, old_sizes = growth(), growth(release)
        (server_mb, bot_mb), (old_server_mb, old_bot_mb) = large_blob(), large_blob(release)

    def beside_release(ours, theirs):
        return Ratio("The same", ours, "the release", theirs, LEVEL_WITH_RELEASE, lower_is_better=True)

    return [
        Bound("Start to serving, empty, s", values["empty", "s"], 1),
        beside_release(values["empty", "s"], values["the release", "s"]),
        Bound("Start after `kill -9` with a million jobs and a million blobs, s", values["full", "s"], 10),
        Bound("`job list` on that store, the slowest of four filters, s", values["full", "list s"]),
        Bound("`matchyard --help`, s", values["help", "s"], 0.2),
        Bound("Idle server, MB", values["empty", "MB"], 100),
        beside_release(values["empty", "MB"], values["the release", "MB"]),
        Bound("Server after 200,000 actions, MB", sizes[-1:]),
        beside_release(sizes[-1:], old_sizes[-1:]),
        Bound("The same, over its size after 50,000", [sizes[-1] / sizes[4]], 1.1),
        Bound("Server's peak while a 4 GiB blob goes in and another comes back, MB", [server_mb], 300),
        beside_release([server_mb], [old_server_mb]),
        Bound("Bot's peak meanwhile, MB", [bot_mb], 300),
        beside_release([bot_mb], [old_bot_mb]),
    ]
