"""Bots that pull images from a real registry, with Debian's skopeo and umoci and without root."""

import contextlib
import json
import os
import shutil
import socket
import tarfile
import urllib.request
from pathlib import Path

import psutil
import pytest

from matchyard.client import Command
from matchyard.common.errors import Code
from matchyard.common.needs.image_names import parse_image_name
from matchyard.worker.execution.pulling.failures import failure
from matchyard.worker.execution.pulling.logins import read_secrets
from tests.access.secured import new_token
from tests.clients import tools
from tests.harness import Process, free_port, program, wait_until
from tests.registry import LOGIN, PASSWORD, USER, Registry, busybox_layer, layer, path_with_pullers
from tests.worker.rig import Link, Program, Tool, Yard, need_bwrap

MIB = 1024 * 1024


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    need_bwrap()
    with contextlib.closing(Registry(tmp_path_factory.mktemp("registry"))) as registry:
        yield registry


def start_puller(yard, registry, *flags, pullers=None):
    flags = ["--pull-images", registry.address, "--registry-auth", registry.auth_file, "--slots", "4", *flags]
    return yard.start_bot(*flags, env=path_with_pullers(*pullers or ()), unprivileged=True)


@pytest.fixture(scope="module")
def helpers(tmp_path_factory):
    """A folder on the PATH of `pulling`."""
    return tmp_path_factory.mktemp("helpers")


@pytest.fixture(scope="module")
def pulling(shared_farm, server, registry, helpers):
    yard = Yard(shared_farm)
    start_puller(yard, registry, "--sandbox-mount", registry.folder, pullers=[helpers])
    yield yard
    assert yard.bot.stop() == 0
    yard.close()


def image(name):
    return [("container-image", name)]


def marked(registry, path, text="", **details):
    return registry.push(path, busybox_layer(), layer({"mark": text or path}), **details)


def submit(yard, name, script="cat /mark", **fields):
    needs = {"container-image": name, "id": yard.bot.id}
    return yard.client.jobs.submit(Command(["sh", "-c", script], needs=needs, **fields))


def wait_for_why(yard, job_id, text):
    wait_until(lambda: text in yard.client.jobs.why(job_id).summary, f"`job why` to say '{text}'")


def ended(yard, job_id):
    return yard.client.jobs.wait(job_id, 60)


def stored(bot):
    return {"docker://" + json.loads(path.read_text())["name"] for path in bot.work_dir.glob("*/*/image.json")}


def pullers_of(bot):
    return [one for one in psutil.Process(bot.pid).children(recursive=True) if "--insecure-policy" in words_of(one)]


