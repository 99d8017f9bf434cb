"""Tables on a terminal and in a pipe."""

import contextlib
import io
import os
from unittest import mock

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchyard.cli import output, views
from matchyard.cli.table_layout import width_of
from matchyard.client import decode
from matchyard.protos import fleet_pb2

DIGEST = "ab" * 32 + "/12345"
JOBS = ("ID", "STATE", "REASON", "EXIT", "USER", "BOT", "SUBMITTED", "TIME", "GROUP", "NAME")
FAILED = (12, "FAILED", "NonZeroExitCode", 3, "anonymous", "lab-10", "2031-05-17 18:30:00", "4.2s", "run-0a1b2c3d")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(print_it, *arguments, screen=Terminal, env=(), **options):
    env = {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": "1", **dict(env)}
    with mock.patch.dict(os.environ, env), contextlib.redirect_stdout(screen()) as stdout:
        print_it(*arguments, **options)
    return stdout.getvalue().splitlines()


def test_spare_columns_go_and_the_last_is_cut_after_a_word(capsys):
    rows = [(*FAILED, "./test.sh --shard 3 --of 12 --with-a-long-flag")]
    assert shown(output.print_table, JOBS, rows, may_cut=True, spare=("USER", "GROUP", "SUBMITTED", "EXIT")) == [
        "ID  STATE   REASON           EXIT  BOT     TIME  NAME",
        "12  FAILED  NonZeroExitCode  3     lab-10  4.2s  ./test.sh --shard 3 --of 12 …",
    ]
    assert "No room for USER, SUBMITTED, GROUP" in capsys.readouterr().err


def test_a_pipe_gets_every_row_whole_on_one_line():
    name = "word " * 50 + "end"
    _, row = shown(output.print_table, JOBS, [(*FAILED, name)], screen=io.StringIO, may_cut=True, spare=("USER",))
    assert row.split() == " ".join(map(str, (*FAILED, name))).split()


def test_a_digest_moves_below_its_row_or_label():
    lines = shown(output.print_table, ("OUTPUT", "KIND", "DIGEST"), [("out/report.txt", "file", DIGEST)], indent="  ")
    assert lines == ["  OUTPUT          KIND", "    DIGEST", "  out/report.txt  file", f"    {DIGEST}"]
    lines = shown(output.print_record, "Job 1", {"Reservation": "", "Action": DIGEST})
    assert lines == ["Job 1", "  Action", f"    {DIGEST}"]


def test_a_table_without_rows_has_its_header_and_a_long_one_has_it_once():
    assert shown(output.print_table, ("ID", "NOTE"), []) == ["ID  NOTE"]
    lines = shown(output.print_table, ("ID", "NOTE"), [(n, "x") for n in range(output.ROWS_MEASURED + 1)])
    assert len(lines) == output.ROWS_MEASURED + 2


WORDS = st.text("ab端-", min_size=1, max_size=18)
CELLS = st.lists(WORDS, min_size=1, max_size=6).map(" ".join).filter(lambda text: text != "-")


@given(st.integers(1, 9).flatmap(lambda n: st.lists(st.lists(CELLS, min_size=n, max_size=n), min_size=2, max_size=4)))
def test_any_table_fits_with_all_of_its_words_whole(table):
    lines = shown(output.print_table, table[0], table[1:])
    assert max(map(width_of, lines)) <= 80
    assert sorted(" ".join(lines).split()) == sorted(word for row in table for cell in row for word in cell.split())


@pytest.mark.parametrize(("state", "colour"), [("FAILED", "red"), ("CANCELLED", "magenta"), ("idle", "green")])
def test_states_have_colour_on_a_terminal_unless_it_is_turned_off(state, colour):
    for call in (
        (output.print_table, ("STATE", "NAME"), [(state, state)]),
        (output.print_record, "", {"State": state}),
    ):
        assert shown(*call, env={"NO_COLOR": ""})[1].count(click.style(state, fg=colour)) == 1
        for off in ({}, {"env": {"NO_COLOR": "", "TERM": "dumb"}}, {"env": {"NO_COLOR": ""}, "screen": io.StringIO}):
            assert "\x1b" not in shown(*call, **off)[1]


def test_bots_show_their_versions_only_if_these_differ():
    def listed(*versions):
        bots = [decode.bot(fleet_pb2.Bot(id="lab", state=fleet_pb2.IDLE, version=one)) for one in versions]
        return "\n".join(shown(views.print_bots, bots))

    assert "VERSION" not in listed("matchyard 1.4", "matchyard 1.4")
    assert all(text in listed("matchyard 1.4", "matchyard 1.5") for text in ("VERSION", "1.4", "1.5"))
