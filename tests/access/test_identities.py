"""What an identity owns, what it sees, its caps, and where its credentials must not go."""

import contextlib

import pytest

from matchyard.client import Client, Command
from matchyard.client.connection import Connection, Remote
from matchyard.common.errors import Denied, Exhausted, NotFound
from matchyard.protos import bots_pb2, reports_pb2
from tests.access.secured import new_token
from tests.harness import program, wait_until

BOTS = bots_pb2.DESCRIPTOR.services_by_name["Bots"]
LOGS = reports_pb2.DESCRIPTOR.services_by_name["Logs"]
TRUE = Command(["true"])


@pytest.fixture
def client(farm):
    """Gives a client with a new token. One that is limited works in the first of its instances."""
    with contextlib.ExitStack() as stack:

        def make(name, role="client", instances=None):
            token = new_token(farm, name, role, instances)
            return stack.enter_context(Client(Remote(farm.address, instances[0] if instances else "", token)))

        yield make


def test_only_its_owner_or_an_operator_cancels_a_job(farm, client):
    farm.start_server("--auth")
    ann, bob, root = client("ann"), client("bob", "cache-writer"), client("root", "operator")
    first, second = ann.jobs.submit(TRUE), ann.jobs.submit(TRUE)
    ann.request_dummies()
    for job in ann.jobs.list():
        with pytest.raises(Denied, match="belongs to ann"):
            bob.jobs.cancel(job.id)
    assert {job.state for job in bob.jobs.list()} == {"PENDING"}
    assert (ann.jobs.cancel(first), root.jobs.cancel(second)) == ([first], [second])
    assert bob.jobs.get(bob.jobs.retry(first)[0]).user == "bob"


def test_a_limited_identity_sees_nothing_of_other_instances(farm, client):
    farm.start_server("--auth")
    for instance in "ab":
        token = new_token(farm, f"bot-{instance}", "bot", [instance])
        farm.start_bot(instance, "--auth-token", token, "--parent", instance)
    ann, bob = client("ann", "operator", ["a"]), client("bob", "client", ["b"])
    own, other = (who.jobs.wait(who.jobs.submit(Command(["echo", "hi"]))) for who in (ann, bob))
    assert [(job.bot, job.exit_code) for job in (own, other)] == [("a", 0), ("b", 0)]

    listing = ["--auth-token", farm.folder / "ann.token"]
    assert [job["id"] for job in farm.json(*listing, "job", "list")] == [own.id]
    assert [bot["id"] for bot in farm.json(*listing, "fleet", "list")] == ["a"]
    for look in (ann.jobs.get, ann.jobs.why, ann.jobs.wait, ann.jobs.output, ann.jobs.retry):
        with pytest.raises(NotFound):
            look(other.id)
    with pytest.raises(NotFound):
        ann.jobs.submit(TRUE, after=[other.id])
    assert "no bot 'b'" in farm.cli(*listing, "fleet", "drain", "b", check=False).stderr
    with pytest.raises(Denied):
        ann.jobs.prune(0)


def register(connection, bot_id, parent):
    request = bots_pb2.CreateBotSessionRequest(parent=parent, bot_session=bots_pb2.BotSession(bot_id=bot_id))
    request.bot_session.worker.devices.add(handle="host")
    return connection.call(BOTS, "CreateBotSession", request)


