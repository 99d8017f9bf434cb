"""What a real C++ build costs the server: Bazel builds GoogleTest and its samples against an empty cache."""

import urllib.request
from collections import Counter
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks import contenders, servers
from benchmarks.rows import Bound, Ratio, interleaved
from tests.clients import tools
from tests.clients.bazel import Bazel

PROJECT = Path(__file__).with_name("googletest")


def calls_by_method(server):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.http}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    calls = Counter()
    for sample in next(family for family in families if family.name == "matchyard_rpcs").samples:
        calls[sample.labels["method"].rpartition("/")[2]] += sample.value
    return calls


def build(bazel, target, name):
    bazel.clean()
    with contenders.started(name, executing=True) as server:
        bazel.run("build", target, "--nobuild")
        calls_before, before = calls_by_method(server), server.cpu_ms()
        done = bazel.run("build", target, "--jobs=16", "--incompatible_strict_action_env", remote=server.address)
        ms = server.cpu_ms()["server"] - before["server"]
        calls = calls_by_method(server) - calls_before
    actions = done.runners["remote"]
    assert done.runners == {"remote": actions}, done.runners
    totals = {"ms": ms, "calls": calls.total(), **calls}
    return {"actions": actions} | {figure: total / actions for figure, total in totals.items()}


def rows(options):
    names = [name for name in options.servers if name != "casd"]
    sources = tools.googletest_sources().parent
    files = {str(path.relative_to(sources)): path for pattern in ("*.cc", "*.h") for path in sources.rglob(pattern)}
    files |= {path.name: path for path in PROJECT.iterdir()}
    with servers.scratch() as folder, Bazel(9, folder) as bazel:
        bazel.load({name: path.read_text() for name, path in files.items()})
        target = "//:gtest" if options.brief else "//:all"
        values = interleaved(options.rounds, {name: partial(build, bazel, target, name) for name in names})
    rows = []
    for transport in [name for name in contenders.TRANSPORTS if name in names]:
        work, ours = f"A cold C++ build on {transport}, server's CPU ms for an action", values[transport, "ms"]
        theirs = values.get(("release", "ms"))
        rows.append(Ratio(work, ours, "the release", theirs, lower_is_better=True) if theirs else Bound(work, ours))
    return [
        *rows,
        Bound("The same, calls for an action, the bot's included", values[names[0], "calls"]),
        Bound("The same, Writes among those calls", values[names[0], "Write"]),
        Bound("The same, actions", values[names[0], "actions"]),
    ]
