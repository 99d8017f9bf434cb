"""Reads the times in events, which come from the client's clock."""

from google.protobuf.timestamp_pb2 import Timestamp

_SECONDS_MAX = 2**35


def moment(sent: Timestamp) -> float:
    """Returns 0 for a time that is not set, or that no calendar could show."""
    return sent.seconds + sent.nanos / 1e9 if 0 < sent.seconds < _SECONDS_MAX else 0.0
