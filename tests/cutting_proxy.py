"""A TCP proxy that can cut its connections, or swallow them as a dead router does."""

import contextlib
import socket
import threading


class CuttingProxy:
    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_refusing = False
        self.is_swallowing = False  # A connection that is made meanwhile never carries anything.
        self.swallow_replies_after = None  # Once a client has sent these bytes, its connection brings it nothing more.
        self._sockets, self._swallowed = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Closes every connection, and refuses new ones until `is_refusing` is cleared."""
        self.is_refusing = True
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def swallow(self):
        """The present connections stay open, and carry nothing more. New ones work."""
        self._swallowed.update(self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    if self.is_refusing:
                        raise ConnectionRefusedError
                    far = socket.create_connection(self._target)
                except ConnectionError:
                    near.close()
                    continue
                self._sockets += [near, far]
                if self.is_swallowing:
                    self._swallowed.update((near, far))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if self.swallow_replies_after and self.swallow_replies_after in data:
                    self.swallow_replies_after = None
                    self._swallowed.add(sink)
                if source not in self._swallowed:
                    sink.sendall(data)
        # A reset, as when the server is killed, is passed on like an orderly end.
        if source not in self._swallowed:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        for each in (self._listener, *self._sockets):
            each.close()
