"""Serves the pages for browsing and downloading a job's inputs and outputs."""

import codecs
import posixpath

from starlette.responses import Response

from ....common.budget import no_room
from ....common.errors import NotFound
from ....common.limits import KIB
from ....storage.digests import Digest, MissingBlobs
from ..request_context import RequestContext
from .downloads import attachment
from .file_trees import FileFinder

ENTRIES_PER_PAGE = 200
PREVIEW_BYTES = 256 * KIB


async def browse(context: RequestContext, side: str) -> Response:
    job, path, storage = await context.job(), context.query("path").strip("/"), context.site.resources.storage
    finder, start = FileFinder(storage, job), context.number("from")
    shown: dict[str, object] = {"job": job, "side": side, "path": path}
    try:
        found = await finder.find(side, path)
        if isinstance(found, list):
            end = start + ENTRIES_PER_PAGE
            return await context.render(
                "folder.html", 200, **shown, entries=found[start:end], total=len(found), end=end
            )
        if found.kind == "link":
            return await context.render("file.html", 200, **shown, file=found)
        digest = finder.digest(found.digest)
        if await storage.missing([digest]):
            raise MissingBlobs([digest])
        if context.query("download"):
            return await attachment(storage.stream(digest, has_room=no_room), posixpath.basename(path), digest.size)
        text = await _preview(context, digest)
    except MissingBlobs:
        raise NotFound(f"this part of job {job.id}'s {side} is no longer in the store") from None
    return await context.render("file.html", 200, **shown, file=found, digest=digest, text=text, limit=PREVIEW_BYTES)


async def _preview(context: RequestContext, digest: Digest) -> str | None:
    """Returns the start of a file as text, or None if the file is not text."""
    data = b"".join([piece async for piece in context.site.resources.storage.stream(digest, 0, PREVIEW_BYTES)])
    try:
        return None if b"\0" in data else codecs.getincrementaldecoder("utf-8")().decode(data, len(data) == digest.size)
    except UnicodeDecodeError:
        return None
