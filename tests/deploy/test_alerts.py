"""The alert rules pass promtool, fire when they should, and name only series that a server has."""

import json
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.clients import tools
from tests.harness import ROOT
from tests.web.visits import Site

pytestmark = pytest.mark.slow

RULES = ROOT / "deploy/prometheus/alerts.yaml"
# A farm that is busy and well, as the values of each series minute by minute.
WELL = {
    "up{}": "1+0",
    "matchyard_healthy{}": "1+0",
    "matchyard_queued_jobs{}": "5+0",
    "matchyard_slots{}": "8+0",
    'matchyard_wanted_bots{entry="burst"}': "2+0",
    'matchyard_on_demand_failing{entry="burst"}': "0+0",
    'matchyard_bots{state="busy"}': "2+0",
    'matchyard_bots{state="quarantined"}': "0+0",
    'matchyard_devices{state="missing"}': "0+0",
    "matchyard_queue_age_seconds{}": "60+0",
    "matchyard_unmatched_jobs{}": "0+0",
    "matchyard_retries_total{}": "0+1",
    "matchyard_leases_total{}": "0+100",
    "matchyard_storage_pinned_bytes{}": "10+0",
    "matchyard_storage_limit_bytes{}": "100+0",
    'matchyard_in_flight_waiting_calls{part="requests"}': "0+0",
    "matchyard_reload_failed{}": "0+0",
}
FAULTS = {
    "MatchyardDown": {"up{}": "0+0"},
    "MatchyardUnhealthy": {"matchyard_healthy{}": "0+0"},
    "MatchyardNoBots": {"matchyard_slots{}": "0+0"},
    "MatchyardWantedBotsMissing": {'matchyard_wanted_bots{entry="burst"}': "3+0"},
    "MatchyardOnDemandFailing": {'matchyard_on_demand_failing{entry="burst"}': "1+0"},
    "MatchyardQueueSlow": {"matchyard_queue_age_seconds{}": "1500+60"},
    "MatchyardUnmatchedJobs": {"matchyard_unmatched_jobs{}": "1+0"},
    "MatchyardBotsQuarantined": {'matchyard_bots{state="quarantined"}': "1+0"},
    "MatchyardDevicesMissing": {'matchyard_devices{state="missing"}': "1+0"},
    "MatchyardManyRetries": {"matchyard_retries_total{}": "0+20"},
    "MatchyardStorageFullOfInputs": {"matchyard_storage_pinned_bytes{}": "90+0"},
    "MatchyardCallsWaitForMemory": {'matchyard_in_flight_waiting_calls{part="requests"}': "4+0"},
    "MatchyardReloadFailed": {"matchyard_reload_failed{}": "1+0"},
}


def promtool(*arguments, **options):
    done = subprocess.run([tools.promtool(), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_fault_fires_its_alert_alone_on_two_replicas(tmp_path):
    promtool("check", "rules", "--lint-fatal", RULES)
    assert re.findall(r"alert: (\w+)", RULES.read_text()) == list(FAULTS)

    def case(alerts, changes):
        series = [
            {"series": name.replace("{", f'{{job="matchyard",instance="{replica}",'), "values": f"{values}x30"}
            for name, values in (WELL | changes).items()
            for replica in "ab"
        ]
        expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
        check = {"expr": 'group by (alertname) (ALERTS{alertstate="firing"})', "exp_samples": expected}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check | {"eval_time": "25m"}]}

    cases = [case([], {}), *(case([alert], changes) for alert, changes in FAULTS.items())]
    (tmp_path / "tests.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    promtool("test", "rules", tmp_path / "tests.json")


def test_a_server_has_every_series_that_a_rule_names(farm):
    (config := farm.folder / "server.toml").write_text("[on-demand.burst]\n")
    text = Site(farm.start_server("--config", config, http=True).http).get("/metrics").body.decode()
    promtool("check", "metrics", input=text)
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    named = re.findall(r'(matchyard_\w+)(?:\{(\w+)=~?"(.*?)"\})?', RULES.read_text())
    assert len(named) >= len(FAULTS)
    for name, label, values in named:
        for value in values.split("|"):
            assert any(one.name == name and one.labels.get(label, "") == value for one in samples), (name, value)
