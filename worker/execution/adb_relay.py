"""Lets a sandbox that has no network reach the host's adb server, through a socket file."""

import contextlib
import os
import socket
import threading

from ..system.work_folder import WorkDir

_DEFAULT_PORT = "5037"


class AdbRelay:
    """Forwards connections from a Unix socket to adb's TCP port. It starts listening when it is first needed."""

    def __init__(self, work_dir: WorkDir) -> None:
        self._path = work_dir.new_path()
        self._lock = threading.Lock()
        self._listener: socket.socket | None = None

    def socket_path(self) -> bytes:
        with self._lock:
            if self._listener is None:
                listener = socket.socket(socket.AF_UNIX)
                folder = os.open(os.path.dirname(self._path), os.O_RDONLY)
                try:
                    # A socket's address has room for only about 100 bytes, which many work folders' paths exceed.
                    listener.bind(b"/proc/self/fd/%d/%s" % (folder, os.path.basename(self._path)))
                finally:
                    os.close(folder)
                listener.listen()
                self._listener = listener
                threading.Thread(target=_accept, args=(listener,), name="adb", daemon=True).start()
        return self._path


def _accept(listener: socket.socket) -> None:
    while True:
        with contextlib.suppress(OSError, RuntimeError):
            threading.Thread(target=_relay, args=(listener.accept()[0],), daemon=True).start()


def _relay(client: socket.socket) -> None:
    with contextlib.suppress(OSError, ValueError, RuntimeError), client:
        port = int(os.environ.get("ANDROID_ADB_SERVER_PORT", _DEFAULT_PORT))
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
