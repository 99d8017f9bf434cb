"""Actions a second, and one action's time, with simulated bots that finish every lease at once."""

import asyncio
import contextlib
import gc
import random
import statistics
import time
import uuid
from collections import Counter
from functools import partial

import uvloop

from benchmarks import servers
from benchmarks.calls import METHODS, Calls
from benchmarks.rows import Ratio, interleaved
from matchyard.protos import bots_pb2
from matchyard.protos import remote_execution_pb2 as re_pb

LINUX = [("OSFamily", "linux"), ("ISA", "x86-64")]
MACOS = [("OSFamily", "macos")]
POLL_SECONDS = 30
TURNS, ACTIONS_PER_TURN = 6, 800
BAZEL_CALLS_PER_CONNECTION = 100  # The default of --remote_max_concurrency_per_connection.
BATCHING, ALONE, BACKLOG = {"bots": 4, "slots": 32, "clients": 512}, {"bots": 1, "clients": 1}, {"backlog": 5000}
_BOT_METHODS = [method for method in METHODS if method.name.endswith("BotSession")]


async def register(calls, properties, slots=1):
    session = bots_pb2.BotSession(bot_id=uuid.uuid4().hex, status=bots_pb2.OK)
    session.worker.devices.add(handle="host", properties=[{"key": key, "value": value} for key, value in properties])
    session.worker.configs.add(key="capacity", value=str(slots))
    reply = await calls.CreateBotSession(bots_pb2.CreateBotSessionRequest(bot_session=session), timeout=POLL_SECONDS)
    return reply, session.worker


async def work(calls, session, worker, *, batching=False, stuck=False):
    """A plain bot accepts a lease in one update and completes it in the next; a batching one does both at once.

    Each sends its whole description every time, as other projects' bots do.
    """
    while True:
        request = bots_pb2.UpdateBotSessionRequest(name=session.name)
        sent = request.bot_session
        sent.name, sent.bot_id, sent.status = session.name, session.bot_id, bots_pb2.OK
        sent.worker.CopyFrom(worker)
        for lease in session.leases:
            if stuck or (lease.state == bots_pb2.PENDING and not batching):
                sent.leases.add(id=lease.id, state=bots_pb2.ACTIVE)
            elif lease.state != bots_pb2.COMPLETED:
                sent.leases.add(id=lease.id, state=bots_pb2.COMPLETED).result.Pack(re_pb.ActionResult())
        if stuck and session.leases:
            await asyncio.sleep(5)
        session = await calls.UpdateBotSession(request, timeout=POLL_SECONDS)


async def in_lanes(items, lanes, step):
    """`step` for each item, so many at a time. Returns the seconds that each took."""
    remaining, seconds = iter(items), []

    async def lane():
        for item in remaining:
            started = time.perf_counter()
            await step(item)
            seconds.append(time.perf_counter() - started)

    await asyncio.gather(*(lane() for _ in range(lanes)))
    return seconds


@contextlib.asynccontextmanager
async def fleet(address, *, clients=64, bots=16, slots=1, properties=2, backlog=0, is_apart=False, idle_bots=0):
    """Connects the bots. Gives a function that runs so many actions, and returns the time of all and of each.

    With `is_apart`, the backlog is watched over connections of its own.
    """
    tasks, streams, others = [], [], []

    async def add_bot(calls, offered, slots=1, **manner):
        tasks.append(asyncio.create_task(work(calls, *await register(calls, offered, slots), **manner)))

    async def add_idle_bot(_):
        others.append(Calls(address, _BOT_METHODS))
        await add_bot(others[-1], MACOS)

    async def enqueue(action):
        if is_apart and not len(streams) % BAZEL_CALLS_PER_CONNECTION:
            others.append(Calls(address))
        streams.append((others[-1] if is_apart else calls).Execute(re_pb.ExecuteRequest(action_digest=action)))
        await streams[-1].read()

    async def run(number):
        actions = await calls.new_actions(number, LINUX)
        gc.freeze()  # Or the load's own collector would walk the open streams, at the server's expense.
        started = time.perf_counter()
        each = await asyncio.wait_for(in_lanes(actions, clients, calls.run), 600)
        return time.perf_counter() - started, each

    async with Calls(address) as calls:
        try:
            await in_lanes(range(idle_bots), 16, add_idle_bot)
            if backlog:
                await add_bot(calls, MACOS, stuck=True)
                await in_lanes(await calls.new_actions(backlog, MACOS), 16, enqueue)
            offered = LINUX + [("feature", f"f{number}") for number in range(properties - len(LINUX))]
            # Not waited for: some servers hold a registration open until they have work.
            tasks += [asyncio.create_task(add_bot(calls, offered, slots, batching=slots > 1)) for _ in range(bots)]
            await asyncio.sleep(1)
            await run(bots)
            yield run
        finally:
            gc.unfreeze()
            for each in (*tasks, *streams):
                each.cancel()
            await asyncio.gather(*tasks, *(connection.channel.close() for connection in others), return_exceptions=True)


