"""The action cache's table, and the Bloom filter in front of it."""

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
