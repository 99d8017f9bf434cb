"""`--check`, SIGHUP and the bot's configuration file, with real processes."""

import os
import pty
import shutil
import signal
import subprocess

import pytest

from matchyard.scheduler.access.tokens import new_token
from tests.access.certificates import LOOPBACK, Authority, client_context
from tests.access.secured import wait_for_log
from tests.harness import MATCHYARD, Process, free_port, wait_until
from tests.web.visits import Site

pytestmark = pytest.mark.slow


def hang_up(process, answer):
    before = process.log.count(answer)
    process.popen.send_signal(signal.SIGHUP)
    wait_until(lambda: process.log.count(answer) > before or process.popen.poll() is not None, answer)
    assert process.popen.poll() is None, process.log


def start(farm, name, *arguments):
    farm.processes.append(Process(arguments, farm.folder / f"{name}.log", farm.env).start())
    return farm.processes[-1]


def start_held_job(farm, *flags):
    """Returns a function that lets the job end, and checks that it ran once and that its client was not disturbed."""
    runs, gate = farm.folder / "runs", farm.folder / "gate"
    script = f"echo run >> {runs}; until [ -e {gate} ]; do sleep 0.05; done"
    client = start(farm, "client", "--remote", farm.address, *flags, "execute", "command", "--", "sh", "-c", script)
    wait_until(runs.exists, "the job to run")

    def finish():
        gate.touch()
        assert client.popen.wait(60) == 0, client.log
        assert runs.read_text() == "run\n"

    return finish


def test_check_validates_without_starting(farm):
    (config := farm.folder / "server.toml").write_text("[users.ci]\nrunning = 2\n")
    check = ["server", "--check", "--config", config, "--data-dir", farm.folder / "data"]
    assert farm.cli(*check).stdout == "The settings are valid.\n"
    assert not (farm.folder / "data").exists()
    assert "anyone who can reach" in farm.cli(*check, "--listen", "0.0.0.0:1", check=False).stderr
    config.write_text("[users.ci]\nruning = 2\n")
    refused = farm.cli(*check, check=False)
    assert refused.returncode == 1 and "line 2: users.ci.runing: unknown key" in refused.stderr
    config.write_text('[tokens.ci]\nrole = "client"\nfile = "weak"\n')
    (farm.folder / "weak").write_text("myd_password")
    assert "64 random hex digits" in farm.cli(*check, "--auth", check=False).stderr


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_a_server_takes_a_new_configuration_and_keeps_the_old_after_a_bad_one(farm, store, request):
    (config := farm.folder / "server.toml").write_text('[presets.old]\npool = "a"\n')
    flags = ["--store", request.getfixturevalue("postgres").new_database()] if store == "postgres" else []
    server = farm.start_server("--config", config, *flags, http=True)
    farm.start_bot("one", "-w", "gpu", "a100")
    finish = start_held_job(farm)
    waiting = farm.cli("job", "submit", "-p", "accelerator=a100", "--", "true").stdout.strip()

    config.write_text('[presets.new]\npool = "b"\nxcode = ["15", "16"]\n[aliases.keys]\naccelerator = "gpu"\n')
    hang_up(server, "scheduling with the new configuration")
    farm.cli("job", "wait", waiting)
    assert farm.cli("fleet", "presets").stdout.split()[:4] == ["PRESET", "NEEDS", "new", "pool=b"]

    config.write_text("[presets.newer]\npool = 1.5\n")
    hang_up(server, "server.toml, line 2: presets.newer.pool")
    assert farm.json("fleet", "presets") == [{"name": "new", "needs": {"pool": ["b"], "xcode": ["15", "16"]}}]
    assert Site(server.http).metrics()["matchyard_reload_failed",] == 1

    config.write_text('[on-demand.mac]\nproperties = { os = "macos" }\n')
    hang_up(server, "scheduling with the new configuration")
    assert "mac" in farm.cli("explain", "-p", "os=macos", check=False).stdout.replace("macos", "")
    assert Site(server.http).metrics()["matchyard_reload_failed",] == 0
    finish()


