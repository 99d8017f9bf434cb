"""`job list`, `show`, `wait`, `outputs`, `retry`, `cancel`, `prune` and `reproduce`."""

import json
import os
import re
import signal
import subprocess
from datetime import UTC, datetime

import psutil
import pytest

from matchyard.client import Client, Command, Remote
from matchyard.client.command import Upload
from matchyard.protos import dialect
from matchyard.protos import remote_execution_pb2 as re_pb
from tests.cli.rig import Gate, column, sh, started, submit, unique, until_printed, until_running
from tests.harness import MATCHYARD, wait_until

pytestmark = pytest.mark.xdist_group(__name__)
NOWHERE = {"gpu": "h100"}


def listed(lab, *filters):
    return [job["id"] for job in lab.json("job", "list", *filters)]


def test_filters_take_alternatives_except_that_all_tags_must_be_there(lab, api, monkeypatch):
    start = datetime.now(UTC).isoformat()
    monkeypatch.setenv("LOGNAME", "ada")
    with Client(Remote(lab.address)) as ada:
        a = ada.jobs.submit(sh("true", needs={"pool": "ci"}), name="a", account="x", group="g1", tags=["t", "u"])
    b = api.jobs.submit(sh("false"), name="b", account="y", group="g2", tags=["t"], bots="lab-2")
    api.jobs.wait_many([a, b])
    middle = datetime.now(UTC).isoformat()
    c = api.jobs.submit(sh("true", needs={"pool": "lab"}), name="c", reservation="r", tags=["u"])
    cases = {
        f"--id {a} --id {c}": [c, a],
        "--name a --name b": [b, a],
        "--user ada --user bob": [a],
        "--account y --account z": [b],
        "--group g1 --group g2 --name b --name c": [b],
        "--tag t --tag u": [a],
        "--pool ci --pool lab": [c, a],
        "--reservation r": [c],
        "--bot build,lab-2": [b, a],
        "--state failed --state PENDING": [c, b],
        f"--until {middle}": [b, a],
        f"--since {middle}": [c],
    }
    assert {flags: listed(lab, "--since", start, *flags.split()) for flags in cases} == cases


def test_pages_hold_each_job_once_while_more_arrive(lab, api):
    group = unique()
    ids = api.jobs.submit_group([sh("true", needs=NOWHERE)] * 1203, group=group)[::-1]
    first = lab.cli("job", "list", "--group", group, "--limit", 700)
    newer = api.jobs.submit(sh("true"), group=group)
    second = lab.cli(
        "job", "list", "--group", group, "--limit", 700, *re.search(r"--page \d+", first.stderr)[0].split()
    )
    assert list(map(int, column(first.stdout, "ID") + column(second.stdout, "ID"))) == ids
    assert second.stderr == ""
    assert listed(lab, "--group", group, "--all") == [newer, *ids]


def test_a_build_tools_action_is_a_job_tagged_from_its_metadata(lab, api):
    upload = Upload(api.connection)
    action = upload.add(Command(["echo", "compiled"]))
    upload.send()
    metadata = re_pb.RequestMetadata(tool_invocation_id=unique(), target_id="//app:lib", action_mnemonic="Cpp")
    execute = api.connection.method(re_pb.DESCRIPTOR.services_by_name["Execution"], "Execute")
    header = (dialect.REQUEST_METADATA_HEADER, metadata.SerializeToString())
    list(execute(re_pb.ExecuteRequest(action_digest=action.to_proto()), metadata=[header]))
    tags = [f"invocation={metadata.tool_invocation_id}", "target=//app:lib", "mnemonic=Cpp"]
    [job] = lab.json("job", "list", "--group", metadata.tool_invocation_id, *(f"--tag={tag}" for tag in tags))
    assert (job["name"], job["submitted"]) == ("//app:lib", False)
    assert api.jobs.get(job["id"]).command == ("echo", "compiled")
    assert api.jobs.output(job["id"])[0] == b"compiled\n"


