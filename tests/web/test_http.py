"""Guards, downloads, limits and bad input, without a browser."""

import re
import socket
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matchyard.client import Client, Command
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import Digest
from tests.server.wire import Wire, response
from tests.web.visits import HTML, Site

pytestmark = pytest.mark.xdist_group("web-http")


@pytest.fixture(scope="module")
def site(shared_farm):
    server = shared_farm.start_server(http=True)
    shared_farm.start_bot("worker", "--parent", "main", "-w", "pool", "build")
    return Site(server.http)


@pytest.fixture(scope="module")
def api(shared_farm, site):
    with Client(shared_farm.address, instance_name="main") as client:
        yield client


@pytest.fixture(scope="module")
def job(api):
    line = "seq 200000; seq 5 >&2; echo '<p>hello' > page.html; yes €€€ | head -n 30000 > big"
    command = Command(["sh", "-c", line], outputs=["page.html", "big"], needs={"pool": "build"})
    labels = {"name": "it", "group": "g", "tags": ["a", "b"], "account": "ops"}
    return api.jobs.wait(api.jobs.submit(command, **labels))


def listed(reply):
    return [int(job) for job in re.findall(rb'<tr id="job-(\d+)"', reply.body)]


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST.", "127.0.0.1", "[::1]:8980", socket.gethostname()])
def test_the_server_answers_to_its_own_names(site, host):
    assert site.get("/", {"host": host}).status == 200


@pytest.mark.parametrize("host", ["other.invalid", "127.0.0.1.other.invalid", "x@localhost", "localhost/x", "[", ""])
def test_another_name_gets_only_the_health_check(site, host):
    for path in ("/", "/metrics", "/login", "/nowhere"):
        reply = site.get(path, {"host": host})
        assert reply.status == 403 and "--public-url" in reply.text
    assert site.get("/healthz", {"host": host}).text == "ok"


@pytest.mark.parametrize("origin", [None, "null", "http://127.0.0.1:1", "http://127.0.0.1", "http://other.invalid"])
def test_a_form_from_another_origin_does_nothing(site, api, origin):
    assert site.post("/fleet/hold?bot=worker", {"origin": origin}, hold="drain").status == 403
    assert api.fleet.get("worker").state == "idle"


@pytest.mark.parametrize("path", ["/", "/nowhere", "/metrics", "/static/icon.svg", "/fleet/hold", "/healthz"])
def test_every_reply_forbids_framing_sniffing_and_inline_script(site, path):
    headers = site.get(path).headers
    policy = headers["content-security-policy"]
    assert "frame-ancestors 'none'" in policy and "script-src 'self';" in policy and "unsafe" not in policy
    assert headers["x-content-type-options"] == "nosniff"


def test_a_static_file_is_sent_once(site):
    tag = site.get("/static/style.css").headers["etag"]
    assert site.get("/static/style.css", {"if-none-match": tag}).status == 304


def test_a_file_is_only_ever_text_or_an_attachment(site, job):
    assert b"&lt;p&gt;hello" in site.get(f"/jobs/{job.id}/outputs", path="page.html").body
    reply = site.get(f"/jobs/{job.id}/outputs", path="page.html", download=1)
    assert reply.body == b"<p>hello\n"
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["content-disposition"] == "attachment; filename*=UTF-8''page.html"
    assert reply.headers["content-security-policy"].startswith("sandbox;")


def test_a_large_file_is_shown_in_part_and_downloaded_whole(site, job):
    page = site.get(f"/jobs/{job.id}/outputs", path="big").text
    assert "the first 256 KiB" in page and page.count("€€€") == 256 * 1024 // 10
    assert site.get(f"/jobs/{job.id}/outputs", path="big", download=1).body.decode() == "€€€\n" * 30000


def test_each_log_is_served_whole_as_plain_text(site, job):
    for stream, lines in {"stdout": 200000, "stderr": 5}.items():
        reply = site.get(f"/jobs/{job.id}/log/{stream}")
        assert reply.headers["content-type"] == "text/plain; charset=utf-8"
        assert reply.body.decode() == "".join(f"{number + 1}\n" for number in range(lines))


def test_each_filter_of_job_list_works(site, job):
    passing = {"id": job.id, "name": "it", "user": job.user, "account": "ops", "group": "g", "tag": ["a", "b"]}
    passing |= {"pool": "build", "bot": "worker", "instance": "main", "state": "COMPLETED", "since": "1h"}
    passing |= {"until": "2999-01-01"}
    failing = dict.fromkeys([*passing, "reservation"], "other")
    failing |= {
        "id": "998, 999",
        "tag": ["a", "c"],
        "state": "failed",
        "since": "2999-01-01T00:00+02:00",
        "until": "1h",
    }
    assert listed(site.get("/jobs", **passing)) == [job.id]
    for name, value in failing.items():
        reply = site.get("/jobs", **passing | {name: value})
        assert (reply.status, listed(reply)) == (200, []), name


def test_a_job_whose_blobs_are_gone_still_has_a_page(shared_farm, site):
    with Wire(shared_farm.address) as wire:
        stream, name = wire.start(
            wire.upload(
                re_pb.Action(
                    **dict.fromkeys(["command_digest", "input_root_digest"], Digest.of(b"never sent").to_proto())
                )
            )
        )
        stream.cancel()
        job = wire.job(name).id
    page = site.get(f"/jobs/{job}")
    assert page.status == 200 and "The command is no longer in the store" in page.text
    inputs = site.get(f"/jobs/{job}/inputs")
    assert inputs.status == 404 and "no longer in the store" in inputs.text


