"""What the pages say about bots that are dead, held or unhealthy, and about the jobs that wait for them."""

import contextlib
import sqlite3
import time
from datetime import datetime, timedelta

import pytest
from selenium.webdriver import ActionChains, Keys

from matchyard.client import Client, Command
from matchyard.protos import bots_pb2, records_pb2
from matchyard.scheduler.database.sqlite import FILE_NAME
from tests.harness import wait_until
from tests.server.wire import Wire, completed
from tests.web.visits import Site

pytestmark = [pytest.mark.xdist_group("web-fleet"), pytest.mark.slow]


@pytest.fixture(scope="module")
def server(shared_farm):
    return shared_farm.start_server("--bot-timeout", "1h", http=True)


@pytest.fixture(scope="module")
def api(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def wire(server):
    with Wire(server.address, "") as wire:
        yield wire


def in_pool(name):
    return Command(["true"], needs={"pool": name})


def plug(bot, *handles):
    del bot.worker.devices[1:]
    for handle in handles:
        bot.worker.devices.add(handle=handle, properties=[{"key": "model", "value": "pixel-8"}])
    bot.update(worker=bot.worker)


def tabs(browser):
    return {name: int(number) for name, _, number in (tab.rpartition(" ") for tab in browser.texts(".tabs a"))}


def test_a_dead_bot_shows_the_job_that_it_lost_and_its_quarantine(server, api, wire, browser):
    job = api.jobs.submit(in_pool("dying"))
    first = wire.bot({"pool": "dying"}, bot_id="first")
    first.take()
    api.fleet.quarantine("first", "smoke")
    for _ in range(2):
        first.update(status=bots_pb2.BOT_TERMINATING)
    wire.bot({"pool": "dying"}, bot_id="second").run(exit_code=0)
    browser.get(f"{server.http}/fleet/bot?id=first")
    assert "Lost the bot dropped the lease" in browser.text(f"#job-{job}") and "Completed" not in browser.text()
    assert "Dead Stopped; quarantined: smoke" in browser.text("#standing")
    assert browser.texts(".heading button") == ["Resume"]
    browser.get(f"{server.http}/fleet/bot?id=second")
    assert "Completed" in browser.text(f"#job-{job}")
    browser.get(f"{server.http}/fleet?state=quarantined")
    assert "first" in browser.texts("tbody .name")
    api.fleet.resume("first")


def test_quarantined_and_missing_devices_are_under_their_tabs_and_on_the_overview(server, api, wire, browser):
    rack = wire.bot({"pool": "rack"}, bot_id="rack")
    wire.bot({"pool": "rack"}, bot_id="empty-rack")
    plug(rack, "A1", "B2", "C3")
    plug(rack, "A1", "B2")
    api.fleet.quarantine("rack", "swollen", device="B2")
    browser.get(server.http)
    assert "B2 on rack Quarantined swollen C3 on rack Missing last seen" in browser.text("#out-of-service")
    browser.get(f"{server.http}/fleet")
    browser.one("[name=needs]").send_keys("pool=rack ")
    browser.follow("Missing devices 1")
    assert browser.one("[name=needs]").get_attribute("value") == "pool=rack "
    counts = {"All": 2, "Busy": 0, "Idle": 2, "Draining": 0, "Quarantined": 1, "Dead": 0, "Missing devices": 1}
    assert tabs(browser) == counts
    browser.follow("Quarantined 1")
    assert browser.texts(".device") == ["B2 pixel-8 · quarantined", "C3 pixel-8 · missing", "A1 pixel-8 · idle"]
    browser.follow("rack")
    assert "Missing last seen" in browser.text("#device-C3")
    metrics = Site(server.http).metrics()
    assert [metrics["matchyard_devices", state] for state in ("idle", "quarantined", "missing")] == [1, 1, 1]


def test_an_unhealthy_bot_is_drained_once_and_flaps_do_not_bury_that(server, api, wire, browser):
    bot = wire.bot(bot_id="sick")
    bot.update(status=bots_pb2.UNHEALTHY)
    browser.get(f"{server.http}/fleet/bot?id=sick")
    assert "taken itself out of service" in browser.text("#fault") and "Resume" not in browser.text(".heading")
    ActionChains(browser).double_click(browser.one("#ask-drain-")).perform()
    browser.one("#drain- input").send_keys("fan")
    with browser.leaving():
        ActionChains(browser).double_click(browser.one("#drain- .primary")).perform()
    Site(server.http).post("/fleet/hold?bot=sick", hold="drain", reason="fan")
    browser.follow("Resume")
    assert browser.texts("#events b") == ["Hold lifted", "Drained", "Unhealthy", "Registered"]
    assert "it stays out of service" in browser.text("#events")

    for _ in range(20):
        bot.update(status=bots_pb2.OK)
        bot.update(status=bots_pb2.UNHEALTHY)
    browser.refresh()
    assert browser.texts("#events b")[-2:] == ["Hold lifted", "Drained"]
    bot.update(status=bots_pb2.OK)


def test_pinned_and_reserved_jobs_are_not_said_to_fit_any_bot(server, api, wire, browser):
    wire.bot(bot_id="mine")
    api.fleet.reserve("demo", ["mine"], datetime.now() + timedelta(hours=1))
    ids = [api.jobs.submit(Command(["true"]), bots="mine"), api.jobs.submit(Command(["true"]), reservation="demo")]
    browser.get(server.http)
    assert sorted(browser.texts("#waiting .inline")) == ["Only on mine", "Reservation demo"]
    metrics = Site(server.http).metrics()
    demand = {key[2]: value for key, value in metrics.items() if key[0] == "matchyard_unmet_demand_jobs" and value}
    assert demand == {"id=mine": 1, "reservation=demo": 1}
    for job in ids:
        assert "Any bot" not in Site(server.http).get(f"/jobs/{job}").text
    api.jobs.cancel(ids)


def test_the_figures_leave_out_idle_bots_and_the_wait_for_other_jobs(server, api, wire):
    site, bot = Site(server.http), wire.bot({"pool": "chain"})
    wire.bot()
    first = api.jobs.submit(in_pool("chain"))
    second = api.jobs.submit(in_pool("none"), after=first)
    lease = bot.take()
    assert "Running 1 on 1 of " in site.get("/").text
    ended_after = time.time()
    bot.update([completed(lease)])
    age = wait_until(lambda: site.metrics()["matchyard_queue_age_seconds",])
    assert age <= time.time() - ended_after
    api.jobs.cancel(second)


def test_a_filter_that_finds_nothing_gives_the_reason_of_any_instance(server, wire, browser):
    wire.bot({"xcode": "15.0"}, bot_id="mac", parent="ios")
    browser.get(f"{server.http}/fleet")
    with browser.leaving():
        browser.one("[name=needs]").send_keys("xcode=>=16", Keys.ENTER)
    assert "1 has xcode=15.0, need >=16" in browser.text("#why-none") and "instance" not in browser.text("#why-none")
    assert "mac" in Site(server.http).get("/fleet", instance=" ios ").text.split()


def test_a_quarantine_is_shown_after_its_bot_has_left_the_fleet(farm, browser):
    server = farm.start_server(http=True)
    with Wire(server.address, "") as wire:
        wire.bot(bot_id="gone")
        wire.SetHold(bot="gone", hold="QUARANTINE", reason="smoke")
        wire.GetHistory(bot="gone")  # A query folds the journal into the tables.
    server.kill()
    # This is what 15 minutes of silence do.
    with contextlib.closing(sqlite3.connect(server.data_dir / FILE_NAME)) as database, database:
        assert database.execute("DELETE FROM facts WHERE kind = ?", [records_pb2.JournalEntry.Fact.BOT]).rowcount == 1
    server.start()
    browser.get(server.http)
    assert "gone Quarantined smoke" in browser.text("#out-of-service")
    browser.get(f"{server.http}/fleet?state=quarantined")
    browser.follow("gone")
    assert "Not seen lately; quarantined: smoke" in browser.text("#standing")
    browser.follow("Resume")
    assert "smoke" not in browser.text("#standing") and not browser.texts(".heading button")
