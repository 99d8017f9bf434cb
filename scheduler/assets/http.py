"""Downloads one URL into the store. Every host, at every redirect, is checked before it is contacted.

No error from the HTTP client is passed on in its own words, because those may quote a URL or a header.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from ...common.errors import Aborted, Denied, Exhausted, MatchyardError, NotFound, Unavailable
from ...common.limits import GIB, KIB, MIB
from ...common.text import clip
from ...common.units import format_size
from ...storage.digests import Digest, Function, Hasher
from ...storage.server import IncomingBlob, Storage
from .origins import Origins
from .qualifiers import Checksum

BYTES_MAX = 16 * GIB
REDIRECTS_MAX = 10
CONNECT_SECONDS, SILENCE_SECONDS = 15.0, 60.0
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"accept": "*/*", "accept-encoding": "identity", "user-agent": "matchyard"}
# While a name server is silent, look-ups must not take up the threads that the store works in.
_look_ups = ThreadPoolExecutor(32, "look-up")


class Downloaded(NamedTuple):
    digest: Digest
    matched: tuple[Checksum, ...]


class _CheckedAddresses(AbstractResolver):
    """Makes the client connect to the very addresses that were checked, and look nothing up again."""

    def __init__(self, found: Sequence[tuple[socket.AddressFamily, str]]) -> None:
        self._found = found

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            {"hostname": host, "host": address, "port": port, "family": kind, "proto": 0, "flags": flags}
            for kind, address in self._found
        ]

    async def close(self) -> None:
        pass


class Downloader:
    def __init__(self, storage: Storage, origins: Origins, proxy: str) -> None:
        self._storage, self._origins, self._proxy = storage, origins, proxy or None
        self._tls = ssl.create_default_context()
        # Python sets this from 3.13 on. It refuses many private authorities that earlier versions and curl accept.
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._bytes_max = min(BYTES_MAX, storage.max_bytes)

    async def download(
        self, url: str, headers: Mapping[str, str], checksums: Sequence[Checksum], function: Function
    ) -> Downloaded:
        try:
            async with self._follow(URL(url, encoded=url.isascii() and " " not in url), headers, checksums) as response:
                return await self._store(response, checksums, function)
        except aiohttp.ClientConnectorCertificateError:
            raise Denied("the server does not trust its certificate: add its authority to SSL_CERT_FILE") from None
        except aiohttp.ClientConnectorError as error:
            raise Unavailable(f"cannot connect to {clip(error.host, 300)}:{error.port}") from None
        except aiohttp.ClientHttpProxyError as error:
            raise _error_for_status(error.status, "the proxy") from None
        except TimeoutError:
            raise Unavailable("the origin does not answer") from None
        except ValueError:
            raise NotFound("it, or a URL that it redirects to, is malformed") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(f"the download broke off ({type(error).__name__})") from None

    @asynccontextmanager
    async def _follow(
        self, url: URL, headers: Mapping[str, str], checksums: Sequence[Checksum]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        for redirects in range(REDIRECTS_MAX + 1):
            try:
                resolver = await self._check(url)
            except (Denied, NotFound) as error:
                lead = f"it redirects to {clip(url.host or '', 300)}, and " if redirects else ""
                raise type(error)(f"{lead}{error}") from None
            async with self._get(url, headers, resolver) as response:
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    if response.status != 200:
                        raise _error_for_status(response.status, "the origin")
                    yield response
                    return
                location = response.headers["location"]
            following = url.join(URL(location, encoded=location.isascii() and " " not in location))
            if following.scheme not in ("http", "https") or not following.raw_host:
                raise Denied("it redirects to something other than HTTP")
            if (url.scheme, following.scheme) == ("https", "http") and not checksums:
                raise Denied("it redirects from HTTPS to HTTP, which needs a checksum")
            if (url.scheme, url.raw_host, url.port) != (following.scheme, following.raw_host, following.port):
                headers = {}
            elif url.user and not following.user:
                following = following.with_user(url.user).with_password(url.password)
            url = following
        raise NotFound(f"it redirects more than {REDIRECTS_MAX} times")

    async def _check(self, url: URL) -> AbstractResolver | None:
        host, port = url.raw_host or "", url.port or 0
        self._origins.check_host(host, port)
        # A proxy looks names up by itself, so then only an address that is written out can be checked.
        flags, found = socket.AI_NUMERICHOST if self._proxy else 0, []
        look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM, flags=flags)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                answers = await asyncio.get_running_loop().run_in_executor(_look_ups, look_up)
            found = [(family, str(address[0])) for family, *_, address in answers]
        except socket.gaierror as error:
            if not self._proxy:
                kind = Unavailable if error.errno == socket.EAI_AGAIN else NotFound
                raise kind(f"cannot look up {clip(host, 300)}") from None
        for _, address in found:
            self._origins.check_address(host, port, address)
        return None if self._proxy else _CheckedAddresses(found)

    @asynccontextmanager
    async def _get(
        self, url: URL, headers: Mapping[str, str], resolver: AbstractResolver | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=resolver, ssl=self._tls),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=256 * KIB,
            max_field_size=64 * KIB,
        )
        url = url.with_user(None) if "authorization" in headers else url
        sent = _HEADERS | dict(headers)
        async with session, session.get(url, headers=sent, allow_redirects=False, proxy=self._proxy) as response:
            yield response

    async def _store(
        self, response: aiohttp.ClientResponse, checksums: Sequence[Checksum], function: Function
    ) -> Downloaded:
        too_large = Exhausted(f"it is over the limit of {format_size(self._bytes_max)} for a download")
        if (response.content_length or 0) > self._bytes_max:
            raise too_large
        protocol = response.connection.protocol if response.connection else None
        hashers = {checksum.algorithm: checksum.new_hasher() for checksum in checksums}
        blob, pending = self._storage.new_incoming(Digest("", self._bytes_max, function)), bytearray()
        writing = asyncio.ensure_future(asyncio.sleep(0))
        try:
            while (chunk := await response.content.readany()) or pending:
                pending += chunk
                if len(pending) >= MIB or not chunk:
                    await asyncio.shield(writing)
                    if blob.size + len(pending) > self._bytes_max:
                        raise too_large
                    writing = asyncio.ensure_future(
                        asyncio.to_thread(_write, blob, list(hashers.values()), bytes(pending))
                    )
                    pending.clear()
            await asyncio.shield(writing)
            matched = tuple(one for one in checksums if hashers[one.algorithm].hexdigest() == one.hex)
            # A body of no stated length ends with its connection, and aiohttp takes even a reset for such an end.
            is_open_ended = response.content_length is None and "transfer-encoding" not in response.headers
            was_reset = protocol is not None and isinstance(protocol.exception(), OSError)
            if is_open_ended and not matched and (was_reset or not blob.size):
                raise Unavailable("the download broke off")
            if checksums and not matched:
                actual = checksums[0]._replace(hex=hashers[checksums[0].algorithm].hexdigest())
                raise Aborted(f"its checksum is {actual}, and not {checksums[0]}")
            await asyncio.to_thread(blob.adopt_actual_digest)
            self._storage.check_size(blob.digest)
            await self._storage.write_incoming(blob)
            return Downloaded(blob.digest, matched)
        finally:
            with suppress(MatchyardError):
                await writing
            await asyncio.to_thread(blob.discard)


def _write(blob: IncomingBlob, hashers: Sequence[Hasher], data: bytes) -> None:
    blob.write(data)
    for hasher in hashers:
        hasher.update(data)


def _error_for_status(status: int, sender: str) -> MatchyardError:
    kind = Denied if status in (401, 403, 407) else Unavailable if status in (408, 429) or status >= 500 else NotFound
    return kind(f"{sender} answered {status}")
