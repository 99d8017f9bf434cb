"""Usage reports of real jobs, from the command line, the Python API and the page."""

import pytest

from matchyard.client import Client, Command
from matchyard.common.errors import BadRequest, Unimplemented
from tests.server.conftest import BACK_ENDS, back_end
from tests.web.visits import Site

pytestmark = pytest.mark.xdist_group("server-replicas")  # Shares its PostgreSQL and S3.

BURN = Command(["sh", "-c", "i=0; while [ $i -lt 50000 ]; do i=$((i+1)); done"], needs={"device:phone:model": "p8"})


def start_bot(farm, **options):
    farm.start_bot("lab-1", "-w", "pool", "lab", "--device", "P8", "model=p8", **options)


def counts(report):
    return {row.name: (row.jobs, row.failed) for row in report.rows}


def test_a_report_agrees_with_the_jobs_and_outlasts_them_and_a_kill(farm):
    server = farm.start_server(http=True)
    start_bot(farm)
    with Client(farm.address) as api, Client(farm.address, instance_name="other") as other:
        burning = api.jobs.submit(BURN, account="<b>mobile", tags="mnemonic=Bench")
        jobs = api.jobs.wait_many([burning, api.jobs.submit(Command(["false"], needs={"pool": "lab"}))])
        other.jobs.wait(other.jobs.submit(Command(["true"]), account="guests"))
        server.kill()
        server.start()
        assert api.jobs.prune(0) == 3
        assert counts(other.usage("account")) == {"guests": (1, 0)}
        assert counts(api.usage("pool")) == {"": (2, 0), "lab": (1, 1)}
        assert counts(api.usage("mnemonic")) == {"Bench": (1, 0), "": (2, 1)}
        assert counts(api.usage("bot")) == {"lab-1": (3, 1)}
        [row], [attempt] = api.usage("device").rows, jobs[0].attempts
        assert row.name == "lab-1/P8" and row.cpu_seconds == attempt.cpu_seconds > 0
        assert row.slot_seconds == pytest.approx((attempt.ended_at - attempt.started_at).total_seconds(), abs=1e-4)
        assert row.wait_seconds == pytest.approx((attempt.started_at - jobs[0].submitted_at).total_seconds(), abs=1e-4)
        with pytest.raises(BadRequest, match="choose from user, account"):
            api.usage("team")

    report = farm.json("usage", "--by", "account", "--limit", "2")
    assert (len(report["rows"]), report["rows_left_out"], report["total"]["jobs"]) == (2, 1, 3)
    assert farm.json("usage", "--since", "3d", "--until", "2d")["rows"] == []
    assert "ends before it begins" in farm.cli("usage", "--until", "8d", check=False).stderr
    lines = [line.split()[:3] for line in farm.cli("usage", "--since", "1h", "--by", "bot").stdout.splitlines()]
    assert lines == [["BOT", "JOBS", "FAILED"], ["lab-1", "3", "1"], ["(all", "jobs)", "3"]]

    site = Site(server.http)
    page = site.get("/usage", by="account")
    assert all(text in page.text for text in ("Jobs 3 1 failed", "<b>mobile 1", "guests 1", "No account 1 1"))
    assert "mobile" not in site.get("/usage", by="account", instance=" other ").text
    assert "No job ended in this period" in site.get("/usage", since="3d", until="2d").text
    for query, problem in [({"since": "soon"}, "is not a time"), ({"by": "team"}, "choose from")]:
        assert (reply := site.get("/usage", **query)).status == 400 and problem in reply.text


@pytest.mark.slow
@pytest.mark.parametrize("kind", BACK_ENDS)
def test_the_jobs_of_a_released_server_are_counted_once(farm, released, request, kind):
    request.param = kind
    flags, env = back_end(request)
    server = farm.start_server(*flags, env=env | released)
    start_bot(farm, env=released)
    with Client(farm.address) as api:
        waiting = api.jobs.submit(Command(["true"], needs={"pool": "nowhere"}), account="waiting")
        api.jobs.wait(api.jobs.submit(BURN, account="folded"))
        assert len(list(api.jobs.list())) == 2
        with pytest.raises(Unimplemented, match="too old for usage reports"):
            api.usage()
        api.jobs.wait(api.jobs.submit(Command(["false"]), account="journalled"))
        server.kill()
        del server.env["PYTHONPATH"]
        server.start()
        assert counts(api.usage("account")) == {"folded": (1, 0), "journalled": (1, 1)}
        api.jobs.cancel(waiting)
        server.restart()
        assert counts(api.usage("account")) == {"folded": (1, 0), "journalled": (1, 1), "waiting": (1, 0)}
        assert counts(api.usage("device")) == {"lab-1/P8": (1, 0)}


@pytest.mark.slow
def test_a_migration_takes_the_sums_along(farm, postgres):
    old, store = farm.start_server(name="old"), postgres.new_database()
    with Client(old.address) as api:
        api.jobs.cancel(api.jobs.submit(Command(["true"]), account="moved"))
        api.jobs.prune(0)
    old.stop()
    for _ in range(2):
        farm.cli("migrate", "--data-dir", old.data_dir, "--store", store)
    with Client(farm.start_server("--store", store, name="new").address) as api:
        assert counts(api.usage("account")) == {"moved": (1, 0)}
