"""Unmodified Bazel sends its events. Its builds are then read in a browser, on the command line and from the disk."""

import json
import os
import re
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.access.secured import new_token
from tests.clients.bazel import EXAMPLE
from tests.harness import program, wait_until
from tests.web.conftest import browser, chromium  # noqa: F401
from tests.web.visits import Site

pytestmark = [pytest.mark.clients, pytest.mark.slow, pytest.mark.timeout(600)]

RULES = """
def _script_test(ctx):
    ctx.actions.write(ctx.outputs.executable, "#!/bin/sh\\n" + ctx.attr.script, is_executable = True)

script_test = rule(_script_test, test = True, attrs = {"script": attr.string()})
"""
BUILD = """
load(":rules.bzl", "script_test")
genrule(name = "good", outs = ["good.txt"], cmd = "echo made > $@")
genrule(name = "gated", outs = ["gated.txt"], cmd = "while [ ! -e {folder}/gate ]; do sleep 0.1; done; touch $@")
genrule(name = "broken", outs = ["broken.txt"], cmd = "echo '<b>é</b> no such' widget >&2; exit 3")
script_test(name = "flaky", script = "mkdir {folder}/tried && echo unlucky && exit 1; exit 0", flaky = True)
script_test(
    name = "sharded",
    script = "touch $TEST_SHARD_STATUS_FILE; echo kept > $TEST_UNDECLARED_OUTPUTS_DIR/note.txt",
    shard_count = 2,
)
script_test(name = "failing", script = "echo expected 1, got 2; exit 1", tags = ["manual"])
"""
SECRETS = """
build --announce_rc
build --remote_header=x-api-key=plantedHeader
build --action_env=PLAIN=plantedAction --test_env=OTHER=plantedTest --repo_env=THIRD=plantedRepo
build --define=thing=plantedDefine
test --test_arg=plantedArgument
build --build_metadata=REPO_URL=https://ann:plantedUrl@git.example/repo --build_metadata=DEPLOY_TOKEN=plantedMetadata
build --copt=-DLICENSE_KEY=plantedFlag-1 --action_env=LINES
build:unused --action_env=FOURTH=plantedUnused
"""
STATUS = "#!/bin/sh\necho STABLE_GIT_COMMIT 3f2a9c1d\necho GIT_BRANCH café\necho SIGNING_KEY plantedStatus\n"


def look_at(browser, name):  # noqa: F811
    """No page may be wider than its window. With MATCHYARD_SCREENSHOTS, a picture of each goes into that folder."""
    for width in (1280, 390):
        browser.look_like(width)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("MATCHYARD_SCREENSHOTS"):
            browser.look_like(width, browser.execute_script("return document.documentElement.scrollHeight"))
            browser.save_screenshot(Path(folder, f"{name}-{width}.png"))
    browser.look_like()


