"""The servers whose CPU time is compared: this checkout on each transport, the release, and buildbox-casd."""

import contextlib
from typing import NamedTuple

import psutil

from benchmarks import servers
from tests import released

# The targets are for the first.
TRANSPORTS = ["h2corn", "grpcio"]
NAMES = [*TRANSPORTS, "release", "casd"]


class Contender(NamedTuple):
    """A running server. buildbox-casd runs actions itself, so it has no bot, and it has no metrics."""

    address: str
    server_pid: int
    bot_pid: int | None = None
    http: str | None = None

    def cpu_ms(self):
        """The CPU time so far. Read it while no action runs, or a process that is just ending may be missed."""
        server, bot = _family_cpu_ms(self.server_pid), _family_cpu_ms(self.bot_pid) if self.bot_pid else 0
        return {"server": server, "bot": bot, "all": server + bot}


def _family_cpu_ms(pid):
    """A process that has ended is counted in the times of the parent that waited for it."""
    seconds, parent = 0, psutil.Process(pid)
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds * 1000


@contextlib.contextmanager
def started(name, executing):
    """With `executing`, it runs actions in a sandbox, two at a time."""
    if name == "casd":
        with servers.casd_process(executing) as (address, pid):
            yield Contender(address, pid)
        return
    with servers.farm() as farm:
        env = released.unpack(farm.folder / "release") if name == "release" else {"MATCHYARD_TRANSPORT": name}
        server = farm.start_server(http=True, env=env)
        bot = farm.start_bot("bot", "--sandbox", "bwrap", env=env) if executing else None
        yield Contender(server.address, server.pid, bot and bot.pid, server.http)
