"""Jobs and holds when servers are killed and bots break. Each test has a farm of its own."""

import re
import signal

import pytest

from matchyard.client import Client, Remote, jobs
from matchyard.common.errors import TimedOut
from tests.cli.rig import column, sh, started, submit, until_printed, until_running, until_state
from tests.harness import wait_until


@pytest.fixture
def connect(farm):
    """Starts the server with some flags, and returns a client."""
    clients = []

    def start(*flags):
        clients.append(Client(Remote(farm.start_server(*flags).address)))
        return clients[-1]

    yield start
    for client in clients:
        client.close()


@pytest.mark.slow
def test_dependencies_groups_waits_and_logs_ride_out_a_killed_server(farm, connect, gate, tmp_path):
    api = connect()
    for name in ("a", "b", "c"):
        farm.start_bot(name, "--slots", 3)
    runs = tmp_path / "runs"
    [head] = submit(farm, line=f"echo head >> {runs}; echo before; {gate}; echo after")
    [doomed] = submit(farm, "--after", head, line="exit 6")
    [never] = submit(farm, "--after", doomed)
    [anyway] = submit(farm, "--after-any", doomed)
    pair = submit(farm, "-p", "id", "c", "--after", anyway, "--then", "true")
    (tmp_path / "upgrade.sh").write_text(
        f"echo $MATCHYARD_BOT_ID >> {runs}; [ $MATCHYARD_BOT_ID = a ] || {gate}; false"
    )
    flags = ["--serial", "--stop-after-failures", 2, "--group", "upgrade", "--no-wait"]
    rollout = farm.json("fleet", "run", *flags, "upgrade.sh")
    until_running(api, rollout[1])

    with started(farm, "job", "logs", "-f", head) as follower, started(farm, "job", "wait", doomed) as waiter:
        assert follower.stdout.readline() == "before\n"
        assert f"job {head} to succeed" in waiter.stderr.readline()
        farm.server.restart()
        gate.open()
        assert (follower.stdout.read(), follower.wait(), waiter.wait()) == ("after\n", 0, 6)
    assert farm.cli("job", "wait", "--group", "upgrade", check=False).returncode == 1
    assert [job.state for job in api.jobs.get_many(rollout)] == ["FAILED", "FAILED", "CANCELLED"]
    assert api.jobs.wait(never).reason == "DependencyNeverSatisfied"
    assert [job.state for job in api.jobs.wait_many([anyway, *pair])] == ["COMPLETED"] * 3
    assert sorted(runs.read_text().split()) == ["a", "b", "head"]


def test_a_command_prints_each_byte_once_across_a_killed_server(farm, connect, gate, tmp_path):
    connect()
    farm.start_bot("a")
    (tmp_path / "in").mkdir()
    with started(farm, "execute", "command", "in", "--", "sh", "-c", f"echo before; {gate}; echo after") as process:
        assert process.stdout.readline() == "before\n"
        farm.server.restart()
        gate.open()
        assert (process.stdout.read(), process.wait()) == ("after\n", 0)


@pytest.mark.slow
def test_holds_and_reservations_outlast_both_server_and_bot(farm, connect):
    api = connect()
    bots = [farm.start_bot("a"), farm.start_bot("b"), farm.start_bot("c", "--device", "P1", "", "--device", "P2", "")]
    farm.cli("fleet", "drain", "a")
    farm.cli("fleet", "quarantine", "b", "--reason", "bad disk")
    farm.cli("fleet", "drain", "c", "--device", "P1")
    farm.cli("fleet", "reserve", "release", "c", "--until", "1h")
    farm.server.restart()
    for bot in bots:
        bot.restart()
    wait_until(lambda: all(bot.log.count("registered") == 2 for bot in bots), "the bots to register again")
    shown = [(bot["state"], bot["reason"], bot["reservation"]) for bot in farm.json("fleet", "list")]
    assert shown == [("draining", "", ""), ("quarantined", "bad disk", ""), ("idle", "", "release")]
    assert column(farm.cli("fleet", "devices").stdout, "STATE") == ["draining", "idle"]
    job_id = api.jobs.submit(sh("true"))
    assert api.jobs.why(job_id).summary.startswith("0 of 3 bots")
    farm.cli("fleet", "resume", "b")
    assert api.jobs.wait(job_id).bot == "b"


@pytest.mark.slow
def test_a_lost_bot_is_dead_and_its_jobs_move_until_their_attempts_run_out(farm, connect, gate, tmp_path):
    api = connect("--bot-timeout", "3s")
    lost = farm.start_bot("lost")
    [moves] = submit(farm, line=f"echo on $MATCHYARD_BOT_ID; [ $MATCHYARD_BOT_ID = spare ] || {gate}")
    [fails] = submit(farm, "--max-attempts", 1, line=f"echo last words; {gate}")
    until_printed(api, fails, b"last words")
    with started(farm, "job", "logs", "-f", moves) as follower:
        assert follower.stdout.readline() == "on lost\n"
        lost.kill_tree()
        farm.start_bot("spare")
        assert follower.communicate() == ("on spare\n", f"job {moves} has started again: attempt 2\n")
    assert re.search(r"1 +lost .* silent for 3s\n +2 +spare .* exit code 0", farm.cli("job", "show", moves).stdout)
    job = api.jobs.get(fails)
    assert (job.state, job.reason, job.exit_code) == ("FAILED", "BotLost", None)
    assert api.jobs.output(fails)[0] == b"last words\n"
    assert column(farm.cli("fleet", "list").stdout, "STATE") == ["dead", "idle"]
    (tmp_path / "nothing.sh").touch()
    assert "Warning: skipping lost, which is dead" in farm.cli("fleet", "run", "nothing.sh").stderr
    said = farm.cli("fleet", "quarantine", "lost", "--reason", "no power").stdout
    assert said == "lost is dead: silent for too long; quarantined: no power\n"


