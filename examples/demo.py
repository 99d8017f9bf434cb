"""A short tour: a server, two unlike bots, and commands that find the right one. `make demo` runs it.

Everything lives in a temporary folder and is gone afterwards. The bots only claim their GPU and their phone.
"""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from matchyard.client import Client, MatchyardError

MATCHYARD = [sys.executable, "-P", "-m", "matchyard.cli"]
START_SECONDS_MAX = 60

BOTS = [
    "bot --id builder --slots 2 -w xcode 15.0",
    "bot --id lab --slots 2 -w xcode 15.4 -w gpu a100 --device R5CT10 model=pixel-8,api=34",
]
# What it shows, the command, and the exit code that it has to have.
TOUR = [
    ("Each bot reports what it has.", "fleet list", 0),
    (
        "A command runs remotely, in a copy of a folder, and its outputs come back.",
        "execute command -v --output sorted.txt . -- sh -c 'sort words.txt | tee sorted.txt'",
        0,
    ),
    ("One that needs a GPU lands on the bot that has one.", "execute command -v -p gpu a100 . -- echo hello", 0),
    ("Versions compare: this wants an old Xcode.", "execute command -v -p xcode '<15.2' . -- echo hello", 0),
    (
        "A phone is leased to one job at a time.",
        "execute command -v -p device:phone:api '>=33' . -- printenv MATCHYARD_DEVICE_PHONE",
        0,
    ),
    ("A command that fits no bot is told why.", "execute command -p gpu a100 -p xcode '>=16' . -- echo hello", 1),
    ("`explain` answers without running anything, and spots a misspelling.", "explain -p gpus a100", 0),
    ("Every job is on record.", "job list", 0),
]


def show(text: str) -> None:
    print(f"\033[1m{text}\033[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text, flush=True)


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def running(command: str, log: Path, env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    show(f"$ matchyard {command} &")
    with log.open("ab") as file:
        process = subprocess.Popen([*MATCHYARD, *shlex.split(command)], stdout=file, stderr=file, env=env)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def wait_for_bots(address: str, processes: list[subprocess.Popen[bytes]], log: Path) -> None:
    give_up_at = time.monotonic() + START_SECONDS_MAX
    while time.monotonic() < give_up_at and all(process.poll() is None for process in processes):
        with contextlib.suppress(MatchyardError), Client(address) as client:
            if len(client.fleet.list()) == len(BOTS):
                return
        time.sleep(0.1)
    sys.exit(f"The farm did not start:\n{log.read_text()}")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith("MATCHYARD_")]:
        del os.environ[name]
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="matchyard-demo-")))
        address, log, project = free_address(), folder / "farm.log", folder / "project"
        env = os.environ | {"MATCHYARD_REMOTE": address, "XDG_DATA_HOME": str(folder)}
        project.mkdir()
        (project / "words.txt").write_text("yard\nmatch\nbot\n")

        print("# A server, and two bots that differ.")
        commands = [f"server --listen {address} --http off --unmatched-timeout 2s", *BOTS]
        wait_for_bots(address, [stack.enter_context(running(command, log, env)) for command in commands], log)
        for remark, command, expected in TOUR:
            print(f"\n# {remark}")
            show(f"$ matchyard {command}")
            done = subprocess.run([*MATCHYARD, *shlex.split(command)], stderr=subprocess.STDOUT, cwd=project, env=env)
            if done.returncode != expected:
                sys.exit(f"That exited with {done.returncode}, not {expected}. The farm's log:\n{log.read_text()}")
    print("\nThe demo's farm has stopped. `matchyard up` starts one that stays.")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main())
    sys.exit(130)
