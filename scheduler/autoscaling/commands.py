"""Runs one start or stop command, without a shell, and leaves alone whatever it leaves running."""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from typing import IO

from ...common.cpu_affinity import release_cores
from ...common.text import clip
from ...common.units import format_duration
from ..engine import Failure

STOP_SECONDS_MAX = 600.0
POLL_SECONDS_MIN, POLL_SECONDS_MAX = 0.01, 0.5
OUTPUT_BYTES_READ = 4096


class Commands:
    def __init__(self, stop_seconds_max: float = STOP_SECONDS_MAX) -> None:
        self._stop_seconds_max = stop_seconds_max
        self._starts: dict[str, subprocess.Popen[bytes]] = {}  # The start commands that still run, by bot id.

    async def start(self, bot_id: str, arguments: Sequence[str]) -> Failure | None:
        """Only `stop` ends a start command, because it may be the bot itself, and busy."""
        return await self._run(bot_id, arguments, is_stop=False)

    async def stop(self, bot_id: str, arguments: Sequence[str]) -> Failure | None:
        """If this is cancelled, the command is killed. Whoever schedules next runs it again."""
        if start := self._starts.pop(bot_id, None):
            _kill(start)
            await _exit_code(start)
        try:
            async with asyncio.timeout(self._stop_seconds_max):
                return await self._run(bot_id, arguments, is_stop=True)
        except TimeoutError:
            return Failure(f"the command did not end within {format_duration(self._stop_seconds_max)}")

    async def _run(self, bot_id: str, arguments: Sequence[str], *, is_stop: bool) -> Failure | None:
        # A pipe would break under a bot that the command leaves running, and that outlives the server.
        try:
            with await asyncio.to_thread(tempfile.TemporaryFile) as output:
                release_cores()
                process = await asyncio.to_thread(_spawn, bot_id, arguments, output)
                if not is_stop:
                    self._starts[bot_id] = process
                try:
                    code = await _exit_code(process)
                finally:
                    if is_stop:
                        _kill(process)
                if self._starts.get(bot_id) is process:
                    del self._starts[bot_id]
                if not code:
                    return None
                how = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
                return Failure(f"the command {how}", await asyncio.to_thread(_last_line, output))
        except OSError as error:
            return Failure("the command could not be run", f"{clip(arguments[0], 200)}: {error.strerror}")


def _spawn(bot_id: str, arguments: Sequence[str], output: IO[bytes]) -> "subprocess.Popen[bytes]":
    """asyncio's own processes are killed when the server stops."""
    environment = {**os.environ, "MATCHYARD_BOT_ID": bot_id}
    return subprocess.Popen(
        arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
    )


async def _exit_code(process: "subprocess.Popen[bytes]") -> int:
    pause = POLL_SECONDS_MIN
    while (code := process.poll()) is None:
        await asyncio.sleep(pause)
        pause = min(2 * pause, POLL_SECONDS_MAX)
    return code


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def _last_line(output: IO[bytes]) -> str:
    start = max(os.fstat(output.fileno()).st_size - OUTPUT_BYTES_READ, 0)
    text = os.pread(output.fileno(), OUTPUT_BYTES_READ, start).decode(errors="replace")
    return clip(text.strip().rpartition("\n")[2], 300)
