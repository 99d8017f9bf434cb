"""`job logs`, and users' text on its way to a terminal."""

import json
import re
import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchyard.cli.terminal_filter import TerminalFilter
from matchyard.client import Command
from tests.cli.rig import on_terminal, sh, started, until_printed

pytestmark = pytest.mark.xdist_group(__name__)
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1A\u202e[red]<b>'; DROP TABLE jobs; --\nforged"
COLOUR = re.compile(r"\x1b\[[0-9;:]*[mK]")


def controls(text):
    return set(re.findall("[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f\u202e]", COLOUR.sub("", text)))


def test_logs_come_while_the_job_runs_and_afterwards(lab, api, new_gate):
    before, during = new_gate(), new_gate()
    line = f"echo one; echo warning >&2; {during}; echo two"
    job_id = api.jobs.submit(sh(line), after=api.jobs.submit(sh(before)))
    with started(lab, "job", "logs", "-f", job_id) as follower:
        assert lab.cli("job", "logs", job_id).stdout == ""
        before.open()
        assert (follower.stdout.readline(), follower.stderr.readline()) == ("one\n", "warning\n")
        assert lab.cli("job", "logs", job_id).stdout == "one\n"
        during.open()
        assert (follower.stdout.read(), follower.stderr.read(), follower.wait()) == ("two\n", "", 0)
    afterwards = lab.cli("job", "logs", job_id)
    assert (afterwards.stdout, afterwards.stderr) == ("one\ntwo\n", "warning\n")


def test_a_reader_that_stops_reading_holds_up_no_job_and_misses_nothing(lab, api, new_gate):
    start, end = new_gate(), new_gate()
    lines = 2_000_000  # 15 MB: more than every buffer on the way.
    job_id = api.jobs.submit(sh(f"echo 0; {start}; seq {lines}; {end}"))
    with started(lab, "job", "logs", "-f", job_id) as reader:
        assert reader.stdout.readline() == "0\n"
        start.open()
        until_printed(api, job_id, b"\n1000000\n")
        end.open()
        assert api.jobs.wait(job_id).state == "COMPLETED"
        assert reader.poll() is None
        is_whole = reader.stdout.read() == "".join(f"{number}\n" for number in range(1, lines + 1))
        assert is_whole
    with started(lab, "job", "logs", job_id) as head:
        head.stdout.readline()
        head.stdout.close()
        assert head.stderr.read() == ""


def test_a_pipe_gets_every_byte_and_json_whole_characters(lab, api, gate):
    api.jobs.wait(
        binary := api.jobs.submit(Command([sys.executable, "-c", "import os; os.write(1, bytes(range(256)))"]))
    )
    assert lab.cli("job", "logs", binary, text=False).stdout == bytes(range(256))
    split = api.jobs.submit(sh(rf"printf 'caf\303'; {gate}; printf '\251'"))
    with started(lab, "job", "logs", "-f", "--json", split) as follower:
        assert json.loads(follower.stdout.readline()) == {"attempt": 1, "stream": "stdout", "text": "caf"}
        gate.open()
        assert json.loads(follower.stdout.read())["text"] == "é"


def test_hostile_text_stays_text(lab, api):
    line = rf"printf '\033[31mred'; echo {shlex.quote(HOSTILE)}"
    job_id = api.jobs.submit(sh(line), name=HOSTILE, group=HOSTILE, tags=HOSTILE, account=HOSTILE, bots="build")
    api.jobs.wait(job_id)
    api.fleet.quarantine("build", HOSTILE)
    commands = [
        ["job", "list", "--name", HOSTILE],
        ["job", "show", job_id],
        ["fleet", "list"],
        ["fleet", "history", "build"],
        ["explain", "-p", "key", HOSTILE],
        ["fleet", "show", HOSTILE],
        ["job", "submit", "--input", HOSTILE, "--", "true"],
    ]
    for command in commands:
        shown = on_terminal(lab, *command)
        assert not controls(shown) and "\nforged" not in shown and r"\x1b]0;title" in shown, command
    shown = on_terminal(lab, "job", "logs", job_id)
    assert not controls(shown) and shown.startswith("\x1b[31mred\\x1b]0;title") and shown.endswith("\x1b[0m")
    assert [job["name"] for job in lab.json("job", "list", "--tag", HOSTILE)] == [HOSTILE]


PIECES = st.sampled_from(
    [b"\x1b", b"[", b"]", b"31", b";", b"m", b"K", b"J", b"\x07", b"\n", b"\xc2", b"\x9b", b"\xa9"]
)


@given(st.lists(PIECES, max_size=30))
def test_a_terminal_gets_the_same_harmless_text_however_the_output_is_cut(chunks):
    whole, cut = TerminalFilter(), TerminalFilter()
    shown = whole.filter(b"".join(chunks)) + whole.finish()
    assert "".join(map(cut.filter, chunks)) + cut.finish() == shown
    assert not controls(shown)
