"""Decides from what skopeo or umoci printed whose failure it was: the job's, the bot's or the moment's."""

import contextlib
import errno
import json
import os
import re

from ....common.errors import MatchyardError, NotReady, Unavailable
from ....common.needs.image_names import ImageName
from ....common.text import clip
from .logins import without_secrets

_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
_AWAY = re.compile(
    r"dial tcp|read tcp|write tcp|proxyconnect|connection reset|broken pipe|\btimeout\b|deadline exceeded|\bEOF\b"
    r"|stream error|GOAWAY|http2: |too ?many ?requests|unavailable|bad gateway|(status|code)\D{0,20}\b(5\d\d|429|408)\b"
    r"|\bunknown error\b",
    re.IGNORECASE,
)
_REFUSAL_CODES = (1, 2)  # A recent skopeo exits with 2 for an image that does not exist.
_OF_THE_BOT = re.compile(r"^bwrap: |getting (credentials|username and password)|loading registries configuration")


def failure(printed: str, exit_code: int, image: ImageName, secrets: list[str], *, is_remote: bool) -> Exception:
    """`is_remote` says that the program talked to the registry."""
    said = _message(printed)
    # The job chose the name, so no word in it may decide anything.
    telling = re.sub(r"\S*[/@]\S*|manifest \S+ in", " ", said)
    for number in _SHORTAGES:
        if os.strerror(number).lower() in telling.lower():
            return OSError(number, os.strerror(number))
    said = re.sub(r"^(initializing source|Error parsing image name) \S+ ", "", said)
    is_of_the_bot = exit_code not in _REFUSAL_CODES or _OF_THE_BOT.search(said) or "\nTraceback" in f"\n{printed}"
    said = clip(without_secrets(said, secrets), 600)
    if is_of_the_bot:
        return MatchyardError(f"the bot failed to pull {image}: {said or f'exit code {exit_code}'}")
    if is_remote and _AWAY.search(telling):
        return Unavailable(said)
    return NotReady(f"cannot {'pull' if is_remote else 'unpack'} the image {image}: {said}")


def _message(printed: str) -> str:
    """The last line has the cause. skopeo quotes it as a field of a log record."""
    line = printed.strip().rpartition("\n")[2]
    if quoted := re.search(r'\bmsg=(".*")', line):
        line = quoted[1]
        with contextlib.suppress(ValueError):
            line = json.loads(line)
    return " ".join(line.split()).lstrip("⨯ ")
