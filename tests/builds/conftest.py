import pytest

from matchyard.client import Client
from tests.server.conftest import server, start, wire  # noqa: F401


@pytest.fixture
def client(server, wire):  # noqa: F811
    with Client(server.address, instance_name=wire.instance) as client:
        yield client
