"""Runs the bot of `matchyard up` as a child process. If `up` is killed, the bot finishes its jobs and exits."""

import asyncio
import contextlib
import logging
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ...common.cpu_affinity import release_cores
from ...common.errors import SetupError
from ...common.paths import default_work_dir
from ...scheduler.startup.server import Running
from ...scheduler.startup.settings import Settings
from ...worker.system.work_folder import is_in_use, kill_commands

log = logging.getLogger(__name__)

# If the bot takes longer than this to stop, the user is told why.
QUIET_STOP_SECONDS = 2.0
# A bot whose `up` was killed has this long to finish. The next run waits up to this long for the work folder.
ORPHAN_SECONDS = 120


class LocalBot:
    def __init__(self, settings: Settings, flags: Sequence[str]) -> None:
        self._settings = settings
        self._work_dir = default_work_dir(settings.data_dir / "bot")
        # With --auth or TLS, the bot's token or socket lasts for one run, so the next run could not take its results.
        seconds = 0 if settings.auth or settings.tls_cert else ORPHAN_SECONDS
        self._flags = ["--work-dir", str(self._work_dir), "--stop-timeout", f"{seconds}s", *flags]

    async def run(self, server: Running) -> None:
        if await asyncio.to_thread(is_in_use, self._work_dir):
            log.info("waiting for the last run's bot to finish its jobs, for up to %d s", ORPHAN_SECONDS)
            while await asyncio.to_thread(is_in_use, self._work_dir):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        address = server.address._replace(host="localhost") if server.address.is_wildcard else server.address
        command = [
            sys.executable,
            "-P",
            "-m",
            "matchyard.cli",
            "bot",
            "--remote",
            str(server.bot_address),
            *self._flags,
        ]
        if server.bot_token:
            command += ["--auth-token", str(_write_secret(self._settings.data_dir / "bot-token", server.bot_token))]
        # Settings meant for another server must not reach it.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("MATCHYARD_")}
        release_cores()
        bot = await asyncio.create_subprocess_exec(
            *command, "--exit-with-stdin", stdin=asyncio.subprocess.PIPE, env=environment, start_new_session=True
        )
        click.echo(_welcome(str(address), server.web_url, self._settings))
        try:
            code = await bot.wait()
        except asyncio.CancelledError:
            await self._stop(bot)
            raise
        raise SetupError(f"the local bot exited with code {code}; its reason is above")

    async def _stop(self, bot: asyncio.subprocess.Process) -> None:
        """Waits while the bot gives its commands their grace. A second signal kills the bot and its commands."""
        assert bot.stdin
        if not bot.stdin.is_closing():
            bot.stdin.write(b"stop\n")
        bot.stdin.close()

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                bot.kill()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, kill)
        try:
            await asyncio.wait_for(bot.wait(), QUIET_STOP_SECONDS)
        except TimeoutError:
            log.info("waiting for running commands to use their grace: press Ctrl-C again to kill them")
        if await bot.wait():
            await asyncio.to_thread(kill_commands, self._work_dir)


def _write_secret(path: Path, text: str) -> Path:
    path.unlink(missing_ok=True)
    path.touch(mode=0o600)
    path.write_text(text)
    return path


def _welcome(address: str, web_url: str, settings: Settings) -> str:
    executor = address if address.startswith("unix:") else f"grpc{'s' if settings.tls_cert else ''}://{address}"
    address = executor if settings.tls_cert else address
    remote = "" if address == "127.0.0.1:50051" else f" --remote {address}"
    create = ""
    if settings.auth:
        store = "--store URL" if settings.store else f"--data-dir {shlex.quote(str(settings.data_dir))}"
        create = f"matchyard token create {store} --role operator NAME > token"
        remote += " --auth-token token"
        executor += ' --remote_header="authorization=Bearer $(cat token)"'
    rows = {
        "Make a token": create,
        "Dashboard": web_url,
        "Run a command": f"matchyard{remote} execute command -- uname -a",
        "Build": f"bazel build --remote_executor={executor} //...",
    }
    if settings.tls_cert:
        rows["TLS"] = "use a name that the certificate holds; unless its authority is public, add"
        rows["TLS"] += " --server-cert FILE (Bazel: --tls_certificate)"
    if settings.tls_client_ca:
        rows["Certificate"] = "add --client-cert and --client-key (Bazel: --tls_client_certificate, --tls_client_key)"
    lines = [f"  {label + ':':15}{text}" for label, text in rows.items() if text]
    return "\n".join(["Matchyard is up. Ctrl-C stops it.", *lines])
