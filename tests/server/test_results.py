"""The action cache's table, and the Bloom filter in front of it."""

import asyncio
from hashlib import sha256

from matchyard.scheduler.database.action_results import KEYS_PER_PAGE, ActionResults, store_late_results, store_results
from matchyard.scheduler.database.opening import open_database
from matchyard.storage.server import CachedResults


def cache_key(text):
    return sha256(text.encode()).digest()


async def test_the_filter_answers_misses_alone_and_hides_no_hit(tmp_path):
    stored = [cache_key(str(number)) for number in range(KEYS_PER_PAGE + 10)]
    put, journalled, absent = map(cache_key, ("put", "journalled", "absent"))
    async with open_database(tmp_path) as database:
        await database.write(lambda session: store_results(session, [(key, 4e9, key) for key in stored]))
        results = CachedResults(ActionResults(database))
        assert await results.get(stored[0]) == stored[0]
        await results.load_keys()
        await results.put(put, put)
        results.note_journalled({journalled: journalled})
        for key in (*stored, put, journalled):
            assert await results.get(key) == key
    # The database is closed, so this could not be answered by a query.
    assert await results.get(absent) is None


async def test_an_entry_that_a_wrong_clock_dated_ahead_is_replaced(tmp_path):
    async with open_database(tmp_path) as database:
        await database.write(lambda session: store_results(session, [(b"key", 4e9, b"old")]))
        await database.write(lambda session: store_late_results(session, [(b"key", 2e9, b"new")]))
        assert await ActionResults(database).look_up([b"key"]) == {b"key": b"new"}


async def test_hits_come_from_memory_only_while_the_table_says_the_same(tmp_path):
    key = cache_key("key")
    async with open_database(tmp_path) as database:
        results, replica = CachedResults(ActionResults(database)), CachedResults(ActionResults(database))
        await results.load_keys()
        await results.put(key, b"first")
        assert await results.get(key) == await replica.get(key) == b"first"

        results.note_journalled({key: b"second"})
        assert await results.get(key) == b"second"
        await database.write(lambda session: store_late_results(session, [(key, 4e9, b"second")]))
        await results.put(key, b"third")
        results.note_folded()
        assert await results.get(key) == await replica.get(key) == b"third"

        await database.write(lambda session: session.execute("DELETE FROM action_cache"))
        results.note_deleted()
        assert await results.get(key) is None
        await results.put(key, b"last")
    # The database is closed, so this could not be answered by a query.
    assert await results.get(key) == b"last"


async def test_a_query_that_a_fold_overtakes_leaves_no_old_result_in_memory(tmp_path):
    key, has_read, may_return = cache_key("key"), asyncio.Event(), asyncio.Event()

    class SlowTable(ActionResults):
        async def look_up(self, keys):
            found = await super().look_up(keys)
            has_read.set()
            await may_return.wait()
            return found

    async with open_database(tmp_path) as database:
        await database.write(lambda session: store_results(session, [(key, 1, b"old")]))
        results = CachedResults(SlowTable(database))
        await results.load_keys()
        # The second lookup waits behind the first, so its query starts after the new result is journalled.
        first = asyncio.ensure_future(results.get(key))
        await has_read.wait()
        second = asyncio.ensure_future(results.get(key))
        await asyncio.sleep(0)
        results.note_journalled({key: b"new"})
        has_read.clear()
        may_return.set()
        may_return.clear()
        await has_read.wait()
        await database.write(lambda session: store_late_results(session, [(key, 2, b"new")]))
        results.note_folded()
        may_return.set()
        await asyncio.gather(first, second)
        assert await results.get(key) == b"new"