def words_of(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


@contextlib.contextmanager
def held_up(registry):
    registry.gate.clear()
    try:
        yield
    finally:
        registry.gate.set()


def member(kind, **fields):
    (info := tarfile.TarInfo()).type = kind
    for name, value in fields.items():
        setattr(info, name, value)
    return info


def check_layers(yard, registry, path, **details):
    lower = {"d/kept": "1", "d/gone": "2", "o/old": "3", "swap/file": "4", "tools/hello": Program("#!/bin/sh\necho hi")}
    lower |= {"shut": member(tarfile.DIRTYPE, mode=0o555), "shut/a": "5", "null": member(tarfile.CHRTYPE, uid=7)}
    upper = {"d/.wh.gone": "", "o/new": "6", "o/.wh..wh..opq": "", "swap": "now a file", "shut/b": "7"}
    upper |= {"link": Link("/d/kept"), "hard": member(tarfile.LNKTYPE, linkname="d/kept")}
    env = ["PATH=/tools:/bin", "FLAGS=-Dx=y", "BOTH=image"]
    wanted = registry.push_manifest(path, [busybox_layer(), layer(lower), layer(upper)], env=env, **details)
    other = registry.push_manifest(path, [layer({"other": ""})], architecture="s390x")
    name = registry.push_index(path, [other, wanted])
    script = "echo /d/* /o/* /shut/* $(cat /swap /link /hard) $FLAGS $BOTH $(id -u); touch /d/x || echo read-only"
    done = yard.run(script, needs=image(name.replace("@", ":ignored@")), env={"BOTH": "action"}).ok()
    assert done.stdout == "/d/kept /o/new /shut/a /shut/b now a file11 -Dx=y action 1000\nread-only\n"
    assert yard.run(["hello"], needs=image(name)).ok().stdout == "hi\n"


@pytest.mark.parametrize("details", [{}, {"compression": "zstd"}, {"kind": "docker"}], ids=["gzip", "zstd", "docker"])
def test_indexes_layers_whiteouts_and_env_are_right(pulling, registry, details):
    check_layers(pulling, registry, "layers/" + "".join(details.values() or "gzip"), **details)


@pytest.mark.slow
def test_a_recent_skopeo_works_too(yard, registry, tmp_path):
    (tmp_path / "skopeo").symlink_to(tools.podman_programs() / "skopeo")
    start_puller(yard, registry, pullers=[tmp_path])
    check_layers(yard, registry, "recent", compression="zstd")
    assert "manifest unknown" in yard.run("true", needs=image(f"{registry.address}/recent:absent")).message
    registry.stop()
    try:
        wait_for_why(yard, job_id := submit(yard, f"{registry.address}/recent:later"), "registry is away")
        yard.client.jobs.cancel([job_id])
    finally:
        registry.start()


def test_a_layer_cannot_write_outside_its_image(pulling, registry, tmp_path):
    entries = {"out": Link(str(tmp_path)), "out/linked": "x", f"../../../../../../../..{tmp_path}/climbed": "x"}
    pulling.run("true", needs=image(registry.push("escape", busybox_layer(), layer(entries)))).ok()
    assert list(tmp_path.iterdir()) == []


def test_a_tag_works_with_a_warning_and_the_job_records_the_digest(pulling, registry):
    pinned = marked(registry, "tagged", tag="v1").removeprefix("docker://")
    tagged = f"docker://{registry.address}/tagged:v1"
    job = ended(pulling, submit(pulling, tagged))
    assert job.image == pinned and job.exit_code == 0
    (warning,) = job.notes
    assert "cached results will not follow" in warning and pinned in warning and warning in pulling.bot.log
    assert pinned in next(
        line for line in pulling.farm.cli("job", "show", job.id).stdout.split("\n") if "Image" in line
    )
    done = pulling.farm.cli("execute", "command", "-p", "container-image", tagged, "--", "cat", "/mark")
    assert done.stdout == "tagged" and f"Warning: {warning}" in done.stderr
    job = ended(pulling, submit(pulling, pinned))
    assert (job.image, job.notes, registry.downloads("tagged")) == (pinned, (), 3)


def test_actions_share_a_pull_that_outlasts_the_first_of_them_and_their_timeouts(pulling, registry):
    name = marked(registry, "shared")
    with held_up(registry):
        first, *others = jobs = [submit(pulling, name, timeout=1) for _ in range(4)]
        for job_id in jobs:
            wait_for_why(pulling, job_id, f"the bot is pulling the image {name.removeprefix('docker://')}")
        wait_until(lambda: "shared" in registry.pulls, "the pull to reach the registry")
        lines = [word for one in pullers_of(pulling.bot) for word in (*words_of(one), *one.environ().values())]
        assert str(registry.auth_file) in lines and not [word for word in lines if PASSWORD in word or LOGIN in word]
        pulling.client.jobs.cancel([first])
        wait_for_why(pulling, others[-1], "for 2")
    assert [ended(pulling, job_id).exit_code for job_id in others] == [0, 0, 0]
    assert (registry.pulls.count("shared"), registry.downloads("shared")) == (1, 3)


def test_a_pull_that_nobody_waits_for_is_stopped(pulling, registry):
    name = marked(registry, "unwanted")
    with held_up(registry):
        job_id = submit(pulling, name)
        wait_until(lambda: "unwanted" in registry.pulls, "the pull")
        pulling.client.jobs.cancel([job_id])
        wait_until(lambda: not pullers_of(pulling.bot), "the pull to stop")
    assert pulling.run("cat /mark", needs=image(name)).ok().stdout == "unwanted"


def test_a_bad_image_fails_its_job_with_the_cause_and_blames_no_bot(pulling, registry):
    def damaged(path, part):
        pushed = registry.push_manifest(path, [layer({path: "x"})])
        file = registry.blob_file(part(pushed)["digest"])
        data = file.read_bytes()
        # Either change leaves a file that can still be read.
        file.write_bytes(data.replace(b": ", b":\t") if data[:1] == b"{" else data[:4] + b"\1" + data[5:])
        return registry.name(path, pushed)

    foreign = registry.push_manifest("foreign", [layer({"a": ""})], architecture="s390x")
    causes = {
        f"{registry.address}/timeout:unavailable": "manifest unknown",
        f"{registry.address}/absent@sha256:{'0' * 64}": "manifest unknown",
        damaged("bad-layer", lambda pushed: pushed["of"]["layers"][0]): "Digest did not match",
        damaged("bad-config", lambda pushed: pushed["of"]["config"]): "does not match",
        damaged("bad-manifest", lambda pushed: pushed): "does not match",
        registry.name("foreign", foreign): "is for linux/s390x",
        registry.push_index("foreign", [foreign]): "no image found",
        registry.push("no-tar", b"not a tar file" * 100): "cannot unpack",
    }
    for job_id, cause in {submit(pulling, name): cause for name, cause in causes.items()}.items():
        job = ended(pulling, job_id)
        assert job.state == "FAILED" and cause in job.message
        assert len(job.attempts) == 1
    assert not stored(pulling.bot) & causes.keys()
    assert pulling.client.fleet.get(pulling.bot.id).state in ("idle", "busy")


def test_logins_are_read_for_each_pull_and_shown_to_nobody(pulling, registry, server):
    good, name = registry.auth_file.read_text(), marked(registry, "secret")
    assert pulling.run(f"cat {registry.auth_file} 2>&1; true").ok().stdout.count(LOGIN) == 0
    try:
        registry.auth_file.write_text('{"auths": {}}')
        forbidden = pulling.run("true", needs=image(name))
        pulling.run("true", needs=image(marked(registry, "public/open"))).ok()
        registry.auth_file.write_text(good.replace(LOGIN, LOGIN[:-4]))
        wrong = pulling.run("true", needs=image(marked(registry, "secret2")))
    finally:
        registry.auth_file.write_text(good)
    assert forbidden.code == Code.FAILED_PRECONDITION and "access to the resource is denied" in forbidden.message
    assert wrong.code == Code.FAILED_PRECONDITION and "403" in wrong.message
    seen = pulling.run("env", needs=image(marked(registry, "secret3"))).ok().stdout
    for text in (seen, wrong.message, pulling.bot.log, server.log):
        assert PASSWORD[:-5] not in text and LOGIN[:-4] not in text


def test_a_login_works_as_the_base64_command_wraps_it(pulling, registry):
    good = registry.auth_file.read_text()
    try:
        registry.auth_file.write_text(good.replace(LOGIN, f"{LOGIN[:10]}\\n{LOGIN[10:]}\\n"))
        pulling.run("true", needs=image(marked(registry, "wrapped"))).ok()
        assert LOGIN in read_secrets(registry.auth_file)
    finally:
        registry.auth_file.write_text(good)


def test_an_images_links_lead_to_nothing_of_the_bots(pulling, registry):
    links = {path: Link(str(registry.auth_file)) for path in ("top", "etc/passwd", "etc/hosts", "etc/other")}
    name = registry.push("links", busybox_layer(), layer(links))
    seen = pulling.run("cat /top /etc/* 2>&1; true", needs=[*image(name), ("network", "on")]).ok().stdout
    assert "matchyard:x:" in seen and LOGIN not in seen


def test_jobs_wait_for_a_registry_that_is_away(pulling, registry):
    here, away = marked(registry, "here"), marked(registry, "away")
    pulling.run("true", needs=image(here)).ok()
    registry.stop()
    try:
        job_id = submit(pulling, away)
        wait_for_why(pulling, job_id, "the image's registry is away")
        assert "connection refused" in pulling.client.jobs.why(job_id).summary
        pulling.run("true", needs=image(here)).ok()
    finally:
        registry.start()
    job = ended(pulling, job_id)
    assert (job.exit_code, len(job.attempts)) == (0, 1)


def test_the_wildcard_reaches_no_loopback_registry(yard, registry):
    marked(registry, "public/near", tag="1")
    port, before = registry.address.rpartition(":")[2], registry.log
    yard.start_bot("--pull-images", "*", env=path_with_pullers(), unprivileged=True)
    for host in ("127.0.0.1", "localhost"):
        summary = yard.client.fleet.explain(
            {"container-image": f"{host}:{port}/public/near:1", "id": yard.bot.id}
        ).summary
        assert summary.startswith("0 of")
    # The server cannot tell from this name where it leads.
    done = yard.run("true", needs=image(f"127.1:{port}/public/near:1"))
    assert done.code == Code.FAILED_PRECONDITION and "has a loopback or private address" in done.message
    assert f"--pull-images 127.1:{port}" in done.message
    assert "/near/" not in registry.log.removeprefix(before)


@pytest.mark.slow
def test_a_worker_in_an_image_gets_its_env_the_amounts_and_the_cap(yard, registry):
    tool = """#!/bin/sh
work() { if grep -q big flags; then x=$(busybox head -c 99000000 /dev/zero | busybox tr '\\0' x); sleep 1; fi; }
[ "$1" = --persistent_worker ] || { work; exit; }
while read -r line; do work; n=$((n + 1)); echo "{\\"output\\": \\"$n $(busybox nproc) $JAVA_TOOL_OPTIONS\\"}"; done"""
    one, other = (marked(registry, "warm", text, env=[f"JAVA_TOOL_OPTIONS=-D{text}"]) for text in ("one", "other"))
    start_puller(yard, registry, "--persistent-workers", "2", "-w", "resources:memory", "1GiB")

    def run(name, flags=""):
        needs = {"persistentWorkerKey": "k", "persistentWorkerProtocol": "json", "container-image": name}
        needs |= {"resources:memory": "64MiB", "resources:cpu": "1"}
        return yard.run(["./w", "@flags"], {"w": Tool(tool), "flags": flags}, needs=list(needs.items()))

    said = [run(name).ok().stderr.split() for name in (one, other, one)]
    assert [(*words[:2], words[-1]) for words in said] == [
        ("1", "1", "-Done"),
        ("1", "1", "-Dother"),
        ("2", "1", "-Done"),
    ]
    assert said[0][2].startswith("-XX:MaxRAM=")
    assert run(one, "big").result.exit_code == 137
    job = yard.client.jobs.get(next(iter(yard.client.jobs.list())).id)
    assert job.image == one.removeprefix("docker://") and [one.killed_for_memory for one in job.attempts] == [True]


@pytest.mark.slow
def test_a_kill_leaves_no_half_image_and_keeps_the_whole_ones(yard, registry, tmp_path):
    whole, half = marked(registry, "whole"), marked(registry, "half")
    # This umoci stops for good after its work, before the bot has moved the image into place.
    umoci, stall = tmp_path / "umoci", tmp_path / "stall"
    umoci.write_text(
        f'#!/bin/sh\n{tools.pullers()}/umoci "$@"\n[ ! -e {stall} ] || {{ rm image/root/mark; sleep 99; }}'
    )
    umoci.chmod(0o755)
    bot = start_puller(yard, registry, pullers=[tmp_path])
    yard.run("true", needs=image(whole)).ok()
    stall.touch()
    job_id = submit(yard, half)
    children = psutil.Process(bot.pid).children
    (sleeper,) = wait_until(lambda: [one for one in children(recursive=True) if words_of(one) == ["sleep", "99"]])
    bot.kill()
    wait_until(lambda: not words_of(sleeper), "the pull to end with its bot")
    stall.unlink()
    assert stored(bot) == {whole}
    bot.start()
    assert ended(yard, job_id).exit_code == 0
    yard.run("cat /mark", needs=image(whole)).ok()
    assert (registry.downloads("whole"), registry.downloads("half"), stored(bot)) == (3, 6, {whole, half})
    shutil.rmtree(bot.work_dir / "pulled-images")
    assert yard.run("cat /mark", needs=image(whole)).ok().stdout == "whole"


@pytest.mark.slow
def test_the_least_recently_used_image_goes_but_never_one_in_use(yard, registry):
    def sized(path, mebibytes):
        return registry.push(f"sized/{path}", busybox_layer(), layer({"mark": path, "pad": bytes(mebibytes * MIB)}))

    def use(*names):
        for name in names:
            yard.run("cat /mark", needs=image(name)).ok()

    a, b, c = (sized(path, 10) for path in "abc")
    bot = start_puller(yard, registry, "--max-storage", "40MiB")
    yard.run("true", {f"{number}": os.urandom(MIB) for number in range(30)}).ok()
    use(a, b, a, c)
    assert stored(bot) == {a, c}
    assert sum(path.stat().st_size for path in (bot.work_dir / "cache").rglob("*")) < 18 * MIB
    job_id = submit(yard, a, "touch started; while [ ! -e go ]; do sleep 0.05; done; cat /mark")
    (started,) = wait_until(lambda: list(bot.work_dir.glob("run/*/**/started")))
    use(c, b)
    assert stored(bot) == {a, b}
    (started.parent / "go").touch()
    assert ended(yard, job_id).exit_code == 0
    use(large := sized("large", 33))
    assert stored(bot) == {large}
    assert "larger than the bot's 40" in yard.run("true", needs=image(sized("huge", 41))).message
    bot.stop()
    bot.arguments[bot.arguments.index(registry.address)] += "/other"
    bot.start()
    wait_until(lambda: not stored(bot), "the images that are no longer covered to go")


@pytest.mark.slow
def test_a_job_waits_while_the_disk_has_no_room_for_its_image(yard, registry):
    name = registry.push("roomy", busybox_layer(), layer({"mark": "", "pad": os.urandom(6 * MIB)}))
    flags = ["--pull-images", registry.address, "--registry-auth", registry.auth_file]
    yard.start_bot(*flags, env=path_with_pullers(), disk_bytes=24 * MIB)
    (filler := Path(f"/proc/{yard.bot.pid}/root{yard.bot.work_dir}/filler")).write_bytes(bytes(20 * MIB))
    job_id = submit(yard, name)
    wait_until(lambda: any("disk is full" in one.cause for one in yard.client.jobs.get(job_id).attempts))
    filler.unlink()
    job = ended(yard, job_id)
    assert job.exit_code == 0 and all(attempt.handed_back for attempt in job.attempts[:-1])


def test_a_credential_helper_gives_the_login_and_its_failure_is_the_bots(pulling, registry, helpers):
    good, helper = registry.auth_file.read_text(), helpers / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': USER, 'Secret': PASSWORD})}'")
    helper.chmod(0o755)
    try:
        registry.auth_file.write_text(json.dumps({"credHelpers": {registry.address: "test"}}))
        pulling.run("true", needs=image(marked(registry, "helped"))).ok()
        helper.write_text("#!/bin/sh\nexit 1")
        needs = {"container-image": marked(registry, "unhelped"), "id": pulling.bot.id}
        job = ended(pulling, pulling.client.jobs.submit(Command(["true"], needs=needs), max_attempts=1))
    finally:
        registry.auth_file.write_text(good)
    assert "gave up after 1 attempt" in job.message and "the bot failed to pull" in job.message


def test_what_a_registry_echoes_is_masked(registry):
    said = f'denied: {LOGIN} {PASSWORD} at "https://me:pw@cdn.example/blob?signature=abc": too many requests'
    printed = f'time="now" level=fatal msg={json.dumps(said)}'
    error = failure(printed, 1, parse_image_name("a"), read_secrets(registry.auth_file), is_remote=True)
    assert error.code == Code.UNAVAILABLE
    assert str(error) == 'denied: *** *** at "https://cdn.example/blob": too many requests'


def test_a_bot_says_what_it_lacks_or_cannot_read(farm, tmp_path):
    need_bwrap()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "bwrap").symlink_to(program("bwrap"))

    def complaint(*flags, env=None):
        flags = ["--remote", f"127.0.0.1:{free_port()}", "--work-dir", tmp_path / "work", *flags]
        return farm.cli("bot", *flags, env=env or path_with_pullers(), check=False).stderr

    assert "`apt install skopeo umoci`" in complaint("--pull-images", "*", env={"PATH": str(tmp_path / "bin")})
    (file := tmp_path / "config.json").write_text(f'{{"auths": {{"a.example": {{"auth": "me:{PASSWORD}"}}}}}}')
    said = complaint("--pull-images", "*", "--registry-auth", file)
    assert "is not a Docker config.json" in said and PASSWORD not in said
    assert "--registry-auth needs --pull-images" in complaint("--registry-auth", file)


