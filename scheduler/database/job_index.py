"""Works out the labels by which jobs are looked up. A label is a 64-bit hash, so one index serves every filter."""

from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b

from ...protos import records_pb2

_HOLD_EVENTS = frozenset({"drained", "quarantined", "resumed", "hold lifted", "reserved", "released"})


@lru_cache(maxsize=4096)
def label(kind: str, value: str) -> int:
    return int.from_bytes(blake2b(f"{kind}={value}".encode(), digest_size=8).digest(), signed=True)


def event_label(event: records_pb2.JournalEntry.BotEvent) -> int:
    """Changes of holds have a label of their own, so that a flood of other events cannot bury them."""
    return label("holds" if event.kind in _HOLD_EVENTS else "bot", event.bot)


def request_label(user: str, request_id: str) -> int:
    return label("request", f"{len(user)} {user}{request_id}")


def retry_label(original_id: int) -> int:
    return label("retry", str(original_id))


def origin_labels(origin: records_pb2.JobOrigin) -> Iterator[int]:
    spec = origin.spec
    yield label("instance", origin.instance_name)
    yield label("user", origin.user)
    if spec.name:
        yield label("name", spec.name)
    if spec.group:
        yield label("group", spec.group)
    for tag in spec.tags:
        yield label("tag", tag)
    for need in origin.needs.properties:
        if need.name.lower() == "pool":
            pools = [need.value[1:]] if need.value.startswith("=") else need.value.replace("&", "|").split("|")
            yield from (label("pool", pool.strip()) for pool in pools)
    if origin.submitted:
        yield from (label(kind, value) for kind in ("account", "reservation") if (value := getattr(spec, kind)))
        yield from (label("pinned", bot) for bot in spec.bots)
        if spec.retry_of:
            yield retry_label(spec.retry_of)
    if origin.request_id:
        yield request_label(origin.user, origin.request_id)


def progress_labels(progress: records_pb2.JobProgress) -> list[int]:
    return [label("bot", attempt.bot) for attempt in progress.attempts]
