"""The ways in which people write needs, durations and commands."""

import shlex

import click
import pytest
from click.testing import CliRunner

from matchyard.cli import flags
from matchyard.cli.commands.bot import bot
from matchyard.cli.commands.execute import command
from matchyard.cli.commands.job_submit import submit
from matchyard.cli.root_and_command import root_and_command
from matchyard.common.errors import BadRequest
from matchyard.common.units import parse_duration


@pytest.mark.parametrize(
    ("line", "needs"),
    [
        ("-p os=linux -p gpu a100 -pa=b", [("os", "linux"), ("gpu", "a100"), ("a", "b")]),
        ("--platform-property=os=linux --platform-property x y=z", [("os", "linux"), ("x", "y=z")]),
        ("-p tag==a|b -p image=a@sha256:b=c", [("tag", "=a|b"), ("image", "a@sha256:b=c")]),
        ("-p x=>=15 -p x>=15 -p x<16 -p gpu!=t4", [("x", ">=15"), ("x", ">=15"), ("x", "<16"), ("gpu", "!t4")]),
        ("--name -p -p offset -5 -p empty ''", [("offset", "-5"), ("empty", "")]),
    ],
)
def test_a_need_is_one_word_or_two(line, needs):
    ctx = submit.make_context("submit", shlex.split(f"{line} mkdir -p a=b"))
    assert list(ctx.meta["needs platform_property"]) == needs
    assert ctx.params["arguments"] == ("mkdir", "-p", "a=b")


def test_a_bot_s_property_is_one_word_or_two():
    ctx = bot.make_context("bot", ["-w", "pool", "lab", "-w", "os=linux"])
    assert ctx.params["properties"] == (("pool", "lab"), ("os", "linux"))
    assert "'os' lacks its value" in CliRunner().invoke(bot, ["-w", "os"]).output


@pytest.mark.parametrize(
    ("line", "words", "timeout", "warned"),
    [
        (". ls -l", "ls -l", None, ""),
        ("--timeout 0:01:00 -p os=linux . sh -c 'echo --json'", "sh -c 'echo --json'", 60, ""),
        (". --timeout 5 find . -print", "find . -print", 5, ""),
        (". cargo test --release -- -v", "cargo test --release -- -v", None, ""),
        (". --timeout 5 -- ls -v", "ls -v", 5, ""),
        (". ./test.sh --timeout 5", "./test.sh", 5, "'--timeout' goes to Matchyard"),
        (". ls -- -l", "ls -l", None, "'--' goes to Matchyard"),
    ],
)
def test_a_command_needs_no_dashes_after_its_folder(line, words, timeout, warned, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with command.make_context("command", shlex.split(line)) as ctx:
        root, arguments = root_and_command(ctx.params["words"])
    assert (str(root), shlex.join(arguments), ctx.params["timeout"]) == (".", words, timeout)
    warning = capsys.readouterr().err
    assert warned in warning and bool(warning) == bool(warned)


def test_a_duration_may_be_written_as_on_a_clock():
    assert [parse_duration(text) for text in ("1:30:00", " 00:00:01.5 ", "100:00:00")] == [5400, 1.5, 360_000]
    for text in ("1:30", "1:60:00", "1:2:3", "1:00:00:00", "999999999:00:00"):
        with pytest.raises(BadRequest):
            parse_duration(text)


def test_a_time_of_day_is_not_taken_for_a_duration():
    with pytest.raises(click.BadParameter, match="is not a time"):
        flags.FUTURE("18:30:00")
    assert abs((flags.LATER_BY("1:30:00") - flags.FUTURE("90m")).total_seconds()) < 60