def test_a_third_party_bot_s_inline_output_is_shown(shared_farm, site):
    with Wire(shared_farm.address) as wire:
        stream, name = wire.start()
        wire.bot().run(stdout_raw=b"from afar \xff\xe2\x80\xae", output_symlinks=[{"path": "l", "target": "t"}])
        response(stream)
        page = site.get(f"/jobs/{wire.job(name).id}").text
    assert "from afar �\\u202e" in page and "l → t" in page


def test_a_large_fleet_is_paged(shared_farm, site):
    with Wire(shared_farm.address) as wire:
        for number in range(51):
            wire.bot(bot_id=f"many-{number}")
    first = site.get("/fleet", instance=wire.instance)
    assert first.body.count(b"<tr id=") == 50 and "51 bots" in first.text
    onward = re.search('rel="next" href="([^"]*)', first.body.decode())[1].replace("&amp;", "&")
    assert re.findall(b'<tr id="bot-([^"]*)', site.get(onward).body) == [b"many-50"]


def test_a_large_group_s_timeline_is_drawn_in_parts(site, api):
    ids = api.jobs.submit_group([Command(["true"], needs={"pool": "none"})] * 2001, group="large")
    api.jobs.cancel(group="large")
    latest = site.get("/timeline", group="large")
    assert listed(latest) == ids[1:101] and "2,000 jobs" in latest.text
    assert listed(site.get("/timeline", group="large", **{"from": 1900})) == ids[-100:]
    earlier = re.search('href="([^"]*)">Earlier jobs', latest.body.decode())[1].replace("&amp;", "&")
    assert listed(site.get(earlier)) == ids[:1]


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/?span=1y", 400, "'1y' is not a span"),
        ("/jobs/abc", 400, "'abc' is not a job id"),
        ("/jobs/" + "9" * 30, 400, "is not a job id"),
        ("/jobs/999999", 404, "999999"),
        ("/jobs?state=happy", 400, "choose from pending"),
        ("/jobs?page=x", 400, "not a page token"),
        ("/jobs/JOB/log/both", 400, "choose from stdout, stderr"),
        ("/jobs/JOB/inputs?path=../x", 404, "has no '../x' among its inputs"),
        ("/jobs/JOB/outputs?path=big/x", 404, "has no 'big/x'"),
        ("/jobs/JOB/outputs?from=-1", 400, "not a number"),
        ("/jobs/JOB/inputs?path=" + "a/" * 300, 400, "256 directories deep"),
        ("/fleet?needs=linux", 400, "write KEY=VALUE"),
        ("/fleet?needs=a='b", 400, "no closing quotation"),
        ("/fleet?needs=resources:cpu=lots", 400, "resources:cpu=lots"),
        ("/fleet?needs=" + "a" * 9000, 400, "over 8,192 characters"),
        ("/fleet/bot?id=ghost", 404, "no bot 'ghost'"),
        ("/timeline?group=none", 404, "the group 'none'"),
        ("/static/..%2Fapp.py", 404, "no page"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_names_its_cause(site, job, path, status, cause):
    reply = site.get(path.replace("JOB", str(job.id)), HTML)
    assert reply.status == status and cause in reply.text


@pytest.mark.parametrize(
    ("form", "cause"),
    [({"hold": "eject"}, "not a hold"), ({"hold": "quarantine"}, "needs a reason"), ({"x": "y" * 40000}, "32,768")],
)
def test_a_bad_form_names_its_cause(site, form, cause):
    reply = site.post("/fleet/hold?bot=worker", **form)
    assert reply.status == 400 and cause in reply.text


_ROUTES = {
    "/jobs": "id name user group tag pool bot instance state since until page self route",
    "/fleet": "needs instance state free page",
    "/fleet/bot": "id",
    "/timeline": "group order page from",
    "/jobs/JOB": "attempt stdout stderr",
    "/jobs/JOB/outputs": "path from download",
}
_VALUES = st.one_of(st.text(), st.binary(), st.sampled_from(["0", "1", "9" * 18, "0001-01-01T00:00+23:59", "g", "="]))


@settings(max_examples=120)
@given(st.data())
def test_no_query_is_the_server_s_fault(site, job, data):
    route = data.draw(st.sampled_from(list(_ROUTES)))
    query = data.draw(st.dictionaries(st.sampled_from(_ROUTES[route].split()), _VALUES, min_size=1, max_size=2))
    path = route.replace("JOB", str(job.id)) + "?" + "&".join(f"{name}={quote(text)}" for name, text in query.items())
    assert site.get(path, HTML).status in (200, 400, 404)


def test_behind_a_proxy_links_and_forms_follow_the_public_url(farm):
    server = farm.start_server("--public-url", "https://ci.invalid/farm/", http=True)
    site = Site(server.http, {"host": "ci.invalid"})
    for path in ("/farm", "/farm/jobs", "/jobs"):
        reply = site.get(path)
        links = re.findall('(?:href|src|action|data-live)="(/[^"]*)', reply.body.decode())
        assert reply.status == 200 and links and all(link.startswith("/farm/") for link in links)
        assert not any(link.startswith("/farm/farm") for link in links)
    assert site.post("/farm/logout", {"origin": "https://ci.invalid"}).headers["location"] == "/farm/login"
