"""CPU time for an action, when clients make the calls that Bazel makes: one small call after another, and no batches.

- `cached` is a build that hits the cache. Each action is a GetActionResult, and a Read of the output.
- `stored` is the same, but later uploads have pushed the outputs out of the server's memory.
- `execute` is a compile with 300 shared headers and a source of its own. Each action misses the cache, asks
  FindMissingBlobs about all of its inputs, makes a Write for each new blob, calls Execute, and reads the output.
- `runfiles` is a hermetic test. It makes the same calls, with 3,000 shared files at another path in each action.
"""

import asyncio
import contextlib
import itertools
import os
import random
import uuid
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

import grpc
import uvloop

from benchmarks import contenders
from benchmarks.calls import Calls, digest_of
from benchmarks.rows import Bound, Ratio, report
from benchmarks.scheduling import in_lanes
from matchyard.protos import bytestream_pb2 as bs_pb
from matchyard.protos import remote_execution_pb2 as re_pb

CONNECTIONS = 16
TURNS = 4
OUTPUT_BYTES = 4096
FILES_PER_FOLDER = 30


async def _write(calls, data):
    name = f"uploads/{uuid.uuid4()}/blobs/{digest_of(data).hash}/{len(data)}"
    await calls.Write([bs_pb.WriteRequest(resource_name=name, data=data, finish_write=True)])


async def _check_output(calls, result, expected):
    digest = result.output_files[0].digest
    replies = calls.Read(bs_pb.ReadRequest(resource_name=f"blobs/{digest.hash}/{digest.size_bytes}"))
    assert b"".join([reply.data async for reply in replies]) == expected


def _listing(**kinds):
    """Serializes a Directory. `files` and `directories` each map names to blobs."""
    nodes = {
        kind: [{"name": name, "digest": digest_of(blobs[name])} for name in sorted(blobs)]
        for kind, blobs in kinds.items()
    }
    return re_pb.Directory(**nodes).SerializeToString()


async def cache_hits(calls, number, later_blobs=0):
    """Fills the cache with that many results. Returns a function that makes the calls of the next action."""
    waiting = [(action, os.urandom(OUTPUT_BYTES)) for action in await calls.new_actions(number)]
    await calls.upload([output for _, output in waiting] + [os.urandom(OUTPUT_BYTES) for _ in range(later_blobs)])

    async def store(entry):
        action, output = entry
        request = re_pb.UpdateActionResultRequest(action_digest=action)
        request.action_result.output_files.add(path="o", digest=digest_of(output))
        await calls.UpdateActionResult(request)

    async def hit(calls):
        action, output = waiting.pop()
        result = await calls.GetActionResult(re_pb.GetActionResultRequest(action_digest=action))
        await _check_output(calls, result, output)

    await in_lanes(waiting, 32, store)
    return hit


async def executions(calls, _number, *, folders, file_bytes, place):
    """Uploads the files that all actions share. Returns a function that makes the calls of the next action."""
    shared, listings, numbers = [], {}, itertools.count()
    for folder in range(folders):
        files = {f"{name}.h": os.urandom(file_bytes) for name in range(FILES_PER_FOLDER)}
        listings[f"lib{folder}"] = _listing(files=files)
        await calls.upload(blobs := [*files.values(), listings[f"lib{folder}"]])
        shared += map(digest_of, blobs)
    await calls.upload([top := _listing(directories=listings)])
    shared.append(digest_of(top))

    async def execute(calls):
        number, source = next(numbers), os.urandom(OUTPUT_BYTES - 1)
        sources = _listing(files={f"{number}.c": source})
        root = _listing(directories={place.format(number=number): top, "src": sources})
        command = re_pb.Command(output_paths=[f"out/{number}.o"])
        command.arguments.extend(["/bin/sh", "-c", f"(cat src/{number}.c; echo) > out/{number}.o"])
        command.environment_variables.add(name="PATH", value="/usr/bin:/bin")
        command = command.SerializeToString()
        action = re_pb.Action(command_digest=digest_of(command), input_root_digest=digest_of(root)).SerializeToString()
        own = [source, sources, root, command, action]

        lookup = calls.GetActionResult(re_pb.GetActionResultRequest(action_digest=digest_of(action)))
        assert await lookup.code() == grpc.StatusCode.NOT_FOUND
        reply = await calls.FindMissingBlobs(
            re_pb.FindMissingBlobsRequest(blob_digests=[*shared, *map(digest_of, own)])
        )
        assert len(reply.missing_blob_digests) == len(own), reply
        await asyncio.gather(*(_write(calls, blob) for blob in own))
        await _check_output(calls, await calls.run(digest_of(action)), source + b"\n")

    return execute


