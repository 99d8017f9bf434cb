"""Downloads for clients, from origins on loopback."""

import asyncio
import gzip
import os
import socket
import struct
import threading
import time
from types import SimpleNamespace

import pytest

from matchyard.common.errors import Code as Status
from matchyard.common.errors import NotFound
from matchyard.scheduler.assets.downloads import RUNNING_MAX
from matchyard.scheduler.assets.http import Downloader
from matchyard.scheduler.assets.origins import Origins, parse_rule
from matchyard.storage.digests import BLAKE3, Digest
from tests.access.certificates import LOOPBACK, Authority
from tests.access.planted import TokenWire
from tests.access.secured import new_token
from tests.harness import wait_until
from tests.origin import Origin, sri
from tests.server.wire import Code, Wire, refusal

pytestmark = pytest.mark.xdist_group("downloads")


@pytest.fixture(scope="module")
def made(shared_farm):
    authority = Authority(shared_farm.folder / "tls")
    with (
        Origin() as main,
        Origin() as other,
        Origin() as unlisted,
        Origin(tls=authority.issue("origin", LOOPBACK)) as secure,
    ):
        # The last rule is a pattern, and so does not reach loopback.
        hosts = [main.host, other.host, f"localhost:{secure.server_port}", f"*:{unlisted.server_port}"]
        flags = [f"--fetch-from={host}" for host in hosts]
        server = shared_farm.start_server(*flags, "--max-storage", "32MiB", env={"SSL_CERT_FILE": str(authority.cert)})
        yield SimpleNamespace(server=server, main=main, other=other, unlisted=unlisted, secure=secure)


@pytest.fixture
def wire(made):
    with Wire(made.server.address) as wire:
        yield wire


def fetch(wire, *uris, checksum=None, qualifiers=(), **fields):
    pairs = [*dict(qualifiers).items(), *([("checksum.sri", checksum)] if checksum else [])]
    return wire.FetchBlob(uris=uris, qualifiers=[{"name": name, "value": value} for name, value in pairs], **fields)


def got(reply, data):
    assert reply.status.code == 0, reply.status.message
    return Digest.from_proto(reply.blob_digest, reply.digest_function) == Digest.of(data, reply.digest_function)


@pytest.mark.parametrize("size", [0, 10, 3_000_000])
@pytest.mark.parametrize("algorithm", ["sha1", "sha256", "sha384"])
def test_a_verified_download_is_made_once_and_outlasts_its_origin(made, wire, size, algorithm):
    made.main.files[path := f"/{algorithm}/{size}%2F?a=%41"] = data = os.urandom(size)
    checksum = f"{sri(b'another', algorithm)} md5-AAAA {sri(data, algorithm)}"
    assert got(fetch(wire, made.main.url + path, checksum=checksum), data)
    del made.main.files[path]
    reply = fetch(wire, made.main.url + path, checksum=checksum)
    assert got(reply, data) and len(made.main.hits(path)) == 1
    assert wire.BatchReadBlobs(digests=[reply.blob_digest]).responses[0].data == data


def test_a_checksum_answers_for_any_url_but_not_for_another_canonical_id_or_instance(made, wire):
    made.secure.files["/a"] = data = os.urandom(9)
    first = {"checksum": sri(data), "digest_function": BLAKE3}
    assert got(fetch(wire, f"{made.secure.url}/a", qualifiers={"bazel.canonical_id": "one"}, **first), data)
    gone = f"{made.main.url}/gone"
    assert got(fetch(wire, gone, **first), data)
    assert fetch(wire, gone, qualifiers={"bazel.canonical_id": "two"}, **first).status.code == Status.NOT_FOUND
    assert fetch(wire, gone, instance_name="another", **first).status.code == Status.NOT_FOUND


def test_callers_share_a_download_which_outlives_them(made, wire):
    gate, data = threading.Event(), os.urandom(9)
    made.main.files["/slow"] = lambda _: gate.wait() and data
    asking = {"uris": [f"{made.main.url}/slow"], "qualifiers": [{"name": "checksum.sri", "value": sri(data)}]}
    refusal(Code.DEADLINE_EXCEEDED, wire.FetchBlob, deadline=1, **asking)
    assert wire.FetchBlob(timeout={"nanos": 1000}, **asking).status.code == Status.DEADLINE_EXCEEDED
    waiting = [wire.pool.submit(wire.FetchBlob, **asking) for _ in range(4)]
    wait_until(lambda: made.main.hits("/slow"))
    gate.set()
    assert all(got(one.result(), data) for one in waiting) and len(made.main.hits("/slow")) == 1


