"""What the command-line tests share. The command under test is a real process; the API sets the scene and looks on."""

import contextlib
import os
import pty
import shlex
import subprocess
import time
import uuid

from matchyard.client import Command
from tests.harness import MATCHYARD, wait_until

PRESETS = """
[presets.android-lab]
pool = "lab"
"device:phone:api" = ">=33"
"""


def start_lab(farm):
    """A build machine, and two hosts with three phones between them."""
    (config := farm.folder / "farm.toml").write_text(PRESETS)
    farm.start_server("--config", config)
    phones = ["--device", "P8", "model=pixel-8,api=34", "--device", "P6", "model=pixel-6,api=31"]
    bots = [
        farm.start_bot("build", "-w", "pool", "ci", "-w", "xcode", "15.0", wait=False),
        farm.start_bot("lab-2", "-w", "pool", "lab", *phones, wait=False),
        farm.start_bot("lab-10", "-w", "pool", "lab", "--device", "S23", "model=galaxy,api=33", wait=False),
    ]
    wait_until(lambda: all("registered" in bot.log for bot in bots), "the bots to register")
    return farm


def unique():
    return uuid.uuid4().hex[:12]


class Gate:
    """A shell line that blocks until the test opens it."""

    def __init__(self, path):
        self._path = path

    def __str__(self):
        return f"until [ -e {shlex.quote(str(self._path))} ]; do sleep 0.05; done"

    def open(self):
        self._path.touch()


def sh(line, **options):
    return Command(["sh", "-c", str(line)], **options)


def submit(farm, *flags, line="true"):
    """The ids that `job submit` printed for a shell line."""
    return [int(word) for word in farm.cli("job", "submit", *flags, "--", "sh", "-c", line).stdout.split()]


def until_running(api, job_id):
    return wait_until(lambda: (job := api.jobs.get(job_id)).state == "RUNNING" and job, f"job {job_id} to run")


def until_bots_wait(api):
    """Returns when no bot is between two calls. Each has then had the reply to its last report."""
    wait_until(lambda: all(time.time() - bot.last_seen_at.timestamp() > 0.5 for bot in api.fleet.list()), "quiet")


def until_printed(api, job_id, text):
    wait_until(lambda: text in api.jobs.output(job_id)[0], f"job {job_id} to print {text}")


def until_state(api, bot_id, state):
    return wait_until(lambda: (bot := api.fleet.get(bot_id)).state == state and bot, f"{bot_id} to be {state}")


def column(table, title):
    """One column of a printed table, whose cells are single words."""
    header, *rows = table.splitlines()
    return [row[header.index(title) :].split()[0] for row in rows]


@contextlib.contextmanager
def started(farm, *arguments, **options):
    """A command that goes on while the test acts."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": farm.folder} | options
    env = farm.env | {"MATCHYARD_REMOTE": farm.address, "TERM": "xterm", "COLUMNS": "200", "NO_COLOR": ""}
    with subprocess.Popen([*MATCHYARD, *map(str, arguments)], env=env, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def on_terminal(farm, *arguments):
    """All that a command sends to a terminal."""
    ours, theirs = pty.openpty()
    shown = b""
    with started(farm, *arguments, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while data := os.read(ours, 65536):
                shown += data
        os.close(ours)
        process.wait()
    return shown.decode()
