"""The properties that say how a command is run, as opposed to where."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from ..errors import BadRequest
from ..limits import MIB
from ..text import clip
from ..units import format_duration, parse_duration, quantity
from .vocabulary import GRACE, IMAGE, MEMORY, RESOURCE_PREFIX, SECRET

USER, ROOT_PATH, BLOCK_NETWORK = "dockerUser", "InputRootAbsolutePath", "block-network"
# Every release of the bot reads these from the action by itself.
ORIGINAL_KEYS = frozenset({IMAGE, SECRET, MEMORY, "network", "dockerNetwork", "unixUID", "unixGID"})
# Only a sandbox can honour these.
SANDBOX_KEYS = frozenset({USER, ROOT_PATH, BLOCK_NETWORK})
# Put before a resource's key, this gives the amount that the command is told of. It sets no cap.
STATED_PREFIX = "stated:"

GRACE_SECONDS_MAX = 3600.0
# A smaller amount of memory without a unit cannot be meant as bytes.
BARE_MEMORY_BYTES_MIN = 16 * MIB
# bubblewrap takes no higher id.
_ID_MAX = 2**31 - 1
_is_user = re.compile(r"\w[\w.-]{0,63}(:\w[\w.-]{0,63})?", re.ASCII).fullmatch


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    image: str = ""
    network: bool = False
    must_block_network: bool = False  # A bot that cannot block it has to refuse the action.
    uid: int | None = None
    gid: int | None = None
    user: str = ""  # USER or USER:GROUP, each a name or a number. It overrules `uid` and `gid`.
    root_path: str = ""  # Where the command has to find its input root.
    grace_seconds: float | None = None  # Between SIGTERM and SIGKILL. None leaves it to the bot.
    memory_bytes: int = 0  # The cap, or 0.
    secrets: tuple[str, ...] = ()
    amounts: tuple[tuple[str, Decimal], ...] = ()  # The resources that the action stated, without estimates.


def read_run_settings(pairs: Iterable[tuple[str, str]]) -> RunSettings:
    """`pairs` are in Matchyard's own words: aliases and other servers' keys are already translated."""
    pairs = list(pairs)
    last = dict(pairs)
    is_blocked = BLOCK_NETWORK in last
    memory = last.get(MEMORY, "")
    return RunSettings(
        image=last.get(IMAGE, ""),
        network=not is_blocked and any(wants_network(key, value) for key, value in pairs),
        must_block_network=is_blocked,
        uid=_id("unixUID", last["unixUID"]) if "unixUID" in last else None,
        gid=_id("unixGID", last["unixGID"]) if "unixGID" in last else None,
        user=_user(last[USER]) if USER in last else "",
        root_path=_root_path(last[ROOT_PATH]) if ROOT_PATH in last else "",
        grace_seconds=_grace(last[GRACE]) if GRACE in last else None,
        memory_bytes=0 if lacks_unit(memory) else int(quantity(memory) or 0),
        secrets=tuple(name for key, value in pairs if key == SECRET for name in secret_names(value)),
        amounts=tuple(
            (key.removeprefix(STATED_PREFIX), amount)
            for key, value in last.items()
            if key.startswith(STATED_PREFIX) and (amount := quantity(value))
        ),
    )


def untranslated(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """What a bot takes from an action's platform when its server has translated nothing for it."""
    pairs = list(pairs)
    amounts = [(STATED_PREFIX + key, value) for key, value in pairs if key.startswith(RESOURCE_PREFIX)]
    return [(key, value) for key, value in pairs if value and (key in ORIGINAL_KEYS or key == GRACE)] + amounts


def wants_network(key: str, value: str) -> bool:
    """Whether this platform property asks for the network, in any client's spelling."""
    if key == "network":
        return value.lower() not in ("", "off", "false", "no", "none", "0")
    return key == "dockerNetwork" and value.lower() not in ("", "off", "none")


def secret_names(value: str) -> list[str]:
    """A job gets only the secrets that it names. `*` and `!x` match no name that a bot holds."""
    return [name.strip() for name in re.split("[&|]", value.removeprefix("="))]


def lacks_unit(memory: str) -> bool:
    return memory[-1:].isdigit() and 0 < (quantity(memory) or 0) < BARE_MEMORY_BYTES_MIN


def with_likely_unit(memory: str) -> str:
    number = quantity(memory) or 0
    return memory + ("GiB" if number < 100 else "MiB" if number < 256 * 1024 else "KiB")


def _id(key: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _ID_MAX):
        raise BadRequest(f"{key}={clip(text)} is not a number from 0 to {_ID_MAX}")
    return int(text)


def _user(text: str) -> str:
    if not _is_user(text) or any(part.isdigit() and int(part) > _ID_MAX for part in text.split(":")):
        raise BadRequest(f"write USER or USER:GROUP, as names or as numbers up to {_ID_MAX}")
    return text


def _root_path(text: str) -> str:
    if not text.startswith("/") or "\0" in text or ".." in text.split("/"):
        raise BadRequest("write an absolute path, such as /b/f/w")
    return posixpath.normpath("/" + text.lstrip("/"))


def _grace(text: str) -> float:
    seconds = parse_duration(text)
    if seconds > GRACE_SECONDS_MAX:
        raise BadRequest(f"a grace can be at most {format_duration(GRACE_SECONDS_MAX)}")
    return seconds