@pytest.mark.parametrize(("role", "instances"), [("bot", None), ("operator", ["b"])])
def test_a_bot_reports_only_on_its_own_leases(role, instances, farm, client):
    farm.start_server("--auth")
    ann = client("ann", instances=["a"])
    job = ann.jobs.submit(TRUE)
    with (
        Connection(Remote(farm.address, auth_token=new_token(farm, "one", "bot"))) as one,
        Connection(Remote(farm.address, auth_token=new_token(farm, "two", role, instances))) as two,
    ):
        session = register(one, "one", "a")
        [lease] = session.leases
        lease.state, lease.status.code = bots_pb2.COMPLETED, 3
        report = bots_pb2.UpdateBotSessionRequest(name=session.name, bot_session=session)
        with pytest.raises(Denied, match="belongs to another identity"):
            two.call(BOTS, "UpdateBotSession", report)
        with pytest.raises(Denied, match="belongs to another identity"):
            two.call(LOGS, "AppendLog", reports_pb2.AppendLogRequest(session_name=session.name, lease_id=lease.id))
        with pytest.raises(Denied, match="in use by another identity"):
            register(two, "one", "b")
        own = register(two, "two", "b")
        own.leases.append(lease)
        two.call(BOTS, "UpdateBotSession", bots_pb2.UpdateBotSessionRequest(name=own.name, bot_session=own), 3)
        assert not ann.jobs.get(job).has_ended

        one.call(BOTS, "UpdateBotSession", report)
        assert ann.jobs.get(job).state == "FAILED"


def test_a_limited_bot_cannot_serve_every_instance(farm):
    farm.start_server("--auth")
    token = new_token(farm, "lab", "bot", ["", "a"])
    done = farm.cli("bot", "--auth-token", token, "--sandbox", "none", check=False)
    assert done.returncode == 1
    assert "name the one to serve with --parent" in done.stderr


def test_caps_follow_the_identity(farm, client):
    (config := farm.folder / "config.toml").write_text("[users.ann]\nrunning = 1\nqueued = 2\n")
    farm.start_server("--auth", "--config", config)
    farm.start_bot("one", "--auth-token", new_token(farm, "lab", "bot"), "--slots", 4)
    ann, bob, long = client("ann"), client("bob"), Command(["sleep", "600"])
    first = ann.jobs.submit(long)
    wait_until(lambda: ann.jobs.get(first).state == "RUNNING", "the first job to start")
    waiting = ann.jobs.submit_group([long, long])
    with pytest.raises(Exhausted, match="ann may have at most 2 queued jobs"):
        ann.jobs.submit(long)
    with pytest.raises(Exhausted, match="ann may have at most 2 queued jobs"):
        ann.execute(long)

    assert [job.exit_code for job in bob.jobs.wait_many(bob.jobs.submit_group([TRUE] * 5))] == [0] * 5
    assert [job.state for job in ann.jobs.get_many(waiting)] == ["PENDING", "PENDING"]
    ann.jobs.cancel(first)
    wait_until(lambda: [job.state for job in ann.jobs.get_many(waiting)] == ["RUNNING", "PENDING"], "the next job")


def test_credentials_reach_no_log_record_or_action(farm, client):
    program("bwrap")
    server = farm.start_server("--auth", "-vv")
    bot_token, secret = new_token(farm, "lab", "bot"), farm.folder / "secret"
    secret.write_text("correct horse battery staple")
    flags = ["-vv", "--sandbox", "bwrap", "--secret", "deploy", secret]
    bot = farm.start_bot("one", *flags, env={"MATCHYARD_AUTH_TOKEN": str(bot_token)})
    ann = client("ann")

    looking = ann.jobs.submit(Command(["sh", "-c", f"env; cat {bot_token} {secret}; echo end"]))
    asking = ann.jobs.submit(Command(["sh", "-c", "echo ${#MATCHYARD_SECRET_DEPLOY}"], needs={"secret": "deploy"}))
    ann.jobs.wait_many([looking, asking])
    assert ann.jobs.output(asking)[0] == b"28\n"
    seen = ann.jobs.output(looking)[0]
    assert seen.endswith(b"end\n")
    assert b"MATCHYARD_AUTH_TOKEN" not in seen

    files = [server.log_path, bot.log_path, *server.data_dir.rglob("*")]
    everything = seen + b"".join(file.read_bytes() for file in files if file.is_file())
    for credential in (bot_token, secret, farm.folder / "ann.token"):
        assert credential.read_bytes() not in everything
