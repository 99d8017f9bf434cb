"""The action cache maps an action to its result. A result is a hit only while all of its blobs are present."""

from hashlib import sha256

from ...protos import remote_execution_pb2 as re_pb
from ...protos.cache_pb2 import CacheEntrySource
from ..digests import Digest, MissingBlobs
from .cached_results import CachedResults, ResultTable
from .storage import Storage


def cache_key(instance: str, action: Digest) -> bytes:
    """Returns the key of an action's entry. This is part of the stored format."""
    return sha256(f"{action} {instance}".encode()).digest()


class ActionCache:
    def __init__(self, table: ResultTable, storage: Storage) -> None:
        self.results = CachedResults(table)
        self.hits = self.misses = 0
        self._storage = storage

    async def get(self, instance: str, action: Digest) -> re_pb.ActionResult | None:
        stored = await self.results.get(cache_key(instance, action))
        if stored is not None:
            result = re_pb.ActionResult.FromString(stored)
            if not await self._storage.missing_outputs(result, action.function):
                self.hits += 1
                return result
        self.misses += 1
        return None

    async def put(self, instance: str, action: Digest, result: re_pb.ActionResult, writer: str = "") -> None:
        if missing := await self._storage.missing_outputs(result, action.function):
            raise MissingBlobs(missing)
        source = CacheEntrySource(instance_name=instance, action=str(action), writer=writer)
        await self.results.put(cache_key(instance, action), result.SerializeToString(), source.SerializeToString())
