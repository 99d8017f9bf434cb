"""Moving an installation's blobs from one store to another."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from ...common.errors import BadRequest
from ...common.limits import MIB
from ..digests import Digest, MissingBlobs
from ..spool import Spool
from ..store import batches, now
from .storage import Storage

_BATCH_BYTES = 8 * MIB


@dataclass(slots=True)
class Copied:
    """Counts of blobs."""

    copied: int = 0
    already_there: int = 0
    damaged: int = 0


async def copy_blobs(
    source: Storage, target: Storage, progress: Callable[[int, int], object] = lambda done, total: None
) -> Copied:
    """Copies what `target` lacks, verified, least recently used first. After an interruption, run it again.

    Nothing else may be using `source`. `progress` gets the number of blobs done, and of all.
    """
    counts, total, started = Copied(), source.usage().blobs, now()
    last = None
    while page := await source.store.oldest(last):
        last = page[-1]
        # Reading a blob moves it to the end of the order, where it comes up again.
        first_seen = {entry.digest for entry in page if entry.used < started}
        for batch in batches((entry.digest for entry in page), _BATCH_BYTES):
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
    spool = Spool(digest, target.store.incoming)
    try:
        async with contextlib.aclosing(source.stream(digest)) as chunks:
            async for chunk in chunks:
                await asyncio.to_thread(spool.write, chunk)
        spool.verify()
        await target.commit(spool)
    except (MissingBlobs, BadRequest):
        await source.check([digest])
        return 0
    finally:
        await asyncio.to_thread(spool.discard)
    return 1
