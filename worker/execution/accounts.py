"""Chooses the account that a sandboxed action runs as, and writes the passwd and group files that describe it."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import NotReady
from ...common.limits import KIB, MIB
from ...common.text import clip
from ..system.tree_paths import SymlinkEscape, TreeView

# The default account is the same on every bot, so that an owner's name in an output does not depend on the bot.
DEFAULT_ID, DEFAULT_NAME = 1000, b"matchyard"
# bubblewrap takes no higher id.
_ID_MAX = 2**31 - 1
_FILE_BYTES_MAX = 4 * MIB
_CACHED_FILE_BYTES_MAX = 256 * KIB
# These accounts are known even if the files are absent, as they are from many images.
_USUAL_USERS = [b"root:x:0:0::/root:/bin/sh", b"nobody:x:65534:65534::/nonexistent:/bin/sh"]
_USUAL_GROUPS = [b"root:x:0:", b"nogroup:x:65534:", b"nobody:x:65534:"]


class Entry(NamedTuple):
    """One line of a passwd or group file. Only a user has a primary group."""

    name: bytes
    id: int
    primary_group: int | None
    line: bytes


@dataclass(frozen=True)
class Account:
    name: bytes
    uid: int
    group: bytes
    gid: int


class Accounts:
    """The users and groups that are defined in the `etc` below `root`. An empty `root` means the host."""

    def __init__(self, root: bytes) -> None:
        self._users = _entries(root, b"passwd")
        self._groups = _entries(root, b"group")

    def choose(self, user: str, uid: int | None = None, gid: int | None = None) -> Account:
        """`user` is NAME or NAME:GROUP, either of which may be a number. It overrules `uid` and `gid`."""
        user_text, _, group_text = user.partition(":")
        if user_text:
            known = _find(self._users, user_text, "user")
            uid, gid = known.id if known else int(user_text), None
        else:
            known = None if uid is None else _find(self._users, str(uid), "user")
        if group_text:
            known_group = _find(self._groups, group_text, "group")
            gid = known_group.id if known_group else int(group_text)
        elif gid is None:
            gid = known.primary_group if known else uid
        group = None if gid is None else _find(self._groups, str(gid), "group")
        return Account(
            name=known.name if known else DEFAULT_NAME,
            uid=DEFAULT_ID if uid is None else uid,
            group=group.name if group else DEFAULT_NAME,
            gid=DEFAULT_ID if gid is None else gid,
        )

    def password_file(self, account: Account, home: bytes) -> bytes:
        line = b"%s:x:%d:%d::%s:/bin/sh" % (account.name, account.uid, account.gid, home)
        return _file(Entry(account.name, account.uid, account.gid, line), self._users)

    def group_file(self, account: Account) -> bytes:
        return _file(Entry(account.group, account.gid, None, b"%s:x:%d:" % (account.group, account.gid)), self._groups)


def _entries(root: bytes, name: bytes) -> Sequence[Entry]:
    """Reads the file again for each action, so that an account which has just been added is known."""
    data = b""
    with contextlib.suppress(SymlinkEscape, OSError):
        if os.path.isfile(path := TreeView(root, b"").resolve((b"etc", name))):
            with open(path, "rb") as file:
                data = file.read(min(os.fstat(file.fileno()).st_size, _FILE_BYTES_MAX))
    parse = _parse_cached if len(data) <= _CACHED_FILE_BYTES_MAX else _parse
    return parse(data, name == b"passwd")


def _parse(data: bytes, is_passwd: bool) -> Sequence[Entry]:
    """Returns the well-formed lines, followed by the usual accounts whose names are not among them."""
    entries: dict[bytes, Entry] = {}
    for line in (*data.splitlines(), *(_USUAL_USERS if is_passwd else _USUAL_GROUPS)):
        if len(fields := line.split(b":")) >= 4:
            name, _, number, group = fields[:4]
            if _is_id(number) and (not is_passwd or _is_id(group)):
                entries.setdefault(name, Entry(name, int(number), int(group) if is_passwd else None, line))
    return tuple(entries.values())


# For files of 70 lines in all, the cache saves 0.2 ms of the 1.2 ms that it takes to prepare a sandbox.
_parse_cached = functools.lru_cache(maxsize=16)(_parse)


def _is_id(text: bytes) -> bool:
    return text.isdigit() and len(text) <= 10 and int(text) <= _ID_MAX


def _find(entries: Sequence[Entry], text: str, kind: str) -> Entry | None:
    """Looks up a name or a number. An unknown number gives None, and an unknown name is an error."""
    if (wanted := text.encode()).isdigit():
        return next((entry for entry in entries if entry.id == int(wanted)), None)
    if found := next((entry for entry in entries if entry.name == wanted), None):
        return found
    raise NotReady(f"dockerUser names the {kind} '{clip(text)}', which the action's /etc lacks: give its number")


def _file(own: Entry, entries: Sequence[Entry]) -> bytes:
    others = [line for name, number, _, line in entries if name != own.name and number != own.id]
    return b"\n".join([own.line, *others, b""])
