"""`fleet`: listings, holds, reservations and `run`."""

import itertools
import json
import re
import signal
import zipfile
from datetime import UTC, datetime, timedelta

import pytest

from tests.cli.rig import column, sh, started, submit, unique, until_running
from tests.harness import wait_until

pytestmark = pytest.mark.xdist_group(__name__)
BOTS = ["build", "lab-2", "lab-10"]


@pytest.fixture
def script(tmp_path):
    """Writes a script with no executable bit."""

    def write(text, name="check.sh"):
        (tmp_path / name).write_text(f"{text}\n")
        return tmp_path / name

    return write


def run(lab, api, *arguments):
    """The finished `fleet run`, and its jobs in the order of their submission."""
    done = lab.cli("fleet", "run", "--group", group := unique(), *arguments, check=False)
    return done, list(api.jobs.list(group=group))[::-1]


def test_list_shows_each_state_in_natural_order_and_filters_by_needs(lab, api, gate):
    def ids(*flags):
        return [bot["id"] for bot in lab.json("fleet", "list", *flags)]

    until_running(api, api.jobs.submit(sh(gate, needs={"device:phone:id": "S23"})))
    api.fleet.drain("build")
    table = lab.cli("fleet", "list").stdout
    assert (column(table, "ID"), column(table, "STATE")) == (BOTS, ["draining", "idle", "busy"])
    assert ids("-p", "xcode", ">=15") == ["build"]
    assert ids("-p", "device:phone:model", "pixel-6") == ["lab-2"]
    assert ids("--preset", "android-lab") == ["lab-2", "lab-10"]
    assert ids("--preset", "android-lab", "--free") == ["lab-2"]
    assert ids("--free") == ["lab-2", "lab-10"]


def test_show_and_devices_say_what_holds_what(lab, api, gate):
    job = until_running(api, api.jobs.submit(sh(gate, needs={"device:phone:id": "P8", "resources:cpu": "1"})))
    shown = lab.cli("fleet", "show", "lab-2").stdout
    for line in ("Slots +1 of 2 in use", f"Jobs +{job.id}", "resources:cpu: 1 of", "pool=lab", f"P8 +busy +{job.id}"):
        assert re.search(line, shown), line
    table = lab.cli("fleet", "devices", "--pool", "lab").stdout
    assert (column(table, "DEVICE"), column(table, "STATE")) == (["P6", "P8", "S23"], ["idle", "busy", "idle"])
    assert lab.json("fleet", "devices", "--pool", "ci") == []


def test_history_has_what_ran_and_what_happened_between_two_jobs(lab, api):
    def ran(bot):
        return api.jobs.wait(api.jobs.submit(sh("true"), bots=bot)).id

    before, first, _elsewhere = ran("lab-10"), ran("lab-10"), ran("build")
    api.fleet.drain("lab-10", reason="new cable")
    api.fleet.resume("lab-10")
    middle, last, after = ran("lab-10"), ran("lab-10"), ran("lab-10")
    table = lab.cli("fleet", "history", "lab-10", "--between", first, last).stdout
    rows = re.findall(r"^\S+ \S+  (job \d+|\w+)", table, re.MULTILINE)
    assert rows == [f"job {first}", "drained", "resumed", f"job {middle}", f"job {last}"]
    assert "new cable" in table
    whole = lab.json("fleet", "history", "lab-10")
    assert [job["id"] for job in whole["jobs"]][-5:] == [before, first, middle, last, after]
    assert whole["events"][0]["kind"] == "registered"
    assert "Only the newest 2" in lab.cli("fleet", "history", "lab-10", "--limit", 2).stderr


@pytest.mark.parametrize(("verb", "state"), [("drain", "draining"), ("quarantine", "quarantined")])
def test_a_held_bot_finishes_its_job_and_takes_no_other_until_resumed(lab, api, gate, verb, state):
    until_running(api, running := api.jobs.submit(sh(gate), bots="build"))
    assert lab.cli("fleet", verb, "build", "--reason", "bad fan").stdout == f"build is {state}: bad fan\n"
    waiting = api.jobs.submit(sh("true"), bots="build")
    gate.open()
    assert api.jobs.wait(running).state == "COMPLETED"
    why = api.jobs.why(waiting)
    assert why.state == "PENDING" and state in why.summary
    lab.cli("fleet", "resume", "build")
    assert api.jobs.wait(waiting).state == "COMPLETED"


def test_a_held_device_leaves_the_rest_of_its_bot_at_work(lab, api):
    said = lab.cli("fleet", "quarantine", "lab-2", "--device", "P8", "--reason", "cracked").stdout
    assert said == "P8 on lab-2 is quarantined: cracked\n"
    waiting = api.jobs.submit(sh("true", needs={"device:phone:model": "pixel-8"}))
    other = api.jobs.wait(api.jobs.submit(sh("true", needs={"device:phone:model": "pixel-8|pixel-6"})))
    assert (other.attempts[0].devices, api.jobs.get(waiting).state) == ({"phone": "P6"}, "PENDING")
    lab.cli("fleet", "resume", "lab-2", "--device", "P8")
    assert api.jobs.wait(waiting).attempts[0].devices == {"phone": "P8"}


