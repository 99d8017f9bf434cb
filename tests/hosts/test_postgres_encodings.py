"""PostgreSQL databases whose encoding is not UTF-8."""

import os

import pytest

from matchyard.client import Client, Command, Remote
from matchyard.common.errors import BadRequest, SetupError
from matchyard.scheduler.access.tokens import create_token
from matchyard.scheduler.database import tokens
from matchyard.scheduler.database.opening import open_database
from matchyard.scheduler.identity import Identity, Role
from matchyard.storage.server.blobs.bucket import Bucket
from matchyard.storage.server.catalog.bucket_postgres import PostgresBucketTables
from tests.access.secured import new_token

pytestmark = pytest.mark.xdist_group("server-replicas")  # Shares that group's PostgreSQL and S3.


@pytest.mark.parametrize(
    ("encoding", "query", "name"),
    [
        ("SQL_ASCII", "", "Zoë 李"),
        ("LATIN1", "", "Zoë"),
        ("EUC_TW", "", "李"),  # Python has no codec for it.
        ("UTF8", "?client_encoding=SQL_ASCII", "Zoë 李"),
    ],
)
async def test_text_comes_back_as_it_was_stored(postgres, tmp_path, encoding, query, name):
    url, identity = postgres.new_database(encoding) + query, Identity(name, Role.CLIENT, frozenset(["équipe"]))
    async with open_database(tmp_path, url) as database:
        await create_token(database, identity)
        assert [token.identity for token in await database.read(tokens.read_all)] == [identity]
        with pytest.raises(BadRequest, match="already a token"):
            await create_token(database, identity)
        await database.write(lambda session: tokens.remove(session, name))
        assert not await database.read(tokens.read_all)
    ledger = await PostgresBucketTables.open(url)
    assert isinstance((await ledger.state()).identity, str)
    await ledger.close()


def test_a_name_that_the_database_cannot_hold_is_refused(postgres, farm):
    done = farm.cli("token", "create", "--role", "bot", "李", "--store", postgres.new_database("LATIN1"), check=False)
    assert done.returncode and "LATIN1" in done.stderr and "encoding is UTF8" in done.stderr


def test_replicas_run_a_job_on_a_sql_ascii_database(postgres, s3, farm):
    store = postgres.new_database("SQL_ASCII")
    farm.env |= s3.env
    token, flags = new_token(farm, "Zoë", "operator", store=store), ["--store", store, "--blobs", s3.new_bucket()]
    assert "Zoë" in farm.cli("token", "list", "--store", store).stdout
    farm.start_server("--auth", *flags)
    follower = farm.start_server("--auth", *flags, name="follower")
    farm.start_bot("one", "--auth-token", token)
    with Client(Remote(follower.address, auth_token=token)) as client:
        client.jobs.wait(job_id := client.jobs.submit(Command(["true"]), name="größe 李"))
        job = client.jobs.get(job_id)
    assert (job.exit_code, job.user, job.name) == (0, "Zoë", "größe 李")


async def test_a_bucket_that_was_marked_from_a_sql_ascii_database_is_recognised(s3, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    url = s3.new_bucket()
    await Bucket(url).claim(b"12ab", expected=False)
    await Bucket(url).claim("12ab", expected=True)
    with pytest.raises(SetupError, match="blobs are not in"):
        await Bucket(url).claim("34cd", expected=True)
