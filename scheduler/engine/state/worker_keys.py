"""Names the persistent worker that a job could use."""

import sys
from hashlib import sha256

from ....common.needs.language import Needs
from ....common.needs.vocabulary import WORKER_KEY, WORKER_PROTOCOL
from ....protos import records_pb2


def worker_key(origin: records_pb2.JobOrigin, needs: Needs) -> str:
    """It is empty for a job that can use none.

    A bot shares no worker between two keys, so this is what keeps instances and users apart. The rest only makes the
    key a better guide for placement. It is a hash because bots report it, and their descriptions can be read.
    """
    if not (of_client := _property(origin, WORKER_KEY)):
        return ""
    settings = [(setting.key, setting.value) for setting in needs.settings]
    parts = origin.instance_name, origin.user, of_client, worker_protocol(origin), settings
    return sys.intern(f"worker {sha256(repr(parts).encode()).hexdigest()[:32]}")


def worker_protocol(origin: records_pb2.JobOrigin) -> str:
    return _property(origin, WORKER_PROTOCOL)


def _property(origin: records_pb2.JobOrigin, name: str) -> str:
    for need in origin.needs.properties:
        if need.name == name:
            return need.value
    return ""
