"""Copies an installation's blobs from one store to another, such as from its disk to S3."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from ...common.errors import BadRequest
from ...common.limits import MIB
from ..batches import batches_by_size
from ..digests import Digest, MissingBlobs
from .catalog.interface import now
from .storage import Storage

_BATCH_BYTES = 8 * MIB


@dataclass(slots=True)
class Copied:
    """Says how many blobs met each fate."""

    copied: int = 0
    already_there: int = 0
    damaged: int = 0


async def copy_blobs(
    source: Storage, target: Storage, progress: Callable[[int, int], object] = lambda done, total: None
) -> Copied:
    """Verifies and copies what `target` lacks, least recently used first. After an interruption, run it again.

    Nothing else may be using `source`. `progress` is called with the number of blobs done and the total.
    """
    counts, total, started = Copied(), source.usage().blobs, now()
    async for page in source.blobs_by_use():
        # Reading a blob moves it to the end of the order, where it comes up again.
        first_seen = {entry.digest for entry in page if entry.used < started}
        for batch in batches_by_size((entry.digest for entry in page), _BATCH_BYTES):
            absent = await target.missing(batch)
            intact = await _copy(source, target, absent) if absent else 0
            counts.copied += intact
            counts.damaged += len(absent) - intact
            counts.already_there += len(first_seen.intersection(batch).difference(absent))
            progress(min(total, counts.copied + counts.damaged + counts.already_there), total)
    return counts


async def _copy(source: Storage, target: Storage, digests: list[Digest]) -> int:
    if digests[0].size > _BATCH_BYTES:
        return await _copy_large(source, target, digests[0])
    blobs = await source.read_many(digests)
    intact = await asyncio.to_thread(lambda: {d: data for d, data in blobs.items() if Digest.of(data, d.function) == d})
    await target.write_verified(intact)
    await source.check(blobs.keys() - intact.keys())
    return len(intact)


async def _copy_large(source: Storage, target: Storage, digest: Digest) -> int:
    blob = target.new_incoming(digest)
    try:
        async with contextlib.aclosing(source.stream(digest)) as chunks:
            async for chunk in chunks:
                await asyncio.to_thread(blob.write, chunk)
        blob.verify()
        await target.write_incoming(blob)
    except (MissingBlobs, BadRequest):
        await source.check([digest])
        return 0
    finally:
        await asyncio.to_thread(blob.discard)
    return 1