@pytest.mark.slow
def test_up_pulls_too_and_the_page_shows_the_image(farm, registry):
    name, address, http = marked(registry, "up", tag="1"), f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    arguments = ["up", "--listen", address, "--http", http, "--pull-images", registry.address]
    arguments += ["--registry-auth", registry.auth_file]
    farm.processes.append(up := Process(arguments, farm.folder / "up.log", farm.env | path_with_pullers()).start())
    wait_until(lambda: "registered" in up.log, "the local bot")
    need = ["-p", "container-image", f"{registry.address}/up:1"]
    assert farm.cli("--remote", address, "execute", "command", *need, "--", "cat", "/mark").stdout == "up"

    def read(route):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{http}{route}") as reply:
            return reply.read().decode()

    bot_id, page = socket.gethostname(), read("/jobs/1")
    assert f"<dd>{registry.address}</dd>" in read(f"/fleet/bot?id={bot_id}")
    assert registry.address in farm.cli("--remote", address, "fleet", "show", bot_id).stdout
    assert f"<code>{name.removeprefix('docker://')}</code>" in page and "will not follow a tag" in page


@pytest.mark.slow
def test_replicas_keep_the_preference_and_the_digest_and_hide_them_from_other_instances(farm, registry, postgres, s3):
    store, name = postgres.new_database(), marked(registry, "team-a-only")
    farm.env |= s3.env
    flags = ["--auth", "--store", store, "--blobs", s3.new_bucket()]
    roles = {"bot": ("bot", None), "a": ("client", ["a"]), "b": ("client", ["b"])}
    tokens = {who: new_token(farm, who, role, instances, store) for who, (role, instances) in roles.items()}
    leader, follower = farm.start_server(*flags, name="leader"), farm.start_server(*flags, name="follower")
    flags = ["--remote", follower.address, "--auth-token", tokens["bot"], "--pull-images", registry.address]
    for bot_id in ("one", "two", "three"):
        farm.start_bot(bot_id, *flags, "--registry-auth", registry.auth_file, env=path_with_pullers())

    def ask(who, *arguments):
        flags = ["--remote", follower.address, "--auth-token", tokens[who], "--instance-name", who]
        return farm.cli(*flags, *arguments, check=False).stdout

    def run(*flags):
        flags = ["--json", "-p", "container-image", name, *flags]
        return json.loads(ask("a", "execute", "command", *flags, "--", "cat", "/mark"))

    first = run("-p", "id", "two")
    assert [run()["bot"] for _ in range(2)] == ["two", "two"]
    leader.kill()
    wait_until(lambda: "this replica now schedules" in follower.log, "the takeover")
    run("-p", "id", "two")
    assert [run()["bot"] for _ in range(2)] == ["two", "two"]
    (job,) = json.loads(ask("a", "job", "show", "--json", first["job_id"]))
    assert job["image"] == name.removeprefix("docker://")
    seen = ask("b", "fleet", "show", "--json", "two") + ask("b", "job", "show", first["job_id"])
    assert "two" in seen and "team-a-only" not in seen
