"""The log on a job's page, as it grows."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchyard.client import Client, Command
from matchyard.scheduler.web.pages.log_tails import SHOWN_CHARS, cut
from tests.harness import wait_until
from tests.web.visits import Site

pytestmark = [pytest.mark.xdist_group("web-logs"), pytest.mark.slow]

SELECT = """
const [log, wanted] = [document.querySelector("pre.log"), arguments[0]];
const node = [...log.children].map((piece) => piece.firstChild).find((text) => text?.data.includes(wanted));
const at = node.data.indexOf(wanted);
getSelection().setBaseAndExtent(node, at, node, at + wanted.length);
"""
SELECTED = "return [getSelection().toString(), getSelection().getRangeAt(0).getBoundingClientRect().top]"


@pytest.fixture(scope="module")
def server(shared_farm):
    server = shared_farm.start_server(http=True)
    shared_farm.start_bot("plain")
    return server


@pytest.fixture(scope="module")
def api(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def steps(server, api, browser, tmp_path):
    """Opens the page of a job that runs the first line. Each call of the result lets it go on by one."""
    jobs = []

    def start(*lines):
        script = "".join(f"{line}; until [ -e {tmp_path}/{n} ]; do sleep 0.05; done; " for n, line in enumerate(lines))
        jobs.append(api.jobs.submit(Command(["sh", "-c", script])))
        browser.get(f"{server.http}/jobs/{jobs[0]}")
        numbers = iter(range(len(lines)))
        return lambda: (tmp_path / str(next(numbers))).touch()

    yield start
    api.jobs.cancel(jobs)


@given(st.lists(st.sampled_from(["a", "é", "\n", "\r", "\r\n", "\x1b[31m"])), st.lists(st.integers(0, 60)))
def test_a_log_reads_the_same_however_refreshes_cut_it(parts, cuts):
    data = "".join(parts).encode()
    shown, at = "", 0
    for end in [*sorted(cuts), len(data)]:
        tail = cut(data[at:end], at, at)
        assert not tail.has_gap
        shown, at = shown + tail.lines, tail.open_at
    whole = cut(data, 0, 0)
    assert shown + tail.open_line == whole.lines + whole.open_line


def test_a_progress_line_is_not_read_again():
    data = b"start\n" + b"".join(b"%d%%\r" % n for n in range(100))
    assert cut(data, 0, 0)[:4] == (0, "start\n", len(data) - 4, "99%")


def test_a_selection_in_a_long_log_stays_where_it_is(steps, browser):
    go_on = steps(r"seq 50000; printf 'copy me: 1%%'", r"printf '\rcopy me: 2%%'", "echo; seq 50001 90000")
    browser.wait_for("copy me: 1%", "#stdout pre")
    browser.execute_script(SELECT, "copy me")
    before = browser.execute_script(SELECTED)
    for text in ("copy me: 2%", "90000"):
        go_on()
        browser.wait_for(text, "#stdout pre")
        assert browser.execute_script(SELECTED) == before and before[0] == "copy me"
    assert "50000 copy me: 2% " in browser.text("#stdout pre")
    assert browser.texts("pre.log .gap")
    go_on()
    browser.wait_for("Completed", "#standing")
    assert browser.execute_script(SELECTED)[0] == "copy me"


def test_a_log_that_nobody_reads_keeps_only_its_end(steps, browser):
    go_on = steps("seq 100000 110000", "seq 110001 140000")
    browser.wait_for("110000", "#stdout pre")
    go_on()
    browser.wait_for("140000", "#stdout pre")
    assert len(browser.text("#stdout pre")) < 2.1 * SHOWN_CHARS
    assert browser.one("pre.log > :first-child").get_attribute("class") == "gap"


@pytest.mark.parametrize("filler", ["x", r"\r"])
def test_a_long_line_does_not_hide_what_precedes_it(server, api, filler):
    line = f"expr 40 + 2; printf left; head -c 1000000 /dev/zero | tr '\\0' '{filler}'; echo right; expr 50 + 3"
    job = api.jobs.wait(api.jobs.submit(Command(["sh", "-c", line]))).id
    log = Site(server.http).get(f"/jobs/{job}").text.partition("Whole log ")[2].partition(" Command")[0]
    assert log.startswith("42 ") and log.endswith("right 53") and len(log) < SHOWN_CHARS
    assert ("983,625 characters left out" in log) == (filler == "x")


def test_a_full_log_says_so_and_goes_on_when_the_job_ends(steps, browser):
    go_on = steps(f"yes {'y' * 99} | head -c 70000000; expr 4000 + 321")
    browser.wait_for("Log full", "#live")
    assert "limit of 64 MiB" in browser.text("#stdout .problem")
    go_on()
    browser.wait_for("4321", "#stdout pre")
    assert not browser.texts("#stdout .problem")


def test_a_page_is_not_live_while_the_server_is_frozen(server, browser):
    browser.get(server.http)
    server.popen.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: browser.text("#live") == "Waiting", "the page to notice", 15)
    finally:
        server.popen.send_signal(signal.SIGCONT)
    browser.wait_for("Live", "#live")
