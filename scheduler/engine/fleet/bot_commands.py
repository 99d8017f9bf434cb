"""Has the commands that start and stop bots run, once the decision is stored, and tells the core how they ended."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from ....common.errors import MatchyardError
from ...core.effects import RunBotCommand
from ..state.state import EngineState

RETRY_SECONDS = 0.5


class BotCommands:
    """A command outlasts the state that asked for it, and reports to the one that is current when it ends."""

    def __init__(self, current_state: Callable[[], EngineState]) -> None:
        self._current_state = current_state
        self._tasks: dict[str, asyncio.Task[None]] = {}  # By bot id. A new command takes the place of an earlier one.

    async def run(self, state: EngineState) -> None:
        while True:
            command = await state.bot_commands.get()
            while not await _is_stored(state):  # noqa: ASYNC110
                await asyncio.sleep(RETRY_SECONDS)
            if earlier := self._tasks.get(command.bot_id):
                earlier.cancel()
            self._tasks[command.bot_id] = asyncio.create_task(self._carry_out(command))

    async def _carry_out(self, command: RunBotCommand) -> None:
        runner = self._current_state().resources.command_runner
        assert runner
        failure = await (runner.stop if command.is_stop else runner.start)(command.bot_id, command.arguments)
        while True:
            state = self._current_state()
            lifecycle = state.core.scaler.lifecycle
            with contextlib.suppress(MatchyardError):
                state.apply(
                    partial(lifecycle.stop_ended if command.is_stop else lifecycle.start_ended, command.bot_id, failure)
                )
                del self._tasks[command.bot_id]
                return
            await asyncio.sleep(RETRY_SECONDS)

    def close(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()


async def _is_stored(state: EngineState) -> bool:
    """Whether every decision so far is stored, and this server still schedules."""
    try:
        await state.confirmed(None)
        state.check()
    except MatchyardError:
        return False
    return True
