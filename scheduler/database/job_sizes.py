"""Tells how large stored jobs are, so that a caller can make room before it loads them."""

from collections.abc import Collection

from .connections import Session, listed
from .large_results import LARGE_BYTES


def job_sizes(session: Session, ids: Collection[int], *, with_results: bool) -> dict[int, int]:
    result = f"coalesce(length(result), 0) + {LARGE_BYTES}" if with_results else "0"
    query = f"SELECT id, length(origin) + length(progress) + {result} FROM jobs WHERE id IN {listed(ids)}"
    return dict(session.execute(query))