def test_a_failing_flaky_build_with_secrets_is_recorded_through_a_restart(bazel, farm, browser, monkeypatch, request):  # noqa: F811
    server = farm.start_server("--auth", http=True)
    token = new_token(farm, "ci", "client")
    farm.start_bot("plain", "--auth-token", new_token(farm, "bot", "bot"), "--slots", "4")
    farm.env["MATCHYARD_AUTH_TOKEN"] = str(token)
    flags = [f"--{kind}_header=authorization=Bearer {token.read_text()}" for kind in ("remote", "bes")]
    flags += [f"--bes_backend=grpc://{server.address}", f"--bes_results_url={server.http}/builds"]
    flags += ["--experimental_build_event_upload_max_retries=10", "--remote_retries=20", "--color=yes", "--curses=yes"]
    flags.append("--bes_timeout=60s")
    files = {"rules.bzl": RULES, "BUILD": BUILD.replace("{folder}", str(farm.folder)), "status.sh": STATUS}
    bazel.renew()
    bazel.load(files)
    (bazel.workspace / ".bazelrc").write_text(SECRETS)
    (bazel.workspace / "status.sh").chmod(0o755)
    variables = {"ANYTHING": "plantedEnvironment", "LINES": "plantedFirst\nit's plantedSecond"}
    for name, value in (variables | {"BUILD_URL": "https://ci.example/7"}).items():
        monkeypatch.setitem(bazel.env, name, value)
    build_id = str(uuid.uuid4())
    page = f"{server.http}/builds/{build_id}"

    browser.get(page)
    browser.one("input[name=token]").send_keys(token.read_text())
    browser.follow("Log in")
    browser.wait_for("Nothing is known of this build")
    look_at(browser, "absent")
    more = [f"--invocation_id={build_id}", f"--workspace_status_command={bazel.workspace}/status.sh", "-k", "//:all"]
    build = bazel.start("test", *flags, *more, remote=farm.address)
    request.addfinalizer(build.popen.kill)
    browser.wait_for("Running", "#result")
    for text, part in [("<b>é</b> no such widget", "#failure"), ("1 flaky", "#tests"), ("1 passed", "#tests")]:
        wait_until(lambda: text in browser.text(part), text, 90)  # noqa: B023
    server.restart()
    (farm.folder / "gate").touch()
    assert build.wait(check=False).popen.returncode == 1, build.output
    assert page in build.output

    browser.wait_for("Failed BUILD_FAILURE", "#result")
    assert "//:broken failed Genrule" in browser.text("#failure")
    assert all(text in browser.text("#facts") for text in ("3f2a9c1d", "café", "https://***@git.example/repo", "ci"))
    assert browser.one("#result a").get_attribute("href") == "https://ci.example/7"
    browser.wait_for("4 built", "#targets")
    browser.wait_for("Build did NOT complete successfully", "#console")
    assert browser.text("#console").count("Build did NOT complete") == 1 and "\x1b" not in browser.text()
    assert "--action_env=PLAIN=***" in farm.json("build", "show", build_id)["options"]
    look_at(browser, "summary")
    for view, text in [
        ("Targets", "//:gated"),
        ("Console", "Elapsed time"),
        ("Timeline", "Where the time went"),
        ("Tests", "2 shards"),
    ]:
        browser.follow(view, ".heading")
        browser.wait_for(text)
        look_at(browser, view.lower())
    browser.one("details.test summary").click()
    browser.follow("test.log")
    assert "unlucky" in browser.text("body")
    browser.get(f"{page}?view=outputs&label=//:good")
    look_at(browser, "outputs")
    with browser.leaving():
        browser.one("#outputs a").click()
    assert browser.text("body") == "made"
    browser.get(f"{server.http}/tests")
    assert "//:flaky" in browser.text("table")
    look_at(browser, "flaky")
    browser.get(f"{server.http}/builds?branch=café&commit=3f2a&user=ci&status=failed&since=1h")
    assert "test //:all" in browser.text("table")
    look_at(browser, "list")

    shown = farm.json("build", "show", page)
    assert (shown["tests"], shown["notes"]) == ({"FLAKY": 1, "PASSED": 1}, [])
    assert farm.json("job", "show", shown["failures"][0]["job_id"])[0]["exit_code"] == 3
    assert "<b>é</b> no such widget" in farm.cli("build", "show", build_id).stdout
    flaky, sharded = farm.json("build", "tests", build_id)
    assert [one["status"] for one in flaky["attempts"]] == ["FAILED", "PASSED"]
    assert any(file["name"].startswith("test.outputs") for file in sharded["attempts"][1]["files"])
    assert re.search(r"//:flaky +1 +1 +0", farm.cli("build", "tests").stdout)
    assert "good.txt" in farm.cli("build", "outputs", build_id, "//:good").stdout
    assert re.search(r"//:broken +FAILED", farm.cli("build", "targets", build_id).stdout)
    assert build_id in farm.cli("build", "list", "--status", "failed").stdout
    console = farm.cli("build", "console", build_id).stdout
    assert console == Site(server.http).holding(token).get(f"/builds/{build_id}", download="console").body.decode()
    assert "--test_env=OTHER=***" in console

    def first_failure(*arguments):
        bazel.run(*arguments, *flags, remote=farm.address, check=False)
        return farm.json("build", "show", farm.json("build", "list")[0]["id"])["failures"][0]

    failure = first_failure("test", "//:failing")
    assert (failure["label"], "expected 1, got 2" in failure["output"]) == ("//:failing", True)
    assert "no such target" in json.dumps(first_failure("build", "//:absent"))
    refused = bazel.run(
        "build",
        "//:good",
        *flags[:1],
        *flags[2:4],
        "--experimental_build_event_upload_max_retries=0",
        remote=farm.address,
        check=False,
    )
    assert "also pass --bes_header" in refused.output

    # Blobs are another matter: an action's own environment has to reach its bot.
    stored = b"".join(path.read_bytes() for path in server.data_dir.glob("matchyard.sqlite*")) + server.log.encode()
    assert b"3f2a9c1d" in stored
    assert re.findall(rb"planted[A-Z][a-z]+", stored) == [] and token.read_bytes() not in stored


