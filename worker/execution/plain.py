"""The executor that runs a command directly on the host, as the bot's own user and with no isolation."""

import os

from ...common.needs.run_settings import BLOCK_NETWORK, ROOT_PATH, USER, RunSettings
from .accounts import Accounts
from .executor import Run, refusal
from .launcher import UNSTARTED, Report
from .launching_executor import LaunchingExecutor, Spawn, cannot_start, environment, is_program, path_candidates

_NO_SANDBOX = "this bot has no sandbox: start it with --sandbox bwrap, or remove the property"


class PlainExecutor(LaunchingExecutor):
    name = "none"
    keeps_workers = True

    def admit(self, settings: RunSettings) -> None:
        if settings.root_path:
            raise refusal(settings, ROOT_PATH, _NO_SANDBOX)
        if settings.must_block_network:
            raise refusal(settings, BLOCK_NETWORK, _NO_SANDBOX)
        if settings.user:
            account = Accounts(b"").choose(settings.user)
            if account.uid != os.geteuid() or (":" in settings.user and account.gid != os.getegid()):
                raise refusal(settings, USER, _NO_SANDBOX)

    def prepare(self, run: Run) -> Spawn:
        program = run.arguments[0]
        if b"/" not in program:
            found = (path for path in path_candidates(run) if is_program(os.path.join(run.cwd, path)))
            program = next(found, b"./" + program)
        return Spawn(program, run.arguments, environment(run, run.scratch + b"/tmp"), run.cwd)

    def conclude(self, run: Run, report: Report) -> None:
        if report.cause == UNSTARTED:
            raise cannot_start(run, report.number)
