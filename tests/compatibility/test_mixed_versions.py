"""The released CLI and bot with today's server, and today's CLI and bot with the released server."""

import json
import os

import pytest

from matchyard.client import Client
from tests.cli.rig import PRESETS, Gate, sh, until_printed
from tests.harness import Farm, wait_until

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.slow]


class Mixed:
    """A farm whose CLI and bots are of one version, and whose server is of the other."""

    def __init__(self, farm, env):
        self.farm, self.env, self.folder = farm, env, farm.folder

    def cli(self, line, *more, **options):
        return self.farm.cli(*line.split(), *more, env=self.env, **options)

    def json(self, line):
        return json.loads(self.cli(line, "--json").stdout)

    def submit(self, flags, script):
        return int(self.cli(f"job submit {flags} -- sh -c", script).stdout)

    def job(self, job_id):
        return self.json(f"job show {job_id}")[0]


@pytest.fixture(scope="module", params=["released CLI and bot", "released server"])
def mixed(request, released, tmp_path_factory):
    server_env, other_env = (released, {}) if request.param == "released server" else ({}, released)
    with Farm(tmp_path_factory.mktemp("mixed")) as farm:
        (config := farm.folder / "farm.toml").write_text(PRESETS)
        farm.start_server("--config", config, env=server_env)
        farm.start_bot("lab", "-w", "pool", "lab", "--device", "P8", "model=pixel-8,api=34", env=other_env)
        yield Mixed(farm, other_env)


def test_a_command_runs_with_inputs_and_outputs_and_is_cached(mixed):
    (inputs := mixed.folder / "in").mkdir()
    (inputs / "words").write_text("pear\napple\n")
    (inputs / "large").write_bytes(large := os.urandom(5 << 20))
    line = "execute command --cache --json --output made --output-directory out in -- sh -c"
    script = "mkdir made; sort words > made/sorted; cat large large > made/large; echo done"
    first, second = (json.loads(mixed.cli(line, script).stdout) for _ in range(2))
    assert (first["stdout"], first["bot"], first["cached"], second["cached"]) == ("done\n", "lab", False, True)
    assert (mixed.folder / "out/made/sorted").read_text() == "apple\npear\n"
    assert (mixed.folder / "out/made/large").read_bytes() == large * 2


def test_a_jobs_outputs_can_be_listed_and_downloaded(mixed):
    job_id = mixed.submit("--wait --output report", "echo passed > report")
    assert [output["path"] for output in mixed.json(f"job outputs --list {job_id}")] == ["report"]
    mixed.cli(f"job outputs {job_id} reports")
    assert (mixed.folder / "reports/report").read_text() == "passed\n"


def test_each_way_of_ending_keeps_its_reason_and_exit_code(mixed):
    failed = mixed.submit("--group endings", "echo oops >&2; exit 3")
    mixed.submit(f"--group endings --after {failed}", "true")
    mixed.submit("--group endings --timeout 200ms", "exec sleep 60")
    mixed.submit("--group endings --deadline 200ms -p pool nowhere", "true")
    mixed.cli("job submit --group endings -- ./no-such-program")
    waited = mixed.cli("job wait --group endings --json", check=False)
    reasons = {job["reason"] for job in json.loads(waited.stdout)}
    assert reasons == {"NonZeroExitCode", "DependencyNeverSatisfied", "Timeout", "Deadline", "JobLaunchFailure"}
    assert waited.returncode == 124
    assert mixed.cli(f"job logs {failed}").stderr == "oops\n"
    assert mixed.cli(f"job retry --wait {failed}", check=False).returncode == 3
    assert len(mixed.json("job list --group endings --state FAILED")) == 6


