"""Bots on demand, with real commands, bots and servers."""

import asyncio
import json
import signal

import psutil
import pytest

from matchyard.client import Client, Command, JobState, Remote
from matchyard.common.errors import SetupError
from matchyard.scheduler.autoscaling.commands import Commands
from matchyard.scheduler.engine import Failure
from matchyard.scheduler.startup.config import read_config
from tests.access.secured import new_token
from tests.harness import wait_until
from tests.local_cloud import LocalCloud, has_ended
from tests.web.visits import HTML, Site

pytestmark = pytest.mark.slow

COMMANDS = 'start = ["up"]\nstop = ["down"]\nmax = 2\n'


@pytest.fixture
def cloud(farm):
    with LocalCloud(farm.folder / "cloud") as cloud:
        yield cloud


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('start = "up now"', "line 2: on-demand.burst.start: it is run without a shell"),
        ("start = []", "name the program to run"),
        ('start = ["up", 3]', r"start\[2\]: expected text in quotes"),
        ('start = ["up\\u0000"]', "NUL"),
        ('start = ["up"]', "start, stop and max go together: add stop and max"),
        (COMMANDS + "min = 3", "line 5: on-demand.burst.min: expected a number from 0 to 2"),
        ("max = 10001", "from 0 to 10,000"),
        (COMMANDS + 'idle = "soon"', "on-demand.burst.idle: .*soon"),
        (COMMANDS + 'boot-timeout = "0s"', "at least 1s"),
        (COMMANDS + 'boot_timeout = "1m"', "did you mean boot-timeout"),
        ('idle = "1m"', "only to bots that the server starts"),
        ('[on-demand."-rf x"]\n' + COMMANDS, "its bots are named after it"),
    ],
)
def test_a_bad_entry_is_refused_with_its_cause(tmp_path, text, fault):
    (path := tmp_path / "matchyard.toml").write_text(f"[on-demand.burst]\n{text}\n")
    with pytest.raises(SetupError, match=fault):
        read_config(path)


def test_a_command_gets_its_arguments_as_they_are_and_what_it_leaves_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("REGION", "north")
    script = f'sleep 600 & echo "$! $MATCHYARD_BOT_ID $REGION $0" > {tmp_path}/said'
    commands = Commands()
    assert asyncio.run(commands.start("burst-1", ["sh", "-c", script, "$HOME;*"])) is None
    pid, *words = (tmp_path / "said").read_text().split()
    left = psutil.Process(int(pid))
    try:
        assert words == ["burst-1", "north", "$HOME;*"]
        assert asyncio.run(commands.stop("burst-1", ["true"])) is None
        assert not has_ended(left)
    finally:
        left.kill()


@pytest.mark.parametrize(
    ("arguments", "failure"),
    [
        (
            ["sh", "-c", r"seq 9999; printf 'no \033quota\n' >&2; exit 3"],
            ("the command exited with 3", r"no \x1bquota"),
        ),
        (["sh", "-c", "kill -9 $$"], ("the command was killed by signal 9", "")),
        (["/no/such"], ("the command could not be run", "/no/such: No such file or directory")),
        (["sleep", "600"], ("the command did not end within 1s", "")),
    ],
)
def test_a_failure_says_how(arguments, failure):
    assert asyncio.run(Commands(stop_seconds_max=1).stop("burst-1", arguments)) == Failure(*failure)


def test_a_start_command_that_never_returns_is_ended_only_by_the_stop(tmp_path):
    async def scenario():
        commands, path = Commands(), tmp_path / "pid"
        start = asyncio.create_task(commands.start("burst-1", ["sh", "-c", f"echo $$ > {path}; exec sleep 600"]))
        pid = await asyncio.to_thread(wait_until, lambda: path.exists() and path.read_text())
        process = psutil.Process(int(pid))
        start.cancel()
        await asyncio.wait([start])
        await commands.stop("burst-2", ["true"])
        assert not has_ended(process)
        await commands.stop("burst-1", ["true"])
        assert has_ended(process)

    asyncio.run(scenario())


