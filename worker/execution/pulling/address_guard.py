"""Keeps a pull that only `--pull-images '*'` allows away from loopback and private addresses.

An action chooses the registry, and the registry chooses where tokens and layers come from. So a check of the name is
not enough. The puller runs without a network, and this proxy makes each connection for it, to an address that it has
checked.
"""

import contextlib
import re
import select
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from ....common.errors import MatchyardError, NotReady, Unavailable
from ....common.limits import KIB
from ....common.needs.image_names import is_public_address
from ....common.text import clip

_CONNECT_SECONDS, _QUIET_SECONDS = 10.0, 120.0
_REQUEST_BYTES_MAX, _CHUNK_BYTES = 8 * KIB, 256 * KIB
_CONNECT = re.compile(rb"CONNECT \[?([\w.:-]+?)\]?:(\d{1,5}) HTTP/1\.[01]\r\n")


class AddressGuard:
    """Serves one process. Start that with `prefix` before its command line and `descriptor` open, and then `close`."""

    def __init__(self, allows: Callable[[str], bool] = is_public_address) -> None:
        self._allows = allows
        self._failure: MatchyardError | None = None
        control, self._childs_end = socket.socketpair()
        self.descriptor = self._childs_end.fileno()
        script = Path(__file__).with_name("enter_guard.py")
        self.prefix = [sys.executable, "-I", "-S", str(script), str(self.descriptor)]
        threading.Thread(target=self._serve, args=(control,), name="address guard", daemon=True).start()

    def close(self) -> None:
        self._childs_end.close()

    def explain(self, printed: str) -> MatchyardError | None:
        """Says why the process could not connect, if it could not. It has learned only that the proxy said no."""
        # Go asks no proxy for a loopback address, and so meets the namespace's own, where nothing listens.
        if re.search(r"dial tcp (127\.|\[::|0\.0\.0\.0)", printed):
            return NotReady("the registry leads to a loopback address, which --pull-images '*' does not cover")
        return self._failure

    def _serve(self, control: socket.socket) -> None:
        """`control` ends when the guard has been closed and the process has gone."""
        with control, contextlib.suppress(OSError, RuntimeError):
            if not (descriptors := socket.recv_fds(control, 1, 1)[1]):
                return
            with socket.socket(fileno=descriptors[0]) as listener:
                listener.set_inheritable(False)
                while _readable(listener, control, seconds=None) is listener:
                    threading.Thread(target=self._tunnel, args=(listener.accept()[0],), daemon=True).start()

    def _tunnel(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            client.settimeout(_QUIET_SECONDS)
            request = b""
            while b"\r\n\r\n" not in request and len(request) < _REQUEST_BYTES_MAX and (more := client.recv(KIB)):
                request += more
            try:
                server = self._connect(request)
            except MatchyardError as error:
                self._failure = error
                client.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
                return
            with server:
                server.settimeout(_QUIET_SECONDS)
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                while (end := _readable(client, server, seconds=_QUIET_SECONDS)) and (data := end.recv(_CHUNK_BYTES)):
                    (server if end is client else client).sendall(data)

    def _connect(self, request: bytes) -> socket.socket:
        if not (match := _CONNECT.match(request)) or int(match[2]) > 65535:
            raise NotReady("the registry leads to an address without HTTPS, which --pull-images '*' does not cover")
        host, port = match[1].decode(), int(match[2])
        try:
            addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        except (socket.gaierror, UnicodeError) as error:
            if isinstance(error, UnicodeError) or error.errno == socket.EAI_NONAME:
                raise NotReady(f"there is no host {clip(host)}") from None
            raise Unavailable(f"cannot look up {clip(host)}: {error.strerror}") from None
        if not all(map(self._allows, addresses)):
            raise NotReady(f"{clip(host)} has a loopback or private address, which --pull-images '*' does not cover")
        trouble = ""
        for address in addresses:
            try:
                return socket.create_connection((address, port), _CONNECT_SECONDS)
            except OSError as error:
                trouble = error.strerror or str(error)
        raise Unavailable(f"cannot connect to {clip(host)}: {trouble}")


def _readable(*sockets: socket.socket, seconds: float | None) -> socket.socket | None:
    """Returns the last of the sockets that has something to read, or None if the time runs out."""
    poll = select.poll()
    for one in sockets:
        poll.register(one, select.POLLIN)
    ready = dict(poll.poll(None if seconds is None else seconds * 1000))
    return next((one for one in reversed(sockets) if one.fileno() in ready), None)