async def load(address, *, actions, **shape):
    async with fleet(address, **shape) as run:
        seconds, each = await run(actions)
    return {"actions/s": actions / seconds, "ms": statistics.median(each) * 1000}


def against(server, **shape):
    def contender():
        with server() as address:
            return uvloop.run(load(address, **shape))

    return contender


async def close_race(contenders, actions_per_turn=ACTIONS_PER_TURN):
    """For servers that differ by less than a shared machine's speed drifts. They are all kept up, and take short turns.

    Each contender is a server and the shape of its load. Returns the actions a second of each.
    """
    async with contextlib.AsyncExitStack() as stack:
        addresses = {name: stack.enter_context(server()) for name, (server, _) in contenders.items()}
        runs = {
            name: await stack.enter_async_context(fleet(addresses[name], **contenders[name][1])) for name in addresses
        }
        seconds = Counter()
        for turn in range(TURNS):
            for name in random.Random(turn).sample(list(runs), len(runs)):
                seconds[name] += (await runs[name](actions_per_turn))[0]
    return {name: TURNS * actions_per_turn / spent for name, spent in seconds.items()}


def rows_beside_release(options):
    def race(shape, actions_per_turn, server=servers.matchyard):
        contenders = {"ours": (server, shape), "release": (partial(server, is_release=True), shape)}
        return lambda: uvloop.run(close_race(contenders, actions_per_turn))

    races = {
        "Actions/s, one-slot bots": race({}, ACTIONS_PER_TURN),
        "Actions/s, 32-slot bots that batch": race(BATCHING, 3000),
        "Actions/s, one at a time": race(ALONE, 200),
        "Actions/s behind 5,000 jobs for a busy platform": race(BACKLOG, ACTIONS_PER_TURN),
        "Actions/s on PostgreSQL and S3": race({}, 500, partial(servers.matchyard_on_postgres, with_s3=True)),
    }
    values = interleaved(options.rounds, races)
    return [Ratio(work, values[work, "ours"], "the release", values[work, "release"], 1) for work in races]


def rows(options):
    close = {
        "null": (servers.null, {}),
        "plain": (servers.matchyard, {}),
        "backlog": (servers.matchyard, BACKLOG),
        "backlog apart": (servers.matchyard, BACKLOG | {"is_apart": True}),
        "properties": (servers.matchyard, {"properties": 64}),
        "fsync": (partial(servers.matchyard, "--fsync"), {}),
        "idle bots": (servers.matchyard, {"idle_bots": 2000}),
    }
    values = interleaved(
        options.rounds,
        {
            "race": lambda: uvloop.run(close_race(close)),
            "batching": against(servers.matchyard, actions=10_000, **BATCHING),
            "buildgrid": against(servers.buildgrid, actions=250),
            "postgres": against(servers.matchyard_on_postgres, actions=4000),
            "postgres and s3": against(partial(servers.matchyard_on_postgres, with_s3=True), actions=3000),
            "one": against(servers.matchyard, actions=1000, **ALONE),
            "null one": against(servers.null, actions=1000, **ALONE),
            "buildgrid one": against(partial(servers.buildgrid, for_latency=True), actions=60, **ALONE),
        },
    )
    rate = {name: figures for (name, figure), figures in values.items() if figure == "actions/s"}
    rate |= {figure: figures for (name, figure), figures in values.items() if name == "race"}
    plain, buildgrid = ("plain rate", rate["plain"]), ("BuildGrid", rate["buildgrid"])
    return [
        Ratio("Actions/s, one-slot bots", rate["plain"], *buildgrid, 45, aim=60),
        Ratio("The same", rate["plain"], "null server", rate["null"], 0.55),
        Ratio("Actions/s, 32-slot bots that batch", rate["batching"], *buildgrid, 100, aim=150),
        Ratio(
            "One action at a time, median ms",
            values["one", "ms"],
            "BuildGrid",
            values["buildgrid one", "ms"],
            20,
            True,
            30,
        ),
        Ratio("The same", values["one", "ms"], "null server", values["null one", "ms"], None, True),
        Ratio("Actions/s behind 5,000 jobs for a busy platform", rate["backlog"], *plain, 0.8),
        Ratio("The same, watched over 50 other connections", rate["backlog apart"], *plain, 0.8),
        Ratio("Actions/s with 64 properties per bot", rate["properties"], *plain, 0.8),
        Ratio("Actions/s with 2,000 idle bots connected", rate["idle bots"], *plain, 0.8),
        Ratio("Actions/s with `--fsync`", rate["fsync"], *plain),
        Ratio("Actions/s on PostgreSQL", rate["postgres"], *buildgrid, 20),
        Ratio("Actions/s on PostgreSQL and S3", rate["postgres and s3"], *buildgrid, 30, aim=40),
    ]
