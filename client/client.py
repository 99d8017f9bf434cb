"""Defines `Client`, the entry point of the Python API."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self

from ..common.limits import JOBS_PER_REQUEST_MAX
from ..storage.digests import Digest
from . import scripts
from .blobs import Blobs
from .builds import Builds
from .cache import Cache
from .command import Command
from .connection import Connection, Remote
from .durations import Duration, to_seconds
from .execute import OnOutput, OnProgress, execute
from .files import download_directory, upload_directory
from .fleet import Fleet
from .jobs import Jobs
from .needs import Needs, several
from .operations import request_dummies
from .submission import check_priority, check_range
from .usage_reports import UsageReport, usage_report
from .values import Operation, Result


class Client:
    """A connection to a farm. It is thread-safe, and every failure is a `MatchyardError`.

    `remote` is an address, or a `Remote` if you need credentials. Without it, the `MATCHYARD_*` variables are used.
    Work goes to `instance_name`. Listings show that instance alone if one is named, and else all of them.
    Once the server has answered, calls are retried during an outage of up to `patience_seconds`.
    """

    def __init__(
        self, remote: Remote | str | None = None, *, instance_name: str | None = None, patience_seconds: Duration = 60.0
    ) -> None:
        if not isinstance(remote, Remote):
            remote = Remote.from_environment(remote=remote)
        self.connection = Connection(remote.for_instance(instance_name), patience_seconds=to_seconds(patience_seconds))
        all_instances = instance_name is None and not remote.instance_name
        self._listed_instances = [] if all_instances else [self.connection.instance_name]
        self.fleet = Fleet(self.connection, all_instances=all_instances)
        self.jobs = Jobs(self.connection, self.fleet, all_instances=all_instances)
        self.builds = Builds(self.connection, self._listed_instances)
        self.cache = Cache(self.connection, self.jobs, self._listed_instances)

    def execute(
        self,
        command: Command,
        *,
        priority: int = 0,
        download_to: Path | str | None = None,
        executable: Mapping[str, bool] | None = None,
        on_output: OnOutput | None = None,
        on_progress: OnProgress | None = None,
        request_id: str = "",
    ) -> Result:
        """Runs a command as a build tool would, and waits. An exception meanwhile, such as Ctrl-C, cancels it.

        A command that fails or times out has a result; one that could not be run raises.
        Its outputs land under `download_to`, where `executable` overrides the bit of the files that it names.
        `on_output` gets the output as it is written, and `on_progress` a line whenever the reason to wait changes.
        A call that repeats a `request_id` with the same command follows the first one's job.
        """
        return execute(
            self.connection,
            command,
            priority=check_priority(priority),
            download_to=None if download_to is None else Path(download_to),
            executable=executable or {},
            on_output=on_output,
            on_progress=on_progress or (lambda line: None),
            request_id=request_id,
        )

    def request_dummies(self, number: int = 1, *, needs: Needs = (), wait: bool = False) -> list[Operation]:
        """Queues actions that do nothing, to test a farm. They stay queued after this client has gone."""
        check_range(number, 1, JOBS_PER_REQUEST_MAX, "the number of dummies")
        return request_dummies(self.connection, number, needs, wait=wait)

    def script(self, script: Path | str | Digest, arguments: Sequence[str] = (), *, name: str = "") -> Command:
        """Uploads a script, which needs no executable bit, and returns the command that runs it.

        `.py` and `.zip` run with the bot's `python3`, and a script with no `#!` line with `sh`.
        `script` may also be the digest of a stored file, which is then called `name`, or of a stored folder that has
        the script `name` at its top. If the folder has no such file, `arguments` are the whole command.
        """
        if isinstance(script, Digest):
            blobs = Blobs(self.connection, function=script.function)
            return scripts.from_store(blobs, script, name, several(arguments))
        return scripts.from_file(Blobs(self.connection), Path(script), several(arguments))

    def upload(self, folder: Path | str) -> Digest:
        """Stores a folder, for use as the inputs of many commands."""
        return upload_directory(Blobs(self.connection), Path(folder))

    def download(self, digest: Digest, folder: Path | str) -> None:
        """Writes a stored folder's contents into `folder`."""
        download_directory(Blobs(self.connection, function=digest.function), digest, Path(folder))

    def usage(
        self,
        by: str = "user",
        *,
        since: datetime | timedelta | None = None,
        until: datetime | timedelta | None = None,
        limit: int | None = None,
    ) -> UsageReport:
        """Sums up the jobs that ended in a period, by "user", "account", "pool", "bot", "device" or "mnemonic"."""
        return usage_report(self.connection, by, since, until, self._listed_instances, limit)

    def close(self) -> None:
        self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
