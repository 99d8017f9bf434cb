"""Defines the values that describe builds. A status is a name in capitals, and a later server may add others."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from ..storage.digests import Digest


@dataclass(frozen=True, slots=True)
class BuildFile:
    name: str
    digest: Digest | None  # It is None if the file stayed on the client. `cas download-file` takes it.
    text: str  # A short log has this in place of a digest.
    symlink_target: str


@dataclass(frozen=True, slots=True)
class BuildFailure:
    kind: str  # ACTION, TEST, TARGET, BUILD or JOB.
    label: str
    mnemonic: str
    message: str
    files: tuple[BuildFile, ...]
    output: str  # Only a build's first failure has it.
    job_id: int | None


@dataclass(frozen=True, slots=True)
class Build:
    """A listing leaves the fields from `failures` on empty."""

    id: str
    instance_name: str
    status: str  # RUNNING, SUCCEEDED, FAILED, INTERRUPTED or DISCONNECTED.
    has_events: bool  # If it is false, the build is known from its jobs alone.
    user: str
    host: str
    tool_version: str
    command: str
    patterns: tuple[str, ...]
    commit: str
    branch: str
    repository: str
    ci_url: str
    started_at: datetime | None
    ended_at: datetime | None
    exit_code: int | None
    exit_name: str
    targets: Mapping[str, int]  # This, `tests` and `jobs` are counts by status.
    tests: Mapping[str, int]
    jobs: Mapping[str, int]
    cache_hits: int
    cache_misses: int
    notes: tuple[str, ...]  # These say what is missing from the record.
    failures: tuple[BuildFailure, ...]
    typed_options: tuple[str, ...]
    options: tuple[str, ...]
    metadata: Mapping[str, str]
    logs: tuple[BuildFile, ...]


@dataclass(frozen=True, slots=True)
class BuildTarget:
    label: str
    configuration: str
    aspect: str
    kind: str
    status: str  # FAILED, UNFINISHED, SKIPPED or BUILT.
    message: str


@dataclass(frozen=True, slots=True)
class BuildTestAttempt:
    run: int
    shard: int
    attempt: int
    status: str
    started_at: datetime | None
    seconds: float
    cached: bool
    message: str
    files: tuple[BuildFile, ...]


@dataclass(frozen=True, slots=True)
class BuildTest:
    label: str
    configuration: str
    status: str  # FAILED, TIMEOUT, REMOTE_FAILURE, FAILED_TO_BUILD, FLAKY, UNFINISHED or PASSED.
    started_at: datetime | None
    seconds: float
    cached: bool
    shards: int
    attempt_count: int
    attempts: tuple[BuildTestAttempt, ...]


@dataclass(frozen=True, slots=True)
class FlakyRun:
    build_id: str
    status: str
    started_at: datetime | None
    seconds: float
    commit: str
    branch: str


@dataclass(frozen=True, slots=True)
class FlakyTest:
    label: str
    instance_name: str
    runs: int
    flaky: int
    failed: int
    last_flaky_at: datetime | None
    recent: tuple[FlakyRun, ...]  # The newest comes first.
