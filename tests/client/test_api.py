"""The Python API and the services behind it, where the command line does not reach."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from matchyard.client import Client, Command, Remote, fleet, jobs
from matchyard.client.logs import JOBS
from matchyard.client.submission import Submission
from matchyard.common.errors import BadRequest, NotFound, NotReady, SetupError, TimedOut, Unavailable
from matchyard.protos import jobs_pb2
from tests.cli.rig import Gate, sh, start_lab, unique, until_running
from tests.harness import ROOT

pytestmark = pytest.mark.xdist_group(__name__)
STUCK = sh("true", needs={"gpu": "h100"})


@pytest.fixture(scope="module")
def api(shared_farm):
    with Client(Remote(start_lab(shared_farm).address)) as client:
        yield client


def request_of(api, *specs, request_id=""):
    submission = Submission(api.connection)
    template = submission.template(STUCK, jobs_pb2.JobSpec())
    submission.send()
    request = jobs_pb2.SubmitJobsRequest(jobs=[template] * len(specs), request_id=request_id)
    for job, spec in zip(request.jobs, specs, strict=True):
        job.MergeFrom(jobs_pb2.JobSpec(**spec))
    return request


def test_the_manuals_examples_run(api, shared_farm, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MATCHYARD_REMOTE", shared_farm.address)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)), names)
    names["client"].close()
    first, explained, *ran = capsys.readouterr().out.splitlines()
    assert (first, ran) == (r"stdout b'tested\n'", ["lab-2 0", "lab-10 0"])
    assert explained.startswith("1 of 3 bots can start it")


def test_one_client_serves_many_threads(api):
    with ThreadPoolExecutor(8) as pool:
        said = list(pool.map(lambda number: api.execute(Command(["echo", str(number)])).stdout, range(24)))
    assert said == [b"%d\n" % number for number in range(24)]


def test_an_exception_in_the_caller_cancels_its_command(api, tmp_path):
    with pytest.raises(ZeroDivisionError):
        api.execute(sh(f"echo hello; {Gate(tmp_path / 'never')}"), on_output=lambda stream, data: 1 / 0)
    assert api.jobs.page(1).jobs[0].state == "CANCELLED"


def test_watch_tells_of_each_change(api, tmp_path):
    first, second = Gate(tmp_path / "first"), Gate(tmp_path / "second")
    changes = api.jobs.watch(api.jobs.submit(sh(second), after=api.jobs.submit(sh(first))))
    assert next(changes).reason == "Dependency"
    first.open()
    assert next(job for job in changes if job.state != "PENDING").state == "RUNNING"
    second.open()
    assert [job.state for job in changes] == ["COMPLETED"]


def test_waits_and_listings_go_on_past_one_requests_limit(api, monkeypatch):
    monkeypatch.setattr(jobs, "JOBS_PER_REQUEST_MAX", 2)
    monkeypatch.setattr(fleet, "PAGE_SIZE", 2)
    ids = api.jobs.submit_group([sh("true")] * 5)
    assert [job.state for job in api.jobs.wait_many(ids)] == ["COMPLETED"] * 5
    assert [bot.id for bot in api.fleet.list()] == ["build", "lab-2", "lab-10"]


def test_a_named_instance_lists_and_cancels_only_its_own_jobs(api, shared_farm):
    group = unique()
    with Client(Remote(shared_farm.address), instance_name="other") as other:
        ours, theirs = api.jobs.submit(STUCK, group=group), other.jobs.submit(STUCK, group=group)
        assert [job.id for job in other.jobs.list(group=group)] == [theirs]
        assert [job.id for job in api.jobs.list(group=group)] == [theirs, ours]
        assert other.jobs.cancel(group=group) == [theirs]


def test_a_submission_sent_twice_is_queued_once(api):
    request = request_of(api, *[{"group": (group := unique())}] * 3, request_id=unique())
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: list(api.connection.call(JOBS, "SubmitJobs", request).ids), range(4)))
    assert replies == [sorted(job.id for job in api.jobs.list(group=group))] * 4
    assert len(replies[0]) == 3


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"after": [-2]}, "no job before it"),
        ({"after_any": [0]}, "no job before it"),
        ({"after": [2**62]}, "there is no job"),
        ({"follows": 1}, "only an earlier job of its request"),
        ({"follows": -1, "bots": ["build"]}, "the same needs, bots and reservation"),
        ({"start_within_seconds": float("nan")}, "a deadline is from"),
        ({"tags": ["t"] * 65}, "the limit is 64"),
        ({"max_attempts": 101}, "the limit is 100"),
    ],
)
def test_one_bad_job_refuses_the_whole_submission(api, spec, said):
    request = request_of(api, {"group": (group := unique())}, spec)
    with pytest.raises((BadRequest, NotFound), match=said):
        api.connection.call(JOBS, "SubmitJobs", request)
    assert list(api.jobs.list(group=group)) == []


def test_a_pair_with_no_device_takes_the_whole_bot(api, tmp_path):
    gate = Gate(tmp_path / "gate")
    pair = api.jobs.submit_group([sh(gate), sh("true")], back_to_back=True, bots="build")
    until_running(api, pair[0])
    rival = api.jobs.submit(sh("true"), bots="build", priority=-1)
    gate.open()
    _, second, third = api.jobs.wait_many([*pair, rival])
    assert second.ended_at <= third.started_at


def test_each_failure_has_the_error_that_the_manual_names(api, tmp_path):
    waiting = api.jobs.submit(STUCK)
    with Client(Remote(f"unix:{tmp_path}/nothing")) as astray:
        cases = [
            (BadRequest, lambda: api.fleet.explain({"xcode": ">="})),
            (BadRequest, lambda: Command("echo hello")),
            (NotFound, lambda: api.fleet.get("nobody")),
            (NotReady, lambda: api.execute(Command(["no-such-program"]))),
            (NotReady, lambda: api.jobs.download(waiting, tmp_path)),
            (TimedOut, lambda: api.jobs.wait(waiting, timeout=0.05)),
            (Unavailable, astray.fleet.list),
            (TypeError, lambda: api.jobs.page(tags="misspelt")),
        ]
        for error, call in cases:
            with pytest.raises(error):
                call()


def test_any_timeout_will_do_for_a_job_that_has_ended(api):
    job = api.jobs.wait(api.jobs.submit(sh("true")))
    assert [api.jobs.wait(job.id, timeout) for timeout in (-1, 0, 3e9, 1e12, float("inf"))] == [job] * 5
    with pytest.raises(BadRequest, match="NaN"):
        api.jobs.wait(job.id, float("nan"))


def test_closing_a_client_ends_its_calls_with_our_own_error(api, shared_farm):
    client, job = Client(Remote(shared_farm.address)), api.jobs.submit(STUCK)
    next(changes := client.jobs.watch(job))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, changes)
        client.close()
        for call in (waiting.result, lambda: client.jobs.get(job), lambda: client.jobs.wait(job)):
            with pytest.raises(SetupError, match="has been closed"):
                call()
    api.jobs.cancel(job)
