import pytest

from tests.harness import Farm
from tests.server.wire import Wire

BACK_ENDS = ["embedded", "external"]


def back_end(request):
    """The flags and environment for a server on the back end that parametrises the request."""
    if request.param == "embedded":
        return [], {}
    postgres, s3 = request.getfixturevalue("postgres"), request.getfixturevalue("s3")
    return ["--store", postgres.new_database(), "--blobs", s3.new_bucket()], s3.env


@pytest.fixture(scope="module", params=[*BACK_ENDS, "forwarded"])
def server(request, tmp_path_factory):
    """One contract for all: a lone server, one on PostgreSQL and S3, and a replica that forwards to that one."""
    flags, env = back_end(request)
    with Farm(tmp_path_factory.mktemp("farm")) as farm:
        server = farm.start_server(*flags, env=env)
        if request.param == "forwarded":
            server = farm.start_server(*flags, env=env, name="follower")
            assert "forwarding to" in server.log
        yield server


@pytest.fixture
def wire(server):
    with Wire(server.address) as wire:
        yield wire


@pytest.fixture(params=BACK_ENDS)
def start(request, farm):
    """Starts a server of the test's own, on each back end in turn."""
    flags, env = back_end(request)
    return lambda *more: farm.start_server(*flags, *more, env=env)
