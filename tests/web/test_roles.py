"""The dashboard of a server with --auth."""

import shlex
import subprocess

import pytest
from selenium.webdriver import Keys

from matchyard.client import Client, Command, Remote
from matchyard.scheduler.identity import Role
from matchyard.scheduler.web.app import entries
from tests.access.certificates import Authority, client_context
from tests.access.secured import new_token, start_tls_server
from tests.harness import MATCHYARD, wait_until
from tests.web.visits import HTML, Site

pytestmark = pytest.mark.xdist_group("web-roles")

OPERATORS = {"operator"}
CLIENTS = OPERATORS | {"client", "cache-writer"}
READERS = CLIENTS | {"viewer"}
ROLES = READERS | {"bot"}
ANYONE = ROLES | {"nobody", "forger"}
# Each route: a request for it, its status when allowed, and who is allowed. Job 1 is over.
ROUTES = {
    "GET /healthz": ("/healthz", 200, ANYONE),
    "GET /static/{name}": ("/static/style.css", 200, ANYONE),
    "GET /login": ("/login", 200, ANYONE),
    "POST /login": ("/login", 303, ANYONE),
    "POST /logout": ("/logout", 303, ANYONE),
    "GET /metrics": ("/metrics", 200, READERS),
    "GET /autoscaling/{name:path}": ("/autoscaling/undeclared", 404, READERS),
    "GET /": ("/", 200, READERS),
    "GET /fleet": ("/fleet", 200, READERS),
    "GET /fleet/bot": ("/fleet/bot?id=worker", 200, READERS),
    "POST /fleet/hold": ("/fleet/hold?bot=worker", 303, OPERATORS),
    "GET /jobs": ("/jobs", 200, READERS),
    "GET /jobs/{id}": ("/jobs/1", 200, READERS),
    "POST /jobs/{id}/cancel": ("/jobs/1/cancel", 303, CLIENTS),
    "POST /jobs/{id}/retry": ("/jobs/1/retry", 303, CLIENTS),
    "GET /jobs/{id}/log/{stream}": ("/jobs/1/log/stdout", 200, READERS),
    "GET /jobs/{id}/inputs": ("/jobs/1/inputs", 200, READERS),
    "GET /jobs/{id}/outputs": ("/jobs/1/outputs?path=made&download=1", 200, READERS),
    "GET /timeline": ("/timeline?group=secret-plans", 200, READERS),
    "GET /builds": ("/builds", 200, READERS),
    "GET /builds/{id:path}": ("/builds/secret-plans", 200, READERS),
    "GET /tests": ("/tests", 200, READERS),
    "GET /usage": ("/usage", 200, READERS),
    "GET /{rest:path}": ("/nowhere", 404, ROLES),
}


@pytest.fixture(scope="module")
def tokens(shared_farm):
    return {role.value: new_token(shared_farm, f"a-{role}", role) for role in Role}


@pytest.fixture(scope="module")
def site(shared_farm, tokens):
    server = shared_farm.start_server("--auth", http=True)
    shared_farm.start_bot("worker", "--auth-token", new_token(shared_farm, "worker", "bot"))
    with Client(Remote(server.address, auth_token=tokens["operator"])) as api:
        api.jobs.wait(api.jobs.submit(Command(["touch", "made"], outputs=["made"]), group="secret-plans"))
    return Site(server.http)


def test_every_route_and_role_is_listed_here():
    assert {f"{entry.method} {entry.path}" for entry in entries()} == set(ROUTES)
    assert set(Role) == ROLES


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_admits_only_its_roles(site, tokens, route):
    path, status, allowed = ROUTES[route]
    visitors = {role: site.holding(token) for role, token in tokens.items()}
    visitors |= {"nobody": site, "forger": Site(site.url, {"authorization": "Bearer made-up"})}
    form = {"hold": "resume", "token": tokens["viewer"].read_text()}
    found = {
        who: (visitor.get(path) if route.startswith("GET") else visitor.post(path, **form)).status
        for who, visitor in visitors.items()
    }
    assert found == {who: status if who in allowed else 403 if who in ROLES else 401 for who in ANYONE}


def test_a_client_cancels_only_its_own_jobs(shared_farm, site, tokens):
    with Client(Remote(shared_farm.address, auth_token=tokens["cache-writer"])) as api:
        job = api.jobs.submit(Command(["true"], needs={"pool": "none"}))
        refused = site.holding(tokens["client"]).post(f"/jobs/{job}/cancel")
        assert refused.status == 403 and "belongs to a-cache-writer" in refused.text
        assert site.holding(tokens["cache-writer"]).post(f"/jobs/{job}/cancel", {"origin": None}).status == 303
        assert api.jobs.get(job).state == "CANCELLED"


def test_buttons_are_offered_only_to_those_who_may_press_them(shared_farm, site, tokens):
    with Client(Remote(shared_farm.address, auth_token=tokens["cache-writer"])) as api:
        job = api.jobs.submit(Command(["true"], needs={"pool": "none"}))

        def offered(path, label):
            return {role for role in READERS if label in site.holding(tokens[role]).get(path).text}

        assert offered(f"/jobs/{job}", "Cancel…") == {"cache-writer", "operator"}
        assert offered("/jobs/1", "Run again") == CLIENTS
        assert offered("/fleet/bot?id=worker", "Drain…") == OPERATORS
        api.jobs.cancel(job)
    limited = site.holding(new_token(shared_farm, "tenant", "operator", ["tenants"]))
    wait_until(lambda: limited.get("/").status == 200, "the server to learn of the token")
    assert "Drain…" not in limited.get("/fleet/bot?id=worker").text
    assert "--instance-name tenants" in limited.get("/").text and "--data-dir" not in limited.get("/").text