def test_a_booting_bot_counts_across_a_takeover_and_limited_tokens_see_only_their_entries(farm, cloud, postgres, s3):
    store = postgres.new_database()
    farm.env |= s3.env
    tokens = {name: new_token(farm, name, "client", [name], store) for name in ("ours", "theirs")}
    operator, bot = new_token(farm, "operator", "operator", None, store), new_token(farm, "bot", "bot", ["ours"], store)
    settings = 'instance = "ours"\nmax = 2\nidle = "1s"'
    cloud.config.write_text(cloud.entry("burst", settings, "--parent", "ours", "--slots", 1, "--auth-token", bot))
    flags = ["--store", store, "--blobs", s3.new_bucket(), "--auth", "--config", cloud.config]
    leader, follower = (farm.start_server(*flags, name=name, http=True) for name in ("leader", "follower"))
    site = Site(follower.http)
    ours, theirs = (Client(Remote(follower.address, name, auth_token=token)) for name, token in tokens.items())
    with ours, theirs:
        unserved = theirs.jobs.submit(Command(["true"]))
        job = ours.jobs.submit(Command(["true"]))
        wait_until(cloud.processes, "the start command")
        assert site.holding(operator).metrics()["matchyard_wanted_bots", "burst"] == 1
        assert [site.holding(one).get("/autoscaling/burst").status for one in tokens.values()] == [200, 404]
        assert [len(one.fleet.on_demand()) for one in (ours, theirs)] == [1, 0]
        assert "burst" not in theirs.jobs.why(unserved).summary

        leader.kill()
        while (reply := site.holding(operator).get("/autoscaling/burst")).status != 200:
            assert reply.status == 503
        assert (json.loads(reply.body)["wanted"], json.loads(reply.body)["starting"]) == (1, 1)
        assert "1 bot of burst is starting, for " in ours.jobs.why(job).summary
        [process] = cloud.processes()
        cloud.let_bots_boot(follower.address)
        assert ours.jobs.wait(job).state == JobState.COMPLETED
        wait_until(lambda: has_ended(process), "the bot to be stopped")
        assert cloud.calls == ["start burst-1", "stop burst-1"]


def test_a_reloaded_entry_takes_effect_and_the_bots_of_a_removed_one_are_stopped(farm, cloud):
    cloud.config.write_text('[on-demand.pods]\nproperties = { pool = "pods" }\n')
    server = farm.start_server("--config", cloud.config, http=True)
    site = Site(server.http)
    assert json.loads(site.get("/autoscaling/pods").body)["wanted"] == 0
    assert site.get("/autoscaling/burst").status == 404

    def reload(text):
        cloud.config.write_text(text)
        server.popen.send_signal(signal.SIGHUP)

    (cloud.folder / "broken").touch()
    reload(cloud.entry("burst", "min = 1\nmax = 1"))
    with Client(Remote(server.address)) as client:
        job = client.jobs.submit(Command(["true"]))
        said = "ago: the command exited with 7 (the region has no quota)"
        wait_until(lambda: said in client.jobs.why(job).summary, "the start to fail")
        assert said in farm.cli("fleet", "on-demand").stdout
        assert said in site.get("/", HTML).text.partition("Bots on demand")[2]
        assert site.metrics()["matchyard_on_demand_failing", "burst"] == 1
        (cloud.folder / "broken").unlink()
        cloud.let_bots_boot(server.address)
        assert client.jobs.wait(job).bot == "burst-1"
        wait_until(lambda: client.fleet.on_demand()[0].running, "the bot to count")
        [entry] = farm.json("fleet", "on-demand")
        assert (entry["name"], entry["wanted"], entry["is_failing"]) == ("burst", 1, False)

        [process] = cloud.processes()
        reload("")
        wait_until(lambda: has_ended(process) and not client.fleet.list(), "the bot to be stopped")
        assert cloud.calls == ["start burst-1", "stop burst-1"]


def test_a_bot_exits_when_idle_but_not_during_a_job_that_takes_longer(farm):
    farm.start_server()
    with Client(Remote(farm.address)) as client:
        job = client.jobs.submit(Command(["sleep", "4"]))
        bot = farm.start_bot("brief", "--exit-when-idle", "3s", "--stop-timeout", "0s")
        assert bot.popen.wait(60) == 0
        ended = client.jobs.get(job)
        assert (ended.state, len(ended.attempts)) == (JobState.COMPLETED, 1)
        assert client.fleet.get("brief").reason == "stopped"
        assert "it has had no job for 3s" in bot.log
