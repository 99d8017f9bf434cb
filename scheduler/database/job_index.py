"""Works out the labels by which jobs are looked up. A label is a 64-bit hash, so one index serves every filter."""

import re
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b

from ...protos import records_pb2
from ...protos import remote_execution_pb2 as re_pb

OUTPUTS_LABELLED_MAX = 32
_CONFIGURATION = re.compile(r"bazel-out/[^/\s]+/")
_HOLD_EVENTS = frozenset({"drained", "quarantined", "resumed", "hold lifted", "reserved", "released", "forgotten"})


def _hash(kind: str, value: str) -> int:
    return int.from_bytes(blake2b(f"{kind}={value}".encode(), digest_size=8).digest(), signed=True)


label = lru_cache(maxsize=4096)(_hash)


def event_label(event: records_pb2.JournalEntry.BotEvent) -> int:
    """Changes of holds have a label of their own, so that a flood of other events cannot bury them."""
    return label("holds" if event.kind in _HOLD_EVENTS else "bot", event.bot)


def request_label(user: str, request_id: str) -> int:
    return label("request", f"{len(user)} {user}{request_id}")


def retry_label(original_id: int) -> int:
    return label("retry", str(original_id))


def without_configuration(text: str) -> str:
    """Bazel names a folder of outputs after the flags in force, so the same output has other paths with other flags."""
    return _CONFIGURATION.sub("bazel-out/*/", text)


def run_label(origin: records_pb2.JobOrigin) -> int | None:
    """The runs of one target and output share this."""
    name, output = origin.spec.name, origin.first_output
    return _hash("run", f"{len(name)} {name}{without_configuration(output)}") if name or output else None


def file_label(name: str, file_hash: str) -> int:
    """It leaves out the file's folder, because a later action may get the file in another."""
    return _hash("file", f"{file_hash} {name}")


def folder_label(name: str) -> int:
    return _hash("folder", name)


def output_labels(result: re_pb.ActionResult) -> list[int]:
    """By these, the job that made an input is found."""
    files, folders = result.output_files[:OUTPUTS_LABELLED_MAX], result.output_directories[:OUTPUTS_LABELLED_MAX]
    labels = [file_label(file.path.rpartition("/")[2], file.digest.hash) for file in files]
    return labels + [folder_label(folder.path.rpartition("/")[2]) for folder in folders]


def pool_needs(origin: records_pb2.JobOrigin) -> list[str]:
    """The values of its needs for a pool, as the job wrote them."""
    if b"pool" not in (needs := origin.needs).SerializeToString().lower():  # This is quicker than a look at each.
        return []
    return [need.value for need in needs.properties if need.name.lower() == "pool"]


def origin_labels(origin: records_pb2.JobOrigin) -> Iterator[int]:
    spec = origin.spec
    yield label("instance", origin.instance_name)
    yield label("user", origin.user)
    if spec.name:
        yield label("name", spec.name)
    if spec.group:
        yield label("group", spec.group)
    if (run := run_label(origin)) is not None:
        yield run
    for tag in spec.tags:
        yield label("tag", tag)
    for need in pool_needs(origin):
        pools = [need[1:]] if need.startswith("=") else need.replace("&", "|").split("|")
        yield from (label("pool", pool.strip()) for pool in pools)
    if origin.submitted:
        yield from (label(kind, value) for kind in ("account", "reservation") if (value := getattr(spec, kind)))
        yield from (label("pinned", bot) for bot in spec.bots)
        if spec.retry_of:
            yield retry_label(spec.retry_of)
    if origin.request_id:
        yield request_label(origin.user, origin.request_id)


def progress_labels(progress: records_pb2.JobProgress) -> list[int]:
    return [*(label("bot", attempt.bot) for attempt in progress.attempts), *progress.output_labels]
