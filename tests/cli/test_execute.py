"""`execute` and `explain`."""

import json
import os
import signal

import psutil
import pytest

from matchyard.cli.flags import INPUT_FOLDER, LARGE_INPUT_BYTES
from tests.cli.rig import column, sh, started, unique, until_running
from tests.harness import wait_until

pytestmark = pytest.mark.xdist_group(__name__)


def test_a_command_gets_its_inputs_and_returns_its_outputs_streams_and_code(lab, api, tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/sub/word").write_text("yard")
    line = "cp sub/word tool; chmod +x tool; cp tool plain; cp -r sub tree; cp sub/word marked; echo $A; echo e >&2"
    flags = ["--output", "tool", "--output", "tree", "--output-directory", tmp_path / "out", "--env", "A=b c"]
    flags += ["--output-file", "plain", "false", "--output-file", "marked", "true"]
    done = lab.cli("execute", "command", *flags, tmp_path / "in", "--", "sh", "-c", f"{line}; exit 7", check=False)
    assert (done.returncode, done.stdout) == (7, "b c\n")
    assert done.stderr.splitlines()[-1] == "e"
    assert (tmp_path / "out/tree/word").read_text() == "yard"
    modes = {name: os.access(tmp_path / "out" / name, os.X_OK) for name in ("tool", "plain", "marked")}
    assert modes == {"tool": True, "plain": False, "marked": True}
    assert api.jobs.page(1).jobs[0].name.startswith("sh -c 'cp sub/word tool;")


def test_the_input_folder_is_optional(lab, tmp_path):
    (tmp_path / "word").touch()
    assert lab.cli("execute", "command", "-p", "pool", "ci", "--", "sh", "-c", "ls; echo $0", "--").stdout == "--\n"
    assert lab.cli("execute", "command", "--", tmp_path, "ls").stdout == "word\n"


def test_a_large_input_folder_gets_a_remark(tmp_path, capsys):
    (tmp_path / ".venv").mkdir()
    for size, is_large in ((LARGE_INPUT_BYTES, False), (LARGE_INPUT_BYTES + 1, True)):
        with open(tmp_path / ".venv/sparse", "wb") as file:
            file.truncate(size)
        assert INPUT_FOLDER.convert(str(tmp_path), None, None) == tmp_path
        assert ("holds over 100 MiB" in capsys.readouterr().err) == is_large


def test_a_command_runs_every_time_unless_the_cache_is_asked_for(lab, tmp_path):
    (tmp_path / "in").mkdir()
    command = [tmp_path / "in", "--", "sh", "-c", f"echo run >> {tmp_path}/runs; echo said"]
    every = [["--json"], ["--json", "--cache"], ["--json", "--cache"], ["--json"]]
    results = [json.loads(lab.cli("execute", "command", *flags, *command).stdout) for flags in every]
    assert [result["cached"] for result in results] == [False, False, True, False]
    assert {result["stdout"] for result in results} == {"said\n"}
    assert (tmp_path / "runs").read_text() == "run\n" * 3


def test_a_timeout_exits_with_124_and_keeps_the_output(lab, tmp_path):
    done = lab.cli("execute", "command", "--timeout", "1s", tmp_path, "--", "sh", "-c", "echo a; sleep 99", check=False)
    assert (done.returncode, done.stdout) == (124, "a\n")
    assert "timed out after 1s" in done.stderr


def test_a_waiting_command_says_why_and_then_prints_as_it_runs(lab, api, new_gate, tmp_path):
    first, second = new_gate(), new_gate()
    until_running(api, api.jobs.submit(sh(first), bots="build", exclusive=True))
    line = f"echo early; {second}; echo late"
    with started(lab, "execute", "command", "-p", "xcode", "15.0", tmp_path, "--", "sh", "-c", line) as process:
        reason = process.stderr.readline()
        assert "waits: 0 of 3 bots can start it: 2 lack xcode=15.0; 1 fits" in reason
        first.open()
        assert process.stdout.readline() == "early\n"
        second.open()
        assert (process.stdout.read(), process.wait()) == ("late\n", 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_a_command_kills_it(lab, api, gate, tmp_path, number):
    with started(lab, "execute", "command", tmp_path, "--", "sh", "-c", f"echo $$; {gate}") as process:
        pid = int(process.stdout.readline())
        process.send_signal(number)
        assert process.wait() == 130
        said = process.stderr.read()
    [job] = api.jobs.page(1).jobs
    assert job.state == "CANCELLED" and said.splitlines()[-1] == f"cancelled job {job.id}"
    wait_until(lambda: not psutil.pid_exists(pid), "the command to be killed")


def test_dummies_complete_with_or_without_a_watcher(lab, api):
    waited = lab.json("execute", "request-dummy", "--number", 3, "--wait-for-completion", "--pool", "ci")
    assert [(one["done"], one["bot"], one["error"]) for one in waited] == [(True, "build", "")] * 3
    assert len(lab.cli("execute", "request-dummy", "--number", 2).stdout.splitlines()) == 2
    jobs = api.jobs.wait_many(job.id for job in api.jobs.list(name="dummy"))
    assert [job.state for job in jobs] == ["COMPLETED"] * 5


def test_connection_flags_stand_before_or_after_the_subcommand(lab, api):
    instance, astray = unique(), {"MATCHYARD_REMOTE": f"unix:{lab.folder}/nothing"}
    flags = ["--remote", f"grpc://{lab.address}", "--instance-name", instance]
    lab.cli(*flags, "execute", "request-dummy", "--wait-for-completion", env=astray)
    lab.cli("execute", *flags, "request-dummy", "--wait-for-completion", env=astray)
    listed = json.loads(lab.cli("job", "list", "--json", *flags, env=astray).stdout)
    assert [job["instance_name"] for job in listed] == [instance] * 2


def test_explain_tells_what_fits_what_is_busy_and_what_the_fleet_has_instead(lab, api, gate):
    until_running(api, api.jobs.submit(sh(gate, needs={"device:phone:id": "S23"})))
    table = lab.cli("explain", "--preset", "android-lab").stdout.split("\n\n")[1]
    assert column(table, "VERDICT") == ["fits", "busy", "unfit"]
    assert column(table, "WHICH") == ["lab-2", "lab-10", "build"]
    summary = lab.json("explain", "-p", "xcode", ">=15.2")["summary"]
    assert summary.startswith("0 of 3 bots can start it") and "1 has xcode=15.0, need >=15.2" in summary


def test_explain_suggests_a_near_spelling(lab):
    said = lab.cli("explain", "-p", "xcod", "15.0").stdout
    assert "did you mean 'xcode'?" in said
    assert "build, lab-2, lab-10" in said


def test_a_need_overrides_the_presets_value_for_its_key(lab, tmp_path):
    flags = ["--preset", "android-lab", "-p", "device:phone:api", "31"]
    assert lab.cli("execute", "command", *flags, tmp_path, "--", "printenv", "MATCHYARD_DEVICE_PHONE").stdout == "P6\n"
