"""The action cache: a result counts only while all of its blobs are there."""

from ...protos import remote_execution_pb2 as re_pb
from ...storage.digests import Digest, MissingBlobs
from ..content import Content
from ..store.database import Database
from ..store.entries import cache_key
from ..store.records import action_key
from ..store.results import Results
from .tally import Tally


class ActionCache:
    def __init__(self, database: Database, content: Content, tally: Tally) -> None:
        self.results = Results(database)
        self._content = content
        self._tally = tally

    async def get(self, instance: str, action: Digest) -> re_pb.ActionResult | None:
        stored = await self.results.get(cache_key(action_key(instance, action)))
        if stored is not None:
            result = re_pb.ActionResult.FromString(stored)
            if not await self._content.missing_outputs(result, action.function):
                self._tally.cache_hits += 1
                return result
        self._tally.cache_misses += 1
        return None

    async def put(self, instance: str, action: Digest, result: re_pb.ActionResult) -> None:
        if missing := await self._content.missing_outputs(result, action.function):
            raise MissingBlobs(missing)
        await self.results.put(cache_key(action_key(instance, action)), result.SerializeToString())
