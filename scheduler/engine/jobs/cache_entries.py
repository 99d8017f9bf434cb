"""Shows and removes entries of the action cache.

The server that schedules does this, because its journal has the newest entries. No other replica keeps copies of any.
"""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from ....common.errors import BadRequest, NotFound
from ....common.text import clip
from ....protos import cache_pb2
from ....storage.digests import Digest
from ....storage.server import cache_key
from ...database import cache_entries
from ..state.state import EngineState

PURGE_SECONDS_PER_CALL = 1.0
EXAMPLES_MAX = 10


class CacheEntries:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def get(self, instance: str, action: Digest) -> cache_pb2.CacheEntry:
        entry = await self._state.query(partial(cache_entries.get, key=cache_key(instance, action)))
        if entry is None:
            where = f"the instance '{clip(instance)}'" if instance else "the default instance"
            raise NotFound(f"the action {action} has no cached result in {where}")
        entry.source.instance_name, entry.source.action = instance, str(action)
        entry.missing_blobs = len(await self._state.storage.missing_outputs(entry.result, action.function))
        return entry

    async def remove(self, instance: str, action: Digest) -> bool:
        await self._state.catch_up()
        return bool(await self._delete([cache_key(instance, action)]))

    async def purge(self, request: cache_pb2.PurgeEntriesRequest) -> cache_pb2.PurgeEntriesResponse:
        try:
            after: bytes | None = bytes.fromhex(request.page_token[:200])
        except ValueError:
            raise BadRequest(f"'{clip(request.page_token)}' is not a page token: pass the last reply's") from None
        await self._state.catch_up()
        reply, stop_at = cache_pb2.PurgeEntriesResponse(), time.monotonic() + PURGE_SECONDS_PER_CALL
        while after is not None and time.monotonic() < stop_at:
            step = await self._state.database.read(partial(cache_entries.choose, wanted=request, after=after))
            if step.chosen and not request.dry_run:
                await self._delete(list(step.chosen))
            reply.examples.extend(list(step.chosen.values())[: EXAMPLES_MAX - len(reply.examples)])
            reply.entries, reply.unknown, after = (
                reply.entries + len(step.chosen),
                reply.unknown + step.unknown,
                step.last_key,
            )
        reply.next_page_token = after.hex() if after else ""
        return reply

    async def _delete(self, keys: Sequence[bytes]) -> int:
        deleting = self._state.database.write(partial(cache_entries.delete, keys=keys))
        # The rows go even if the caller hangs up, and so must the copies in memory.
        deleting.add_done_callback(lambda _: self._state.resources.cache.results.note_deleted())
        return await asyncio.shield(deleting)
