"""`matchyard token`, against a server that is running."""

import asyncio
import re

import pytest

from matchyard.client import Client, Command
from matchyard.client.connection import Remote
from matchyard.common.errors import MatchyardError, Unauthenticated, Unavailable
from matchyard.scheduler.access.authenticator import Authenticator
from matchyard.scheduler.access.tokens import create_token, new_token
from matchyard.scheduler.access.trust import Trust
from matchyard.scheduler.database.opening import open_database
from matchyard.scheduler.identity import Identity, Role
from tests.access import secured
from tests.harness import free_port, wait_until


def refusal(client):
    try:
        client.jobs.page(1)
    except (Unauthenticated, Unavailable) as error:
        return error
    return None


@pytest.mark.parametrize("back_end", ["embedded", "postgres"])
def test_a_token_is_created_listed_and_revoked_while_the_server_runs(back_end, farm, request):
    store = ["--store", request.getfixturevalue("postgres").new_database()] if back_end == "postgres" else []
    server = farm.start_server("--auth", *store)
    place = store or ["--data-dir", server.data_dir]
    printed = farm.cli("token", "create", "--role", "client", "--instance", "a", "--instance", "", "zoë", *place).stdout
    assert re.fullmatch(r"myd_[0-9a-f]{64}\n", printed)
    (path := farm.folder / "token").write_text(printed)

    with Client(Remote(farm.address, "a", auth_token=path)) as client:
        job = client.jobs.submit(Command(["true"]))
        assert client.jobs.get(job).user == "zoë"
        [listed] = farm.json("token", "list", *place)
        assert listed.pop("created_at")
        assert listed == {"name": "zoë", "role": "client", "instances": ["", "a"]}
        watching = client.jobs.watch(job)
        next(watching)

        farm.cli("token", "revoke", "zoë", *place)
        assert "revoked" in str(wait_until(lambda: refusal(client), "the revocation"))

        other = secured.new_token(farm, "root", "operator", store=store[1] if store else "")
        farm.cli("--auth-token", other, "job", "cancel", job)
        with pytest.raises(Unauthenticated):
            next(watching)

    assert not store or store[1] not in server.log
    secret = printed.strip().removeprefix("myd_")
    for file in [server.log_path, *server.data_dir.rglob("*")]:
        assert not file.is_file() or secret.encode() not in file.read_bytes()


def test_mistakes_are_one_clear_line(farm):
    place = ["--data-dir", farm.folder / "server"]
    assert "not a server's data folder" in farm.cli("token", "list", *place, check=False).stderr
    token = farm.cli("token", "create", "--role", "bot", "lab", *place).stdout.strip()
    for arguments, expected in [
        (["create", "--role", "operator", "lab"], "already a token named 'lab'"),
        (["create", "--role", "bot", "a\x1b[2J"], "printable characters"),
        (["create", "--role", "bot", "--instance", "a/blobs", "x"], "reserved word"),
        (["revoke", "nobody"], "no token named 'nobody'"),
        (["revoke", token], "not the token itself"),
    ]:
        done = farm.cli("token", *arguments, *place, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert expected in done.stderr
        assert token not in done.stderr
    assert re.fullmatch(r"NAME +ROLE +CREATED +INSTANCES\nlab +bot .* all\n", farm.cli("token", "list", *place).stdout)


@pytest.mark.parametrize("password", ["hunter2", "hunter2%zz", "hunter2/x", "x@hunter2", "x?hunter2", "x hunter2"])
@pytest.mark.parametrize("query", ["", "?nonsense=1"])
async def test_the_stores_password_is_never_shown(password, query, tmp_path, caplog):
    with pytest.raises(MatchyardError) as refused:
        async with open_database(tmp_path, f"postgresql://127.0.0.1:{password}@127.0.0.1:{free_port()}/db{query}"):
            pass
    assert "hunter2" not in f"{refused.value} {caplog.text}"


def test_a_client_picks_up_a_replaced_token(farm):
    farm.start_server("--auth")
    (path := farm.folder / "token").write_text(new_token())
    with Client(Remote(farm.address, auth_token=path)) as client:
        assert isinstance(refusal(client), Unauthenticated)
        path.write_text(secured.new_token(farm, "ann", "viewer").read_text())
        wait_until(lambda: refusal(client) is None, "the new token to be used")


def test_tokens_are_not_trusted_while_the_database_is_away(farm, postgres):
    url = postgres.new_database()
    farm.start_server("--auth", "--store", url)
    token = secured.new_token(farm, "ann", "viewer", store=url)
    with Client(Remote(farm.address, auth_token=token), patience_seconds=0) as client:
        assert refusal(client) is None
        with postgres.stopped():
            wait_until(lambda: "cannot check tokens" in str(refusal(client)), "the copy to go stale")
        wait_until(lambda: refusal(client) is None, "service to resume")


async def test_known_tokens_cost_no_query_and_wrong_ones_share_one(tmp_path, monkeypatch):
    monkeypatch.setattr("matchyard.scheduler.access.tokens.STALE_SECONDS", 600)
    async with open_database(tmp_path) as database:
        queries, read = [], database.read
        monkeypatch.setattr(database, "read", lambda work: queries.append(work) or read(work))
        gate, ann = Authenticator(database, Trust()), Identity("ann", Role.CLIENT)
        token = await create_token(database, ann)
        assert {await gate.identify(token) for _ in range(100)} == {ann}
        assert len(queries) == 1
        outcomes = await asyncio.gather(*(gate.identify(new_token()) for _ in range(100)), return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {Unauthenticated}
        assert len(queries) == 2
