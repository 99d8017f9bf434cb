"""Whole actions in sandboxes, beside buildbox-casd: a Bazel build, and one action with many inputs."""

import contextlib
import os
import shutil
import statistics
import subprocess
import time
import uuid
from functools import partial
from unittest import mock

import uvloop

from benchmarks import servers
from benchmarks.calls import Calls, digest_of
from benchmarks.rows import Ratio, interleaved
from matchyard.protos import remote_execution_pb2 as re_pb
from tests.clients import tools
from tests.clients.bazel import Bazel

ACTIONS = 300
# Until then the JVM's compiler takes a good part of the machine.
WARMING_BUILDS = 8
FOLDERS, FILES_PER_FOLDER = 100, 100
STAGINGS = 20
SERVERS = {"ours": partial(servers.matchyard, bot=True), "casd": partial(servers.casd, executing=True)}


def build(bazel, server):
    """Every command is new, so nothing comes from a cache."""
    rule = f'genrule(name = "t%d" % n, outs = ["%d.txt" % n], cmd = "echo {uuid.uuid4().hex} %d > $@" % n)'
    bazel.load({"BUILD": f"[{rule} for n in range({ACTIONS})]"})
    with server() as address:
        command = ["build", "//:all", "--jobs=16", f"--remote_executor=grpc://{address}"]
        bazel.run(*command, "--nobuild")
        started = time.perf_counter()
        done = bazel.run(*command)
        seconds = time.perf_counter() - started
    assert f" {ACTIONS} remote." in done.output, done.output
    return {"s": seconds}


@contextlib.contextmanager
def using(bubblewrap, server):
    """Both servers take the first bubblewrap on the PATH."""
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, PATH=f"{os.path.dirname(bubblewrap)}:{os.environ['PATH']}"):
            address = stack.enter_context(server())
        yield address


async def stage(address):
    """Each action's root differs in one file, as between two steps of a build. The first only warms the cache."""
    async with Calls(address) as calls:
        root = re_pb.Directory()
        for folder in range(FOLDERS):
            files = [os.urandom(1024) for _ in range(FILES_PER_FOLDER)]
            nodes = [{"name": f"{number:03}.h", "digest": digest_of(data)} for number, data in enumerate(files)]
            listing = re_pb.Directory(files=nodes).SerializeToString()
            await calls.upload([*files, listing])
            root.directories.add(name=f"{folder:03}", digest=digest_of(listing))
        seconds, source = [], root.files.add(name="main.c")
        for _ in range(1 + STAGINGS):
            await calls.upload([data := os.urandom(1024)])
            source.digest.CopyFrom(digest_of(data))
            [action] = await calls.new_actions(1, root=root.SerializeToString(), arguments=["/bin/cat", "099/099.h"])
            started = time.perf_counter()
            await calls.run(action)
            seconds.append(time.perf_counter() - started)
    # The mean of actions run back to back, so that clean-up which a server puts off is still counted.
    return {"ms": statistics.mean(seconds[1:]) * 1000}


def staging(server):
    with server() as address:
        return uvloop.run(stage(address))


def rows(options):
    bubblewraps = {
        subprocess.check_output([path, "--version"], text=True).strip(): path
        for path in (shutil.which("bwrap"), tools.newest_bubblewrap())
    }
    with servers.scratch() as folder, Bazel(9, folder, short_lived=False) as bazel:
        for _ in range(WARMING_BUILDS):
            build(bazel, SERVERS["ours"])
        builds = {
            f"{name}, {version}": partial(build, bazel, partial(using, path, server))
            for version, path in bubblewraps.items()
            for name, server in SERVERS.items()
        }
        values = interleaved(options.rounds, builds)
    values |= interleaved(options.rounds, {name: partial(staging, server) for name, server in SERVERS.items()})
    return [
        *(
            Ratio(
                f"Bazel 9, {ACTIONS} one-line actions, {version}, s",
                values[f"ours, {version}", "s"],
                "buildbox-casd",
                values[f"casd, {version}", "s"],
                2.3,
                True,
                aim=3,
            )
            for version in bubblewraps
        ),
        Ratio(
            "An action with 10,000 cached inputs, ms",
            values["ours", "ms"],
            "buildbox-casd",
            values["casd", "ms"],
            1,
            True,
        ),
    ]
