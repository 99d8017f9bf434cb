"""What a build of 50,000 targets costs, and what it does to scheduling. Another process sends its events."""

import asyncio
import multiprocessing
import time
import uuid
from functools import partial

import uvloop

from benchmarks import scheduling, servers
from benchmarks.rows import Bound, Ratio, interleaved
from benchmarks.stalls import STALL_MS_MAX
from tests.builds import events
from tests.server.wire import Wire
from tests.web.visits import Site

TARGETS, TARGETS_PER_TEST = 50_000, 10
TURNS, ACTIONS_PER_TURN = 6, 800


def _events(targets):
    """Each target has two outputs. Every tenth is a test, and comes with a line of progress."""
    labels = [f"//services/part{number // 50}/library:target_{number}" for number in range(targets)]
    yield events.started("test")
    yield from map(events.configured, labels)
    for number, label in enumerate(labels):
        yield events.file_set(str(number), [f"{label[2:]}.{ending}" for ending in ("jar", "deps")])
        yield events.completed(label, str(number))
        if number % TARGETS_PER_TEST == 0:
            yield from events.tested(label, *["FAILED"] * (number % 1000 == 0), "PASSED")
            yield events.printed(f"\x1b[1A\x1b[K{label} PASSED\n[{number:,} / {targets:,}] Testing\n")
    yield from (events.finished(), events.END)


def _send(address, build_id, targets, pipe):
    """Says when it is ready, and then how long the build took. It sends as fast as the server takes the events."""
    requests = [events.request(build_id, "", *one).SerializeToString() for one in enumerate(_events(targets), 1)]
    pipe.send("ready")
    with Wire(address) as wire:
        started = time.perf_counter()
        assert sum(1 for _ in wire.channel.stream_stream(events.PATH)(iter(requests))) == len(requests)
    pipe.send(time.perf_counter() - started)


def _start_build(address, targets):
    context, build_id = multiprocessing.get_context("spawn"), str(uuid.uuid4())
    pipe, far_end = context.Pipe()
    process = context.Process(target=_send, args=(address, build_id, targets, far_end), daemon=True)
    process.start()
    pipe.recv()
    return build_id, process, pipe


def _on_idle_server(targets):
    with servers.farm() as farm:
        server = farm.start_server(http=True)
        build_id, _, pipe = _start_build(server.address, targets)
        with Wire(server.address) as wire:
            longest = 0.0
            wire.GetCapabilities()
            while not pipe.poll(0.02):
                started = time.perf_counter()
                wire.GetCapabilities()
                longest = max(longest, time.perf_counter() - started)
            assert wire.GetBuild(id=build_id, instance_name="").targets == {"BUILT": targets}
        figures = {"seconds": pipe.recv(), "stall": 1000 * longest}
        paths = [f"/builds/{build_id}{query}" for query in ("", "?view=tests", "?view=targets&label=_4999")]
        for path in [*paths, "/builds", "/tests"]:
            Site(server.http).get(path)
            started = time.perf_counter()
            assert Site(server.http).get(path).status == 200
            figures["page"] = max(figures.get("page", 0), 1000 * (time.perf_counter() - started))
        return figures | {"size": sum(path.stat().st_size for path in server.data_dir.glob("matchyard.sqlite")) / 2**20}


async def _on_busy_server(targets):
    """One server takes turns with and without a build whose events keep coming."""
    with servers.matchyard() as address:
        async with scheduling.fleet(address) as run:
            seconds = {"alone": 0.0, "beside": 0.0}
            for turn in range(TURNS):
                for name in sorted(seconds, reverse=turn % 2):
                    build = await asyncio.to_thread(_start_build, address, targets) if name == "beside" else None
                    await asyncio.sleep(1)  # The sender fills its window first, which takes a core.
                    seconds[name] += (await run(ACTIONS_PER_TURN))[0]
                    if build:
                        assert not build[2].poll(), "the build ended too soon"
                        build[1].kill()
                        await asyncio.sleep(0.3)
    return {name: TURNS * ACTIONS_PER_TURN / spent for name, spent in seconds.items()}


def rows(options):
    targets = TARGETS // 5 if options.brief else TARGETS
    contenders = {"idle": partial(_on_idle_server, targets), "busy": lambda: uvloop.run(_on_busy_server(TARGETS // 5))}
    values = interleaved(options.rounds, contenders)
    return [
        Bound(f"Recording {targets:,} targets, s", values["idle", "seconds"]),
        Bound("The longest small call meanwhile, ms", values["idle", "stall"], STALL_MS_MAX),
        Bound("The slowest of its pages, ms", values["idle", "page"], 1000),
        Bound("The database, MiB", values["idle", "size"]),
        Ratio("Actions/s beside such a stream", values["busy", "beside"], "without it", values["busy", "alone"], 0.9),
    ]
