import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import Farm
from tests.released import unpack
from tests.services import S3, Postgres

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("it is slow: run `make test ARGS=--slow`")


@pytest.fixture
def farm(tmp_path):
    """A farm with nothing started yet."""
    with Farm(tmp_path) as farm:
        yield farm


@pytest.fixture(scope="module")
def shared_farm(tmp_path_factory):
    """The same, kept for a whole test module."""
    with Farm(tmp_path_factory.mktemp("farm")) as farm:
        yield farm


@pytest.fixture(scope="session")
def postgres():
    """Take a database with `new_database()`. A test that stops it starts it again."""
    with Postgres() as service:
        yield service


@pytest.fixture(scope="session")
def s3():
    """Take a place with `new_bucket()`, and give a server `env`."""
    with S3() as service:
        yield service


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Give this as `env` to a server, a bot or the CLI, and the released one runs."""
    return unpack(tmp_path_factory.mktemp("released"))
