"""The Cache service, with which people look into the action cache and remove what is wrong."""

import math

from ....common.errors import BadRequest, Denied
from ....protos import cache_pb2
from ....storage.digests import Digest, digest_function
from ...engine import Engine
from ...transport.call import Call

VALUES_PER_FILTER_MAX = 1000


class CacheService:
    DESCRIPTOR = cache_pb2.DESCRIPTOR.services_by_name["Cache"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetEntry(self, request: cache_pb2.CacheEntryName, call: Call) -> cache_pb2.CacheEntry:
        return await self._engine.cache_entries.get(request.instance_name, _action(request, call))

    async def RemoveEntry(self, request: cache_pb2.CacheEntryName, call: Call) -> cache_pb2.RemoveEntryResponse:
        removed = await self._engine.cache_entries.remove(request.instance_name, _action(request, call))
        return cache_pb2.RemoveEntryResponse(removed=removed)

    async def PurgeEntries(self, request: cache_pb2.PurgeEntriesRequest, call: Call) -> cache_pb2.PurgeEntriesResponse:
        lists = request.instance_names, request.bots, request.writers
        if not (any(lists) or request.since or request.until or request.all):
            raise BadRequest("say which entries to purge: by instance, bot, writer or time, or all of them")
        if max(map(len, lists)) > VALUES_PER_FILTER_MAX:
            raise BadRequest(f"a purge may name at most {VALUES_PER_FILTER_MAX:,} instances, bots or writers")
        if "" in request.bots:  # From a shell variable that is not set, it would take all that clients have uploaded.
            raise BadRequest("a bot's id cannot be empty: name the bot, or purge by writer")
        if not 0 <= request.since <= (request.until or math.inf):
            raise BadRequest("the period ends before it begins: 'until' has to be later than 'since'")
        for instance in request.instance_names:
            call.check_instance(instance)
        if call.instances is not None:
            if request.include_unknown:
                raise Denied("entries of unknown origin may be any instance's, so they take an operator of all")
            request.instance_names[:] = request.instance_names or call.instances
        reply = await self._engine.cache_entries.purge(request)
        if call.instances is not None:
            reply.unknown = 0
        return reply


def _action(request: cache_pb2.CacheEntryName, call: Call) -> Digest:
    call.check_instance(request.instance_name)
    return Digest.from_proto(request.action_digest, digest_function(request.digest_function))