def test_without_a_checksum_it_is_reused_only_as_the_caller_wishes(made, wire):
    made.main.files["/count"] = lambda _: b"%d" % len(made.main.hits("/count"))
    url, afresh = f"{made.main.url}/count", {"oldest_content_accepted": {"seconds": int(time.time()) + 3600}}
    assert got(fetch(wire, url, **afresh), b"1") and got(fetch(wire, url), b"2") and got(fetch(wire, url), b"2")
    assert got(fetch(wire, url, **afresh), b"3")
    assert got(fetch(wire, url, qualifiers={"http_header:Authorization": "mine"}), b"4")
    assert got(fetch(wire, url.replace("//", "//ann:pw@")), b"5") and got(
        fetch(wire, url.replace("//", "//ann:pw@")), b"6"
    )
    assert got(fetch(wire, url), b"2")
    seconds, nanos = divmod(time.time_ns(), 10**9)
    assert got(fetch(wire, url, oldest_content_accepted={"seconds": seconds, "nanos": nanos}), b"7")
    wire.PushBlob(uris=[url], blob_digest=wire.upload(b"pushed"))
    assert got(fetch(wire, url), b"7")


def test_mirrors_are_tried_in_turn_and_bytes_are_kept_as_they_came(made, wire):
    data = gzip.compress(os.urandom(9))

    def encoded_at_second_try(handler):
        if len(made.other.hits("/good")) == 1:
            return 503
        handler.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-encoding: gzip\r\n\r\n" + data)
        return None

    made.main.files["/wrong"], made.other.files["/good"] = b"wrong", encoded_at_second_try
    uris = [
        "ftp://x/y",
        f"{made.unlisted.url}/a",
        f"{made.main.url}/none",
        f"{made.main.url}/wrong",
        f"{made.other.url}/good",
    ]
    reply = fetch(wire, *uris, checksum=sri(data))
    assert got(reply, data) and reply.uri == uris[-1] and len(made.main.hits("/wrong")) == 1


