"""Real nginx in front of a server, set up as docs/proxies.md says or with nginx's own defaults."""

import os
import re
import signal
import socket
import subprocess

from tests.clients import tools
from tests.harness import ROOT, free_port, wait_until

UPSTREAMS, WITH_TLS, WITHOUT_TLS = re.findall(r"(?ms)^```nginx\n(.*?)^```", (ROOT / "docs/proxies.md").read_text())
ERROR_STATUSES = (404, 502, 503, 504)

_MAIN = """
daemon off;
{user}
pid nginx.pid;
error_log error.log info;
worker_shutdown_timeout 100ms;
events {{}}
http {{
    log_format brief '$status $uri';
    access_log access.log brief;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; scgi_temp_path temp; uwsgi_temp_path temp;
    {http}
}}
"""


class Nginx:
    """`address` is where it takes gRPC, and `web_port` where it takes browsers."""

    def __init__(self, folder):
        self._folder, self._program, self._popen = folder, tools.nginx(), None
        self.port, self.web_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        folder.mkdir()

    def follow_recipe(self, server, cert_and_key=None):
        """Changes nothing of the manual's text but addresses and paths."""
        changes = {"127.0.0.1:50051": server.address, "127.0.0.1:8980": server.http.removeprefix("http://")}
        if cert_and_key:
            changes |= {"listen 443": f"listen {self.address}"}
            changes |= dict(zip(["/etc/nginx/farm.crt", "/etc/nginx/farm.key"], map(str, cert_and_key), strict=True))
        else:
            changes |= {"listen 50052": f"listen {self.address}", "listen 80": f"listen 127.0.0.1:{self.web_port}"}
        text = UPSTREAMS + (WITH_TLS if cert_and_key else WITHOUT_TLS)
        assert all(old in text for old in changes)
        self._configure(re.sub("|".join(map(re.escape, changes)), lambda match: changes[match[0]], text))
        self.start()

    def pass_to(self, server, settings=""):
        """With nginx's defaults, but for `settings`. `answer_with` works from here on."""
        faults = "".join(f"if (-f {self._folder}/{status}) {{ return {status}; }}" for status in ERROR_STATUSES)
        location = f"location / {{ {faults} grpc_pass grpc://{server.address}; }}"
        self._configure(f"server {{ listen {self.address} http2; {settings} {location} }}")
        self.start()

    def answer_with(self, status):
        """Gives each new call that HTTP status. None passes calls on again."""
        for other in ERROR_STATUSES:
            (self._folder / str(other)).unlink(missing_ok=True)
        if status:
            (self._folder / str(status)).touch()

    def answers(self, status, method=""):
        """How many calls of a method have ended with that HTTP status."""
        lines = (self._folder / "access.log").read_text().splitlines()
        return sum(line.startswith(f"{status} ") and line.endswith(method) for line in lines)

    def timeouts(self):
        """The method of each call that nginx has ended for its silence."""
        return re.findall(r'upstream timed out .* request: "POST \S*/(\w+) ', self.log)

    @property
    def log(self):
        return (self._folder / "error.log").read_text()

    def _configure(self, http):
        # Started by root, the workers would run as a user who cannot enter the folder.
        (self._folder / "nginx.conf").write_text(_MAIN.format(user="user root;" * (os.geteuid() == 0), http=http))

    def start(self):
        self._popen = subprocess.Popen([self._program, "-p", self._folder, "-c", "nginx.conf", "-e", "error.log"])

        def is_listening():
            assert self._popen.poll() is None, self.log
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(is_listening, "nginx to listen")

    def reload(self):
        """Sends GOAWAY on each connection, and then cuts the calls that are still open."""
        exits = self.log.count("exited with code")
        self._popen.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log.count("exited with code") > exits, "nginx's old worker to end")

    def close(self):
        if self._popen:
            self._popen.terminate()
            self._popen.wait(60)
