"""`job submit`: its options, groups and dependencies, and the ways in which a job ends."""

import time

import pytest

from tests.cli.rig import sh, submit, unique, until_running
from tests.harness import wait_until

pytestmark = pytest.mark.xdist_group(__name__)


def test_submit_prints_the_id_alone_and_returns_while_the_job_goes_on(lab, api, gate):
    line = f"{gate}; echo $MATCHYARD_JOB_ID $MATCHYARD_BOT_ID $A $B"
    labels = ["--name", "n", "--group", "g", "--tag", "a", "--tag", "b=c", "--account", "acc", "--pool", "ci"]
    flags = [*labels, "--priority", -5, "--env", "A=1", "--env", "B"]
    done = lab.cli("job", "submit", *flags, "--", "sh", "-c", line, env={"B": "2", "LOGNAME": "ada"})
    job_id = int(done.stdout)
    assert (done.stdout, done.stderr) == (f"{job_id}\n", "")
    until_running(api, job_id)
    gate.open()
    job = api.jobs.wait(job_id)
    assert (job.state, job.exit_code, job.user, job.priority) == ("COMPLETED", 0, "ada", -5)
    assert (job.name, job.group, job.tags, job.account) == ("n", "g", ("a", "b=c"), "acc")
    assert api.jobs.output(job_id) == (f"{job_id} build 1 2\n".encode(), b"")


def test_one_jobs_output_folder_is_the_next_ones_input(lab, api, tmp_path):
    (tmp_path / "word").write_text("yard")
    [first] = submit(lab, "--input", tmp_path, "--output", "made", "--wait", line="mkdir made; cat word word > made/w")
    [second] = submit(lab, "--input-digest", api.jobs.get(first).outputs[0].digest, "--wait", line="cat w")
    assert api.jobs.output(second)[0] == b"yardyard"


def test_a_job_is_cached_only_if_asked(lab, api, tmp_path):
    line = f"echo run >> {tmp_path}/runs; echo said"
    ids = [submit(lab, *flags, "--wait", line=line)[0] for flags in (["--cache"], ["--cache"], [])]
    assert [job.cached for job in api.jobs.get_many(ids)] == [False, True, False]
    assert (tmp_path / "runs").read_text() == "run\n" * 2
    assert api.jobs.output(ids[1])[0] == b"said\n"


def test_a_lower_priority_number_runs_sooner(lab, api, gate):
    until_running(api, api.jobs.submit(sh(gate), bots="build", exclusive=True))
    ids = [submit(lab, "--bot", "build", "--exclusive", "--priority", number)[0] for number in (1, -1)]
    gate.open()
    late, soon = api.jobs.wait_many(ids)
    assert soon.ended_at <= late.started_at


def test_bot_takes_a_list_of_alternatives(lab, api):
    api.fleet.drain("lab-2")
    [job_id] = submit(lab, "--bot", "lab-2,lab-10", "--bot", "not-yet", "--wait")
    job = api.jobs.get(job_id)
    assert (job.allowed_bots, job.bot) == (("lab-2", "lab-10", "not-yet"), "lab-10")


@pytest.mark.parametrize(
    ("flags", "phones"),
    [
        (["--each", "device:phone:model"], ["S23", "P6", "P8"]),
        (["--each", "device:phone:model", "--preset", "android-lab"], ["S23", "P8"]),
        (["--each", "device:phone:id", "-p", "device:phone:id", "P8|P6"], ["P8", "P6"]),
    ],
    ids=["the fleet's values", "those that fit", "given serials"],
)
def test_each_submits_a_job_per_value_as_one_group(lab, api, flags, phones):
    done = lab.cli("job", "submit", *flags, "--wait", "--", "printenv", "MATCHYARD_DEVICE_PHONE")
    jobs = api.jobs.get_many(map(int, done.stdout.split()))
    assert [api.jobs.output(job.id)[0].decode().strip() for job in jobs] == phones
    assert {job.id for job in api.jobs.list(group=jobs[0].group)} == {job.id for job in jobs}
    assert f"job {jobs[0].id} is for {flags[1]}={jobs[0].needs[flags[1]][0]}" in done.stderr
    assert f"(phone={phones[0]}): COMPLETED" in done.stderr


@pytest.mark.slow
def test_each_refuses_to_take_masked_values_from_the_fleet_but_takes_given_ones(farm, tmp_path):
    (config := tmp_path / "farm.toml").write_text('[presets.signing]\nhas-token = "yes"')
    farm.start_server("--config", config)
    farm.start_bot("signer", "-w", "has-token", "yes", "--device", "P8", "api-key=abc")
    for flags in (["has-token"], ["has-token", "-p", "has-token", "*"], ["device:phone:api-key"]):
        refused = farm.cli("job", "submit", "--each", *flags, "--", "true", check=False)
        assert refused.returncode == 1 and f"hides the values of '{flags[0]}'" in refused.stderr
    assert farm.json("job", "list") == []
    (script := tmp_path / "check.sh").write_text("true")
    for given in (["-p", "has-token", "yes"], ["--preset", "signing"]):
        assert "COMPLETED" in farm.cli("job", "submit", "--each", "has-token", *given, "--wait", "--", "true").stderr
        assert "1 job: 1 completed" in farm.cli("fleet", "run", *given, script).stderr


