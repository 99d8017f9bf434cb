"""Taking bots out for maintenance, and finding out what ran on them."""

from datetime import UTC, datetime, timedelta

import pytest

from matchyard.client import Client, __version__
from matchyard.common.errors import BadRequest, NotReady, TimedOut
from tests.cli.rig import sh, started, until_running

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.slow]


def test_drain_waits_until_the_last_job_has_ended(lab, api, gate):
    job_id = until_running(api, api.jobs.submit(sh(gate), bots="build")).id
    with started(lab, "fleet", "drain", "build", "lab-2", "--wait") as process:
        assert process.stderr.readline() == f"waiting for 1 job ({job_id})\n"
        gate.open()
        assert process.wait() == 0 and process.stdout.read() == "build is draining\nlab-2 is draining\n"
    assert api.jobs.get(job_id).state == "COMPLETED"


def test_a_wait_for_a_drain_covers_one_device_and_ends_at_a_timeout_or_a_resume(api, gate):
    until_running(api, api.jobs.submit(sh(gate, needs={"device:phone:id": "P8"})))
    assert api.fleet.drain("lab-2", device="P6", wait=True, timeout=60).job_ids
    with pytest.raises(TimedOut, match="the drain stays in force"):
        api.fleet.drain("lab-2", device="P8", wait=True, timeout=0)
    with pytest.raises(NotReady, match="P8 on lab-2 is in service"):
        api.fleet.wait_drained("lab-2", device="P8", on_progress=lambda _: api.fleet.resume("lab-2", device="P8"))


def test_the_job_that_starts_as_a_pair_ends_is_no_intruder(api, gate):
    first, second = api.jobs.submit_group([sh(gate), sh("true")], back_to_back=True, bots="build")
    until_running(api, first)
    later = api.jobs.submit(sh("true"), bots="build")
    gate.open()
    assert api.jobs.wait(later).started_at == api.jobs.get(second).ended_at
    assert [job.id for job in api.fleet.history("build", between=(first, second)).jobs] == [first, second]
    assert [job.id for job in api.fleet.history("build", between=(second, later)).jobs] == [second, later]


def test_one_device_is_borrowed_and_given_back(lab, api):
    shown = lab.cli("fleet", "reserve", "debug", "lab-2", "--device", "P8", "--for", "1:00:00").stdout
    [until] = [one.reserved_until for one in api.fleet.devices() if one.reservation]
    assert round((until - datetime.now(UTC)) / timedelta(hours=1), 1) == 1
    assert lab.cli("job", "submit", "--reservation", "debug", "-p", "device:phone:id=P8", "true").stderr == ""
    assert "reserved for debug until" in shown and "P8 reserved for debug" in lab.cli("fleet", "list").stdout
    assert api.fleet.values_of("device:phone:model", reservation="debug") == ["pixel-8"]
    skipped = {}
    assert api.fleet.values_of("device:phone:model", on_skipped=skipped.__setitem__) == ["galaxy", "pixel-6"]
    assert skipped == {"pixel-8": "P8 on lab-2 is reserved for debug"}
    phone = sh("true", needs={"device:phone:model": "pixel-6|pixel-8"})
    ids = [api.jobs.submit(phone, reservation=name) for name in ("debug", "")]
    assert [api.jobs.wait(job_id).attempts[0].devices["phone"] for job_id in ids] == ["P8", "P6"]
    assert "reserved" not in lab.cli("fleet", "reserve", "debug", "lab-2", "--device", "P8", "--release").stdout


def test_a_time_is_a_datetime_or_a_timedelta(api):
    [bot] = api.fleet.reserve("debug", "build", timedelta(hours=2))
    assert round((bot.reserved_until - datetime.now(UTC)) / timedelta(hours=1), 1) == 2
    for call in (lambda: api.fleet.reserve("debug", "build", 7200), lambda: api.jobs.page(since=7200)):
        with pytest.raises(BadRequest, match="a datetime or a timedelta, not int"):
            call()


def test_a_history_shows_the_values_of_a_sweep(lab, api):
    api.jobs.wait_many(api.jobs.submit_group([sh("true")], each_env={"SEED": [7]}, name="fuzz", bots="build"))
    assert "fuzz SEED=7: COMPLETED" in lab.cli("fleet", "history", "build").stdout


def test_a_bot_of_another_version_makes_the_list_show_versions(farm, tmp_path):
    (metadata := tmp_path / "packages" / "matchyard-9.9.dist-info" / "METADATA").parent.mkdir(parents=True)
    metadata.write_text("Name: matchyard\nVersion: 9.9\n")
    farm.start_server()
    farm.start_bot("a")
    farm.start_bot("b", env={"PYTHONPATH": str(tmp_path / "packages")})
    header, ours, other = farm.cli("fleet", "list").stdout.splitlines()
    assert "VERSION" in header and f"matchyard {__version__}" in ours and "matchyard 9.9" in other


def test_a_rollout_awaits_each_restart_through_a_kill_and_a_dead_bot_is_forgotten(farm, tmp_path):
    server = farm.start_server()
    bots = {name: farm.start_bot(name) for name in "abc"}
    for name, bot in bots.items():
        (tmp_path / f"{name}.pid").write_text(str(bot.pid))
    (tmp_path / "stop.sh").write_text(f"echo upgraded; kill $(cat {tmp_path}/$MATCHYARD_BOT_ID.pid)")
    flags = ["--serial", "--await-restart", "6s", "--stop-after-failures", "1"]
    with Client(farm.address) as api, started(farm, "fleet", "run", *flags, "stop.sh") as process:
        assert bots["a"].popen.wait(60) == 0
        server.restart()
        assert "for a to start again" in api.jobs.why(1).summary and api.jobs.get(2).state == "PENDING"
        bots["a"].start()
        output = process.communicate()[0]
        assert process.returncode and "the bot 'b' did not come back within 6s" in output and "upgraded" in output
        assert [api.jobs.get(job_id).state for job_id in (1, 2, 3)] == ["COMPLETED", "FAILED", "CANCELLED"]
        assert api.jobs.output(1)[0] == b"upgraded\n" and api.jobs.get(1).phases["restart"] > 0
        assert api.jobs.get(2).phases["lost"] == 0

        api.fleet.quarantine("b", "never came back")
        pinned = api.jobs.submit(sh("true"), bots="b")
        assert "stop it first" in farm.cli("fleet", "forget", "c", check=False).stderr
        assert farm.cli("fleet", "forget", "b").stdout == f"b is forgotten; 1 pinned job failed: {pinned}\n"
        api.fleet.drain("a")
        server.restart()
        assert [bot.id for bot in api.fleet.list()] == ["a", "c"]
        assert api.jobs.get(pinned).reason == "NoMatchingBot"
        assert api.fleet.history("b").events[-1].kind == "forgotten"
    (tmp_path / "stop.sh").write_text(f"kill $(cat {tmp_path}/c.pid); sleep 1")
    assert "the script succeeded on c, now dead" in farm.cli("fleet", "run", "--bot", "c", "stop.sh").stderr
