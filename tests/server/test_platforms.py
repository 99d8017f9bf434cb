"""Aliases, other servers' keys and passwords, from the command line to real bots."""

import shutil
import urllib.request

import pytest

from tests.harness import program, wait_until
from tests.server.wire import Wire

ALIASES = """
[aliases.keys]
image = "container-image"
net = "network"

[aliases.values.container-image]
builder = "docker://builder:7"

[aliases.values.secret]
deploy = "deploy-key"
"""
PASSWORD = "hunter2-hunter2"


def configured(farm, text):
    (path := farm.folder / "matchyard.toml").write_text(text)
    return "--config", path


def needs(*properties):
    return [word for one in properties for word in ("-p", *one.split("=", 1))]


def run(farm, script, *properties, **options):
    return farm.cli("execute", "command", *needs(*properties), "--", "/bin/sh", "-c", script, **options)


@pytest.fixture
def image(tmp_path):
    program("bwrap")
    (folder := tmp_path / "image" / "bin").mkdir(parents=True)
    shutil.copy(program("busybox"), folder / "sh")
    (folder / "mark").write_text("inside\n")
    return folder.parent


@pytest.mark.parametrize(
    ("served_as", "claim"),
    [("docker://builder:7", None), ("builder", None), ("builder", "*"), ("docker://builder:7", "builder")],
)
@pytest.mark.slow
def test_an_aliased_image_or_secret_is_the_one_that_the_action_gets(farm, image, served_as, claim):
    farm.start_server(*configured(farm, ALIASES))
    (secret := farm.folder / "secret").write_text("sesame")
    claiming = ["-w", "container-image", claim] if claim else []
    farm.start_bot("b", "--image", served_as, image, *claiming, "--secret", "deploy-key", secret)
    for need in ("container-image=builder", "container-image=docker://builder:7", "image=builder"):
        assert run(farm, "read mark < /bin/mark; echo $mark", need).stdout == "inside\n"
    assert run(farm, "echo $MATCHYARD_SECRET_DEPLOY_KEY", "secret=deploy").stdout == "sesame\n"


@pytest.mark.slow
def test_a_released_bot_gets_only_what_it_reads_rightly(farm, image, released):
    farm.start_server(*configured(farm, ALIASES), "--unmatched-timeout", "0.2s")
    farm.start_bot("old", "--image", "docker://builder:7", image, env=released)
    script = "read mark < /bin/mark; echo $mark"
    assert run(farm, script, "container-image=docker://builder:7", "EstimatedCPU=1", "label:x=y").stdout == "inside\n"
    for need in ("container-image=builder", "net=on", "dockerUser=nobody"):
        assert f"1 would misread {need}" in run(farm, script, need, check=False).stderr


def test_a_bot_does_not_fall_back_from_an_image_that_a_released_server_aliased(farm, image, released):
    farm.start_server(*configured(farm, ALIASES), env=released)
    farm.start_bot("new", "--image", "docker://builder:7", image)
    refused = run(farm, "echo ran", "container-image=builder", check=False)
    assert (refused.returncode, refused.stdout) == (1, "") and "builder" in refused.stderr


@pytest.mark.slow
def test_explain_and_job_show_say_what_became_of_each_key(farm):
    farm.start_server()
    farm.start_bot("b")
    platform = needs("EstimatedCPU=1000", "dockerPrivileged=true", "container-image=", "Pool=default")
    notes = [
        "EstimatedCPU=1000 is read as an estimate of resources:cpu=1000",
        "Pool=default asks for no pool",
        "dockerPrivileged=true is ignored",
        "the estimate is above every bot, so the job takes a whole bot",
    ]
    assert farm.json("explain", *platform)["notes"] == notes
    job_id = farm.cli("job", "submit", *platform, "--", "true").stdout.strip()
    farm.cli("job", "wait", job_id)
    farm.server.restart()
    for shown in (farm.cli("job", "show", job_id).stdout, farm.cli("explain", *platform).stdout):
        assert all(note in shown for note in notes)
    assert f"\n{job_id} " in farm.cli("job", "list", "--pool", "default").stdout
    refused = farm.cli("job", "submit", *needs("resources:memory=4"), "--", "true", check=False)
    assert "did you mean resources:memory=4GiB?" in refused.stderr


def test_one_line_of_configuration_turns_translation_off(farm):
    farm.start_server(*configured(farm, "foreign-keys = false"))
    farm.start_bot("b")
    assert "1 lacks EstimatedCPU=1" in farm.cli("explain", *needs("EstimatedCPU=1")).stdout
    assert farm.cli("execute", "command", "--grace", "1s", "--", "echo", "ran").stdout == "ran\n"


@pytest.mark.slow
def test_passwords_stay_out_of_records_logs_metrics_and_pages(farm):
    server = farm.start_server("--unmatched-timeout", "0.2s", http=True)
    platform = (f"container-registry-password={PASSWORD}", f"vault-token={PASSWORD}")
    farm.start_bot("plain")
    job_id = farm.cli("job", "submit", *needs(*platform), "--", "echo", "ran").stdout.strip()
    seen = [run(farm, "true", *platform, check=False).stderr, farm.cli("job", "why", job_id).stdout]
    assert all("vault-token=***" in text for text in seen)

    def look():
        for path in ("/", "/jobs", f"/jobs/{job_id}", "/fleet", "/metrics"):
            with urllib.request.urlopen(server.http + path) as page:
                seen.append(page.read().decode())
        seen.extend(farm.cli(*command, "--json").stdout for command in (("job", "show", job_id), ("fleet", "list")))

    look()
    server.restart()  # The value is not in the job's record, and still has to be matched afterwards.
    bot = farm.start_bot("keeper", "-w", "vault-token", PASSWORD)
    farm.cli("job", "wait", job_id)
    assert farm.cli("job", "logs", job_id).stdout == "ran\n"
    look()
    assert not [text for text in (*seen, server.log, bot.log) if PASSWORD in text]


def test_a_job_with_a_password_is_stored_without_it_and_any_bot_can_run_it(farm, released):
    server = farm.start_server()
    farm.start_bot("old", env=released)
    assert run(farm, "echo ran", f"container-registry-password={PASSWORD}").stdout == "ran\n"
    server.stop()
    records = [path for path in server.data_dir.iterdir() if path.is_file()]
    assert any(b"container-registry-password" in path.read_bytes() for path in records)
    assert not any(PASSWORD.encode() in path.read_bytes() for path in records)


def test_an_action_waits_for_its_client_to_return(farm):
    farm.start_server()
    with Wire(farm.address) as wire:
        stream, name = wire.start()
        stream.cancel()
        wait_until(lambda: "nobody is watching" in wire.ExplainJob(operation_name=name).summary, "the server to notice")
        bot = wire.bot()
        assert not bot.session.leases
        stream = wire.WaitExecution(name=name)
        bot.run()
        assert [*stream][-1].done
