"""An HTTP proxy in front of the tests' S3 server. It can hang, answer SlowDown, and refuse bulk deletes."""

import contextlib
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class S3Proxy:
    """`env` points a client at it. `requests` has the time, the method and the path of each request so far."""

    def __init__(self, s3):
        self.requests, self.slow_until, self.bulk_delete_status = [], 0.0, None
        self._is_flowing = threading.Event()
        self._is_flowing.set()
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                with contextlib.suppress(OSError):
                    super().handle()

            def forward(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                proxy.requests.append((time.monotonic(), self.command, self.path))
                proxy._is_flowing.wait()
                if time.monotonic() < proxy.slow_until:
                    self.refuse(503, "SlowDown")
                elif proxy.bulk_delete_status and self.command == "POST" and "?delete" in self.path:
                    self.refuse(proxy.bulk_delete_status, "Refused")
                else:
                    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", s3.port)) as far:
                        far.request(self.command, self.path, body, dict(self.headers))
                        reply = far.getresponse()
                        self.answer(reply.status, {k.lower(): v for k, v in reply.getheaders()}, reply.read())

            def refuse(self, status, code):
                self.answer(
                    status, {}, b"" if self.command == "HEAD" else f"<Error><Code>{code}</Code></Error>".encode()
                )

            def answer(self, status, headers, body):
                self.send_response_only(status)
                headers.pop("transfer-encoding", None)
                for key, value in ({"content-length": len(body)} | headers).items():
                    self.send_header(key, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(256)
        self.env = s3.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.server_port}"}

    @contextlib.contextmanager
    def hanging(self):
        self._is_flowing.clear()
        try:
            yield
        finally:
            self._is_flowing.set()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
