"""Reads the page sizes and page tokens of listings."""

from ...common.errors import BadRequest
from ...common.limits import MIB
from ...common.text import clip
from ..database.history import ID_MAX

PAGE_SIZE_DEFAULT = 100
PAGE_SIZE_MAX = 1000
# A page ends early once it has this much, so that it fits a default client's 4 MiB.
PAGE_BYTES_MAX = 2 * MIB


def page_size(asked: int) -> int:
    if asked < 0:
        raise BadRequest(f"a page size is 0 or more, not {asked}")
    return min(asked or PAGE_SIZE_DEFAULT, PAGE_SIZE_MAX)


def parse_token(token: str) -> int:
    """The id that the page's jobs are all below."""
    if token and not (token.isascii() and token.isdigit() and len(token) <= 18):
        raise BadRequest(f"'{clip(token)}' is not a page token: pass the one that the last page gave")
    return int(token) if token else ID_MAX
