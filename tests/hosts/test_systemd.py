"""The manual's systemd units."""

import configparser
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from matchyard.common.units import parse_duration
from tests.harness import ROOT, program

UNITS = dict(re.findall(r"(?s)```ini\n# /etc/systemd/system/(\S+)\n(.*?)```", (ROOT / "docs/deploy.md").read_text()))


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
    stop, grace = (parse_duration(command[command.index(flag) + 1]) for flag in ("--stop-timeout", "--grace"))
    assert parse_duration(bot["TimeoutStopSec"].replace("min", "m")) > stop + grace