def test_a_running_job_shows_its_output_holds_its_device_and_can_be_cancelled(mixed):
    running = mixed.submit("--preset android-lab", "echo started; exec sleep 600")
    wait_until(lambda: mixed.cli(f"job logs {running}").stdout == "started\n", "live output")
    assert [device["job_id"] for device in mixed.json("fleet devices")] == [running]
    queued = mixed.submit("--preset android-lab", "true")
    assert [row["verdict"] for row in mixed.json(f"job why {queued}")["rows"]] == ["busy"]
    assert mixed.json(f"job cancel {running}") == [running]
    assert mixed.json(f"job wait {queued}")[0]["attempts"][0]["devices"] == {"phone": "P8"}
    assert mixed.job(running)["state"] == "CANCELLED"


def test_the_fleet_can_be_steered(mixed):
    assert mixed.json("fleet drain lab")[0]["state"] == "draining"
    held = mixed.submit("", "true")
    assert mixed.job(held)["state"] == "PENDING"
    mixed.cli("fleet resume lab")
    mixed.cli(f"job wait {held}")
    assert mixed.json("fleet reserve nightly lab --until 1h")[0]["reservation"] == "nightly"
    assert mixed.json("fleet reserve nightly --release") == []
    (mixed.folder / "check.sh").write_text("echo checked")
    assert [job["bot"] for job in mixed.json("fleet run --pool lab check.sh")] == ["lab"]
    assert {"drained", "resumed"} <= {event["kind"] for event in mixed.json("fleet history lab")["events"]}
    assert [row["verdict"] for row in mixed.json("explain -p pool other")["rows"]] == ["unfit"]


def test_newer_fleet_commands_are_refused_by_a_released_server_and_work_with_a_released_bot(mixed):
    if not mixed.env:
        (mixed.folder / "stop.sh").write_text("true")
        for line in ("forget lab", "reserve debug lab --device P8 --for 1h", "run --await-restart 1m stop.sh"):
            assert "the server is too old for" in mixed.cli(f"fleet {line}", check=False).stderr
        return
    mixed.farm.cli("fleet", "reserve", "debug", "lab", "--device", "P8", "--for", "1h")
    assert [device["state"] for device in mixed.json("fleet devices")] == ["idle"]
    mixed.submit("--wait --reservation debug -p device:phone:id P8", "true")
    assert mixed.json("fleet reserve debug --release") == []


def test_a_job_outlives_a_restart_of_the_server(mixed):
    gate = Gate(mixed.folder / "gate")
    job_id = mixed.submit("", f"echo started; {gate}; echo ended")
    wait_until(lambda: mixed.cli(f"job logs {job_id}").stdout, "the job to start")
    mixed.farm.server.restart()
    gate.open()
    assert len(mixed.json(f"job wait {job_id}")[0]["attempts"]) == 1
    assert mixed.cli(f"job logs {job_id}").stdout == "started\nended\n"


def test_a_released_bot_and_cli_cope_with_pipelines_retries_and_preemption(mixed):
    if not mixed.env:
        for flags in ("--input-from 1", "--retries 1", "--preemptible", "--each-env A=1 --max-running 1"):
            assert "the server is too old for" in mixed.cli(f"job submit {flags} -- true", check=False).stderr
        assert "the server is too old for" in mixed.cli("job wait --group any --latest", check=False).stderr
        swept = mixed.cli("job submit --wait --each pool --each-env A=1 -- printenv A MATCHYARD_EACH_POOL").stdout
        assert mixed.cli(f"job logs {swept}").stdout == "1\nlab\n"
        return
    gate = Gate(mixed.folder / "soaked")
    with Client(mixed.farm.address) as api:
        soak = api.jobs.submit(sh(f"echo begun; {gate}; echo > out", outputs=["out"]), preemptible=True, priority=1)
        test = api.jobs.submit(sh("ls; exit 1"), input_from=soak, retries=1)
        until_printed(api, soak, b"begun")
        mixed.submit("--exclusive --wait", "true")
        gate.open()
        jobs = json.loads(mixed.cli(f"job wait {soak} {test} --json", check=False).stdout)
        assert [(job["state"], len(job["attempts"])) for job in jobs] == [("COMPLETED", 2), ("FAILED", 2)]
        assert [api.jobs.output(job_id, attempt=1)[0] for job_id in (soak, test)] == [b"begun\n", b"out\n"]
