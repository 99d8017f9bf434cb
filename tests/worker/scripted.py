"""Actions for `programs/scripted_worker.py`."""

import json
from pathlib import Path

import psutil

from tests.worker.rig import Tool

SOURCE = "#!/usr/bin/python3 -IS\n" + (Path(__file__).parent / "programs" / "scripted_worker.py").read_text()
# This one needs only busybox. It speaks JSON, and answers with the file /name and its count of requests.
SHELL_WORKER = """#!/bin/sh
n=0; while read -r line; do n=$((n + 1)); echo "{\\"output\\": \\"$(cat /name) $n\\"}"; done"""


def start(yard, code="", inputs=None, *, key="k", arguments=(), needs=(), tool=SOURCE, **options):
    tree = {"tools": {"worker": Tool(tool)}, "flags": code} | (inputs or {})
    needs = [("persistentWorkerKey", key), *needs]
    return yard.start(["tools/worker", *arguments, "@flags"], tree, needs=needs, **options)


def report_of(done):
    return json.loads(done.stderr.splitlines()[-1])


def ask(yard, *arguments, **options):
    """Runs the code, and returns the worker's report."""
    return report_of(start(yard, *arguments, **options)().ok())


def workers_of(bot):
    """The workers' own processes, without bubblewrap's."""
    found = []
    for process in psutil.Process(bot.pid).children(recursive=True):
        try:
            words = process.cmdline()
        except psutil.NoSuchProcess:
            continue
        if words[-1:] == ["--persistent_worker"] and words[0] != "bwrap":
            found.append(process)
    return found