def test_a_bot_takes_no_job_while_its_health_command_fails(farm, connect, tmp_path):
    api = connect()
    check = f"test ! -e {tmp_path}/sick || {{ echo too hot >&2; exit 1; }}"
    farm.start_bot("a", "--health-command", check, "--health-period", "100ms")
    (tmp_path / "sick").touch()
    until_state(api, "a", "quarantined")
    [job_id] = submit(farm)
    assert "too hot" in farm.cli("fleet", "list").stdout
    assert api.jobs.get(job_id).attempts == ()
    (tmp_path / "sick").unlink()
    assert api.jobs.wait(job_id).state == "COMPLETED"


def test_a_lease_that_is_handed_back_costs_no_attempt(farm, connect):
    api = connect()
    farm.start_bot("a", "--device", "stuck", "model=x", "--before-lease", "echo no answer >&2; false")
    [job_id] = submit(farm, "--max-attempts", 1, "-p", "device:phone:model", "x")
    wait_until(lambda: any(attempt.handed_back for attempt in api.jobs.get(job_id).attempts), "the hand-back")
    farm.start_bot("b", "--device", "sound", "model=x")
    farm.cli("job", "wait", job_id)
    assert [(one.bot, one.handed_back) for one in api.jobs.get(job_id).attempts] == [("a", True), ("b", False)]
    assert re.search(r"stuck +quarantined .*no answer", farm.cli("fleet", "devices").stdout)


def test_quarantine_tells_a_bad_bot_from_a_bad_job(farm, connect, gate, tmp_path):
    """A bot cannot launch a job that needs a secret whose file has gone."""
    api = connect()
    for name in ("bad", "good"):
        for secret in (name, "gone"):
            (tmp_path / secret).write_text("s3cret")
        farm.start_bot(name, "--secret", "key", tmp_path / name, "--secret", "gone", tmp_path / "gone")
    (tmp_path / "gone").unlink()
    for job in api.jobs.wait_many(api.jobs.submit_group([sh("true", needs={"secret": "gone"})] * 5)):
        assert (job.reason, len(job.attempts)) == ("JobLaunchFailure", 3)
        assert {attempt.bot for attempt in job.attempts} == {"bad", "good"}
    assert column(farm.cli("fleet", "list").stdout, "STATE") == ["idle", "idle"]

    (tmp_path / "bad").unlink()
    until_running(api, api.jobs.submit(sh(gate), bots="good", exclusive=True))
    ids = api.jobs.submit_group([sh("true", needs={"secret": "key"})] * 3)
    wait_until(lambda: all(job.attempts for job in api.jobs.get_many(ids)), "the bad bot to take each job")
    gate.open()
    farm.cli("job", "wait", *ids)
    bad, good = farm.json("fleet", "list")
    assert (bad["state"], good["state"]) == ("quarantined", "idle")
    assert "3 jobs in a row failed to launch here and then ran elsewhere" in bad["reason"]


def test_old_jobs_are_forgotten_and_their_ids_never_used_again(farm, connect):
    api = connect("--job-retention", "1s")
    waiting, old = api.jobs.submit_group([sh("true")] * 2)
    api.jobs.cancel(old)
    wait_until(lambda: [job.id for job in api.jobs.list()] == [waiting], "the ended job to be pruned")
    farm.server.restart()
    assert submit(farm) == [old + 1]


def test_a_command_that_fits_no_bot_fails_with_the_reason(farm, connect, tmp_path):
    connect("--unmatched-timeout", "100ms")
    (tmp_path / "in").mkdir()
    done = farm.cli("execute", "command", "-p", "gpu", "a100", "in", "--", "true", check=False)
    assert done.returncode == 1
    assert done.stderr.endswith("Error: no bot is connected to offer gpu=a100: start one with `matchyard bot`\n")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("timeout", [0.5, 1.5], ids=["asking first", "streaming"])
def test_a_timeout_holds_while_the_server_is_away(farm, monkeypatch, fault, timeout):
    monkeypatch.setattr(jobs, "FIRST_ANSWER_SECONDS", 1)
    with Client(Remote(farm.start_server().address), patience_seconds=3600) as api:
        job = api.jobs.submit(sh("true"))
        farm.server.popen.send_signal(fault)
        with pytest.raises(TimedOut, match="1 job had not ended"):
            api.jobs.wait(job, timeout)
        with pytest.raises(TimedOut):
            api.jobs.why(job, 0.1)


def test_a_runs_turns_survive_a_kill_after_one_was_cancelled(farm, connect, gate):
    api = connect()
    farm.start_bot("one")
    first, second, third = api.fleet.run(sh(gate), repeat=3).job_ids
    until_running(api, first)
    api.jobs.cancel(second)
    farm.server.restart()
    assert api.jobs.why(third).summary == f"it waits for job {first} to end"
    gate.open()
    assert api.jobs.wait(third).state == "COMPLETED"


def test_a_dummy_bots_result_is_not_cached(farm, connect):
    api, command = connect(), sh("echo real", cache=True)
    dummy = farm.start_bot("dummy", "--dummy")
    assert (api.execute(command).stdout, dummy.stop()) == (b"", 0)
    farm.start_bot("real")
    results = [api.execute(command) for _ in range(2)]
    assert [(result.stdout, result.cached) for result in results] == [(b"real\n", False), (b"real\n", True)]
