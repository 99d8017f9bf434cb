"""Chooses the account that a sandboxed action runs as, and writes the passwd and group files that describe it."""

import contextlib
import os
from dataclasses import dataclass

from ...common.errors import NotReady
from ...common.limits import MIB
from ...common.text import clip
from ..system.tree_paths import SymlinkEscape, TreeView

# The default account is the same on every bot, so that an owner's name in an output does not depend on the bot.
DEFAULT_ID, DEFAULT_NAME = 1000, b"matchyard"
# bubblewrap takes no higher id.
_ID_MAX = 2**31 - 1
_FILE_BYTES_MAX = 4 * MIB
# These accounts are known even if the files are absent, as they are from many images.
_USUAL_USERS = [b"root:x:0:0::/root:/bin/sh", b"nobody:x:65534:65534::/nonexistent:/bin/sh"]
_USUAL_GROUPS = [b"root:x:0:", b"nogroup:x:65534:", b"nobody:x:65534:"]
# These are the positions of the fields in a line. Only the passwd file has a primary group.
_NAME, _ID, _PRIMARY_GROUP = 0, 2, 3

Entry = list[bytes]


@dataclass(frozen=True)
class Account:
    name: bytes
    uid: int
    group: bytes
    gid: int


class Accounts:
    """The users and groups that are defined in the `etc` below `root`. An empty `root` means the host."""

    def __init__(self, root: bytes) -> None:
        self._users = _entries(root, b"passwd", _USUAL_USERS, [_ID, _PRIMARY_GROUP])
        self._groups = _entries(root, b"group", _USUAL_GROUPS, [_ID])

    def choose(self, user: str, uid: int | None = None, gid: int | None = None) -> Account:
        """`user` is NAME or NAME:GROUP, either of which may be a number. It overrules `uid` and `gid`."""
        user_text, _, group_text = user.partition(":")
        if user_text:
            known = _find(self._users, user_text, "user")
            uid, gid = int(known[_ID] if known else user_text), None
        else:
            known = None if uid is None else _find(self._users, str(uid), "user")
        if group_text:
            known_group = _find(self._groups, group_text, "group")
            gid = int(known_group[_ID] if known_group else group_text)
        elif gid is None:
            gid = int(known[_PRIMARY_GROUP]) if known else uid
        group = None if gid is None else _find(self._groups, str(gid), "group")
        return Account(
            name=known[_NAME] if known else DEFAULT_NAME,
            uid=DEFAULT_ID if uid is None else uid,
            group=group[_NAME] if group else DEFAULT_NAME,
            gid=DEFAULT_ID if gid is None else gid,
        )

    def password_file(self, account: Account, home: bytes) -> bytes:
        own = [account.name, b"x", b"%d" % account.uid, b"%d" % account.gid, b"", home, b"/bin/sh"]
        return _file(own, self._users)

    def group_file(self, account: Account) -> bytes:
        return _file([account.group, b"x", b"%d" % account.gid, b""], self._groups)


def _entries(root: bytes, name: bytes, usual: list[bytes], numbers: list[int]) -> list[Entry]:
    """Returns the well-formed lines of a file in `etc`, followed by the lines of `usual` whose names it lacks."""
    lines: list[bytes] = []
    with contextlib.suppress(SymlinkEscape, OSError):
        if os.path.isfile(path := TreeView(root, b"").resolve((b"etc", name))):
            with open(path, "rb") as file:
                lines = file.read(_FILE_BYTES_MAX).splitlines()
    entries: dict[bytes, Entry] = {}
    for entry in (line.split(b":") for line in (*lines, *usual)):
        if len(entry) >= 4 and all(_is_id(entry[place]) for place in numbers):
            entries.setdefault(entry[_NAME], entry)
    return list(entries.values())


def _is_id(text: bytes) -> bool:
    return text.isdigit() and len(text) <= 10 and int(text) <= _ID_MAX


def _find(entries: list[Entry], text: str, kind: str) -> Entry | None:
    """Looks up a name or a number. An unknown number gives None, and an unknown name is an error."""
    if (wanted := text.encode()).isdigit():
        return next((entry for entry in entries if int(entry[_ID]) == int(wanted)), None)
    if found := next((entry for entry in entries if entry[_NAME] == wanted), None):
        return found
    raise NotReady(f"dockerUser names the {kind} '{clip(text)}', which the action's /etc lacks: give its number")


def _file(own: Entry, entries: list[Entry]) -> bytes:
    others = [entry for entry in entries if entry[_NAME] != own[_NAME] and int(entry[_ID]) != int(own[_ID])]
    return b"".join(b":".join(entry) + b"\n" for entry in (own, *others))
