"""Plain HTTP, with no redirects followed and every header under the test's control."""

import html
import re
from http.client import HTTPConnection, HTTPMessage, HTTPSConnection
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from prometheus_client.parser import text_string_to_metric_families

HTML = {"accept": "text/html"}


class Reply(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes

    @property
    def text(self):
        """What a reader would see."""
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.body.decode())).split())


class Site:
    def __init__(self, url, headers=(), tls=None):
        self.url, self._headers, self._tls = url, dict(headers), tls

    def holding(self, token_path):
        return Site(self.url, {"authorization": f"Bearer {token_path.read_text()}"}, self._tls)

    def request(self, method, path, headers=(), body=None):
        """A header set to None is left out."""
        address = urlsplit(self.url).netloc
        connection = HTTPSConnection(address, context=self._tls) if self._tls else HTTPConnection(address)
        headers = {name: value for name, value in (self._headers | dict(headers)).items() if value is not None}
        try:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def get(self, route, headers=(), /, **query):
        return self.request("GET", f"{route}?{urlencode(query, doseq=True)}" if query else route, headers)

    def post(self, route, headers=(), /, **form):
        return self.request("POST", route, {"origin": self.url} | dict(headers), urlencode(form))

    def metrics(self):
        """By name, followed by the labels' values in the order of their names."""
        reply = self.get("/metrics")
        assert reply.status == 200, reply.text
        return {
            (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
            for family in text_string_to_metric_families(reply.body.decode())
            for sample in family.samples
        }
