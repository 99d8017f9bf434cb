"""A web server on loopback, from which Matchyard downloads."""

import base64
import hashlib
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def sri(data, algorithm="sha256"):
    return f"{algorithm}-{base64.b64encode(hashlib.new(algorithm, data).digest()).decode()}"


class Origin(ThreadingHTTPServer):
    """`files` has bytes, a status, a URL to redirect to, or a function of the handler, for each path."""

    def __init__(self, files=(), tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.requests, self.host = dict(files), [], f"127.0.0.1:{self.server_port}"
        self.url = f"https://localhost:{self.server_port}" if tls else f"http://{self.host}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def hits(self, path):
        return [headers for asked, headers in self.requests if asked == path]

    def handle_error(self, *_):
        pass  # The server hangs up on purpose in several tests.

    def close(self):
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        self.close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        answer = self.server.files.get(self.path, 404)
        self.answer(answer(self) if callable(answer) else answer)

    do_CONNECT = do_GET

    def answer(self, answer):
        if answer is not None:
            body = answer if isinstance(answer, bytes) else b""
            self.send_response({bytes: 200, str: 302}.get(type(answer), answer))
            self.send_header("content-length", str(len(body)))
            if isinstance(answer, str):
                self.send_header("location", answer)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
