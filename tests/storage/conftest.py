import contextlib
import os

import pytest

from tests.storage.wiring import serve


@pytest.fixture
def aws(s3, monkeypatch):
    """Points this process at the tests' S3 server, and at no other."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return s3


@pytest.fixture(params=["embedded", "s3-sqlite", "s3-postgres"])
def where(request):
    """Arguments of `open_storage` for each back end."""
    if request.param == "embedded":
        return {}
    ledger = request.getfixturevalue("postgres").new_database() if request.param == "s3-postgres" else None
    return {"remote": request.getfixturevalue("aws").new_bucket(), "ledger": ledger}


@pytest.fixture
async def start(tmp_path):
    """Starts a server that lasts to the end of the test."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda name="blobs", **options: stack.enter_async_context(serve(tmp_path / name, **options))


@pytest.fixture
async def cas(start, where):
    return await start(**where)


@pytest.fixture
async def embedded(start):
    """For what is decided before any back end is asked."""
    return await start()
