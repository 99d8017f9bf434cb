"""Lets a sandbox that has no network reach the host's adb server, through a socket file and on its own loopback."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from ..system.work_folder import WorkDir

_DEFAULT_PORT = "5037"


def server_port() -> str:
    return os.environ.get("ANDROID_ADB_SERVER_PORT", _DEFAULT_PORT)


class AdbRelay:
    """Forwards connections to adb's TCP port. Each of its sockets starts listening when it is first needed."""

    def __init__(self, work_dir: WorkDir) -> None:
        self._work_dir = work_dir
        self._lock = threading.Lock()
        self._paths: dict[Callable[[socket.socket], None], bytes] = {}

    def socket_path(self) -> bytes:
        """A connection to this socket leads to adb."""
        return self._listening(_relay)

    def listeners_path(self) -> bytes:
        """`adb_port.py` sends a sandbox's listening socket to this one."""
        return self._listening(_serve_sandbox)

    def _listening(self, serve: Callable[[socket.socket], None]) -> bytes:
        with self._lock:
            if serve not in self._paths:
                path, listener = self._work_dir.new_path(), socket.socket(socket.AF_UNIX)
                folder = os.open(os.path.dirname(path), os.O_RDONLY)
                try:
                    # A socket's address has room for only about 100 bytes, which many work folders' paths exceed.
                    listener.bind(b"/proc/self/fd/%d/%s" % (folder, os.path.basename(path)))
                finally:
                    os.close(folder)
                listener.listen()
                arguments = listener, serve, threading.Event()
                threading.Thread(target=_accept, args=arguments, name="adb", daemon=True).start()
                self._paths[serve] = path
            return self._paths[serve]


def _accept(listener: socket.socket, serve: Callable[[socket.socket], None], ended: threading.Event) -> None:
    while not ended.is_set():
        try:
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()
        except (OSError, RuntimeError):
            ended.wait(0.1)


def _serve_sandbox(channel: socket.socket) -> None:
    """Relays what comes to the sandbox's port, until the sandbox has gone and so has closed the channel."""
    with contextlib.suppress(OSError, RuntimeError), channel:
        for descriptor in socket.recv_fds(channel, 1, 1)[1]:
            with socket.socket(fileno=descriptor) as listener:
                ended = threading.Event()
                accepting = threading.Thread(target=_accept, args=(listener, _relay, ended), name="adb", daemon=True)
                accepting.start()
                try:
                    channel.recv(1)
                finally:
                    ended.set()
                    listener.shutdown(socket.SHUT_RDWR)
                    accepting.join()


def _relay(client: socket.socket) -> None:
    with contextlib.suppress(OSError, ValueError, RuntimeError), client:
        port = int(server_port())
        with socket.create_connection(("127.0.0.1", port)) as server:
            upstream = threading.Thread(target=_forward, args=(client, server), daemon=True)
            upstream.start()
            _forward(server, client)
            upstream.join()


def _forward(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
