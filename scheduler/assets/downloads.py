"""Answers a request for a file from an earlier download, from one that is under way, or by starting one."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...common.errors import Denied, Exhausted, MatchyardError, NotFound, TimedOut, Unavailable, error_for
from ...common.tasks import detach
from ...common.units import format_duration, format_size
from ...protos.records_pb2 import Asset
from ...storage.digests import FUNCTION_NAMES, Function
from .names import Names, key_of
from .origins import Origins
from .qualifiers import CANONICAL_ID, Checksum, Qualifiers
from .urls import Url, parse_url

if TYPE_CHECKING:
    from .http import Downloaded, Downloader

log = logging.getLogger(__name__)

RUNNING_MAX, WAITING_MAX = 32, 2000
SECONDS_MAX = 3600.0
# Each round tries the mirrors in order. One that may recover is tried again after these pauses.
PAUSES_SECONDS = (0.0, 0.5, 2.0)
# A download without a checksum is reused for this long at most.
UNVERIFIED_SECONDS_MAX = 86400.0


class Wanted(NamedTuple):
    instance: str
    function: Function
    uris: tuple[str, ...]
    qualifiers: Qualifiers
    made_since: float

    @property
    def urls(self) -> list[tuple[int, Url]]:
        return [(index, url) for index, uri in enumerate(self.uris) if (url := parse_url(uri))]

    def checksum_key(self, checksum: Checksum, canonical_id: str | None = None) -> bytes:
        """Bazel gives a canonical id so that a changed URL with an old checksum is noticed.

        Two files can be made to have one SHA-1, so such a download answers only for its own URLs.
        """
        canonical_id = dict(self.qualifiers.naming).get(CANONICAL_ID, "") if canonical_id is None else canonical_id
        urls = [url.without_login for _, url in self.urls] if checksum.algorithm == "sha1" else []
        return key_of("checksum", self.instance, self.function, checksum, canonical_id, urls)

    def url_key(self, index: int) -> bytes:
        return key_of("url", self.instance, self.function, self.uris[index], self.qualifiers.naming)

    def reuse_keys(self) -> list[tuple[int, bytes]]:
        """Those under which an earlier download may answer, each with the index of its URI."""
        if checksums := self.qualifiers.checksums:
            return [(0, self.checksum_key(checksum)) for checksum in checksums]
        has_credentials = self.qualifiers.headers or any(url.has_login for _, url in self.urls)
        if has_credentials or self.made_since > time.time():
            return []
        return [(index, self.url_key(index)) for index, _ in self.urls]


class _Shared(NamedTuple):
    wanted: Wanted
    began_at: float
    task: "asyncio.Task[tuple[int, Asset]]"


class Downloads:
    def __init__(self, names: Names, origins: Origins, downloader: "Downloader | None") -> None:
        self._names, self._origins, self._downloader = names, origins, downloader
        self._shared: dict[tuple[bytes, ...], _Shared] = {}
        self._slots, self._open = asyncio.Semaphore(RUNNING_MAX), 0

    def would_contact(self, uri: str) -> bool:
        return (url := parse_url(uri)) is not None and self._origins.allows(url.host, url.port)

    async def earlier(self, wanted: Wanted) -> tuple[int, Asset] | None:
        keys = wanted.reuse_keys()
        since = 0 if wanted.qualifiers.checksums else max(wanted.made_since, time.time() - UNVERIFIED_SECONDS_MAX)
        found = await self._names.find([key for _, key in keys], wanted.function, since)
        if found:
            return keys[found[0]][0], found[1]
        for checksum in () if CANONICAL_ID in dict(wanted.qualifiers.naming) else wanted.qualifiers.checksums:
            is_digest = checksum.algorithm == FUNCTION_NAMES[wanted.function]
            if is_digest and (asset := await self._names.find_by_hash(checksum.hex, wanted.function)):
                return 0, asset
        return None

    async def download(self, wanted: Wanted) -> tuple[int, Asset]:
        """Returns the index of the URI that worked. A download that others may use goes on if its caller leaves."""
        if not (keys := tuple(key for _, key in wanted.reuse_keys())):
            return await self._download(wanted)
        while shared := self._shared.get(keys):
            is_usable = bool(wanted.qualifiers.checksums) or shared.began_at >= wanted.made_since
            await asyncio.wait([shared.task])
            if is_usable and not shared.task.exception():
                index, asset = shared.task.result()
                return index if shared.wanted.uris == wanted.uris else 0, asset
            # Other mirrors or credentials may do better, and another caller's are none of this one's business.
            if is_usable and shared.wanted._replace(made_since=0) == wanted._replace(made_since=0):
                return shared.task.result()
        self._shared[keys] = shared = _Shared(wanted, time.time(), detach(self._download_once(wanted, keys)))
        return await asyncio.shield(shared.task)

    async def _download_once(self, wanted: Wanted, keys: tuple[bytes, ...]) -> tuple[int, Asset]:
        try:
            return await self.earlier(wanted) or await self._download(wanted)
        finally:
            del self._shared[keys]

    async def _download(self, wanted: Wanted) -> tuple[int, Asset]:
        if self._open >= RUNNING_MAX + WAITING_MAX:
            raise Exhausted(f"{self._open:,} downloads are under way or waiting, which is the limit: try again")
        self._open += 1
        try:
            async with asyncio.timeout(SECONDS_MAX), self._slots:
                is_reusable, began_at = bool(wanted.reuse_keys()), time.time()
                index, (digest, matched) = await self._try_mirrors(wanted)
        except TimeoutError:
            raise TimedOut(f"the download took over {format_duration(SECONDS_MAX)}, which is the limit") from None
        finally:
            self._open -= 1
        asset = Asset(digest=digest.to_proto(), blobs=[digest.to_proto()], made_at=began_at)
        if is_reusable:
            keys = [wanted.checksum_key(one, canonical_id) for one in matched for canonical_id in (None, "")]
            await self._names.store(keys or [wanted.url_key(index)], asset)
        await self._names.is_partly_gone(asset, wanted.function)  # This keeps it until the caller has read it.
        return index, asset

    async def _try_mirrors(self, wanted: Wanted) -> "tuple[int, Downloaded]":
        failures: dict[int, MatchyardError] = {}
        remaining = wanted.urls
        for pause in PAUSES_SECONDS:
            await asyncio.sleep(pause if remaining else 0)
            for index, url in remaining:
                try:
                    self._origins.check_host(url.host, url.port)
                    assert self._downloader
                    headers, checksums = wanted.qualifiers.headers_for(index), wanted.qualifiers.checksums
                    done = await self._downloader.download(wanted.uris[index], headers, checksums, wanted.function)
                except MatchyardError as error:
                    failures[index] = error
                else:
                    log.info("downloaded %s, %s", url.shown, format_size(done.digest.size))
                    return index, done
            remaining = [(index, url) for index, url in remaining if isinstance(failures[index], Unavailable)]
        raise _summed_up([(url, failures[index]) for index, url in wanted.urls])


def _summed_up(failures: Sequence[tuple[Url, MatchyardError]]) -> MatchyardError:
    """That a mirror is forbidden or lacks the file says less than any other failure."""
    ordered = sorted(failures, key=lambda one: (isinstance(one[1], Denied), isinstance(one[1], NotFound)))
    message = "; ".join(f"cannot download {url.shown}: {error}" for url, error in ordered[:4])
    log.warning("%s", message)
    return error_for(ordered[0][1].code, message)
