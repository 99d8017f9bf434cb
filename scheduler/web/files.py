"""The pages of a job's inputs and outputs."""

import codecs
import posixpath

from starlette.responses import Response

from ...common.errors import NotFound
from ...common.limits import KIB
from ...storage.digests import Digest, MissingBlobs
from .downloads import attachment
from .trees import Walk
from .visit import Visit

ENTRIES_PER_PAGE = 200
PREVIEW_BYTES = 256 * KIB


async def browse(visit: Visit, side: str) -> Response:
    job, path, content = await visit.job(), visit.query("path").strip("/"), visit.site.resources.storage
    walk, start = Walk(content, job), visit.number("from")
    shown: dict[str, object] = {"job": job, "side": side, "path": path}
    try:
        found = await walk.find(side, path)
        if isinstance(found, list):
            end = start + ENTRIES_PER_PAGE
            return await visit.page("folder.html", 200, **shown, entries=found[start:end], total=len(found), end=end)
        if found.kind == "link":
            return await visit.page("file.html", 200, **shown, file=found)
        digest = walk.digest(found.digest)
        if await content.missing([digest]):
            raise MissingBlobs([digest])
        if visit.query("download"):
            return await attachment(content.stream(digest), posixpath.basename(path), digest.size)
        text = await _preview(visit, digest)
    except MissingBlobs:
        raise NotFound(f"this part of job {job.id}'s {side} is no longer in the store") from None
    return await visit.page("file.html", 200, **shown, file=found, digest=digest, text=text, limit=PREVIEW_BYTES)


async def _preview(visit: Visit, digest: Digest) -> str | None:
    """None if the file is not text."""
    data = b"".join([piece async for piece in visit.site.resources.storage.stream(digest, 0, PREVIEW_BYTES)])
    try:
        return None if b"\0" in data else codecs.getincrementaldecoder("utf-8")().decode(data, len(data) == digest.size)
    except UnicodeDecodeError:
        return None
