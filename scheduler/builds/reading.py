"""Answers questions about one build."""

import asyncio
import codecs
from collections.abc import Sequence
from functools import partial

from ...common.errors import NotFound
from ...common.limits import MIB
from ...common.text import clip
from ...protos import build_event_stream_pb2 as bep
from ...protos import builds_pb2
from ...protos.build_records_pb2 import BuildRecord, TargetRecord
from ...protos.builds_pb2 import Build, BuildName
from ...storage.server import Storage
from ..database.builds import rows, search
from ..database.builds.rows import BuildRow, Kind
from ..database.connections import Database
from ..identity import Requester
from . import failures, summaries
from .files import build_file
from .job_tables import JobTables, chosen_instances
from .paging import page_size, read_token, token_of, whole
from .tool_text import plain_label

CONSOLE_BYTES_MAX = MIB
SETS_PER_QUERY = 20
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def _instances(name: BuildName, requester: Requester) -> list[str]:
    return chosen_instances(requester, [name.instance_name] if name.HasField("instance_name") else [])


def _unknown(name: BuildName) -> NotFound:
    return NotFound(f"there is no build '{clip(name.id)}': see `matchyard build list`")


class BuildReader:
    def __init__(self, database: Database, jobs: JobTables, storage: Storage) -> None:
        self._database, self._jobs, self._storage = database, jobs, storage

    async def _row(self, name: BuildName, requester: Requester) -> BuildRow | None:
        return await self._database.read(partial(search.named, build_id=name.id, instances=_instances(name, requester)))

    async def _row_if_any(self, name: BuildName, requester: Requester) -> BuildRow | None:
        """A build that has only jobs has no row."""
        if (row := await self._row(name, requester)) is None:
            await self._jobs.catch_up()
            if not await self._jobs.first_of_group(name.id, _instances(name, requester), 1):
                raise _unknown(name)
        return row

    async def _items(self, row: BuildRow, kind: Kind, names: Sequence[bytes]) -> dict[bytes, bytes]:
        return await self._database.read(partial(rows.get_items, key=row.key, kind=kind, names=names))

    async def build(self, name: BuildName, requester: Requester) -> Build:
        await self._jobs.catch_up()
        row = await self._row(name, requester)
        # Bazel names one instance for its events and another for its actions.
        instances = chosen_instances(requester, []) if row else _instances(name, requester)
        [group] = await self._jobs.groups([(name.id, instances)])
        if row:
            build = summaries.from_row(row)
            build.details.MergeFromString((await self._items(row, Kind.DETAILS, [b""])).get(b"", b""))
            build.jobs.update(group.jobs if group else {})
        elif group and (last := await self._jobs.get([group.last_job_id], requester)):
            build = summaries.from_jobs(group, last[0].origin.instance_name)
        else:
            raise _unknown(name)
        if "FAILED" in build.jobs:
            await failures.add_jobs(build, self._jobs, instances, requester)
        for first in build.details.failures[:1]:
            first.output = await failures.read_output(first.files, self._storage, requester)
            if row and not first.output:
                console = await self._console(row, -failures.OUTPUT_BYTES, failures.OUTPUT_BYTES)
                first.output = failures.last_lines((console.text + console.unsettled).encode())
        return build

    async def _page(
        self, kind: Kind, request: builds_pb2.ListTargetsRequest | builds_pb2.ListTestsRequest, requester: Requester
    ) -> tuple[list[tuple[str, bytes]], str]:
        """The label and record of each item, and the next page's token."""
        after = read_token(request.page_token, whole, str.encode) if request.page_token else (0, b"")
        if (row := await self._row_if_any(request.build, requester)) is None:
            return [], ""
        statuses, part, size = sorted(set(request.statuses))[:20], request.label.encode(), page_size(request.page_size)
        items, has_more = await self._database.read(
            lambda session: rows.items_by_status(session, row.key, kind, statuses, part, (after[0], after[1]), size)
        )
        token = token_of(items[-1][0], items[-1][1].decode()) if has_more else ""
        return [(name.decode(), record) for _, name, record in items], token

    async def targets(self, request: builds_pb2.ListTargetsRequest, requester: Requester) -> builds_pb2.TargetList:
        items, token = await self._page(Kind.TARGET, request, requester)
        reply = builds_pb2.TargetList(next_page_token=token)
        for label, record in items:
            for variant in TargetRecord.FromString(record).variants:
                variant.target.label = label
                reply.targets.append(variant.target)
        return reply

    async def tests(self, request: builds_pb2.ListTestsRequest, requester: Requester) -> builds_pb2.TestList:
        items, token = await self._page(Kind.TEST, request, requester)
        reply = builds_pb2.TestList(next_page_token=token)
        for label, record in items:
            for test in builds_pb2.TestList.FromString(record).tests:
                test.label = label
                reply.tests.append(test)
        return reply

    async def outputs(self, request: builds_pb2.ListOutputsRequest, requester: Requester) -> builds_pb2.OutputList:
        """Sets of files nest, and several may share one."""
        [skipped] = read_token(request.page_token, whole) if request.page_token else [0]
        row, name = await self._row_if_any(request.build, requester), plain_label(request.label).encode()
        if row is None or not (record := (await self._items(row, Kind.TARGET, [name])).get(name)):
            raise NotFound(f"the build has no target '{clip(request.label)}'")
        variants = TargetRecord.FromString(record).variants
        waiting = list(dict.fromkeys(one for variant in variants for one in variant.file_sets))
        reply, size, seen, position = builds_pb2.OutputList(), page_size(request.page_size), set(waiting), 0
        while names := [one.encode() for one in waiting[:SETS_PER_QUERY]]:
            del waiting[:SETS_PER_QUERY]
            found = await self._items(row, Kind.FILE_SET, names)
            for files in (bep.NamedSetOfFiles.FromString(found.get(one, b"")) for one in names):
                for file in files.files[max(skipped - position, 0) :]:
                    if len(reply.files) == size:
                        reply.next_page_token = token_of(skipped + size)
                        return reply
                    reply.files.append(build_file(file))
                position += len(files.files)
                waiting += (children := [one.id for one in files.file_sets if one.id not in seen])
                seen.update(children)
                await asyncio.sleep(0)
        return reply

    async def console(self, request: builds_pb2.GetConsoleRequest, requester: Requester) -> builds_pb2.Console:
        if (row := await self._row_if_any(request.build, requester)) is None:
            return builds_pb2.Console(has_ended=True)
        bytes_max = min(max(request.max_bytes, 4) if request.max_bytes else CONSOLE_BYTES_MAX, CONSOLE_BYTES_MAX)
        await requester.reserve(bytes_max)
        return await self._console(row, request.offset, bytes_max)

    async def _console(self, row: BuildRow, offset: int, bytes_max: int) -> builds_pb2.Console:
        # A commit between the two reads would leave lines out, or give them twice.
        tail = await self._items(row, Kind.CONSOLE_TAIL, [b""])
        while (
            again := await self._database.read(partial(rows.get, key=row.key))
        ) and again.last_number != row.last_number:
            row, tail = again, await self._items(again, Kind.CONSOLE_TAIL, [b""])
        record, last_lines = BuildRecord.FromString(row.record), tail.get(b"", b"").rstrip(b"\r")
        settled = record.console_size
        size = settled + len(last_lines) if record.has_ended else settled
        start = max(size + offset, 0) if offset < 0 else min(offset, size)
        end = min(start + bytes_max, size)
        data = await self._database.read(partial(rows.read_console, key=row.key, start=start, end=min(end, settled)))
        data += last_lines[max(start - settled, 0) : max(end - settled, 0)]
        whole_start = data.lstrip(_CONTINUATION_BYTES)
        text, used = codecs.utf_8_decode(whole_start, "replace", False)
        start += len(data) - len(whole_start)
        return builds_pb2.Console(
            text=text,
            offset=start,
            next_offset=start + used,
            size=size,
            unsettled=last_lines.decode() if end == size and not record.has_ended else "",
            has_ended=record.has_ended or summaries.from_row(row).status == Build.DISCONNECTED,
        )