def test_after_waits_for_success_and_after_any_for_any_end(lab, api, gate):
    good, bad = api.jobs.submit(sh(gate)), api.jobs.submit(sh(f"{gate}; exit 3"))
    [after_good] = submit(lab, "--after", good)
    [after_both] = submit(lab, "--after", f"{good},{bad}")
    [after_any] = submit(lab, "--after-any", bad)
    ids = [after_good, after_both, after_any, api.jobs.submit(sh("true"), after=after_both)]
    assert {(job.state, job.reason) for job in api.jobs.get_many(ids)} == {("PENDING", "Dependency")}
    assert f"job {good} to succeed" in lab.cli("job", "why", after_good).stdout
    gate.open()
    assert lab.cli("job", "wait", *ids, check=False).returncode == 1
    never = ("FAILED", "DependencyNeverSatisfied")
    assert [(job.state, job.reason) for job in api.jobs.get_many(ids)] == [("COMPLETED", None), never] * 2
    assert api.jobs.get(after_any).started_at >= api.jobs.get(bad).ended_at
    late = lab.cli("job", "submit", "--after", bad, "--wait", "--", "true", check=False)
    assert late.returncode == 1 and f"job {bad} ended FAILED" in late.stderr


def test_an_exclusive_job_has_its_bot_to_itself(lab, api, new_gate):
    first, second = new_gate(), new_gate()
    until_running(api, before := api.jobs.submit(sh(first), bots="build"))
    [whole] = submit(lab, "--bot", "build", "--exclusive", line=str(second))
    assert api.jobs.get(whole).reason == "WaitingForScheduling"
    first.open()
    until_running(api, whole)
    [after] = submit(lab, "--bot", "build", "--priority", -9)
    second.open()
    jobs = api.jobs.wait_many([before, whole, after])
    assert jobs[0].ended_at <= jobs[1].started_at <= jobs[1].ended_at <= jobs[2].started_at


def test_a_pair_runs_on_one_device_with_nothing_between(lab, api, gate):
    a, b = submit(lab, "--preset", "android-lab", "--then", "echo 'b side'", line=f"{gate}; exit 1")
    phone = until_running(api, a).attempts[0].devices["phone"]
    rival = api.jobs.submit(sh("true", needs={"device:phone:id": phone}), priority=-100)
    gate.open()
    _, second, third = api.jobs.wait_many([a, b, rival])
    assert second.attempts[0].devices == {"phone": phone}
    assert second.ended_at <= third.started_at
    assert api.jobs.output(b)[0] == b"b side\n"


@pytest.mark.parametrize(
    ("arguments", "status", "reason", "exit_code", "said"),
    [
        (["--", "sh", "-c", "exit 3"], 3, "NonZeroExitCode", 3, "matchyard job logs"),
        (["--", "sh", "-c", "kill -9 $$"], 137, "NonZeroExitCode", 137, "exit code 137"),
        (["--", "no-such-program"], 1, "JobLaunchFailure", None, "no-such-program"),
        (["--timeout", "100ms", "--", "sleep", "99"], 124, "Timeout", None, "timed out after 100ms"),
        (["--deadline", "100ms", "-p", "gpu", "h100", "--", "true"], 1, "Deadline", None, "3 lack gpu=h100"),
    ],
)
def test_a_failed_command_is_distinct_from_one_that_was_not_run(lab, api, arguments, status, reason, exit_code, said):
    done = lab.cli("job", "submit", "--wait", *arguments, check=False)
    job = api.jobs.get(int(done.stdout))
    assert (done.returncode, job.state, job.reason, job.exit_code) == (status, "FAILED", reason, exit_code)
    assert f"FAILED ({reason})" in done.stderr and said in done.stderr


def test_a_deadline_is_for_starting_only(lab, api, gate):
    [job_id] = submit(lab, "--deadline", "2s", line=str(gate))
    job = until_running(api, job_id)
    wait_until(lambda: time.time() > job.deadline_at.timestamp() + 0.3, "the deadline to pass")
    gate.open()
    assert api.jobs.wait(job_id).state == "COMPLETED"


def test_a_job_that_fits_no_bot_is_queued_with_a_warning(lab, api):
    done = lab.cli("job", "submit", "-p", "xcode", ">=16", "--name", unique(), "--", "true")
    assert "1 has xcode=15.0, need >=16" in done.stderr
    said = lab.cli("job", "why", done.stdout.strip()).stdout
    assert "is PENDING (NoMatchingBot)" in said and "1 has xcode=15.0, need >=16" in said
