"""The bot that `matchyard up` runs, as a child process that cannot outlive it."""

import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ..common.errors import SetupError
from ..scheduler.server import Running

STOP_SECONDS = 10.0


class LocalBot:
    def __init__(self, work_dir: Path, flags: Sequence[str]) -> None:
        self._flags = ["--work-dir", str(work_dir), *flags]

    async def run(self, server: Running) -> None:
        address = server.address._replace(host="localhost") if server.address.is_wildcard else server.address
        command = [sys.executable, "-P", "-m", "matchyard.cli", "bot", "--remote", str(address), *self._flags]
        # Settings meant for another server must not reach it.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("MATCHYARD_")}
        bot = await asyncio.create_subprocess_exec(
            *command, "--exit-with-stdin", stdin=asyncio.subprocess.PIPE, env=environment, start_new_session=True
        )
        assert bot.stdin
        click.echo(_welcome(str(address), server.web_url))
        try:
            code = await bot.wait()
        except asyncio.CancelledError:
            bot.stdin.close()
            try:
                await asyncio.wait_for(bot.wait(), STOP_SECONDS)
            except TimeoutError:
                bot.kill()
            raise
        raise SetupError(f"the local bot exited with code {code}; its reason is above")


def _welcome(address: str, web_url: str) -> str:
    remote = "" if address == "127.0.0.1:50051" else f" --remote {address}"
    executor = address if address.startswith("unix:") else f"grpc://{address}"
    rows = {
        "Dashboard": web_url,
        "Run a command": f"matchyard{remote} execute command . -- uname -a",
        "Build": f"bazel build --remote_executor={executor} //...",
    }
    lines = [f"  {label + ':':15}{text}" for label, text in rows.items() if text]
    return "\n".join(["Matchyard is up. Ctrl-C stops it.", *lines])
