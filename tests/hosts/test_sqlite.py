"""The oldest SQLite that a server runs on, with the real library in place of this Python's own."""

import sqlite3
import subprocess
import sys

import psutil
import pytest

from matchyard.client import Client, Command, Remote
from matchyard.common.errors import SetupError
from matchyard.scheduler.database import trimming
from matchyard.scheduler.database.action_results import ActionResults, store_results
from matchyard.scheduler.database.connections import insert
from matchyard.scheduler.database.opening import open_database
from matchyard.storage.digests import Digest
from matchyard.storage.server.blobs.objects import BucketObject
from matchyard.storage.server.catalog.bucket_sqlite import SqliteBucketTables
from matchyard.storage.server.catalog.bucket_tables import ROWS_MAX
from matchyard.storage.server.stores.disk import open_disk_store
from tests.clients import tools
from tests.harness import ROOT, clean_environment, lacking


@pytest.fixture(scope="module")
def old_sqlite():
    """Variables for a process. Python's own library comes second, for a newer function that Python links to."""
    old = tools.old_sqlite_library()
    own = [one.path for one in psutil.Process().memory_maps() if "libsqlite3" in one.path]
    env = {"LD_PRELOAD": " ".join([str(old), *own])}
    script = "import sqlite3; print(sqlite3.sqlite_version)"
    if subprocess.check_output([sys.executable, "-c", script], env=clean_environment(**env), text=True) != "3.34.0\n":
        lacking("this Python has SQLite built in, so no other can be loaded")
    return env


def test_a_farm_works_and_its_data_moves_between_old_and_new_sqlite(farm, old_sqlite, tmp_path):
    def token(*arguments, check=True):
        return farm.cli("token", *arguments, "--data-dir", tmp_path / "server", env=old_sqlite, check=check)

    (secret := tmp_path / "token").write_text(token("create", "--role", "operator", "ada").stdout)
    assert "already a token" in token("create", "--role", "bot", "ada", check=False).stderr
    server = farm.start_server("--auth", env=old_sqlite)
    farm.start_bot("one", "--auth-token", secret)
    (inputs := tmp_path / "in").mkdir()
    contents = {"zeros": b"a\0b\0", "text": b"words", "large": bytes(range(256)) * 8000}
    for name, data in contents.items():
        (inputs / name).write_bytes(data)

    def run_and_list(out):
        options = ["--auth-token", secret, "--output", "all", "--output-directory", out]
        farm.cli("execute", "command", *options, inputs, "--", "sh", "-c", "cat zeros text large > all")
        assert (tmp_path / out / "all").read_bytes() == b"".join(contents.values())
        return farm.json("job", "list", "--auth-token", secret)

    with Client(Remote(farm.address, auth_token=secret)) as client:
        client.jobs.wait(client.jobs.submit(Command(["true"]), tags=["first"]))
    assert len(run_and_list("first")) == 2
    for name, env in [("new", farm.env), ("old", farm.env | old_sqlite)]:
        server.env = env
        server.restart()
        run_and_list(name)
        assert len(farm.json("job", "list", "--auth-token", secret, "--tag", "first")) == 1
    token("revoke", "ada")
    assert "no token named" in token("revoke", "ada", check=False).stderr


async def test_pruning_counts_what_it_removes(tmp_path):
    async with open_database(tmp_path) as database:
        await database.write(lambda s: insert(s, "bot_events", [(at, 1, at, b"") for at in range(5)]))
        await database.write(lambda s: store_results(s, [(bytes([at]), at, bytes([at]) * 5000) for at in range(5)]))
        for prune in (trimming.delete_events, trimming.delete_entries):
            assert [(await database.write(lambda s, prune=prune: prune(s, 3))).rows for _ in range(2)] == [3, 0]
        assert await database.read(lambda s: s.execute("SELECT count(*) FROM large_results")) == [(2,)]
        results = ActionResults(database)
        assert await results.look_up([b"\3"]) == {b"\3": b"\3" * 5000}
        await results.store_uses()
        await database.shrink()
        await database.write(lambda s: s.execute("UPDATE action_cache SET used_at = stored_at"))
        left = "SELECT at FROM bot_events UNION ALL SELECT used_at FROM action_cache ORDER BY 1"
        assert await database.read(lambda s: s.execute(left)) == [(3,), (3,), (4,), (4,)]


async def test_the_ledger_of_a_bucket_finds_keeps_and_evicts(tmp_path):
    ledger = SqliteBucketTables(tmp_path / "ledger", fsync=False)
    absent, *copies = [BucketObject(Digest.of(b"%04d" % number), number) for number in range(ROWS_MAX)]
    await ledger.announce(copies)
    assert (await ledger.record(copies, 0))[0] == len(copies)
    assert await ledger.use([absent.digest, *dict(copies)], 0, 0) == dict(copies)
    assert await ledger.use([copies[0].digest], 10**9, 0) == dict(copies[:1])
    assert await ledger.kept_bytes() == 4
    assert await ledger.evict([entry for entry in await ledger.oldest(None) if not entry.kept], 0) == len(copies) - 1
    assert set(await ledger.garbage()) == set(copies[1:])
    await ledger.close()


def test_pruning_eviction_and_the_ledger_on_old_sqlite(old_sqlite, tmp_path):
    chosen = [__file__, "tests/storage/test_eviction.py", "-k", "pruning_counts or of_a_bucket or embedded"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", *chosen]
    done = subprocess.run(command, cwd=ROOT, env=clean_environment(**old_sqlite), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_an_older_sqlite_is_refused_before_any_database_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.26.0")
    refusal = r"has SQLite 3\.26\.0, and a server needs 3\.34 or later"
    for opening in (open_database(tmp_path), open_disk_store(tmp_path, max_bytes=10**9, fsync=False)):
        with pytest.raises(SetupError, match=refusal):
            await opening.__aenter__()
    with pytest.raises(SetupError, match=refusal):
        SqliteBucketTables(tmp_path / "ledger", fsync=False)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
