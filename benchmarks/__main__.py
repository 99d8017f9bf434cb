"""Measures Matchyard beside its peers, and prints a table. Exits with 1 if a target is missed.

Run nothing else meanwhile. `docs/performance.md` has the method.
"""

import argparse
import resource
import sys
from functools import partial

from benchmarks import (
    blobs,
    build_events,
    builds,
    contenders,
    cpp,
    footprint,
    javac,
    large_trees,
    memory,
    scheduling,
    small_calls,
    stalls,
    usage_reports,
)
from benchmarks.rows import table

SUITES = {name: partial(small_calls.rows_of, name) for name in small_calls.SCENARIOS} | {
    "cpp": cpp.rows,
    "scheduling": scheduling.rows,
    "release": scheduling.rows_beside_release,
    "blobs": blobs.rows,
    "builds": builds.rows,
    "javac": javac.rows,
    "footprint": footprint.rows,
    "memory": memory.rows,
    "stalls": stalls.rows,
    "trees": large_trees.rows,
    "events": build_events.rows,
    "usage": usage_reports.rows,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"some of {', '.join(SUITES)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    cpu = parser.add_argument_group("for the suites cached, stored, execute, runfiles and cpp")
    cpu.add_argument("--brief", action="store_true", help="do about a quarter of the work in each round")
    cpu.add_argument("--servers", nargs="+", choices=contenders.NAMES, default=contenders.NAMES, help="default: all")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    is_missed = False
    for suite in options.suites or SUITES:
        print(suite, file=sys.stderr)
        rows = SUITES[suite](options)
        print(table(rows), end="\n\n", flush=True)
        is_missed = is_missed or any(row.is_missed for row in rows)
    return is_missed


sys.exit(main())