def test_show_has_the_command_times_code_digests_and_attempts_of_several_jobs(lab, api):
    needs = {"device:phone:id": "P8"}
    ran = api.jobs.wait(api.jobs.submit(sh("echo x > f; exit 4", outputs=["f"], needs=needs), name="probe"))
    waiting = api.jobs.submit(sh("true", needs=NOWHERE))
    first, second = lab.cli("job", "show", ran.id, waiting).stdout.split(f"Job {waiting}\n")
    assert first.startswith(f"Job {ran.id}: probe\n")
    for line in (
        r"State +FAILED \(NonZeroExitCode\)",
        r"Exit code +4",
        r"Command +sh -c 'echo x > f; exit 4'",
        rf"Ended +{ran.ended_at.astimezone():%Y-%m-%d %H:%M:%S}",
        r"1 +lab-2 +phone=P8 .* exit code 4",
        rf"f +file +{ran.outputs[0].digest}",
    ):
        assert re.search(rf"^  {line}$", first, re.MULTILINE), line
    assert "PENDING (NoMatchingBot)" in second and "gpu=h100" in second
    [record] = lab.json("job", "show", ran.id)
    assert record["outputs"][0]["digest"] == str(ran.outputs[0].digest)
    assert datetime.fromisoformat(record["started_at"]) == ran.started_at


def test_wait_exits_with_the_worst_code(lab, api):
    ids = api.jobs.submit_group([sh("exit 2"), sh("exit 9"), sh("true")], group=(group := unique()))
    done = lab.cli("job", "wait", "--group", group, "--json", check=False)
    assert done.returncode == 9
    assert [(job["id"], job["exit_code"]) for job in json.loads(done.stdout)] == list(zip(ids, [2, 9, 0], strict=True))
    assert lab.cli("job", "wait", ids[2], "--timeout", 0).returncode == 0


def test_giving_up_or_interrupting_a_wait_leaves_the_job_alone(lab, api):
    job_id = api.jobs.submit(sh("true", needs=NOWHERE))
    done = lab.cli("job", "wait", job_id, "--timeout", "100ms", check=False)
    assert done.returncode == 1 and "1 job had not ended after 100ms" in done.stderr
    with started(lab, "job", "wait", job_id) as process:
        assert "waits: 0 of 3 bots" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert f"matchyard job cancel {job_id}" in process.stderr.read()
    assert api.jobs.get(job_id).state == "PENDING"


def test_outputs_downloads_files_folders_and_links(lab, api, tmp_path):
    line = "mkdir -p d/e; echo deep > d/e/f; echo x > tool; chmod +x tool; ln -s tool link"
    api.jobs.wait(job_id := api.jobs.submit(sh(line, outputs=["d", "tool", "link"])))
    paths = lab.cli("job", "outputs", job_id, tmp_path).stdout.split()
    assert sorted(paths) == [str(tmp_path / name) for name in ("d", "link", "tool")]
    assert (tmp_path / "d/e/f").read_text() == "deep\n"
    assert os.access(tmp_path / "tool", os.X_OK) and os.readlink(tmp_path / "link") == "tool"
    assert column(lab.cli("job", "outputs", job_id, "--list").stdout, "KIND") == ["directory", "symlink", "executable"]


def test_retry_runs_a_copy_without_its_dependencies(lab, api):
    failed = api.jobs.submit(sh("false"))
    job = api.jobs.wait(api.jobs.submit(sh("echo $MATCHYARD_JOB_ID"), after=failed, name="n", tags="t", bots="lab-2"))
    copy = api.jobs.get(int(lab.cli("job", "retry", job.id, "--wait").stdout))
    assert (copy.state, copy.name, copy.tags, copy.bot) == ("COMPLETED", "n", ("t",), "lab-2")
    assert api.jobs.output(copy.id)[0] == f"{copy.id}\n".encode()
    assert api.jobs.get(job.id).state == "FAILED"


def test_cancel_kills_what_runs_and_keeps_its_log(lab, api, gate):
    job_id = api.jobs.submit(sh(f"({gate}) & echo $!; wait"))
    until_printed(api, job_id, b"\n")
    child = int(api.jobs.output(job_id)[0])
    assert lab.cli("job", "cancel", job_id).stdout == f"{job_id}\n"
    wait_until(lambda: not psutil.pid_exists(child), "the job's child to be killed")
    assert api.jobs.get(job_id).state == "CANCELLED"
    assert lab.cli("job", "logs", job_id).stdout == f"{child}\n"
    assert lab.cli("job", "wait", job_id, check=False).returncode == 1


