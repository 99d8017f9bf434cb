"""Tells how large stored jobs are, so that a caller can make room before it loads them."""

from collections.abc import Collection

from .connections import Session, listed


def job_sizes(session: Session, ids: Collection[int], *, with_results: bool) -> dict[int, int]:
    result = "coalesce(length(result), 0)" if with_results else "0"
    query = f"SELECT id, length(origin) + length(progress) + {result} FROM jobs WHERE id IN {listed(ids)}"
    return dict(session.execute(query))
