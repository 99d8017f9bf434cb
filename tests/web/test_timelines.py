"""The list of timelines, and what a timeline says about each job."""

import pytest
from selenium.webdriver import ActionChains, Keys

from matchyard.client import Client, Command
from matchyard.protos import dialect, jobs_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos.job_phases import spans_of, totals
from matchyard.scheduler.web.pages.timeline import _ORDERS, GROUPS_PER_PAGE, lay_out
from tests.harness import wait_until
from tests.server.wire import Wire, response
from tests.web.visits import Site

pytestmark = [pytest.mark.xdist_group("web-timelines"), pytest.mark.slow]


@pytest.fixture(scope="module")
def server(shared_farm):
    server = shared_farm.start_server(http=True)
    shared_farm.start_bot("plain", "-w", "pool", "build")
    return server


@pytest.fixture(scope="module")
def api(server):
    with Client(server.address) as client:
        yield client


def sh(line, pool="build"):
    return Command(["sh", "-c", line], needs={"pool": pool})


def test_longest_first_leaves_out_the_time_in_the_queue():
    runs = {1: (0, 20), 2: (100, 101), 3: (50, 55)}
    jobs = [
        jobs_pb2.Job(id=n, state=jobs_pb2.COMPLETED, ended_at=end, attempts=[{"started_at": start, "ended_at": end}])
        for n, (start, end) in runs.items()
    ]
    assert [row.job.id for row in sorted(lay_out(jobs, 200).rows, key=_ORDERS["longest"])] == [1, 3, 2]


def test_a_group_that_crosses_a_page_is_listed_once_and_counted_whole(server, api, browser):
    for _ in range(2):
        api.jobs.wait(api.jobs.submit(sh("exit 1"), group="split"))
    api.jobs.cancel([api.jobs.submit(sh("true", "none"), group=f"filler-{n}") for n in range(GROUPS_PER_PAGE)])
    api.jobs.wait(api.jobs.submit(sh("true"), group="split"))
    browser.get(f"{server.http}/timeline")
    assert browser.texts("#group-split .pill") == ["1 completed", "2 failed"]
    browser.follow("Older →")
    assert "filler-0" in browser.texts(".groups .fill") and not browser.texts("#group-split")
    with browser.leaving():
        browser.one("[name=group]").send_keys(" split ", Keys.ENTER)
    assert browser.text("h1") == "split"


def test_run_again_acts_once_and_leaves_the_build_as_it_was(server, api, browser):
    metadata = re_pb.RequestMetadata(tool_invocation_id="old-build")
    with Wire(server.address, "") as wire:
        headers = [(dialect.REQUEST_METADATA_HEADER, metadata.SerializeToString())]
        response(wire.Execute(action_digest=wire.action({"pool": "build"}, do_not_cache=True), metadata=headers))
        job = wire.ListJobs(page_size=1).jobs[0].id
        before = wire.GetGroups(names=["old-build"])
        browser.get(f"{server.http}/jobs/{job}")
        form_id = browser.one("[name=request]").get_attribute("value")
        with browser.leaving():
            ActionChains(browser).double_click(browser.one(".heading form button")).perform()
        assert f"Copy of #{job}" in browser.text("#facts")
        again = Site(server.http).post(f"/jobs/{job}/retry", request=form_id)
        assert again.headers["location"] == f"/jobs/{job + 1}"
        assert wire.ListJobs(page_size=1).jobs[0].id == job + 1
        assert wire.GetGroups(names=["old-build"]) == before


def test_lost_attempts_and_jobs_that_never_started_are_marked(server, api, browser):
    lost = api.jobs.submit(sh("true", "flaky"), group="marks", name="unlucky")
    skipped = api.jobs.submit(sh("true"), group="marks", after=lost)
    with Wire(server.address, "") as wire:
        wire.bot({"pool": "flaky"}, bot_id="flaky").take()
        wire.bot({"pool": "flaky"}, bot_id="flaky").run(exit_code=1)
    api.jobs.wait(skipped)
    browser.get(f"{server.http}/timeline?group=marks")
    assert browser.texts(".mark") == ["1 attempt lost", "Never started: DependencyNeverSatisfied"]
    assert browser.texts(f"#job-{lost} rect.lost") and browser.texts(f"#job-{skipped} rect.blocked")
    titles = browser.execute_script("return [...document.querySelectorAll('#lanes title')].map((t) => t.textContent)")
    assert ["lost: the bot started again" in title for title in titles] == [True, False]


def test_the_server_s_downtime_is_not_drawn_as_uploading(farm, tmp_path):
    server = farm.start_server(http=True)
    farm.start_bot("plain", "-w", "pool", "build")
    line = f"touch {tmp_path}/began; until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    with Client(server.address) as api:
        job = api.jobs.submit(sh(line), group="outage")
        wait_until((tmp_path / "began").exists)
        server.kill()
        (tmp_path / "go").touch()
        server.start()
        api.jobs.wait(job)
    with Wire(server.address, "") as wire:
        phases = totals(spans_of(wire.GetJobs(ids=[job]).jobs[0]))
    assert phases["away"] > phases["upload"]
    assert "Server away" in Site(server.http).get("/timeline", group="outage").text
