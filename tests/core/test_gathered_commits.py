"""A busy journal may pause between its commits, so that more changes share each one."""

import pytest

from matchyard.scheduler.database.journal import Commit, Journal
from matchyard.storage.server import CachedResults
from tests.core.simulated_server import Tables, VirtualLoop


@pytest.mark.parametrize(("gather_seconds", "callers", "pauses"), [(0.006, 3, True), (0.006, 2, False), (0, 3, False)])
def test_only_a_commit_that_many_callers_shared_is_followed_by_the_pause(gather_seconds, callers, pauses):
    loop = VirtualLoop()
    tables = Tables(loop)
    journal = Journal(tables, CachedResults(None), lambda: Commit([b""]), gather_seconds)

    async def change():
        journal.note_changes()
        await journal.committed()

    def commit():
        loop.run_forever()
        tables.commit()
        loop.run_forever()

    running = loop.create_task(journal.run())
    first = [loop.create_task(change()) for _ in range(callers)]
    commit()
    assert all(each.done() for each in first)
    later = loop.create_task(change())
    commit()
    assert later.done() != pauses
    loop.now += gather_seconds
    commit()
    assert later.done() and not later.exception()
    running.cancel()
    loop.run_forever()
    loop.close()