def test_a_reservation_keeps_its_bots_for_its_jobs_until_it_ends(lab, api):
    lab.cli("fleet", "reserve", "release", "lab-2", "lab-10", "--until", "2099-01-01T00:00Z")
    assert api.fleet.get("lab-2").reserved_until == datetime(2099, 1, 1, tzinfo=UTC)
    outsiders = [api.jobs.submit(sh("true"), bots=bot) for bot in ("lab-2", "lab-10")]
    [insider] = submit(lab, "--reservation", "release", "--wait")
    assert api.jobs.get(insider).bot in ("lab-2", "lab-10")
    assert "reserved for 'release'" in api.jobs.why(outsiders[0]).summary
    assert [bot["id"] for bot in lab.json("fleet", "reserve", "release", "lab-2", "--release")] == ["lab-10"]
    assert api.jobs.wait(outsiders[0]).state == "COMPLETED"
    [bot] = api.fleet.reserve("release", "lab-10", datetime.now(UTC) + timedelta(seconds=1.5))
    assert api.jobs.wait(outsiders[1]).started_at >= bot.reserved_until


def test_run_goes_to_every_bot_at_once_and_prints_the_failures_output(lab, api, script, tmp_path):
    text = f"""
        touch {tmp_path}/here-$MATCHYARD_BOT_ID
        until [ $(ls {tmp_path} | grep -c here-) = 3 ]; do sleep 0.05; done
        echo "$MATCHYARD_BOT_ID got $1 $2 $WORD"
        case $MATCHYARD_BOT_ID in build) exit 2;; lab-2) echo trouble >&2; exit 5;; esac
    """
    done, jobs = run(lab, api, "--env", "WORD=w", "--tag", "t", "--priority", 3, script(text), "--", "-a", "b c")
    assert done.returncode == 5
    assert [(job.bot, job.name, job.tags, job.priority) for job in jobs] == [(b, "check.sh", ("t",), 3) for b in BOTS]
    assert "build got -a b c w\n" in done.stdout and "lab-2 got -a b c w\ntrouble\n" in done.stdout
    assert "lab-10" not in done.stdout
    assert "[3/3]" in done.stderr and "3 jobs: 1 completed, 2 failed" in done.stderr


