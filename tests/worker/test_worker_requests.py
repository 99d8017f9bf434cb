"""How flag files become a worker's request, and which bytes count as its reply."""

import os

import pytest

from matchyard.protos.worker_protocol_pb2 import WorkRequest, WorkResponse
from matchyard.storage.digests import SHA256, Digest
from matchyard.worker.inputs.directories import InputFile, InputTree, ParsedDirectory
from matchyard.worker.persistent.failures import NeedsPlainRun, WorkerFailed
from matchyard.worker.persistent.framing import FRAMINGS, REPLY_BYTES_MAX
from matchyard.worker.persistent.requests import FLAG_FILE_BYTES_MAX, start_arguments, work_request
from matchyard.worker.system.tree_paths import TreeView

TOP, BELOW = (Digest.of(data, SHA256) for data in (b"top", b"below"))
INPUTS = InputTree(
    TOP,
    {
        TOP: ParsedDirectory({b"a": InputFile(TOP, 0, 0)}, {}, {b"cwd": BELOW}, {}, 0, frozenset()),
        BELOW: ParsedDirectory({b"b": InputFile(BELOW, 0, 0)}, {}, {}, {}, 0, frozenset()),
    },
    3,
    0,
)


@pytest.fixture
def request_for(tmp_path):
    (cwd := tmp_path / "root" / "cwd").mkdir(parents=True)
    (tmp_path / "outside").write_text("secret")
    (cwd / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(cwd / "pipe")

    def make(*arguments, **files):
        for name, data in files.items():
            (cwd / name).write_bytes(data)
        return work_request([b"tool", *arguments], INPUTS, TreeView(bytes(cwd.parent), b"/matchyard"), bytes(cwd))

    return make


def test_flag_files_make_the_request_and_the_other_arguments_start_the_worker(request_for):
    arguments = [b"@one", b"-Xss1m", b"--flagfile=x", b"@", b"@two"]
    request = request_for(*arguments, one=b"'a b'\r\n\n@two\n@@kept\n@repo//x\n", two="é".encode())
    assert list(request.arguments) == ["'a b'", "", "é", "@@kept", "@repo//x", "--flagfile=x", "é"]
    assert {one.path: one.digest.decode() for one in request.inputs} == {"../a": TOP.hash, "b": BELOW.hash}
    assert start_arguments([b"@tool", *arguments]) == [b"@tool", b"-Xss1m", b"@", b"--persistent_worker"]
    with pytest.raises(NeedsPlainRun, match="no flag file"):
        start_arguments([b"tool", b"-x"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((b"@" + name, "not among the inputs") for name in (b"absent", b"link", b"pipe", b"../../outside", b"/f")),
        (b"@a\0", "not among the inputs"),
        (b"@f", "1,000 files"),
        pytest.param(b"x" * (FLAG_FILE_BYTES_MAX + 1), "16 MiB", id="large"),
        (b"\xff", "not UTF-8"),
    ],
)
def test_a_flag_file_that_cannot_be_sent_means_a_plain_run(request_for, content, cause):
    with pytest.raises(NeedsPlainRun, match=cause):
        request_for(b"@f", f=content)


@pytest.mark.parametrize(
    ("protocol", "data", "reply"),
    [
        ("proto", b"\0", WorkResponse()),
        ("proto", b"\x02\x08\0", WorkResponse()),
        ("proto", b"\xcd\x01\x12\xc8\x01" + b"x" * 200 + b"\x78\x01", WorkResponse(output="x" * 200)),
        ("json", b"{}", WorkResponse()),
        ("json", b'\n{"exitCode": 2,\n"new": {}, "output": "}\\"}"}', WorkResponse(exit_code=2, output='}"}')),
        ("json", '{"exit_code":1,"output":"é}","requestId":0}'.encode(), WorkResponse(exit_code=1, output="é}")),
    ],
)
def test_a_reply_may_arrive_in_any_pieces(protocol, data, reply):
    found = [FRAMINGS[protocol].reply_in(bytearray(data[:size])) for size in range(1, len(data) + 1)]
    assert found == [None] * (len(data) - 1) + [reply]


@pytest.mark.parametrize(
    ("protocol", "data"),
    [
        *(("proto", data) for data in (b"\0\0", b"\xff" * 4, b"\x02\x78\x01", b"\x03\x12\x01\xff", b"\x02\x20\x01")),
        *(("json", data) for data in (b"ready", b"[]", b"{}{}", b'{"level": "info"}', b'{"exitCode": "x"}', b"{x}")),
        ("json", b'{"output": "\\ud800"}'),
        pytest.param("json", b'{"a":' * 100_000 + b"}", id="deep"),
        pytest.param("json", b"{" + b" " * REPLY_BYTES_MAX, id="large"),
    ],
)
def test_nonsense_is_no_reply(protocol, data):
    with pytest.raises(WorkerFailed):
        FRAMINGS[protocol].reply_in(bytearray(data))


def test_an_empty_json_request_still_has_its_fields():
    assert FRAMINGS["json"].encode(WorkRequest()) == b'{"arguments":[],"inputs":[],"requestId":0}\n'
