"""What becomes of a build's text: its secrets, its progress lines and its encoding."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchyard.protos.build_records_pb2 import BuildRecord
from matchyard.protos.builds_pb2 import BuildDetails
from matchyard.scheduler.builds.recording import console
from matchyard.scheduler.builds.recording.draft import Draft
from matchyard.scheduler.builds.redaction import Secrets
from matchyard.scheduler.builds.tool_text import as_on_screen, mended
from matchyard.scheduler.database.builds.rows import Kind


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("options: --remote_header=x-key=a b --jobs=3", "options: --remote_header=x-key=*** --jobs=3"),
        ("--action_env A=1 --test_env=B=2\nnext", "--action_env A=*** --test_env=B=***\nnext"),
        ("--define=mode=x --test_arg=--pin=1 --k", "--define=mode=*** --test_arg=*** --k"),
        ("--remote_default_exec_properties=pw=x", "--remote_default_exec_properties=pw=***"),
        ("clone https://ann:p@ss@git.example/a@b", "clone https://***@git.example/a@b"),
        (
            "exec env - \\\n    PATH=/bin \\\n    A='b c' \\\n  gcc",
            "exec env - \\\n    PATH=/bin \\\n    A=*** \\\n  gcc",
        ),
        ("-DAPI_KEY=abc -O2 DB_PASSWORD='a b' x", "-DAPI_KEY=*** -O2 DB_PASSWORD=*** x"),
        ("--//a:signing_key=a-b --copt=-DKEY=c-d -O2", "--//a:signing_key=*** --copt=-DKEY=*** -O2"),
        ("--build_metadata=ssh_key=a b --jobs=3 GH_PAT=c d", "--build_metadata=ssh_key=*** --jobs=3 GH_PAT=*** d"),
        ("env - \\\n    A='b\nc'\\''d\ne' \\\n  echo 'x' \\\n", "env - \\\n    A=*** \\\n  echo 'x' \\\n"),
        ("Authorization: Bearer abc.def.ghi", "Authorization: Bearer ***"),
    ],
)
def test_a_secret_is_known_by_where_it_stands(text, expected):
    assert Secrets(b"").redact(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "WARNING: Build options --action_env, --define and --test_arg have changed, discarding analysis cache",
        "--action_env=HOME --jobs=3",
        "a.c:1: error: unexpected token: if (token == 3) tokenizer=fast",
        "sorted(names, key=len) --keyboard=us MONKEY=1 KEY==2",
        "see https://example.com/a and @rules_cc//cc:defs.bzl",
    ],
)
def test_other_text_stays_as_it_is(text):
    assert Secrets(b"").redact(text) == text


def test_a_secret_that_was_seen_once_is_known_anywhere():
    secrets = Secrets(b"salt")
    for name, value in [("NPM_TOKEN", "npm_12345678"), ("MODE", "production"), ("KEY_FILE", "/home/somebody/key")]:
        secrets.learn(name, value)
    resumed = Secrets(b"salt", secrets.words)
    assert resumed.redact("production somebody (npm_12345678)") == "production somebody (***)"
    assert resumed.redact_option("--test_env=A=b --c\nd") == "--test_env=A=***"
    assert resumed.redact_option("--build_metadata=PASS=x y") == "--build_metadata=PASS=***"
    assert resumed.redact_option("--//:key=x y") == "--//:key=***"


def test_a_variable_of_many_lines_is_hidden_wherever_a_long_console_is_cut():
    for room in range(0, 60, 3):
        draft = Draft(BuildRecord(), BuildDetails())
        for text in console.steps("x" * (console.STEP_CHARS - room) + "\n    PEM='first\nit'\\''s\nlast' \\\n  gcc\n"):
            console.add(draft, text)
        assert draft.get(Kind.CONSOLE_TAIL, b"").endswith(b"    PEM=*** \\\n  gcc\n")


PIECES = st.sampled_from(["a", "é", " ", "\n", "\r\n", "\r", "\x1b[32m", "\r\x1b[1A\x1b[K", "word\n" * 40])


@given(st.lists(PIECES, max_size=30).map("".join).filter(lambda text: text.count("\x1b[1A") < 10), st.data())
def test_the_console_is_the_same_however_it_was_cut_into_events(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=5)))
    draft = Draft(BuildRecord(), BuildDetails())
    for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        console.add(draft, text[start:end])
    items = sorted(item for item in draft.changed.values() if item.kind in (Kind.CONSOLE, Kind.CONSOLE_TAIL))
    assert b"".join(item.record for item in items).decode() == as_on_screen(text)


def test_text_that_bazel_encoded_twice_is_mended_and_other_text_is_not():
    assert [mended(text, 5) for text in ("RenÃ©", "René", "日本", "toolong")] == ["René", "René", "日本", "tool…"]