@pytest.mark.parametrize(
    ("flags", "waves"),
    [(["--serial"], [1, 1, 1]), (["--batches", 2, "--repeat", 2], [2, 1, 2, 1])],
    ids=["serial", "batches"],
)
def test_run_starts_a_batch_when_the_last_has_ended(lab, api, script, flags, waves):
    done, jobs = run(lab, api, *flags, script("sleep 0.1"))
    assert done.returncode == 0
    assert [job.bot for job in jobs] == BOTS * (sum(waves) // 3)
    remaining = iter(jobs)
    batches = [list(itertools.islice(remaining, size)) for size in waves]
    for earlier, later in itertools.pairwise(batches):
        assert max(job.ended_at for job in earlier) <= min(job.started_at for job in later)
        assert {job.after_any for job in later} == {tuple(job.id for job in earlier)}


def test_run_stops_after_so_many_failures(lab, api, script):
    done, jobs = run(lab, api, "--serial", "--repeat", 2, "--stop-after-failures", 2, script("exit 3"))
    assert done.returncode == 3
    assert [job.state for job in jobs] == ["FAILED"] * 2 + ["CANCELLED"] * 4


def test_run_takes_python_files_archives_and_stored_digests(lab, api, script, tmp_path):
    def output(*arguments):
        return lab.cli("fleet", "run", "--pool", "ci", "--show-output", *arguments).stdout.splitlines()[1:]

    python = script("import sys; print('python', *sys.argv[1:])", "tool.py")
    with zipfile.ZipFile(tmp_path / "tool.zip", "w") as archive:
        archive.write(python, "__main__.py")
    assert output(python, "--", "file") == ["python file"]
    assert output(tmp_path / "tool.zip", "--", "archive") == ["python archive"]
    assert output(api.upload(tmp_path), "--name", "tool.py", "--", "folder") == ["python folder"]
    digest = lab.cli("cas", "upload-file", script("#!/bin/sh\necho stored")).stdout.split()[0]
    assert output(digest, "--name", "any") == ["stored"]


def test_run_warns_of_held_bots_and_fails_if_none_is_left(lab, api, script):
    api.fleet.quarantine("lab-2", "bad disk")
    done = lab.cli("fleet", "run", "--pool", "lab", "--json", script("true"))
    assert [job["bot"] for job in json.loads(done.stdout)] == ["lab-10"]
    assert "Warning: skipping lab-2, which is quarantined: bad disk" in done.stderr
    for flags, said in ((["--bot", "lab-2"], "was skipped"), (["-p", "gpu", "h100"], "3 lack gpu=h100")):
        done, jobs = run(lab, api, *flags, script("true"))
        assert (done.returncode, jobs) == (1, []) and said in done.stderr


def test_run_gives_up_on_a_bot_that_stays_busy_past_the_deadline(lab, api, script, gate):
    until_running(api, api.jobs.submit(sh(gate), bots="build", exclusive=True))
    done, [job] = run(lab, api, "--pool", "ci", "--deadline", "200ms", script("true"))
    assert (done.returncode, job.reason) == (1, "Deadline")
    assert f"job {job.id} on build: FAILED (Deadline)" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_run_goes_on_when_its_terminal_does_not(lab, api, script, gate, number):
    with started(lab, "fleet", "run", "--serial", "--group", group := unique(), script(gate)) as process:
        assert process.stderr.readline() == f"3 jobs on 3 bots, in group {group}\n"
        process.send_signal(number)
        assert process.wait() != 0
        assert "Traceback" not in process.stderr.read()
    gate.open()
    wait_until(lambda: [job.state for job in api.jobs.list(group=group)] == ["COMPLETED"] * 3, "the run to end")


@pytest.mark.parametrize("flags", [["--serial"], ["--pool", "ci", "--repeat", 3]], ids=["serial", "repeated"])
def test_cancelling_a_waiting_job_lets_no_later_one_jump_its_turn(lab, api, script, gate, flags):
    first, second, third = lab.json("fleet", "run", *flags, "--no-wait", script(gate))
    until_running(api, first)
    lab.cli("job", "cancel", second)
    assert api.jobs.why(third).summary == f"it waits for job {first} to end"
    gate.open()
    ran, _, last = api.jobs.wait_many([first, second, third])
    assert last.state == "COMPLETED" and last.started_at >= ran.ended_at


def test_a_retried_run_keeps_its_turns_and_its_failure_limit(lab, api, script):
    _, jobs = run(lab, api, "--batches", 2, "--repeat", 2, "--stop-after-failures", 2, script("exit 3"))
    # From the first turn, both; from the second, none; then one each. Not in order.
    late, one, other, middle = api.jobs.wait_many(lab.json("job", "retry", *(jobs[i].id for i in (5, 0, 1, 3))))
    assert [job.allowed_bots[0] for job in (one, other, middle, late)] == ["build", "lab-2", "build", "lab-10"]
    assert [job.after_any for job in (one, other, middle, late)] == [(), (), (one.id, other.id), (middle.id,)]
    assert [job.state for job in (one, other, middle, late)] == ["FAILED", "FAILED", "CANCELLED", "CANCELLED"]


def test_run_skips_a_bot_whose_fitting_device_is_held_and_warns_of_a_named_one_that_is_unfit(lab, api, script):
    api.fleet.quarantine("lab-2", "battery", device="P8")
    done, jobs = run(lab, api, "--serial", "--preset", "android-lab", "--bot", ",".join(BOTS), script("true"))
    assert (done.returncode, [job.bot for job in jobs]) == (0, ["lab-10"])
    assert "skipping lab-2, whose devices that fit are drained, quarantined, reserved or out of service" in done.stderr
    assert "skipping build, which does not fit" in done.stderr
    done, jobs = run(lab, api, "--pool", "lab", "--bot", "build", script("true"))
    assert (done.returncode, jobs) == (1, []) and "every bot that was named was skipped" in done.stderr


def test_each_takes_its_values_only_from_bots_that_would_run_the_job(lab, api):
    def bots(*flags):
        return [job.bot for job in api.jobs.get_many(submit(lab, "--wait", *flags))]

    api.fleet.quarantine("lab-2", "battery", device="P8")
    assert bots("--each", "id", "--preset", "android-lab") == ["lab-10"]
    lab.cli("fleet", "reserve", "mine", "lab-10", "--for", "1h")
    assert bots("--each", "device:phone:id", "--reservation", "mine") == ["lab-10"]
    assert bots("--each", "id") == ["build", "lab-2"]
    for name, warns in (("mine", False), ("mien", True)):
        said = lab.cli("job", "submit", "--reservation", name, "--", "true").stderr
        assert (f"no bot that fits is in the reservation '{name}'" in said) == warns
    assert "is an amount" in lab.cli("job", "submit", "--each", "resources:cpu", "--", "true", check=False).stderr


def test_a_hold_changes_nothing_that_was_not_asked_for(lab, api):
    def held():
        return [(one.state, one.reason) for one in (api.fleet.get("build"), *api.fleet.get("lab-2").devices)]

    api.fleet.quarantine("build", "bad disk")
    api.fleet.quarantine("lab-2", "battery", device="P8")
    before = held()
    assert lab.cli("fleet", "drain", "build").stdout == "build is quarantined: bad disk\n"
    lab.cli("fleet", "drain", "lab-2", "--device", "P8")
    assert "it is empty" in lab.cli("fleet", "resume", "build", "--device", "", check=False).stderr
    assert "has no device 'P6'" in lab.cli("fleet", "drain", "lab-2", "lab-10", "--device", "P6", check=False).stderr
    assert held() == before
