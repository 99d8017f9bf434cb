"""A Bazel test that times out on a bot keeps what it writes when it is told to stop."""

import pytest

from tests.harness import program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

HANGING_TEST = {
    "rules.bzl": """
def _script_test(ctx):
    ctx.actions.symlink(output = ctx.outputs.executable, target_file = ctx.file.src, is_executable = True)

script_test = rule(_script_test, test = True, attrs = {"src": attr.label(allow_single_file = True)})
""",
    "BUILD": 'load(":rules.bzl", "script_test")\nscript_test(name = "hangs", src = "hangs.py")',
    "hangs.py": """#!/usr/bin/python3
import os, signal, sys, time, traceback

def report(number, frame):
    time.sleep(0.3)
    traceback.print_stack(frame)
    with open(os.environ["XML_OUTPUT_FILE"], "w") as file:
        file.write('<testsuites><testsuite name="written-by-the-test"/></testsuites>')
    sys.exit(0)

def wait_for_a_lock():
    time.sleep(300)

signal.signal(signal.SIGTERM, report)
wait_for_a_lock()
""",
}


def test_a_test_that_times_out_keeps_its_report_and_its_stack_dump(bazel, farm):
    program("bwrap"), program("/usr/bin/python3")
    farm.start_server()
    farm.start_bot("boxed", "--sandbox", "bwrap")
    bazel.load(HANGING_TEST)
    (bazel.workspace / "hangs.py").chmod(0o755)
    build = bazel.run("test", "//:hangs", "--test_timeout=4", remote=farm.address, check=False)
    assert (build.popen.returncode, "TIMEOUT" in build.output) == (3, True), build.output
    logs = bazel.bin.parent / "testlogs" / "hangs"
    assert "in wait_for_a_lock" in (logs / "test.log").read_text()
    assert "written-by-the-test" in (logs / "test.xml").read_text()
