"""Keeps a client whose defaults name outside hosts from reaching them."""

import functools
import os
import subprocess
import sys

from tests.harness import ROOT, program

_INSIDE = "TEST_IS_OFFLINE"


def offline(test):
    """Runs a test, and so its server, bots and client, in a pytest of its own that has no network but loopback.

    Take the client from a fixture, so that its absence skips the test before that pytest starts.
    """

    @functools.wraps(test)
    def run(**fixtures):
        if _INSIDE in os.environ:
            test(**fixtures)
            return
        node_id = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        sandbox = [program("bwrap"), "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
        pytest = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "--basetemp", fixtures["tmp_path"] / "in"]
        env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        # With CI set, a skip in there is a failure.
        done = subprocess.run([*sandbox, *pytest, node_id], cwd=ROOT, env=env | {_INSIDE: "1", "CI": "true"})
        assert done.returncode == 0, "the test failed; its report is in the captured output"

    return run
