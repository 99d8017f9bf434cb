"""Past a count, uploads and waiting requests are refused, since each holds a receive window."""

import asyncio

import pytest

from matchyard.common import budget
from matchyard.common.errors import Unavailable
from matchyard.storage.digests import Digest
from tests.storage.wiring import KIB, eventually, messages, noise, refused, serve, upload_name


async def test_a_connection_has_a_quarter_of_the_open_uploads(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "UPLOADS_MAX", 8)
    async with serve(tmp_path) as cas:

        async def start(seed):
            data = noise(600 * KIB, seed)
            first, *rest = messages(name := upload_name(Digest.of(data)), data)
            await (call := cas.Write()).write(first)
            return call, name, rest

        async def has_begun(name):
            return (await cas.status(name))[0]

        uploads = [await start(seed) for seed in range(2)]
        for _, name, _ in uploads:
            await eventually(lambda name=name: has_begun(name))
        with refused("UNAVAILABLE", "too many uploads"):
            await (await start(2))[0]
        await cas.put(noise(600 * KIB, "on another connection"))
        for call, _, rest in uploads:
            for request in rest:
                await call.write(request)
            assert (await call).committed_size == 600 * KIB
        call, name, _ = await start(2)
        await eventually(lambda: has_begun(name))
        call.cancel()


async def test_only_so_many_requests_wait_on_one_connection():
    pool, holder = budget.Pool(10, waiting_max=2), budget.Holder("ann", "one")
    await (first := budget.Room(pool, holder)).wait(10)
    waiting = [asyncio.create_task(budget.Room(pool, holder).wait(1)) for _ in range(2)]
    await eventually(lambda: pool.waiting == 2)
    with pytest.raises(Unavailable, match="2 large requests are waiting"):
        await budget.Room(pool, holder).wait(1)
    first.set(0)
    await asyncio.gather(*waiting)
