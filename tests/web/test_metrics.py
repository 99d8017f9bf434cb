"""Metrics, health and logs, as a monitoring system reads them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from matchyard.client import Client, Command
from matchyard.protos import fleet_pb2
from matchyard.scheduler.engine.fleet.overview import BOTS_LOOKED_AT_MAX
from matchyard.scheduler.web.metrics import DEMAND_KEPT_SECONDS, DEMANDS_MAX, OTHER, Demand
from matchyard.scheduler.web.pages.overview import SHAPES_SHOWN
from tests.harness import ROOT, wait_until
from tests.server.wire import Wire
from tests.web.visits import HTML, Site


def test_metrics_and_logs_tell_what_happened(farm):
    (config := farm.folder / "matchyard.toml").write_text('[on-demand.pods]\nproperties = { pool = "pods" }')
    server = farm.start_server("--log-format", "json", "--max-storage", "1GiB", "--config", config, http=True)
    farm.start_bot("worker")
    site = Site(server.http)
    with Client(server.address) as api:
        for _ in range(2):
            api.jobs.wait(api.jobs.submit(Command(["true"], cache=True)))
        failed = api.jobs.wait(api.jobs.submit(Command(["no-such-program"]), max_attempts=1))
        wanting = api.jobs.submit_group([Command(["true"], needs={"os": "macos", "a": 'b"c'})] * 3)
        blocked = api.jobs.submit(Command(["true"]), after=wanting[0])
        metrics = site.metrics()
        api.jobs.cancel([*wanting, blocked])

    demand = "matchyard_unmet_demand_jobs", "", 'a=b"c,os=macos'
    expected = {
        ("matchyard_healthy",): 1,
        ("matchyard_queued_jobs",): 3,
        ("matchyard_unmatched_jobs",): 3,
        ("matchyard_blocked_jobs",): 1,
        ("matchyard_running_jobs",): 0,
        demand: 3,
        ("matchyard_slots",): 2,
        ("matchyard_wanted_bots", "pods"): 0,
        ("matchyard_bots", "idle"): 1,
        ("matchyard_bots", "dead"): 0,
        ("matchyard_leases_total",): 2,
        ("matchyard_retries_total",): 0,
        ("matchyard_queue_wait_seconds_count",): 2,
        ("matchyard_cache_lookups_total", "hit"): 1,
        ("matchyard_cache_lookups_total", "miss"): 1,
        ("matchyard_jobs_ended_total", "", "completed"): 2,
        ("matchyard_jobs_ended_total", failed.reason, "failed"): 1,
        ("matchyard_storage_limit_bytes",): 2**30,
        ("matchyard_rpcs_total", "OK", "SubmitJobs"): 5,
        ("matchyard_rpc_seconds_bucket", "600.0", "SubmitJobs"): 5,
    }
    assert {key: metrics[key] for key in expected} == expected
    assert 0 < metrics["matchyard_storage_pinned_bytes",] <= metrics["matchyard_storage_bytes",]
    assert metrics["matchyard_queue_age_seconds",] > 0
    assert site.metrics()[demand] == 0

    names = {re.sub("_(bucket|count|sum)$", "", name) for name, *_ in metrics if "_process_" not in name}
    assert names == set(re.findall(r"^\| `(matchyard_[a-z_]+)`", (ROOT / "docs/dashboard.md").read_text(), re.M))

    lines = [json.loads(line) for line in server.log.splitlines()]
    assert any(line.get("job") == failed.id and line["message"].startswith("job failed") for line in lines)
    assert any(line.get("bot") == "worker" for line in lines)


@pytest.mark.slow
def test_a_large_fleet_is_listed_and_counted_whole_and_a_reason_left_out_has_a_link(farm):
    site = Site(farm.start_server("--bot-timeout", "1h", http=True).http)
    ids = [f"b{n}" for n in range(BOTS_LOOKED_AT_MAX // SHAPES_SHOWN)]
    with Wire(farm.address) as wire, ThreadPoolExecutor(32) as threads:
        list(threads.map(lambda bot_id: wire.bot(bot_id=bot_id, parent=""), reversed(ids)))
    with Client(farm.address) as api:
        api.jobs.submit_group([Command(["true"], needs={"k": str(n)}) for n in range(SHAPES_SHOWN)])
        assert [bot.id for bot in api.fleet.list()] == ids
    metrics = site.metrics()
    assert metrics["matchyard_bots", "idle"] == metrics["matchyard_slots",] == len(ids)
    assert all(metrics["matchyard_unmet_demand_jobs", "", f"k={n}"] == 1 for n in range(SHAPES_SHOWN))
    page = site.get("/").text
    assert (page.count("bots can start it"), page.count("No known bot fits. Why it waits")) == (SHAPES_SHOWN - 1, 1)


def queues(values, total=None):
    shapes = [{"needs": {"properties": [{"name": "k", "value": str(value)}]}, "queued": 2} for value in values]
    total = total or len(shapes)
    return fleet_pb2.Overview(shapes=shapes, shapes_total=total, queued=2 * total)


def test_demand_has_few_labels_however_many_needs_come():
    demand = Demand()
    demand.measure(queues(range(DEMANDS_MAX)), 0)
    crowded = demand.measure(queues([0, "new"]), 1)
    assert len(crowded) == DEMANDS_MAX + 1
    assert {key: value for key, value in crowded.items() if value} == {("", "k=0"): 2, OTHER: 2}
    assert demand.measure(queues(["new"]), DEMAND_KEPT_SECONDS) == {("", "k=0"): 0, ("", "k=new"): 2, OTHER: 0}


def test_demand_that_was_not_looked_at_is_not_reported_as_none():
    demand = Demand()
    demand.measure(queues("ab"), 0)
    assert demand.measure(queues("a", total=2), 1) == {("", "k=a"): 2, OTHER: 2}


def test_any_replica_serves_the_pages_and_reports_an_outage(farm, postgres, s3):
    flags = ["--store", postgres.new_database(), "--blobs", s3.new_bucket()]
    farm.start_server(*flags, env=s3.env)
    site = Site(farm.start_server(*flags, env=s3.env, name="second", http=True).http)
    farm.start_bot("worker")
    with Client(farm.address) as api:
        job = api.jobs.wait(api.jobs.submit(Command(["expr", "40000", "+", "2"]), group="g")).id
    assert "40002" in site.get(f"/jobs/{job}").text
    for path in ("/", "/fleet", "/jobs", "/timeline?group=g"):
        assert "worker" in site.get(path, HTML).text, path
    assert site.post("/fleet/hold?bot=worker", hold="drain").status == 303
    assert site.metrics()["matchyard_bots", "draining"] == 1

    with postgres.stopped():
        wait_until(lambda: site.get("/healthz").status == 503, "the health check to fail")
        assert site.metrics()["matchyard_healthy",] == 0
    wait_until(lambda: site.get("/healthz").text == "ok", "the health check to pass")
