"""Splits a long run of blobs into batches that each fit one request, one query or a memory budget."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from .digests import Digest

T = TypeVar("T")


def batches_by_size(
    digests: Iterable[Digest], bytes_max: int, *, overhead_bytes: int = 0, length_max: int | None = 4096
) -> Iterator[list[Digest]]:
    """Keeps the order. Each blob counts as its size plus `overhead_bytes`, and one over `bytes_max` goes alone."""
    batch: list[Digest] = []
    batch_bytes = 0
    for digest in digests:
        cost = digest.size + overhead_bytes
        if batch and (batch_bytes + cost > bytes_max or len(batch) == length_max):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(digest)
        batch_bytes += cost
    if batch:
        yield batch


def batches_by_length(items: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    return (items[start : start + length] for start in range(0, len(items), length))
