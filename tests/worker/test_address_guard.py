"""A pull under `--pull-images '*'`, from a registry that sends the bot elsewhere.

Every server here is the test's own. The guard is told that 127.0.0.1 is public, and that 127.0.0.2 is not.
"""

import contextlib
import os
import select
import socket
import ssl
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography import x509

from matchyard.common.errors import NotReady, Unavailable
from matchyard.common.needs.image_names import parse_image_name
from matchyard.worker.execution.pulling import puller as puller_module
from matchyard.worker.execution.pulling.address_guard import AddressGuard
from matchyard.worker.execution.pulling.puller import Puller
from matchyard.worker.execution.pulling.shared_work import Task
from tests.access.certificates import Authority
from tests.harness import program
from tests.registry import Registry, layer, path_with_pullers
from tests.worker.rig import need_bwrap

# This leads to 127.0.0.1, but skopeo takes it for a name like any other.
HOST = "127.1"


class Front(BaseHTTPRequestHandler):
    """Serves a registry's files over TLS, unless `server.instead` has another answer for part of the path."""

    def do_GET(self):
        status, headers, body = 200, {}, b""
        if answers := [answer for part, answer in self.server.instead.items() if part in self.path]:
            status, headers = answers[0]()
        elif "sha256:" in self.path:
            body = self.server.registry.blob_file(self.path.rpartition("/")[2]).read_bytes()
            headers = {"Content-Type": "application/vnd.oci.image.manifest.v1+json"}
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    need_bwrap()
    folder = tmp_path_factory.mktemp("front")
    with contextlib.closing(Registry(folder)) as registry, ThreadingHTTPServer(("127.0.0.1", 0), Front) as server:
        server.authority, context = Authority(folder), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*server.authority.issue("front", [x509.DNSName(HOST)]))
        server.socket, server.registry = context.wrap_socket(server.socket, server_side=True), registry
        digest = registry.push_manifest("app", [layer({"large": os.urandom(3_000_000)})])["digest"]
        server.image = parse_image_name(f"{HOST}:{server.server_port}/app@{digest}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pull(front, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with_pullers()["PATH"])
    monkeypatch.setenv("SSL_CERT_FILE", str(front.authority.cert))
    front.instead = {}
    puller = Puller(os.fsencode(program("bwrap")), frozenset("*"), None, 10**9)
    puller.new_guard = partial(AddressGuard, "127.0.0.1".__eq__)
    return lambda: puller.pull(front.image, tmp_path, Task("pulling", is_retry=False))


def test_an_image_arrives_through_the_guard(pull, tmp_path):
    pull()
    assert (tmp_path / "image/root/large").stat().st_size == 3_000_000


def test_an_unknown_certificate_is_refused(pull, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(NotReady, match="unknown authority"):
        pull()


@pytest.mark.parametrize("place", ["https://127.2", "https://127.0.0.2", "http://127.2"])
@pytest.mark.parametrize("by", ["redirect", "realm"])
def test_a_registry_cannot_send_the_bot_to_a_private_address(pull, front, place, by):
    with socket.create_server(("127.0.0.2", 0)) as private:
        url = f"{place}:{private.getsockname()[1]}/"
        if by == "redirect":
            front.instead["/blobs/"] = lambda: (307, {"Location": url})
        else:
            front.instead["/v2/"] = lambda: (401, {"WWW-Authenticate": f'Bearer realm="{url}",service="x"'})
        with pytest.raises(NotReady, match=r"which --pull-images '\*' does not cover"):
            pull()
        assert select.select([private], [], [], 0)[0] == []


@pytest.mark.parametrize("part", ["/", "/manifests/", "/blobs/"])
@pytest.mark.parametrize("status", [500, 503])
def test_a_registry_in_trouble_counts_as_away(pull, front, part, status):
    front.instead[part] = lambda: (status, {})
    with pytest.raises(Unavailable, match=str(status)):
        pull()


def test_a_silent_registry_counts_as_away(pull, front, monkeypatch):
    monkeypatch.setattr(puller_module, "SILENCE_SECONDS_MAX", 0.1)
    answer = threading.Event()
    front.instead["/blobs/"] = lambda: (answer.wait(60) and 404, {})
    with pytest.raises(Unavailable, match="has sent nothing"):
        pull()
    answer.set()