def test_cancel_by_group_or_tag_takes_those_jobs_alone(lab, api, gate):
    group, tag = unique(), unique()
    until_running(api, head := api.jobs.submit(sh(gate), group=group))
    chain = [head, *(api.jobs.submit(sh("true"), group=group, **{how: head}) for how in ("after", "after_any"))]
    tagged, spared = (api.jobs.submit(sh("true", needs=NOWHERE), tags=tags) for tags in ([tag, "t"], ["t"]))
    assert lab.json("job", "cancel", "--group", group) == chain
    assert lab.json("job", "cancel", "--tag", tag, "--tag", "t") == [tagged]
    assert [job.state for job in api.jobs.get_many([*chain, tagged, spared])] == ["CANCELLED"] * 4 + ["PENDING"]


def test_prune_forgets_ended_jobs_and_their_live_logs_but_no_unfinished_job(lab, api, gate, tmp_path):
    # A command that kills its supervisor leaves no result, and so only its live log.
    crash = Gate(tmp_path / "crash")
    running = api.jobs.submit(sh(gate))
    crashed = api.jobs.submit(sh(f"echo hello; {crash}; kill -KILL $PPID"), max_attempts=1)
    until_printed(api, crashed, b"hello")
    crash.open()
    api.jobs.wait(crashed)
    waiting = api.jobs.submit(sh("true"), after=running)

    def live_logs():
        return list(lab.server.data_dir.rglob("*.out"))

    assert lab.cli("job", "prune", "--older-than", "1h").stdout == "Pruned 0 jobs.\n"
    assert live_logs()
    ended = len(list(api.jobs.list())) - 2
    assert lab.json("job", "prune", "--older-than", 0) == {"pruned": ended}
    assert [job.id for job in api.jobs.list()] == [waiting, running]
    wait_until(lambda: not live_logs(), "the live logs to be removed")
    gate.open()
    assert api.jobs.wait(waiting).state == "COMPLETED"


def test_reproduce_runs_the_same_command_here(lab, api, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/word").write_text("yard")
    odd = "a 'b' \"c\" $(touch injected) `x`\n*"
    line = 'cat word > made/copy; printf "%s|%s|%s" "$ODD" "$1" "$MATCHYARD_JOB_ID"; exit 5'
    command = Command(["sh", "-c", line, "sh", odd], inputs=tmp_path / "in", outputs=["made/copy"], env={"ODD": odd})
    api.jobs.wait(job_id := api.jobs.submit(command))
    script = lab.cli("job", "reproduce", job_id, tmp_path / "a folder").stdout.removesuffix("\n")
    here = subprocess.run([script], capture_output=True, cwd=tmp_path)
    assert (here.returncode, here.stdout) == (5, f"{odd}|{odd}|{job_id}".encode())
    assert here.stdout == api.jobs.output(job_id)[0]
    assert (tmp_path / "a folder/inputs/made/copy").read_text() == "yard"
    assert not list(tmp_path.rglob("injected"))


def test_a_retried_pair_is_still_a_pair(lab, api):
    first, second = submit(lab, "--pool", "lab", "--then", "true", "--wait")
    after, before = api.jobs.wait_many(lab.json("job", "retry", second, first))
    assert (after.follows, after.bot, after.started_at) == (before.id, before.bot, before.ended_at)
    assert api.jobs.wait(*api.jobs.retry(second)).state == "COMPLETED"


def test_waiting_for_jobs_outlasts_the_pruning_of_some(lab, api, gate):
    quick, slow = api.jobs.submit(sh("true")), api.jobs.submit(sh(gate))
    with started(lab, "job", "wait", "--json", quick, slow) as process:
        while f"job {quick} on" not in (line := process.stderr.readline()):
            assert line
        assert api.jobs.prune(0)
        gate.open()
        assert [job["state"] for job in json.load(process.stdout)] == ["COMPLETED"] * 2
        assert process.wait() == 0


@pytest.mark.parametrize("closing", [">&-", "<&- >&- 2>&-"])
def test_a_closed_stdout_is_no_error(lab, api, closing):
    job = api.jobs.wait(api.jobs.submit(sh("echo out; echo err >&2")))
    for words in (["logs", str(job.id)], ["list", "--json"]):
        command = ["sh", "-c", f'exec "$@" {closing}', "sh", *MATCHYARD, "--remote", lab.address, "job", *words]
        assert subprocess.run(command, env=lab.env, timeout=100).returncode == 0
