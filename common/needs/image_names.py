"""Reads the names of container images, and decides which of them a bot's `--pull-images` covers."""

import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ..errors import BadRequest
from ..text import clip

ANY_REGISTRY = "*"
NAME_CHARS_MAX = 255

_DOCKER_HUB = "docker.io"
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_SEGMENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = re.compile(rf"({_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::([1-9][0-9]{{0,4}}))?")
_PATH = re.compile(rf"{_SEGMENT}(?:/{_SEGMENT})*")
_VERSION = re.compile(r"(?::(\w[\w.-]{0,127}))?(?:@(sha256:[0-9a-f]{64}))?", re.ASCII)
# An IPv6 address in one of these ranges leads to the IPv4 address in its last four bytes.
_EMBEDDING_RANGES = [ipaddress.ip_network(text) for text in ("::/96", "::ffff:0:0/96", "64:ff9b::/96")]


class ImageName(NamedTuple):
    registry: str  # HOST or HOST:PORT, in lower case.
    path: str
    tag: str  # It is empty if there is a digest, which overrules it.
    digest: str

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.path}"

    @property
    def host(self) -> str:
        return re.sub(r":\d+$", "", self.registry).strip("[]")

    def at(self, digest: str) -> "ImageName":
        return self._replace(tag="", digest=digest)

    def __str__(self) -> str:
        return f"{self.repository}@{self.digest}" if self.digest else f"{self.repository}:{self.tag}"


@lru_cache(maxsize=1024)
def parse_image_name(text: str) -> ImageName | None:
    """Fills in what Docker would: the registry, `library/` and the tag. Returns None if no registry could have it."""
    first, slash, rest = (name := text.removeprefix("docker://")).partition("/")
    registry, rest = (_registry(first), rest) if slash and _is_meant_as_registry(first) else (_DOCKER_HUB, name)
    path = re.split("[:@]", rest)[0]
    if not registry or len(registry) + len(path) >= NAME_CHARS_MAX or not _PATH.fullmatch(path):
        return None
    if not (version := _VERSION.fullmatch(rest, len(path))):
        return None
    if registry == _DOCKER_HUB and "/" not in path:
        path = f"library/{path}"
    return ImageName(registry, path, "" if version[2] else version[1] or "latest", version[2] or "")


def parse_prefix(text: str) -> str:
    """Checks a value of `--pull-images`, and returns it in the form that `names_outright` compares."""
    if (bare := text.strip().removeprefix("docker://").rstrip("/")) == ANY_REGISTRY:
        return bare
    first, slash, path = bare.partition("/")
    registry = _registry(first) if _is_meant_as_registry(first) and len(bare) <= NAME_CHARS_MAX else ""
    if not registry or (slash and not _PATH.fullmatch(path)):
        shown = clip(re.sub(r"[^/]*:.*@", "…@", text))  # It may hold a password.
        raise BadRequest(
            f"'{shown}' is not REGISTRY[/PREFIX]: write it like registry.example.com/team or docker.io/library, "
            "with no scheme, login, tag or digest, or write '*' alone"
        )
    return registry + slash + path


def names_outright(prefixes: Iterable[str], image: ImageName) -> bool:
    return any(f"{image.repository}/".startswith(f"{prefix}/") for prefix in prefixes)


def covers(prefixes: frozenset[str], image: ImageName | None) -> bool:
    """Judges by the name alone. Under `*`, the bot also checks each address that it connects to."""
    if image is None:
        return False
    return names_outright(prefixes, image) or (ANY_REGISTRY in prefixes and not _is_plainly_private(image.host))


def flag_for(text: str) -> str:
    """Returns the flag that would make a bot pull this image and those beside it, or nothing if none would."""
    image = parse_image_name(text)
    return f"--pull-images {image.repository.rpartition('/')[0]}" if image else ""


def tag_warning(tag: str, pinned: str) -> str:
    return f"the image is named by its tag '{tag}', and cached results will not follow a tag that moves: use {pinned}"


def is_public_address(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _EMBEDDING_RANGES):
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address.sixtofour:
            address = address.sixtofour
        elif address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_plainly_private(host: str) -> bool:
    try:
        return not is_public_address(host)
    except ValueError:
        return host.rpartition(".")[2] == "localhost"


def _is_meant_as_registry(first: str) -> bool:
    return "." in first or ":" in first or first == "localhost" or first != first.lower()


def _registry(text: str) -> str:
    if not (match := _REGISTRY.fullmatch(text)) or int(match[2] or 0) > 65535:
        return ""
    # In lower case, a bare word would be taken for a user of Docker Hub.
    if not _is_meant_as_registry(registry := text.lower()):
        return ""
    return _DOCKER_HUB if registry in ("index.docker.io", "registry-1.docker.io") else registry
