"""Each page, driven in Chromium against a live farm."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from selenium.webdriver import ActionChains, Keys

from matchyard.client import Client, Command
from matchyard.protos import dialect
from matchyard.protos import remote_execution_pb2 as re_pb
from tests.harness import wait_until
from tests.server.wire import Wire, response

pytestmark = pytest.mark.xdist_group("web-pages")

MARKUP = "<img src=x id=planted>'\"&amp;</title></pre>"


@pytest.fixture(scope="module")
def site(shared_farm):
    server = shared_farm.start_server(http=True)
    shared_farm.start_bot("plain", "-w", "pool", "build")
    shared_farm.start_bot("lab", "-w", "xcode", "15.0", "--device", "A1", "model=pixel-8")
    return server.http


@pytest.fixture(scope="module")
def api(shared_farm, site):
    with Client(shared_farm.address) as client:
        yield client


def sh(line, **options):
    return Command(["sh", "-c", line], **options)


def until(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


def run(api, command, **options):
    return api.jobs.wait(api.jobs.submit(command, **options)).id


@pytest.mark.slow
def test_an_empty_farm_shows_how_to_begin_until_it_has_begun(farm, browser):
    server = farm.start_server(http=True)
    browser.get(server.http)
    add_bot, submit, bazel = browser.texts("#start pre")
    assert add_bot == f"matchyard bot --remote grpc://{server.address}"
    assert bazel == f"bazel build //... --remote_executor=grpc://{server.address}"
    farm.start_bot("first", *add_bot.split()[2:])
    browser.wait_for("ready for work")
    farm.cli(*submit.split()[1:])
    browser.wait_for("uname -a", "#recent")
    assert not browser.texts("#start")

    server.kill()
    browser.wait_for("Reconnecting", "#live")
    server.start()
    browser.wait_for("Live", "#live")


def test_the_overview_says_what_waits_and_why(site, api, browser):
    browser.get(site)
    assert "Nothing waits" in browser.text("#waiting")
    ids = [api.jobs.submit(sh("true", needs={"xcode": ">=15.2"})) for _ in range(3)]
    browser.wait_for("3 with no matching bot", "#queued")
    assert browser.texts("#waiting .count") == ["3"]
    assert "1 has xcode=15.0, need >=15.2" in browser.text("#waiting")

    def read_the_chart_s_end():
        plot = browser.one("#queued .plot")
        ActionChains(browser, 0).move_to_element_with_offset(plot, plot.size["width"] // 2 - 1, 0).perform()
        return browser.one("#queued .cursor").get_attribute("data-text").startswith("3 ·")

    wait_until(read_the_chart_s_end, "the chart to reach 3")

    browser.follow(f"#{ids[0]}", "#waiting")
    assert "NoMatchingBot" in browser.text("#standing")
    assert "1 has xcode=15.0, need >=15.2 lab" in browser.text(".verdicts")
    api.jobs.cancel(ids)


def test_a_job_s_page_follows_its_log_and_cancels_it(site, api, browser, tmp_path):
    line = rf"printf '\033[31mfirst\033[0m\n10%%\r99%%\n'; {until(tmp_path / 'go')}; echo second; echo oh >&2; sleep 99"
    job = api.jobs.submit(sh(line, env={"COLOUR": "teal"}))
    browser.get(f"{site}/jobs/{job}")
    browser.wait_for("first 99%", "#stdout pre")
    browser.one("#command summary").click()
    browser.press("Cancel…")
    (tmp_path / "go").touch()
    browser.wait_for("oh", "#stderr pre")
    browser.wait_for("second", "#stdout pre")
    assert browser.texts("#stdout pre") == ["first\n99%\nsecond"]
    assert "COLOUR=teal" in browser.text("#command")

    browser.follow("Cancel the job")
    assert browser.text("#standing").startswith("Cancelled")
    assert api.jobs.get(job).state == "CANCELLED"

    browser.follow("Run again")
    assert browser.current_url == f"{site}/jobs/{job + 1}"
    assert api.jobs.cancel([job + 1]) == [job + 1]


def test_a_long_log_shows_its_end_while_it_runs_and_afterwards(site, api, browser, tmp_path):
    job = api.jobs.submit(sh(f"seq 50000; {until(tmp_path / 'a')}; seq 50001 60000; {until(tmp_path / 'b')}"))
    browser.get(f"{site}/jobs/{job}")

    def check_ends_with(last):
        browser.wait_for(str(last), "#stdout pre")
        shown = [int(line) for line in browser.text("#stdout pre").split()]
        assert shown == list(range(shown[0], last + 1)) and 10_000 < len(shown) < 22_000
        assert browser.execute_script("return document.querySelector('pre.log').scrollTop") > 100_000

    check_ends_with(50000)
    (tmp_path / "a").touch()
    check_ends_with(60000)
    (tmp_path / "b").touch()
    browser.wait_for("Completed", "#standing")
    check_ends_with(60000)
    assert not browser.one("#live").is_displayed()


def test_a_failed_action_links_to_its_page_and_its_build_s_timeline(shared_farm, site, browser):
    metadata = re_pb.RequestMetadata(tool_invocation_id="build-1", target_id="//app:lib", action_mnemonic="Javac")
    headers = [(dialect.REQUEST_METADATA_HEADER, metadata.SerializeToString())]
    line = "mkdir -p out/a/b; echo deep > out/a/b/c.txt; echo no such class >&2; exit 3"
    with Wire(shared_farm.address, "") as wire:
        action = wire.action(command=re_pb.Command(arguments=["sh", "-c", line], output_paths=["out/a"]))
        ended = response(wire.Execute(action_digest=action, metadata=headers))
    assert not ended.result.output_directories[0].HasField("root_directory_digest")
    page = ended.message.split()[-1]
    browser.get(page)
    assert browser.text("h1") == "//app:lib"
    assert "exited with code 3" in browser.text("#standing")
    assert browser.text("#stderr pre") == "no such class"
    assert browser.text("#command pre") == f"sh -c '{line}'"
    assert "Exit code 3" in browser.text("#attempts")

    for name in ("out/a", "b", "c.txt"):
        browser.follow(name)
    assert browser.text("pre") == "deep"
    browser.follow("out", "h1")
    assert browser.texts(".files a") == ["a"]

    browser.get(page)
    browser.follow("Timeline")
    assert browser.text("h1") == "build-1"
    assert len(browser.texts("#lanes rect.failed")) == 1


def test_inputs_are_browsed_by_the_page(site, api, browser, tmp_path):
    (tmp_path / "many").mkdir()
    for number in range(201):
        (tmp_path / f"many/{number:03}").touch()
    (tmp_path / "a #?%.txt").write_text("\nnaïve\ttext\n")
    (tmp_path / "image").write_bytes(b"\x89PNG\0")
    (tmp_path / "link").symlink_to("image")
    browser.get(f"{site}/jobs/{run(api, sh('true', inputs=tmp_path))}")
    browser.follow("Browse inputs")
    assert browser.texts(".files .fill") == ["many", "a #?%.txt", "image", "link → image"]
    browser.follow("a #?%.txt")
    assert browser.one("pre").get_property("textContent") == "\nnaïve\ttext\n"
    browser.follow("Inputs")
    browser.follow("image")
    assert "not text" in browser.text()
    browser.follow("Inputs")
    browser.follow("many")
    assert len(browser.texts(".files a")) == 200
    browser.follow("Next →")
    assert browser.texts(".files a") == ["200"]


def test_jobs_are_filtered_and_paged(site, api, browser):
    ids = api.jobs.submit_group([sh("true", needs={"pool": "none"})] * 52, group="paged", account="ops")
    api.jobs.cancel(ids)
    failed = run(api, sh("exit 7"), group="paged", name="odd one")
    browser.get(f"{site}/jobs")
    with browser.leaving():
        browser.one("[name=group]").send_keys("paged", Keys.ENTER)
    assert browser.current_url == f"{site}/jobs?group=paged"
    assert browser.texts("tbody td:first-child") == [f"#{job}" for job in [failed, *ids[::-1]][:50]]
    browser.follow("Older →")
    assert browser.texts("tbody td:first-child") == [f"#{job}" for job in ids[2::-1]]
    browser.follow("Failed", ".tabs")
    assert browser.texts("tbody .fill") == ["odd one"] and "exit 7" in browser.text("tbody")

    browser.one("summary").click()
    with browser.leaving():
        browser.one("[name=account]").send_keys("ops", Keys.ENTER)
    assert "No job passes" in browser.text()
    with browser.leaving():
        browser.one("[name=since]").send_keys("teatime", Keys.ENTER)
    assert "'teatime' is not a time" in browser.text(".problem")


def test_filters_take_what_is_pasted_and_keep_it_when_a_tab_is_clicked(site, api, browser):
    job = run(api, sh("exit 1"), name="pasted", group="pastes", tags="a=b")
    run(api, sh("true"), name="other")
    queries = [f"id=%23{job}", f"name=%23{job}", "name=+pasted%09", "group=pastes+&user=+", "tag=+a=b&since=+1h+"]
    for query in queries:
        browser.get(f"{site}/jobs?{query}")
        assert browser.texts("tbody .fill") == ["pasted"], query
    browser.get(f"{site}/jobs")
    browser.one("[name=group]").send_keys("pastes")
    browser.follow("Failed", ".tabs")
    assert browser.current_url == f"{site}/jobs?state=failed&group=pastes"


def test_long_names_and_the_targets_of_links_can_be_read(site, api, browser, tmp_path):
    name, target = "//" + "deep/" * 45 + ":end", "far/" * 100 + "away"
    (tmp_path / "link").symlink_to(target)
    job = run(api, sh("true", inputs=tmp_path), name=name)
    browser.get(f"{site}/jobs?id={job}")
    assert browser.one("tbody .fill").get_attribute("title") == name
    browser.follow(f"#{job}")
    assert browser.text("h1") == name
    browser.follow("Browse inputs")
    cell = browser.one(".files .fill")
    assert target in cell.text and cell.get_property("scrollWidth") <= cell.get_property("clientWidth")


def test_the_fleet_is_filtered_with_the_requirement_language(site, browser):
    def bots_with(needs):
        ActionChains(browser).send_keys("/").perform()
        with browser.leaving():
            browser.switch_to.active_element.send_keys(needs, Keys.ENTER)
        return browser.texts("tbody .name")

    browser.get(f"{site}/fleet")
    assert browser.texts("tbody .name") == ["lab", "plain"]
    assert browser.texts(".device") == ["A1 pixel-8 · idle"]
    assert bots_with("xcode=>=14 device:phone:model=pixel-8|pixel-9") == ["lab"]
    assert bots_with("pool=build") == ["plain"]
    assert bots_with("xcod=15.0") == [] and "xcode" in browser.text("#why-none")
    assert bots_with("xcode>=15") == [] and "as in xcode=>=15" in browser.text(".problem")


def test_a_bot_and_its_devices_are_drained_quarantined_and_resumed(site, api, browser):
    job = run(api, sh("true"), bots="lab", name="on the lab")
    browser.get(f"{site}/fleet")
    browser.follow("lab")
    assert browser.texts("#history tbody tr")[0].startswith(f"#{job}\ton the lab")
    browser.press("Drain…", ".heading")
    with browser.leaving():
        browser.switch_to.active_element.send_keys("new kernel", Keys.ENTER)
    assert api.fleet.get("lab").state == "draining" and "Draining New kernel" in browser.text("#standing")
    browser.follow("Resume", ".heading")
    assert api.fleet.get("lab").state == "idle"

    browser.press("Quarantine…", "#devices")
    browser.switch_to.active_element.send_keys("cracked")
    run(api, sh("true"), bots="lab", name="meanwhile")
    browser.wait_for("meanwhile", "#history")
    with browser.leaving():
        browser.switch_to.active_element.send_keys(" screen", Keys.ENTER)
    bot = api.fleet.get("lab")
    assert (bot.state, bot.devices[0].state, bot.devices[0].reason) == ("idle", "quarantined", "cracked screen")
    browser.follow("Resume", "#devices")
    assert browser.texts("#events b") == ["Resumed", "Quarantined", "Resumed", "Drained", "Registered"]


def test_a_timeline_shows_what_ran_where_and_when(site, api, browser):
    needs = {"pool": "build"}
    ids = [
        api.jobs.submit(sh(f"sleep {seconds}", needs=needs), group="three", name=f"nap {seconds}")
        for seconds in (0.5, 0.6, 1.5)
    ]
    browser.get(f"{site}/timeline")
    browser.follow("three")
    browser.wait_for("3 completed", "#standing")
    assert browser.texts("#lanes .bot > a") == ["plain"]
    assert len(browser.texts("#lanes .lane")) == 2

    def bar(job, phase):
        rect = browser.one(f"#job-{job} rect.{phase}")
        return [float(rect.get_dom_attribute(name)[:-1]) for name in ("x", "width")]

    assert bar(ids[2], "run")[0] >= min(sum(bar(job, "run")) for job in ids[:2]) - 0.1
    browser.follow("Longest first")
    assert browser.texts("#actions .fill")[0] == "nap 1.5"
    with browser.leaving():
        ActionChains(browser).click(browser.one(f"#lanes a[href$='/{ids[2]}']")).perform()
    assert browser.text("h1") == "nap 1.5"


@pytest.fixture(scope="module")
def marked_pages(shared_farm, site, api, tmp_path_factory):
    """Every page, with markup and a long word wherever a user can put text."""
    long = MARKUP + "W" * 150
    bot = shared_farm.start_bot("marked", "--id", long, "-w", MARKUP, long, "--device", long, f"model={MARKUP}")
    inputs, name = tmp_path_factory.mktemp("inputs"), MARKUP.replace("/", "")
    (inputs / name).write_text(long)
    command = Command(["echo", long], inputs=inputs, outputs=[name], env={"A": long})
    job = run(api, command, name=long, group=long, tags=long, account=long, bots=long)
    waiting = api.jobs.submit(sh("true", needs={MARKUP: "other"}))
    api.fleet.quarantine(long, long)
    paths = ["/", "/jobs", f"/jobs?name={quote(long)}", f"/jobs?since={quote(long)}", f"/jobs/{job}"]
    paths += [f"/jobs/{waiting}", f"/jobs/{job}/inputs", f"/jobs/{job}/outputs?path={quote(name)}", "/timeline"]
    paths += [f"/timeline?group={quote(long)}", "/fleet", f"/fleet/bot?id={quote(long)}", f"/{quote(long)}"]
    yield [site + path for path in paths]
    api.jobs.cancel(waiting)
    bot.stop()


def test_every_page_shows_markup_as_text_and_fits_a_narrow_window(marked_pages, browser):
    browser.look_like(360, 700)
    for page in marked_pages:
        browser.get(page)
        assert "<img src=x id=planted>" in browser.text(), page
        assert not browser.texts("main img, #planted"), page
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360, page


def test_the_theme_follows_the_system_until_it_is_chosen(site, browser):
    def is_dark():
        colour = browser.one("body").value_of_css_property("background-color")
        return int(colour.partition("(")[2].partition(",")[0]) < 128

    browser.get(site)
    assert not is_dark()
    browser.look_like(scheme="dark")
    assert is_dark()
    browser.one("#theme").click()
    browser.get(f"{site}/jobs")
    assert not is_dark()
    browser.execute_script("localStorage.clear()")


def test_the_keyboard_keeps_its_place_through_updates(site, api, browser):
    job = run(api, sh("true"), group="keys")
    browser.get(f"{site}/jobs?group=keys")
    ActionChains(browser).send_keys(Keys.TAB).perform()
    assert browser.switch_to.active_element.text == "Skip to the content"
    ActionChains(browser).send_keys(Keys.ENTER).perform()
    wait_until(lambda: ActionChains(browser).send_keys(Keys.TAB).perform() or browser.text(":focus") == f"#{job}")
    newer = run(api, sh("true"), group="keys")
    browser.wait_for(f"#{newer}", "tbody")
    with browser.leaving():
        ActionChains(browser).send_keys(Keys.ENTER).perform()
    assert browser.current_url == f"{site}/jobs/{job}"


@contextlib.contextmanager
def another_site(page):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(page.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_another_site_on_loopback_can_link_but_not_read_frame_or_press(site, api, browser):
    page = f"""<main><a href="{site}/fleet">Link</a><iframe src="{site}/fleet"></iframe>
        <form method=post action="{site}/fleet/hold?bot=plain"><button name=hold value=drain>Press</button></form>"""
    with another_site(page) as other:
        browser.get(other)
        read = "return fetch(arguments[0]).then((reply) => reply.text(), () => 'refused')"
        assert browser.execute_script(read, f"{site}/fleet") == "refused"
        browser.switch_to.frame(0)
        assert not browser.texts(".brand")
        browser.switch_to.default_content()
        browser.follow("Press")
        assert "not from the dashboard's own pages" in browser.text("body")
        assert api.fleet.get("plain").state == "idle"
        browser.get(other)
        browser.follow("Link")
        assert "plain" in browser.texts("tbody .name")
    browser.faults()  # The browser's own reports of those refusals.
