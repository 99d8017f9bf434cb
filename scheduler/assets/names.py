"""Remembers what each name stands for. A name answers only while all that it refers to is in the store."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import Sequence
from functools import partial
from hashlib import sha256

from ...common.errors import Exhausted, Unavailable
from ...common.limits import MIB
from ...protos import remote_execution_pb2 as re_pb
from ...protos.records_pb2 import Asset
from ...storage.digests import Function
from ...storage.server import Storage
from ..database import assets
from ..database.connections import Database

UNUSED_SECONDS_MAX = 90 * 86400.0
BYTES_MAX = 512 * MIB
USE_NOTED_EVERY_SECONDS = 3600.0
TRIM_EVERY_SECONDS = 600.0


def key_of(kind: str, instance: str, function: Function, *name: object) -> bytes:
    """This is part of the stored format. Each kind of name is apart from the others, so a push replaces no download."""
    return sha256(json.dumps([kind, instance, function, *name]).encode()).digest()


class Names:
    def __init__(self, database: Database, storage: Storage) -> None:
        self._database, self._storage = database, storage

    async def store(self, keys: Sequence[bytes], asset: Asset) -> None:
        await self._database.write(partial(assets.store, keys=keys, record=asset.SerializeToString(), now=time.time()))

    async def find(self, keys: Sequence[bytes], function: Function, made_since: float = 0) -> tuple[int, Asset] | None:
        """The first key that answers, by its index. This counts as a use of all that it refers to."""
        found = await self._database.read(partial(assets.look_up, keys=keys)) if keys else {}
        for index, key in enumerate(keys):
            if key not in found:
                continue
            used_at, asset, now = found[key][0], Asset.FromString(found[key][1]), time.time()
            if asset.made_at < made_since or 0 < asset.expires_at <= now or await self.is_partly_gone(asset, function):
                continue
            if used_at < now - USE_NOTED_EVERY_SECONDS:
                with contextlib.suppress(Exhausted, Unavailable):
                    await self._database.write(partial(assets.note_use, key=key, now=now))
            return index, asset
        return None

    async def find_by_hash(self, hash_: str, function: Function) -> Asset | None:
        """Any blob of the store, however it came there."""
        if digest := await self._storage.find_by_hash(hash_, function):
            asset = Asset(digest=digest.to_proto(), blobs=[digest.to_proto()])
            return None if await self.is_partly_gone(asset, function) else asset
        return None

    async def is_partly_gone(self, asset: Asset, function: Function) -> bool:
        as_outputs = re_pb.ActionResult(
            output_files=[re_pb.OutputFile(digest=digest) for digest in asset.blobs],
            output_directories=[re_pb.OutputDirectory(root_directory_digest=digest) for digest in asset.directories],
        )
        return bool(await self._storage.missing_outputs(as_outputs, function))

    async def trim(self, now: float, bytes_max: int = BYTES_MAX) -> None:
        await self._delete(now - UNUSED_SECONDS_MAX, math.inf)
        await self._delete(math.inf, await self._database.read(assets.total_size) - bytes_max)

    async def _delete(self, used_before: float, size_wanted: float) -> None:
        step = partial(assets.delete_oldest, used_before=used_before)
        while size_wanted > 0 and (deleted := await self._database.write(partial(step, size_wanted=size_wanted))):
            size_wanted -= deleted

    async def keep_trimming(self) -> None:
        while True:
            await asyncio.sleep(TRIM_EVERY_SECONDS)
            with contextlib.suppress(Exhausted, Unavailable):
                await self.trim(time.time())
