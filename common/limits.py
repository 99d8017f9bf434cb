"""Defines the limits that more than one package has to agree on. `docs/limits.md` lists every limit."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MESSAGE_BYTES_MAX = 64 * MIB
# This counts the blobs' own bytes. It is far enough under 4 MiB that a full batch fits a default gRPC client.
BATCH_BYTES_MAX = 3 * MIB
BLOB_BYTES_MAX = 64 * GIB
TREE_DEPTH_MAX = 256
# This counts the files, directories and links of an input root or an output directory, once it is expanded.
TREE_ENTRIES_MAX = 2_000_000

ACTION_TIMEOUT_DEFAULT_SECONDS = 24 * 3600
ACTION_TIMEOUT_MAX_SECONDS = 7 * 24 * 3600
PRIORITY_MIN, PRIORITY_MAX = -(2**31), 2**31 - 1

SLOTS_MAX = 1024
DEVICES_PER_BOT_MAX = 256
# This counts the key and value pairs of a bot and of its devices.
PROPERTIES_PER_BOT_MAX = 8192
NEEDS_PER_JOB_MAX = 256
KEY_CHARS_MAX = 256
VALUE_CHARS_MAX = 4096
# This applies to bot ids, device handles, instances, users, and a job's group, account and reservation.
NAME_CHARS_MAX = 256
LABEL_CHARS_MAX = 1024  # A job's name, one tag, or a value of a sweep.
# A JWT from Microsoft Entra that lists 200 groups, which is the most it lists, has about 13,000.
TOKEN_CHARS_MAX = 16_000
JOBS_PER_REQUEST_MAX = 20_000
# These two limit the blobs that travel inside one lease or one result.
CARRIED_BYTES_MAX = 64 * KIB
CARRIED_BLOBS_MAX = 64
LOG_CHUNK_BYTES_MAX = MIB
# How long a stream may stay quiet.
# nginx waits 60 seconds by default. This leaves room for a takeover between replicas as well.
HEARTBEAT_SECONDS = 20.0
