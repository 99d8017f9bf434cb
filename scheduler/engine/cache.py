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
        self.newest: dict[bytes, bytes] = {}  # The journal's entries that the table does not have yet.
        self._results = Results(database)
        self._content = content
        self._tally = tally

    async def get(self, instance: str, action: Digest) -> re_pb.ActionResult | None:
        key = cache_key(action_key(instance, action))
        stored = self.newest.get(key)
        if stored is None:
            stored = await self._results.get(key)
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
        key = cache_key(action_key(instance, action))
        await self._results.put(key, result.SerializeToString())
        self.newest.pop(key, None)
