"""Defines `client.cache`, which looks into the action cache and removes entries from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from ..common.errors import BadRequest
from ..common.text import checked_text
from ..protos import cache_pb2
from ..storage.digests import SHA256, Digest, Function
from . import decode
from .connection import Connection
from .jobs import Jobs, _timestamp
from .needs import several
from .newer_calls import NewerService
from .values import Output


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """A purge's examples leave the fields from `exit_code` on empty."""

    action: Digest | None  # This and `writer` are None if the first release stored the entry.
    instance_name: str
    writer: str | None  # This is the user who uploaded the result, or whose job made it.
    bot: str
    job_id: int | None
    stored_at: datetime | None
    used_at: datetime | None  # It is exact to within an hour.
    exit_code: int
    outputs: tuple[Output, ...]
    stdout: Digest | None
    stderr: Digest | None
    missing_blobs: int  # While there are any, the entry is not served.


@dataclass(frozen=True, slots=True)
class Purge:
    entries: int  # So many were removed, or would be.
    unknown: int  # So many more may pass the filter, but do not say.
    examples: tuple[CacheEntry, ...]


def _entry(message: cache_pb2.CacheEntry, function: Function = SHA256) -> CacheEntry:
    source, result = message.source, message.result
    return CacheEntry(
        action=Digest.parse(source.action) if source.action else None,
        instance_name=source.instance_name,
        writer=None if source.is_unknown else source.writer,
        bot=source.bot,
        job_id=source.job_id or None,
        stored_at=decode._time(message.stored_at),
        used_at=decode._time(message.used_at),
        exit_code=result.exit_code,
        outputs=decode.outputs(result, function),
        stdout=decode._digest(result.stdout_digest, function),
        stderr=decode._digest(result.stderr_digest, function),
        missing_blobs=message.missing_blobs,
    )


class Cache:
    """This is the type of `client.cache`. An entry is named by its action's digest, or by a job of that action."""

    def __init__(self, connection: Connection, jobs: Jobs, instances: Sequence[str]) -> None:
        self._instance, self._jobs, self._instances = connection.instance_name, jobs, instances
        self._service = NewerService(connection, cache_pb2.DESCRIPTOR.services_by_name["Cache"], "cache repair")

    def _name(self, action: Digest | str | None, job: int | None) -> cache_pb2.CacheEntryName:
        instance = self._instance
        if job is not None and action is None:
            found = self._jobs.get(job)
            digest, instance = found.action_digest, found.instance_name
        elif job is None and action is not None:
            digest = Digest.parse(action.strip()) if isinstance(action, str) else action
        else:
            raise BadRequest("name the entry by either its action's digest or a job")
        return cache_pb2.CacheEntryName(
            instance_name=instance, action_digest=digest.to_proto(), digest_function=digest.function
        )

    def get(self, action: Digest | str | None = None, *, job: int | None = None) -> CacheEntry:
        name = self._name(action, job)
        return _entry(self._service.call("GetEntry", name), name.digest_function)

    def remove(self, action: Digest | str | None = None, *, job: int | None = None) -> bool:
        """Returns whether there was such an entry."""
        return bool(self._service.call("RemoveEntry", self._name(action, job)).removed)

    def purge(
        self,
        *,
        instance: str | Iterable[str] | None = None,
        bot: str | Iterable[str] = (),
        writer: str | Iterable[str] = (),
        since: datetime | timedelta | None = None,
        until: datetime | timedelta | None = None,
        everything: bool = False,
        include_unknown: bool = False,
        dry_run: bool = False,
    ) -> Purge:
        """Removes the entries that have any value of each filter, and were stored within the times.

        Without `instance`, it covers the client's instance if one is named, and else all of them.
        """
        instances = self._instances if instance is None else [instance] if instance == "" else several(instance)
        request = cache_pb2.PurgeEntriesRequest(
            instance_names=map(checked_text, instances),
            bots=map(checked_text, several(bot)),
            writers=map(checked_text, several(writer)),
            since=_timestamp(since),
            until=_timestamp(until),
            all=everything,
            include_unknown=include_unknown,
            dry_run=dry_run,
        )
        if not (instance is not None or request.bots or request.writers or since or until or everything):
            raise BadRequest("say which entries to purge: by instance, bot, writer or time, or all of them")
        pages = list(self._service.pages("PurgeEntries", request))
        examples = [entry for page in pages for entry in page.examples][:10]
        return Purge(sum(p.entries for p in pages), sum(p.unknown for p in pages), tuple(map(_entry, examples)))
