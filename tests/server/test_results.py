"""The action cache's table, and the sieve in front of it."""

from matchyard.scheduler.store.entries import cache_key
from matchyard.scheduler.store.opening import open_database
from matchyard.scheduler.store.results import KEYS_SIFTED_PER_STEP, Results, store_results


async def test_the_sieve_answers_misses_alone_and_hides_no_hit(tmp_path):
    stored = [cache_key(str(number)) for number in range(KEYS_SIFTED_PER_STEP + 10)]
    put, journalled, absent = map(cache_key, ("put", "journalled", "absent"))
    async with open_database(tmp_path) as database:
        await database.write(lambda session: store_results(session, [(key, 4e9, key) for key in stored]))
        results = Results(database)
        assert await results.get(stored[0]) == stored[0]
        await results.sift()
        await results.put(put, put)
        results.note_journalled({journalled: journalled})
        for key in (*stored, put, journalled):
            assert await results.get(key) == key
    # The database is closed, so this could not be answered by a query.
    assert await results.get(absent) is None
