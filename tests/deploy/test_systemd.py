"""The systemd units, and the bot's file that goes with them."""

import configparser
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from matchyard.common.units import parse_duration
from tests.access.certificates import Authority
from tests.harness import ROOT, program

FOLDER = ROOT / "deploy/systemd"
UNITS = {path.name: path.read_text() for path in FOLDER.glob("*.service")}


def service(name):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(UNITS[name].replace("\\\n", ""))
    return unit["Service"]


@pytest.mark.parametrize("name", ["matchyard.service", "matchyard-bot.service"])
def test_systemd_accepts_a_unit_that_outlasts_failures(name, tmp_path):
    (tmp_path / name).write_text(UNITS[name].replace("/opt/matchyard/bin", str(Path(sys.executable).parent)))
    done = subprocess.run([program("systemd-analyze"), "verify", tmp_path / name], capture_output=True, text=True)
    # A setting that it does not know is only a warning to it.
    assert done.returncode == 0 and name not in done.stdout + done.stderr, done.stdout + done.stderr
    assert service(name)["OOMPolicy"] == "continue"
    # By default, systemd gives up on a unit that starts more than 5 times in 10 seconds.
    assert 5 * int(service(name)["RestartSec"]) > 10


def test_the_bot_has_a_home_for_adb_and_time_to_stop():
    bot = service("matchyard-bot.service")
    command = shlex.split(bot["ExecStart"])
    home = bot["Environment"].removeprefix("HOME=")
    assert home in [f"/var/lib/{folder}" for folder in bot["StateDirectory"].split()]
    assert home != command[command.index("--work-dir") + 1]
    settings = tomllib.loads((FOLDER / "bot.toml").read_text())
    stop, grace = (parse_duration(settings[key]) for key in ("stop-timeout", "grace"))
    assert parse_duration(bot["TimeoutStopSec"].replace("min", "m")) > stop + grace


def test_matchyard_takes_the_units_commands(farm):
    cert, key = Authority(farm.folder).issue("server")
    cert.rename(farm.folder / "server.pem")
    key.rename(farm.folder / "server.key")
    (farm.folder / "server.toml").touch()
    _, *server = shlex.split(service("matchyard.service")["ExecStart"].replace("/etc/matchyard", str(farm.folder)))
    farm.cli(*server, "--check")
    _, *bot = shlex.split(service("matchyard-bot.service")["ExecStart"].replace("/etc/matchyard", str(FOLDER)))
    assert f"the token file {FOLDER}/bot.token" in farm.cli(*bot, "--remote", "127.0.0.1:1", check=False).stderr
