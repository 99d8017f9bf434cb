"""One job for each value of a variable or a need, and the limit on how many of them run at once."""

import pytest

from matchyard.cli.sweep_values import parse_each_env
from matchyard.client import Client, Remote
from matchyard.common.errors import BadRequest
from tests.cli.rig import sh, submit, until_running
from tests.harness import wait_until

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.slow]

MODEL = "device:phone:model"


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a,b, c", ["a", "b", "c"]),
        ("1..3,7", ["1", "2", "3", "7"]),
        ("-1..1", ["-1", "0", "1"]),
        ("08..10", ["08", "09", "10"]),
        ("a\r\nb\n", ["a", "b"]),
        (r"-O2 -g,x\,y,k=v,v1..v2,../up,1.5", ["-O2 -g", "x,y", "k=v", "v1..v2", "../up", "1.5"]),
    ],
)
def test_values_are_a_list_or_a_range(text, values):
    assert parse_each_env(f"N={text}") == ("N", values)


@pytest.mark.parametrize(
    "text", ["N", "=a", "N=", "N=a,,b", "N=3..1", "N=1..", "N=1...5", "N=1..9..2", "N=1..99999999999"]
)
def test_other_values_are_refused(text):
    with pytest.raises(BadRequest):
        parse_each_env(text)


def test_a_sweep_is_the_product_and_each_job_knows_and_shows_its_values(lab, api):
    flags = [
        "--each",
        MODEL,
        "--preset",
        "android-lab",
        "--each-env",
        "A=x,y",
        "--each-env",
        "B=1..2",
        "--name",
        "fuzz",
    ]
    jobs = api.jobs.wait_many(submit(lab, *flags, line="echo $MATCHYARD_EACH_DEVICE_PHONE_MODEL $A $B"))
    expected = [[model, a, b] for model in ("galaxy", "pixel-8") for a in "xy" for b in "12"]
    assert [api.jobs.output(job.id)[0].decode().split() for job in jobs] == expected
    assert [job.sweep for job in jobs] == [dict(zip((MODEL, "A", "B"), values, strict=True)) for values in expected]
    assert {(job.name, job.group) for job in jobs} == {("fuzz", jobs[0].group)}
    assert lab.cli("job", "list", "--group", jobs[0].group).stdout.endswith("  fuzz model=galaxy A=x B=1\n")


def test_several_needs_make_only_the_combinations_that_the_fleet_has(api):
    ids = api.jobs.submit_group([sh("true")], each=["id", MODEL], bots=["lab-2", "lab-10"])
    pairs = [tuple(job.sweep.values()) for job in api.jobs.wait_many(ids)]
    assert pairs == [("lab-2", "pixel-6"), ("lab-2", "pixel-8"), ("lab-10", "galaxy")]


def test_a_sweep_masks_secrets_and_refuses_what_it_cannot_mean(api):
    [job_id] = api.jobs.submit_group([sh("true")], each_env={"API_TOKEN": "hunter2"})
    assert api.jobs.get(job_id).sweep == {"API_TOKEN": "***"}
    for each_env in ({"A": []}, {"A": range(10**12)}, {"A": range(200), "B": range(200)}, {"SET": [1]}, {"A=B": [1]}):
        with pytest.raises(BadRequest):
            api.jobs.submit_group([sh("true", env={"SET": "0"})], each_env=each_env)


def skipped(api, key, needs=(), **options):
    warnings = []
    api.jobs.submit_group([sh("true", needs=needs)], each=key, on_warning=warnings.append, **options)
    return warnings


def test_each_warns_of_a_value_that_it_skips(lab, api):
    assert skipped(api, MODEL) == []
    api.fleet.quarantine("lab-2", "cracked", device="P6")
    done = lab.cli("job", "submit", "--each", MODEL, "--", "true")
    assert len(done.stdout.split()) == 2
    assert f"Warning: skipping {MODEL}=pixel-6: P6 on lab-2 is quarantined (cracked)\n" in done.stderr
    assert skipped(api, MODEL, {"device:phone:api": ">=33"}) == []
    api.fleet.quarantine("build", "no disk")
    assert skipped(api, "pool") == ["skipping pool=ci: build is quarantined (no disk)"]
    with pytest.warns(UserWarning, match="pixel-6"):
        api.jobs.submit_group([sh("true")], each=MODEL)


def test_each_warns_of_a_phone_that_is_unplugged_or_whose_host_has_stopped(farm):
    farm.start_server()
    farm.start_bot("a", "--device", "P8", "model=pixel-8,api=34")
    bot = farm.start_bot("b", "--device", "P6", "model=pixel-6,api=31")
    with Client(Remote(farm.address)) as api:
        bot.stop()
        assert skipped(api, MODEL) == [f"skipping {MODEL}=pixel-6: b is dead (stopped)"]
        farm.start_bot("b", wait=False)
        wait_until(lambda: api.fleet.get("b").missing_devices)
        assert skipped(api, MODEL) == [f"skipping {MODEL}=pixel-6: P6 on b is missing"]
        assert skipped(api, MODEL, {"device:phone:api": ">=33"}) == []


def test_a_throttled_group_leaves_room_for_others_and_says_why_it_waits(lab, api, gate):
    ids = submit(lab, "--each-env", "N=1..5", "--max-running", 2, line=gate)
    for job_id in ids[:2]:
        until_running(api, job_id)
    assert api.jobs.wait(api.jobs.submit(sh("true"))).state == "COMPLETED"
    assert "is at its limit of 2 running jobs" in api.jobs.why(ids[2]).summary
    gate.open()
    jobs = api.jobs.wait_many(ids)
    assert max(sum(one.started_at <= job.started_at < one.ended_at for one in jobs) for job in jobs) == 2
