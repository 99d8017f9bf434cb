"""Measures Matchyard beside its peers, and prints a table. Exits with 1 if a target is missed.

Run nothing else meanwhile. `docs/performance.md` has the method.
"""

import argparse
import importlib
import os
import resource
import sys

from benchmarks.rows import table

SUITES = ["scheduling", "blobs", "builds", "footprint"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"some of {', '.join(SUITES)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    os.environ.update(GRPC_VERBOSITY="NONE", GRPC_ENABLE_FORK_SUPPORT="0")
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    is_missed = False
    for suite in options.suites or SUITES:
        print(suite, file=sys.stderr)
        rows = importlib.import_module(f"benchmarks.{suite}").rows(options.rounds)
        print(table(rows), end="\n\n", flush=True)
        is_missed = is_missed or any(row.is_missed for row in rows)
    return is_missed


sys.exit(main())