def test_the_command_and_the_rc_lines_that_the_pages_suggest_work_under_auth(bazel, farm, browser):  # noqa: F811
    server = farm.start_server("--auth", http=True)
    token = new_token(farm, "client", "client", ["team"]).read_text()
    farm.start_bot("plain", "--auth-token", new_token(farm, "bot", "bot"), "--instance-name", "team")
    browser.get(server.http)
    browser.one("input[name=token]").send_keys(token)
    browser.follow("Log in")
    script = f"printf '%s\\n' {browser.texts('#start pre')[-1]}"
    name, *arguments = subprocess.check_output(["sh", "-c", script], cwd=farm.folder, text=True).splitlines()
    browser.get(f"{server.http}/builds")
    [lines] = browser.texts(".start pre")
    bazel.load(
        {"BUILD": 'genrule(name = "a", outs = ["b"], cmd = "touch $@")', ".bazelrc": lines.replace("TOKEN", token)}
    )
    output = bazel.run(*arguments).output
    assert name == "bazel" and "1 remote" in output
    browser.get(re.findall(r"http://\S+/builds/\S+", output)[-1])
    assert "Succeeded" in browser.text("#result") and "Instance team" in browser.text("#facts")


def test_a_source_a_flag_and_a_variable_each_give_their_first_cause(bazel, farm, browser):  # noqa: F811
    program("gcc")
    server = farm.start_server(http=True)
    farm.start_bot("plain")
    bazel.load(EXAMPLE)

    def why(*flags):
        build_id = str(uuid.uuid4())
        flags += f"--bes_backend=grpc://{server.address}", f"--invocation_id={build_id}"
        ran = bazel.run("test", "//:factor", "//:primes_test", *flags, remote=farm.address).runners["remote"]
        found = farm.json("build", "why", build_id)
        assert found["executed"] >= ran
        return build_id, {
            group["cause"]["text"] for group in found["groups"] if group["cause"]["kind"] != "TEST_REPORT"
        }

    assert why()[1] == {"no earlier run is known"}
    bazel.clean()
    cached, causes = why()
    assert causes == set() and farm.json("build", "show", cached)["cache_hits"] >= 4

    source = bazel.workspace / "primes.c"
    source.write_text(source.read_text() + "int added = 7;\n")
    changed, causes = why()
    assert causes == {"`primes.c` changed"}
    browser.get(f"{server.http}/builds/{changed}")
    browser.wait_for("actions ran because primes.c changed", "#causes")
    look_at(browser, "causes")
    with browser.leaving():
        browser.one("#causes li:first-child a:last-of-type").click()
    browser.wait_for("It ran because primes.c changed. Through bazel-out/", "#why")
    look_at(browser, "job")
    job_id = browser.current_url.rpartition("/")[2].partition("#")[0]
    assert farm.cli("job", "diff", job_id).stdout.startswith(f"Job {job_id} ran because `primes.c` changed.\n  through")
    assert "actions ran because `primes.c` changed" in farm.cli("build", "why", changed).stdout

    assert why("--test_arg=--fast")[1] == {"the argument `--fast` was added"}
    assert why("--action_env=BUILD_TIME=noon")[1] == {"`BUILD_TIME` differs"}

    assert f"through job {job_id}" in farm.cli("cache", "show", "--job", job_id).stdout
    [rerun] = farm.json("job", "retry", job_id, "--rerun", "--wait")
    assert not farm.json("job", "show", rerun)[0]["cached"]
    farm.cli("cache", "remove", "--job", job_id)
    assert farm.cli("cache", "purge", "--bot", "plain", "--dry-run").stdout.startswith("Would remove")
    farm.cli("cache", "purge", "--bot", "plain")
    bazel.clean()
    assert "its result was evicted or removed" in why("--action_env=BUILD_TIME=noon")[1]

    bare = str(uuid.uuid4())
    bazel.run("build", "//:factor", "-c", "opt", f"--invocation_id={bare}", remote=farm.address)
    browser.get(f"{server.http}/builds/{bare}")
    browser.wait_for("the configuration changed from", "#causes")
    assert "sent no build events" in browser.text("#result") and "//:factor" in browser.text("#actions")
    look_at(browser, "bare")
