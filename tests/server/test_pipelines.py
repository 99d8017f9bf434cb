"""Pipelines, throttles, retries and pre-emption through kills, a takeover, eviction and instance limits."""

import pytest

from matchyard.client import Client, InputFrom, Remote
from matchyard.common.errors import Denied, NotFound
from tests.access.secured import new_token
from tests.cli.rig import Gate, sh, until_printed, until_running
from tests.harness import wait_until


def survive(api, folder, kill):
    """Calls `kill` at each stage of a pipeline and of a pre-emption. The farm's bot has two slots."""
    built, tested, saved, done = (Gate(folder / name) for name in ("built", "tested", "saved", "done"))
    pipeline = api.jobs.pipeline()
    build = pipeline.add(sh(f"{built}; echo app > app", outputs=["app"]))
    line = f"mkdir {folder}/$N || {{ echo again; {tested}; echo $N $(cat app) > out; exit; }}; echo flaked; exit 1"
    tests = pipeline.add(sh(line, outputs=["out"]), input_from=build, each_env={"N": [1, 2]}, retries=1, max_running=1)
    report = pipeline.add([sh("sort r/*/out")] * 2, input_from=InputFrom(tests, "r"), back_to_back=True)
    pipeline.submit()
    kill()
    built.open()
    until_printed(api, tests.ids[0], b"again")
    kill()
    assert "at its limit of 1 running job" in api.jobs.why(tests.ids[1]).summary
    tested.open()
    assert [job.state for job in api.jobs.wait_many(report.ids)] == ["COMPLETED"] * 2
    assert [api.jobs.output(job_id)[0] for job_id in report.ids] == [b"1 app\n2 app\n"] * 2

    line = f"trap 'echo saving; {saved}; echo saved; exit' TERM; echo begun; {done}"
    soak = api.jobs.submit(sh(line, grace=100), preemptible=True, priority=5, max_attempts=1)
    until_printed(api, soak, b"begun")
    urgent = api.jobs.submit(sh("true"), exclusive=True, priority=9)
    api.jobs.update(urgent, priority=0)
    until_printed(api, soak, b"saving")
    kill()
    assert f"({soak}) is being stopped" in api.jobs.why(urgent).summary
    saved.open()
    ended = api.jobs.wait(urgent).ended_at
    done.open()
    job = api.jobs.wait(soak)
    assert (job.state, len(job.attempts)) == ("COMPLETED", 2) and ended <= job.started_at
    assert api.jobs.output(soak, attempt=1)[0] == b"begun\nsaving\nsaved\n"
    assert [api.jobs.output(job_id, attempt=1)[0] for job_id in tests.ids] == [b"flaked\n"] * 2


@pytest.mark.slow
def test_all_of_it_survives_kills(start, farm):
    server = start()
    farm.start_bot("only")
    with Client(server.address) as api:
        survive(api, farm.folder, server.restart)


@pytest.mark.slow
def test_all_of_it_survives_takeovers(farm, postgres, s3):
    flags = ["--store", postgres.new_database(), "--blobs", s3.new_bucket()]
    servers = [farm.start_server(*flags, name=name, env=s3.env) for name in "ab"]
    both = ",".join(server.address for server in servers)
    farm.start_bot("only", "--remote", both)

    def kill_leader():
        leader, follower = servers
        takeovers = follower.log.count("now schedules")
        leader.kill()
        wait_until(lambda: follower.log.count("now schedules") > takeovers, "a takeover")
        leader.start()
        servers.reverse()

    with Client(both) as api:
        survive(api, farm.folder, kill_leader)


def test_outputs_that_a_job_waits_for_are_neither_evicted_nor_pruned(farm):
    server, gate = farm.start_server("--max-storage", "4MiB"), Gate(farm.folder / "gate")
    farm.start_bot("only")
    with Client(server.address) as api:
        large = sh("head -c 500000 /dev/urandom > out", outputs=["out"])
        kept, lost = api.jobs.submit_group([large] * 2)
        taker = api.jobs.submit(sh("wc -c < out"), input_from=kept, after=api.jobs.submit(sh(gate)))
        api.jobs.wait_many([kept, lost])
        for after_kill in (False, True):
            if after_kill:
                server.restart()
            api.jobs.wait_many(api.jobs.submit_group([large] * 16))
        late = api.jobs.wait(api.jobs.submit(sh("true"), input_from=lost))
        assert f"the outputs of job {lost}: they are no longer in the store" in late.message
        api.jobs.prune(0)
        assert [job.id for job in api.jobs.list(state="COMPLETED")] == [kept]
        gate.open()
        assert (api.jobs.wait(taker).state, api.jobs.output(taker)[0]) == ("COMPLETED", b"500000\n")
        assert api.jobs.download(kept, farm.folder / "kept")[0].stat().st_size == 500_000


def test_limited_users_learn_nothing_of_each_other_through_preemption_or_inputs(farm):
    server, saved = farm.start_server("--auth"), Gate(farm.folder / "saved")
    farm.start_bot("shared", "--slots", "1", "--auth-token", new_token(farm, "bot", "bot"))

    def client(name, instance):
        token = new_token(farm, name, "client", [instance])
        return Client(Remote(server.address, instance_name=instance, auth_token=token))

    with client("ann", "a") as ann, client("amy", "a") as amy, client("bob", "b") as bob:
        line = f"trap 'echo saving; {saved}; exit' TERM; echo begun; sleep 600 & wait"
        soak = ann.jobs.submit(sh(line, grace=100), preemptible=True, priority=5, group="ours")
        until_printed(ann, soak, b"begun")
        urgent = bob.jobs.submit(sh("sleep 600"))
        until_printed(ann, soak, b"saving")
        assert "pre-empted by a job of another instance" in ann.jobs.why(soak).summary
        assert "1 pre-emptible job is being stopped" in bob.jobs.why(urgent).summary
        saved.open()
        until_running(bob, urgent)
        with pytest.raises(Denied):
            amy.jobs.update(soak, priority=-9)
        for refused in (lambda: bob.jobs.submit(sh("true"), input_from=soak), lambda: bob.jobs.retry(group="ours")):
            with pytest.raises(NotFound):
                refused()