class Scenario(NamedTuple):
    prepare: object
    actions_per_turn: int
    # This many actions are under way at once.
    width: int
    executes: bool = True


SCENARIOS = {
    "cached": Scenario(cache_hits, 1500, 32, executes=False),
    "stored": Scenario(partial(cache_hits, later_blobs=10_000), 1500, 32, executes=False),
    "execute": Scenario(partial(executions, folders=10, file_bytes=2000, place="include"), 160, 32),
    "runfiles": Scenario(partial(executions, folders=100, file_bytes=20_000, place="{number}.runfiles"), 12, 4),
}


async def race(scenario, names, turns):
    """The servers are all kept up and take short turns, because a shared machine's speed drifts.

    Returns the milliseconds for an action, by server and by the part of it that spent them.
    """
    prepare, actions, width, executes = scenario
    async with contextlib.AsyncExitStack() as stack:
        running, runs, spent = {}, {}, defaultdict(Counter)
        for name in names:
            running[name] = server = stack.enter_context(contenders.started(name, executes))
            connections = [await stack.enter_async_context(Calls(server.address)) for _ in range(CONNECTIONS)]
            act = await prepare(connections[0], width + turns * actions)
            runs[name] = partial(_run, act, connections, width)
            await runs[name](width)
        for turn in range(turns):
            for name in random.Random(turn).sample(names, len(names)):
                spent[name].subtract(running[name].cpu_ms())
                await runs[name](actions)
                spent[name].update(running[name].cpu_ms())
    return {name: {part: ms / (turns * actions) for part, ms in spent[name].items()} for name in names}


async def _run(act, connections, width, number):
    await asyncio.wait_for(in_lanes(itertools.islice(itertools.cycle(connections), number), width, act), 600)


# Each row has the part whose time counts, the server that it is compared with, the target and the aim.
ROWS = {
    "cached": [("server", "casd", 1, 1 / 0.7), ("server", "release", None, None)],
    "stored": [("server", "casd", None, None), ("server", "release", None, None)],
    "execute": [("server", "release", 2, 1 / 0.3), ("bot", "release", None, None), ("all", "casd", None, None)],
    "runfiles": [("server", "release", None, None), ("bot", "release", 5, None), ("bot", "casd", None, 2)],
}
PARTS = {"server": "server", "bot": "bot and command", "all": "server, bot and command"}
OTHERS = {"release": "the release", "casd": "buildbox-casd in all"}


def rows_of(scenario, options):
    values = defaultdict(list)
    for _ in range(options.rounds):
        for name, parts in uvloop.run(
            race(SCENARIOS[scenario], options.servers, 1 if options.brief else TURNS)
        ).items():
            report(name, parts)
            for part, ms in parts.items():
                values[name, part].append(ms)
    rows = []
    for transport in [name for name in contenders.TRANSPORTS if name in options.servers]:
        for part, other, *targets in ROWS[scenario]:
            work, ours = f"`{scenario}` on {transport}, {PARTS[part]}, CPU ms", values[transport, part]
            must, aim = targets if transport == contenders.TRANSPORTS[0] else (None, None)
            if theirs := values[other, "all" if other == "casd" else part]:
                rows.append(Ratio(work, ours, OTHERS[other], theirs, must, lower_is_better=True, aim=aim))
            elif all(row.work != work for row in rows):
                rows.append(Bound(work, ours))
    return rows
