"""A page of `job list` costs the same however many jobs are stored. The cost is counted in SQLite's steps."""

import contextlib
import sqlite3
from types import SimpleNamespace

import pytest

from matchyard.protos import jobs_pb2
from matchyard.scheduler.database import history, schema
from matchyard.scheduler.database.job_index import label
from matchyard.scheduler.database.sqlite import _TYPES

pytestmark = pytest.mark.xdist_group(__name__)
PAGE = 50


@contextlib.contextmanager
def stored(number):
    """Every job is ada's. Only the oldest have failed and have the tag, so a scan would find them last."""
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        session = SimpleNamespace(execute=lambda *query: database.execute(*query).fetchall(), database=database)
        schema.upgrade(session, 0, _TYPES)
        database.execute(
            f"WITH RECURSIVE ids(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < {number}) "
            f"INSERT INTO jobs SELECT id, CASE WHEN id <= {PAGE} THEN {jobs_pb2.FAILED} ELSE {jobs_pb2.COMPLETED} END, "
            "id, id, x'', x'', NULL, NULL FROM ids"
        )
        for one, last in ((label("user", "ada"), number), (label("tag", "rare"), PAGE)):
            database.execute("INSERT INTO job_labels SELECT ?, id FROM jobs WHERE id <= ?", [one, last])
        yield session


@pytest.fixture(scope="module")
def stores():
    with stored(10_000) as small, stored(200_000) as large:
        yield small, large


def steps(session, chosen):
    counted = []
    session.database.set_progress_handler(lambda: counted.append(1), 10)
    assert len(history.find_ids(session, jobs_pb2.JobFilter(**chosen), history.ID_MAX, PAGE)) == PAGE
    return len(counted)


@pytest.mark.parametrize(
    "chosen",
    [
        {},
        {"users": ["ada", "bob"]},
        {"states": ["FAILED"]},
        {"users": ["ada"], "tags": ["rare"]},
        {"users": ["ada"], "states": ["FAILED"]},
        {"tags": ["rare"], "states": ["COMPLETED", "FAILED"]},
        {"users": ["ada"], "since": 100, "until": 200},
    ],
    ids=str,
)
def test_a_page_costs_no_more_in_a_store_twenty_times_as_large(stores, chosen):
    small, large = stores
    assert steps(large, chosen) <= 1.2 * steps(small, chosen)