@pytest.mark.slow
def test_the_sample_commands_work_as_they_stand(farm, browser):
    def run(line):
        script = f'matchyard() {{ {shlex.join(MATCHYARD)} "$@"; }}; set -e; {line}'
        return subprocess.check_output(["sh", "-c", script], cwd=farm.folder, env=farm.env, text=True, timeout=60)

    token = new_token(farm, "olga", "operator")
    server = farm.start_server("--auth", http=True)
    browser.get(server.http)
    with browser.leaving():
        browser.one("[name=token]").send_keys(token.read_text(), Keys.ENTER)
    make_tokens, add_bot, submit, bazel = browser.texts("#start pre")
    run(make_tokens)
    client_token = (farm.folder / "client.token").read_text().strip()
    wait_until(lambda: Site(server.http, {"authorization": f"Bearer {client_token}"}).get("/").status == 200)
    farm.start_bot("first", *add_bot.replace("bot.token", str(farm.folder / "bot.token")).split()[2:])
    assert run(submit) == "1\n"
    assert run(f"printf '%s\\n' {bazel}").splitlines()[-1] == f"--remote_header=authorization=Bearer {client_token}"
    browser.get(f"{server.http}/jobs/1")
    run(browser.text("#command footer code"))
    assert (farm.folder / "job-1").is_dir()
    browser.delete_all_cookies()


def test_a_token_for_one_instance_sees_nothing_of_the_others(shared_farm, site, tokens):
    wait_until(lambda: b"data-readings" in site.holding(tokens["viewer"]).get("/").body)
    limited = site.holding(new_token(shared_farm, "guest", "operator", ["guests"]))
    wait_until(lambda: limited.get("/").status == 200, "the server to learn of the token")
    for path in ("/", "/jobs", "/timeline", "/fleet", "/fleet/bot?id=worker"):
        reply = limited.get(path)
        assert reply.status == 200
        assert not any(word in reply.body for word in (b"secret-plans", b"/jobs/1", b"data-readings", b"Storage")), path
    for path, _, _ in ROUTES.values():
        if path.startswith(("/jobs/1", "/timeline")):
            assert (limited.post if path.endswith(("cancel", "retry")) else limited.get)(path).status == 404, path
    assert limited.get("/metrics").status == 403


def test_logging_in_and_out(shared_farm, site, tokens, browser):
    def log_in(token):
        with browser.leaving():
            browser.one("[name=token]").send_keys(token, Keys.ENTER)

    browser.get(f"{site.url}/fleet/bot?id=worker")
    assert browser.text("h1") == "Log in" and not browser.texts("nav")
    log_in("made-up")
    assert "token" in browser.text(".problem")
    log_in(tokens["viewer"].read_text())
    assert browser.text("h1") == "worker" and browser.text(".who") == "a-viewer"
    assert not browser.texts("main button")
    assert browser.execute_script("return document.cookie") == ""
    browser.follow("Log out", "header")
    assert browser.text("h1") == "Log in" and not browser.get_cookies()

    brief = new_token(shared_farm, "brief", "operator")
    wait_until(lambda: site.holding(brief).get("/").status == 200, "the server to learn of the token")
    log_in(brief.read_text())
    browser.get(f"{site.url}/fleet/bot?id=worker")
    browser.press("Drain…")
    browser.follow("Drain")
    assert "by brief" in browser.text("#events")
    browser.follow("Resume")
    shared_farm.cli("token", "revoke", "brief", "--data-dir", shared_farm.server.data_dir)
    wait_until(lambda: "/login" in browser.current_url, "the open page to be shut")


@pytest.mark.parametrize(
    "wanted", ["//other.invalid", "/\\other.invalid", "https://other.invalid", "/\t/x", "/\r\nx: y"]
)
def test_logging_in_leads_only_to_the_dashboard(site, tokens, wanted):
    path = f"/login?next={''.join(f'%{byte:02x}' for byte in wanted.encode())}"
    assert site.post(path, token=tokens["viewer"].read_text()).headers["location"] == "/"


@pytest.mark.parametrize(("token", "cause"), [("", "one word"), ("é\r\nx", "one word"), ("a" * 16_001, "16,000")])
def test_a_token_that_cannot_be_a_cookie_is_refused(site, token, cause):
    reply = site.post("/login", HTML, token=token)
    assert reply.status == 401 and cause in reply.text and "set-cookie" not in reply.headers


def test_with_tls_the_dashboard_and_its_cookie_are_https_only(farm, tmp_path):
    authority, token = Authority(tmp_path / "tls"), new_token(farm, "ada", "viewer")
    server = start_tls_server(farm, authority, "--auth", http=True)
    site = Site(server.http.replace("http:", "https:"), tls=client_context(authority.cert))
    assert site.post("/login", {"origin": server.http}, token=token.read_text()).status == 403
    cookie = site.post("/login", token=token.read_text()).headers["set-cookie"]
    assert {"Secure", "HttpOnly", "SameSite=lax"} <= set(cookie.split("; "))
    page = site.get("/", {"cookie": cookie.partition(";")[0]}).text
    assert f"matchyard bot --remote grpcs://{server.address} --auth-token" in page
