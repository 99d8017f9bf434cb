"""buildbox-worker, another project's bot, with the buildbox-casd that it stages inputs through."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from matchyard.client import Client
from tests.clients import tools
from tests.harness import Process, wait_until


class _Program(Process):
    def start(self):
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                self.arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env
            )
        return self


@contextlib.contextmanager
def buildbox_worker(farm, name, *flags):
    """Gives the worker's process once it has registered. The farm ends both programs."""
    remote = f"http://{farm.address}"
    # A socket's path has to be short.
    socket = Path(tempfile.mkdtemp(prefix="casd-")) / "socket"
    env = farm.env | {"BUILDBOX_STAGER": "copy-or-link"}

    def start(program, *arguments):
        process = _Program([tools.buildbox(program), *arguments], farm.folder / f"{name}-{program}.log", env)
        farm.processes.append(process.start())
        return process

    try:
        start("buildbox-casd", f"--cas-remote={remote}", f"--bind=unix:{socket}", farm.folder / f"{name}-cache")
        wait_until(socket.exists, "buildbox-casd to listen")
        worker = start(
            "buildbox-worker",
            f"--bots-remote={remote}",
            f"--cas-remote=unix:{socket}",
            "--bots-request-timeout=30",
            f"--buildbox-run={tools.buildbox('buildbox-run-hosttools')}",
            *flags,
            name,
        )
        with Client(farm.address) as client:
            wait_until(lambda: any(bot.id == name for bot in client.fleet.list()), "buildbox-worker to register")
        yield worker
    finally:
        shutil.rmtree(socket.parent)
