"""Serves one build's page, in each of its views, and the build's console and files."""

import contextlib
import posixpath
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from ....common.budget import no_room
from ....common.errors import NotFound
from ....common.limits import KIB
from ....common.text import clip
from ....protos import builds_pb2, causes_pb2
from ....protos.builds_pb2 import Build, BuildName, Console
from ....storage.digests import Digest
from ..request_context import READ_BLOBS, RequestContext
from . import timeline
from .downloads import attachment, streamed
from .filters import choose
from .sample_commands import SampleCommands

ROWS_IN_SUMMARY, ROWS_PER_PAGE = 10, 100
CONSOLE_BYTES = 64 * KIB
_VIEWS = {name: name for name in ("summary", "tests", "targets", "outputs", "console", "timeline")}
_PLAIN_TEXT = "text/plain; charset=utf-8"
# A browser shows these, and saves any other file.
_TEXT_ENDINGS = ("stdout", "stderr", ".log", ".txt", ".xml", ".json", "MANIFEST")


async def show(context: RequestContext) -> Response:
    instance = context.request.query_params.get("instance")
    name = BuildName(id=context.request.path_params["id"].strip().removesuffix("/"), instance_name=instance)
    if not name.id:
        return context.redirect("/builds")
    if context.query("download"):
        return await streamed(_whole_console(context, name), _PLAIN_TEXT)
    try:
        build: Build = await context.ask("Builds.GetBuild", name)
    except NotFound:
        # Bazel prints the link before it has sent anything.
        return await context.render("builds/absent.html", 404, id=name.id, commands=SampleCommands(context))
    if context.query("file"):
        return await _file(context)
    view = choose(_VIEWS, context.query("view") or "summary", "a view of a build")
    values: dict[str, object] = dict.fromkeys(("tests", "targets", "outputs", "console", "causes", "timeline"))
    part: dict[str, Any] = {"build": name, "label": context.query("label").strip(), "page_token": context.query("page")}
    part["page_size"] = ROWS_IN_SUMMARY if view == "summary" else ROWS_PER_PAGE
    if view in ("summary", "tests") and build.tests:
        values["tests"] = await context.ask("Builds.ListTests", builds_pb2.ListTestsRequest(**part))
    if view in ("summary", "targets") and build.targets:
        values["targets"] = await context.ask("Builds.ListTargets", builds_pb2.ListTargetsRequest(**part))
    if view == "outputs":
        values["outputs"] = await context.ask("Builds.ListOutputs", builds_pb2.ListOutputsRequest(**part))
    if view in ("summary", "console") and build.has_events:
        values["console"] = await _console(context, name)
    if view == "summary" and build.jobs:
        values["causes"] = await context.ask("Causes.ExplainBuild", causes_pb2.ExplainBuildRequest(id=build.id))
    if build.jobs and (view == "timeline" or (view == "summary" and not build.has_events)):
        with contextlib.suppress(NotFound):
            values |= await timeline.of_group(context, build.id)
    return await context.render("builds/build.html", 200, build=build, view=view, **values)


async def _console(context: RequestContext, name: BuildName) -> Console:
    """A refresh names the offset that the page has reached, and gets only what follows."""
    request = builds_pb2.GetConsoleRequest(build=name, offset=context.number("after"), max_bytes=CONSOLE_BYTES)
    console: Console = await context.ask("Builds.GetConsole", request)
    if console.size - console.offset > CONSOLE_BYTES:
        request.offset = -CONSOLE_BYTES
        console = await context.ask("Builds.GetConsole", request)
        cut, _, whole_lines = console.text.partition("\n")
        if whole_lines:
            console.text, console.offset = whole_lines, console.offset + len(cut.encode()) + 1
    return console


async def _whole_console(context: RequestContext, name: BuildName) -> AsyncGenerator[bytes]:
    request = builds_pb2.GetConsoleRequest(build=name, max_bytes=4 * CONSOLE_BYTES)
    while True:
        console: Console = await context.ask("Builds.GetConsole", request)
        yield (console.text + console.unsettled).encode()
        if console.next_offset == console.size or not console.text:
            return
        request.offset = console.next_offset


async def _file(context: RequestContext) -> Response:
    """Like ByteStream, this gives any blob to a caller who knows its digest and may use the instance."""
    context.check(READ_BLOBS)
    context.call.check_instance(context.query("in"))
    digest, name = Digest.parse(context.query("file")), posixpath.basename(context.query("name")) or "file"
    storage = context.site.resources.storage
    if await storage.missing([digest]):
        raise NotFound(f"'{clip(name)}' is not in the store: it has been evicted, or was never uploaded")
    pieces = storage.stream(digest, has_room=no_room)
    return await (
        streamed(pieces, _PLAIN_TEXT) if name.endswith(_TEXT_ENDINGS) else attachment(pieces, name, digest.size)
    )
