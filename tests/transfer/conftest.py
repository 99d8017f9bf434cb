import pytest

from matchyard.client.blobs import Blobs
from matchyard.client.connection import Connection, Remote
from tests.transfer.store import FaultyStore


@pytest.fixture
def store():
    with FaultyStore() as store:
        yield store


@pytest.fixture
def blobs(store):
    with Connection(Remote(store.address), patience_seconds=20) as connection:
        yield Blobs(connection)