@pytest.mark.parametrize("transport", ["grpcio", "h2corn"])
def test_certificates_and_tokens_are_replaced_while_a_job_runs(farm, transport):
    folder = farm.folder
    old, new = Authority(folder / "old"), Authority(folder / "new")

    def install(authority, name, *names):
        for source, kind in zip(authority.issue(name, *names), ("crt", "key"), strict=True):
            shutil.copy(source, folder / f"{name}.{kind}")

    def identity(name):
        return ["--client-cert", folder / f"{name}.crt", "--client-key", folder / f"{name}.key"]

    for name in ("server", "bot", "ada"):
        install(old, name, LOOPBACK)
    (both := folder / "both.crt").write_bytes(old.cert.read_bytes() + new.cert.read_bytes())
    trusted = shutil.copy(old.cert, folder / "trusted.crt")
    (token := folder / "token").write_text(first_token := new_token())
    (config := folder / "server.toml").write_text(
        '[certificates.bot]\nrole = "bot"\n[certificates.ada]\nrole = "client"\n'
        '[tokens.viewer]\nrole = "viewer"\nfile = "token"\n'
    )
    tls = ["--tls-cert", folder / "server.crt", "--tls-key", folder / "server.key", "--tls-client-ca", both]
    server = farm.start_server(*tls, "--auth", "--config", config, "--transport", transport, http=True, wait=False)
    wait_for_log(server, "serving on")
    bot = farm.start_bot("bot", "--server-cert", trusted, *identity("bot"))
    finish = start_held_job(farm, "--server-cert", both, *identity("ada"))

    def status(authority, secret):
        context = client_context(authority.cert)
        return (
            Site(server.http.replace("http", "https"), {"authorization": f"Bearer {secret}"}, context).get("/").status
        )

    (folder / "server.key").write_text("half written")
    token.write_text(second_token := new_token())
    hang_up(server, "old configuration and certificates stay: --tls-key")
    assert (status(old, first_token), status(old, second_token)) == (200, 401)
    (folder / "bot.key").write_text("half written")
    hang_up(bot, "old settings and certificates stay")

    install(new, "server", LOOPBACK)
    hang_up(server, "reloaded the configuration")
    assert (status(new, first_token), status(new, second_token)) == (401, 200)
    farm.cli("fleet", "list", "--server-cert", new.cert, *identity("ada"))
    assert farm.cli("fleet", "list", "--server-cert", old.cert, *identity("ada"), check=False).returncode == 1

    install(new, "bot")
    shutil.copy(new.cert, trusted)
    hang_up(bot, "reloaded the certificates")
    farm.cli("--server-cert", new.cert, *identity("ada"), "execute", "command", "--", "true")
    finish()
    assert "new configuration" not in server.log and bot.log.count("registered") == 1
    assert server.stop() == 0


def test_a_bot_takes_its_flags_from_a_file_and_reloads_it_without_harming_a_job(farm):
    farm.start_server()
    config = farm.folder / "bot.toml"

    def write(pool, work_dir="work"):
        config.write_text(
            f'remote = "{farm.address}"\nid = "filed"\nslots = 2\nsandbox = "none"\nwork-dir = "{work_dir}"\n'
            f'stop-timeout = "0s"\n[worker-property]\npool = "{pool}"\nrack = 1\nxcode = ["15.10", "16"]\n'
            '[device.phone]\nmodel = "pixel,8"\n'
        )

    write("first")
    bot = start(farm, "bot", "bot", "--config", config, "--slots", "3", "-w", "rack=2")
    wait_for_log(bot, "registered")
    [shown] = farm.json("fleet", "list")
    assert (shown["id"], shown["slots"]) == ("filed", 3) and (farm.folder / "work").is_dir()
    assert [shown["properties"][key] for key in ("pool", "rack", "xcode")] == [["first"], ["2"], ["15.10", "16"]]
    assert shown["devices"][0]["properties"]["model"] == ["pixel,8"]
    finish = start_held_job(farm)

    config.write_text("slots = 0\n")
    hang_up(bot, "bot.toml, line 1: slots: 0 is not in the range")
    write("second")
    hang_up(bot, "stopping after 1 lease")
    finish()
    farm.cli("execute", "command", "-p", "pool=second", "-p", "rack=2", "--", "true")

    (farm.folder / "foreign" / "cache").mkdir(parents=True)
    write("third", "foreign")
    hang_up(bot, "the new settings do not work")
    farm.cli("execute", "command", "-p", "pool=second", "--", "sh", "-c", "true")
    assert bot.stop() == 0


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\nslot = 2", "line 2: slot: unknown key; did you mean slots?"),
        ('grace = "soon"', "line 1: grace: "),
        ("[worker-property]\nxcode = 15.10", "line 2: worker-property.xcode: expected text in quotes"),
        ('worker-property = ["a=b"]', "expected a table"),
        ('dummy = "no"', "dummy: expected true or false"),
        ('sandbox-mount = ["/", "absent"]', "sandbox-mount[2]: "),
        ('health-command = "a\\u0000"', "NUL"),
    ],
)
def test_a_mistake_in_the_bots_file_is_named(farm, text, complaint):
    (config := farm.folder / "bot.toml").write_text(text)
    refused = farm.cli("bot", "--config", config, "--remote", f"127.0.0.1:{free_port()}", check=False)
    assert refused.returncode == 1 and complaint in refused.stderr


def test_a_server_stops_cleanly_when_its_terminal_closes(farm):
    ours, theirs = pty.openpty()
    flags = ["--listen", "127.0.0.1:0", "--http", "off"]
    with subprocess.Popen([*MATCHYARD, "server", *flags], env=farm.env, stderr=theirs) as server:
        try:
            os.close(theirs)
            with open(ours, "rb", buffering=0) as terminal:
                assert any(b"serving on" in line for line in terminal)
                server.send_signal(signal.SIGHUP)
                assert any(b"reloaded" in line for line in terminal)
            server.send_signal(signal.SIGHUP)
            assert server.wait(60) == 0
        finally:
            server.kill()
