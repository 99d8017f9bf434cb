"""An on-demand entry whose commands start and stop real bots on this machine, and write down what they do."""

import contextlib
import json
import shlex

import psutil

from tests.harness import MATCHYARD

# A bot boots only while the file `open` exists.
START = """
cd {folder}
[ ! -e broken ] || {{ echo the region has no quota >&2; exit 7; }}
echo "start $MATCHYARD_BOT_ID" >> calls
(
  until [ -e open ]; do sleep 0.1; done
  exec {bot} --remote "$(cat address)" --id "$MATCHYARD_BOT_ID" --work-dir "$PWD/$MATCHYARD_BOT_ID" "$@"
) >> "$MATCHYARD_BOT_ID.log" 2>&1 &
echo $! > "$MATCHYARD_BOT_ID.pid"
"""
# Like a machine that is switched off, the bot gets no time to finish a job.
STOP = """
cd {folder}
[ -e "$MATCHYARD_BOT_ID.pid" ] || exit 0
echo "stop $MATCHYARD_BOT_ID" >> calls
kill "$(cat "$MATCHYARD_BOT_ID.pid")"
rm "$MATCHYARD_BOT_ID.pid"
"""


class LocalCloud:
    def __init__(self, folder):
        self.folder, self.config = folder, folder / "matchyard.toml"
        folder.mkdir()
        (folder / "calls").touch()

    def entry(self, name, settings, *flags):
        scripts = (
            one.format(folder=shlex.quote(str(self.folder)), bot=shlex.join([*MATCHYARD, "bot"]))
            for one in (START, STOP)
        )
        start, stop = (["sh", "-c", script, "sh"] for script in scripts)
        start += ["--sandbox", "none", "--stop-timeout", "0s", *map(str, flags)]
        return f"[on-demand.{name}]\nstart = {json.dumps(start)}\nstop = {json.dumps(stop)}\n{settings}\n"

    def let_bots_boot(self, address):
        (self.folder / "address").write_text(address)
        (self.folder / "open").touch()

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def processes(self):
        """The bots that run, and the scripts that are about to become bots."""
        found = []
        for path in self.folder.glob("*.pid"):
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                found.append(psutil.Process(int(path.read_text())))
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        (self.folder / "broken").touch()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for path in self.folder.glob("*.log"):
            print(f"--- {path.name}\n{path.read_text()[-2000:]}")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
