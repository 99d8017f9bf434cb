"""Keeps the passwords in a platform out of job records. They stay only in the Action's own blob."""

from ....common.needs.masking import MASK, is_sensitive, masked
from ....protos import remote_execution_pb2 as re_pb


def mask(platform: re_pb.Platform) -> bool:
    """Changes `platform` in place, and returns whether it had anything to hide."""
    for need in platform.properties:
        if is_sensitive(need.name):
            need.value = masked(need.name, need.value)
    return is_masked(platform)


def is_masked(platform: re_pb.Platform) -> bool:
    return any(need.value == MASK and is_sensitive(need.name) for need in platform.properties)
