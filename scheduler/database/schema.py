"""Defines and upgrades the scheduler's tables, in SQL that both SQLite and PostgreSQL accept."""

from collections.abc import Callable

from ...common.errors import SetupError
from .builds.from_jobs import note_stored_builds
from .connections import Session
from .usage.counting import count_stored_jobs

# Step N brings version N - 1 to version N. Never edit a released step. Add a new one instead.
_STEPS: list[list[str | Callable[[Session], None]]] = [
    [
        # Each change is appended here, then folded into the tables below.
        "CREATE TABLE journal (number {key}, entry {bytes} NOT NULL)",
        """CREATE TABLE jobs (
            id {key}, state INTEGER NOT NULL, submitted_at {time},
            ended_at {time}, origin {bytes} NOT NULL, progress {bytes} NOT NULL, result {bytes}
        )""",
        "CREATE INDEX jobs_by_state ON jobs (state, id)",
        "CREATE INDEX jobs_by_time ON jobs (submitted_at, id)",
        "CREATE TABLE job_labels (label BIGINT, job BIGINT, PRIMARY KEY (label, job)) {clustered}",
        "CREATE TABLE facts (kind INTEGER, key {bytes}, value {bytes} NOT NULL, PRIMARY KEY (kind, key))",
        "CREATE TABLE bot_events (id {serial}, bot BIGINT NOT NULL, at {time}, event {bytes} NOT NULL)",
        "CREATE INDEX bot_events_by_bot ON bot_events (bot, at)",
        "CREATE INDEX bot_events_by_time ON bot_events (at)",
        "CREATE TABLE action_cache (key {bytes} PRIMARY KEY, used_at {time}, result {bytes} NOT NULL)",
        "CREATE INDEX action_cache_by_use ON action_cache (used_at)",
        # `grant_json` holds the role and instances; only a token's hash is kept.
        """CREATE TABLE tokens (
            name TEXT PRIMARY KEY, hash {bytes} NOT NULL UNIQUE, grant_json TEXT NOT NULL,
            created_at {time}
        )""",
    ],
    [
        # A result of the first format stays in its row, however large it is.
        "CREATE TABLE large_results (hash {bytes} PRIMARY KEY, result {bytes} NOT NULL)",
        "ALTER TABLE jobs ADD COLUMN result_hash {bytes}",
        "ALTER TABLE action_cache ADD COLUMN result_hash {bytes}",
        "ALTER TABLE action_cache ADD COLUMN stored_at DOUBLE PRECISION",
        "CREATE INDEX jobs_by_result ON jobs (result_hash) WHERE result_hash IS NOT NULL",
        "CREATE INDEX action_cache_by_result ON action_cache (result_hash) WHERE result_hash IS NOT NULL",
        # `span` is an hour or a day, in seconds, and `instance` a label.
        """CREATE TABLE usage_sums (
            kind INTEGER, span INTEGER, start BIGINT, instance BIGINT, name {bytes},
            jobs BIGINT NOT NULL, failed BIGINT NOT NULL, cached BIGINT NOT NULL,
            slot_seconds {time}, cpu_seconds {time}, wait_seconds {time},
            PRIMARY KEY (kind, span, start, instance, name)
        ) {clustered}""",
        count_stored_jobs,
        "ALTER TABLE action_cache ADD COLUMN source {bytes}",
        # `database/builds/rows.py` says what the columns of these two hold.
        """CREATE TABLE builds (
            key {key}, name BIGINT NOT NULL, instance BIGINT NOT NULL, user_label BIGINT NOT NULL,
            branch BIGINT NOT NULL, commit_id {bytes} NOT NULL, status INTEGER NOT NULL, started_at {time},
            heard_until {time}, last_number BIGINT NOT NULL, size BIGINT NOT NULL, record {bytes} NOT NULL
        )""",
        "CREATE INDEX builds_by_name ON builds (name)",
        "CREATE INDEX builds_by_time ON builds (started_at, key)",
        """CREATE TABLE build_items (
            build BIGINT, kind INTEGER, name {bytes}, status INTEGER, ran_at DOUBLE PRECISION, record {bytes} NOT NULL,
            PRIMARY KEY (build, kind, name)
        )""",
        "CREATE INDEX build_items_by_status ON build_items (build, kind, status, name) WHERE status IS NOT NULL",
        "CREATE INDEX test_runs_by_name ON build_items (name, ran_at) WHERE ran_at IS NOT NULL",
        "CREATE INDEX test_runs_by_status ON build_items (status, ran_at) WHERE ran_at IS NOT NULL",
        """CREATE TABLE job_builds (
            key {key}, name BIGINT NOT NULL, instance BIGINT NOT NULL, user_label BIGINT NOT NULL, started_at {time},
            build_id {bytes} NOT NULL, instance_name {bytes} NOT NULL
        )""",
        "CREATE INDEX job_builds_by_time ON job_builds (started_at, key)",
        note_stored_builds,
        "CREATE TABLE assets (key {bytes} PRIMARY KEY, used_at {time}, record {bytes} NOT NULL)",
        "CREATE INDEX assets_by_use ON assets (used_at)",
    ],
]
VERSION = len(_STEPS)


def check_version(found: int, place: str) -> None:
    if found > VERSION:
        raise SetupError(
            f"{place} has format {found}, and this Matchyard reads up to {VERSION}: "
            "upgrade Matchyard. Nothing was changed"
        )


def upgrade(session: Session, found: int, types: dict[str, str]) -> None:
    """Upgrades from version `found`. The caller runs this in a transaction that also records the new version."""
    for step in _STEPS[found:]:
        for statement in step:
            if callable(statement):
                statement(session)
            else:
                session.execute(statement.format(time="DOUBLE PRECISION NOT NULL", **types))