def test_each_failure_names_its_cause_and_no_blob(made, wire):
    def endless(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(bytes(1 << 20))

    made.secure.files["/down"] = f"{made.main.url}/bytes"
    made.main.files |= {
        "/bytes": b"bytes",
        "/forbidden": 403,
        "/loop": "/loop",
        "/file": "file:///etc/passwd",
        "/inward": f"{made.unlisted.url}/",
        "/unlisted": "http://127.0.0.1:1/",
        "/endless": endless,
        "/cut": lambda handler: handler.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-length: 9\r\n\r\nhalf") and None,
    }
    port = made.unlisted.server_port
    for url, code, words in [
        ("/absent", Status.NOT_FOUND, "the origin answered 404"),
        ("/forbidden", Status.PERMISSION_DENIED, "the origin answered 403"),
        ("/loop", Status.NOT_FOUND, "more than 10 times"),
        ("/file", Status.PERMISSION_DENIED, "other than HTTP"),
        ("/inward", Status.PERMISSION_DENIED, "it redirects to 127.0.0.1, and it has a private address"),
        ("/unlisted", Status.PERMISSION_DENIED, "--fetch-from 127.0.0.1:1"),
        ("/endless", Status.RESOURCE_EXHAUSTED, "over the limit of 32 MiB"),
        ("/cut", Status.UNAVAILABLE, "broke off"),
        (f"{made.secure.url}/down", Status.PERMISSION_DENIED, "from HTTPS to HTTP"),
        *(
            (f"http://{host}:{port}/", Status.PERMISSION_DENIED, "private")
            for host in ("localhost", "127.1", "2130706433")
        ),
        ("file:///etc/passwd", Status.NOT_FOUND, "nothing has been pushed"),
    ]:
        reply = fetch(wire, made.main.url + url if url.startswith("/") else url)
        assert (reply.status.code, words in reply.status.message) == (code, True), reply.status
        assert wire.FindMissingBlobs(blob_digests=[reply.blob_digest]).missing_blob_digests
    wrong = fetch(wire, f"{made.main.url}/bytes", checksum=sri(b"other"))
    assert (wrong.status.code, sri(b"bytes") in wrong.status.message) == (Status.ABORTED, True)
    assert wire.FindMissingBlobs(blob_digests=[Digest.of(b"bytes").to_proto()]).missing_blob_digests
    assert made.unlisted.requests == [] and not list(made.server.data_dir.glob("blobs/incoming/*"))


@pytest.mark.parametrize("sent", [0, 1_200_000], ids=["nothing", "a part"])
def test_a_body_of_no_stated_length_that_breaks_off_is_not_taken_for_the_file(made, wire, sent):
    def broken_at_first(handler):
        if len(made.main.hits(handler.path)) > 1:
            return b"whole"
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        if sent:
            handler.wfile.write(bytes(sent))
            wait_until(lambda: list(made.server.data_dir.glob("blobs/incoming/*")))
            fetch(wire, "urn:a-round-trip-in-which-the-server-reads-the-rest")
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(handler.connection.detach())
        return None

    made.main.files[path := f"/broken/{sent}"] = broken_at_first
    assert got(fetch(wire, made.main.url + path), b"whole")


def test_a_sha1_answers_only_for_the_very_same_url(made, wire):
    for first, second in [("/sha1?a", "/sha1?b"), (f"/{'x' * 200}a", f"/{'x' * 200}b")]:
        made.main.files[first] = data = os.urandom(9)
        assert got(fetch(wire, made.main.url + first, checksum=sri(data, "sha1")), data)
        assert fetch(wire, made.main.url + second, checksum=sri(data, "sha1")).status.code == Status.NOT_FOUND


def test_a_time_may_be_as_far_off_as_its_field_can_hold(made, wire):
    made.main.files["/far"], never = b"far", {"seconds": 2**63 - 1}
    assert got(fetch(wire, f"{made.main.url}/far", oldest_content_accepted=never, timeout=never), b"far")
    wire.PushBlob(uris=["urn:far"], blob_digest=wire.upload(b"far"), expire_at=never)
    assert got(fetch(wire, "urn:far"), b"far")


async def test_a_silent_name_server_holds_up_no_other_work(monkeypatch):
    gate = threading.Event()

    def silent(*_, **__):
        gate.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", silent)
    downloader = Downloader(SimpleNamespace(max_bytes=1), Origins([parse_rule("*.invalid")]), "")
    downloads = [downloader.download("http://origin.invalid/", {}, (), BLAKE3) for _ in range(RUNNING_MAX)]
    try:
        *failures, _ = await asyncio.gather(*downloads, asyncio.to_thread(gate.set), return_exceptions=True)
    finally:
        gate.set()
    assert {type(failure) for failure in failures} == {NotFound}


def test_credentials_reach_only_their_own_origin_and_are_neither_stored_nor_logged(made, wire):
    data, query = os.urandom(9), "?signature=plantedQuery"
    made.main.files |= {f"/first{query}": "/second", "/second": f"{made.other.url}/third", "/fourth": data}
    made.other.files["/third"] = f"{made.main.url}/fourth"
    headers = {"http_header:X-Key": "plantedGeneral", "http_header_url:1:X-Key": "plantedOwn", "http_header:Host": "no"}
    base = made.main.url.replace("//", "//ann:plantedPassword@")
    assert got(fetch(wire, f"{base}/zeroth", f"{base}/first{query}", checksum=sri(data), qualifiers=headers), data)
    seen = [made.main.hits(path)[0] for path in ("/zeroth", f"/first{query}", "/second", "/fourth")]
    assert [(one["x-key"], "authorization" in one) for one in [*seen, *made.other.hits("/third")]] == [
        *(("plantedGeneral", True), ("plantedOwn", True), ("plantedOwn", True), (None, False), (None, False))
    ]
    assert seen[0]["host"] == made.main.host
    failure = fetch(wire, f"{base}/zeroth{query}", qualifiers=headers).status.message
    stored = b"".join(path.read_bytes() for path in made.server.data_dir.rglob("*") if path.is_file())
    assert f"{made.main.url}/zeroth" in made.server.log
    assert "planted" not in made.server.log + failure and b"planted" not in stored


def test_a_faulty_request_is_refused_as_a_call(made, wire):
    url = f"{made.main.url}/never"
    for words, uris, options in [
        ("from 1 to 32 URIs", [], {}),
        ("no usable checksum", [url], {"checksum": "sha256-short"}),
        ("'vcs.branch' is not supported", [url], {"qualifiers": {"vcs.branch": "main"}}),
        ("not a valid HTTP header", [url], {"qualifiers": {"http_header:A": "b\r\nC: d"}}),
    ]:
        assert words in refusal(Code.INVALID_ARGUMENT, fetch, wire, *uris, **options)
    assert "twice" in refusal(Code.INVALID_ARGUMENT, wire.FetchBlob, uris=[url], qualifiers=[{"name": "a"}] * 2)
    assert not made.main.hits("/never")


def test_a_viewer_causes_no_download_and_a_proxy_carries_the_others(farm):
    url = "http://origin.invalid/file"
    with Origin({url: b"data", "origin.invalid:443": 407}) as proxy:
        server = farm.start_server("--auth", "--fetch-from", "*.invalid", "--fetch-proxy", proxy.url)
        viewer, client = (TokenWire(server.address, "", new_token(farm, role, role)) for role in ("viewer", "client"))
        with viewer, client:
            assert fetch(viewer, url).status.code == Status.PERMISSION_DENIED and not proxy.requests
            assert got(fetch(client, url), b"data") and got(fetch(viewer, url), b"data")
            assert "the proxy answered 407" in fetch(client, "https://origin.invalid/file").status.message
