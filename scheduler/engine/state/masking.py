"""Keeps the passwords in a platform out of job records. They stay only in the Action's own blob."""

from ....common.needs.masking import MASK, is_sensitive, masked
from ....protos import remote_execution_pb2 as re_pb

_MASK_BYTES = MASK.encode()


def mask(platform: re_pb.Platform) -> bool:
    """Changes `platform` in place, and returns whether it had anything to hide."""
    for need in platform.properties:
        if is_sensitive(need.name):
            need.value = masked(need.name, need.value)
    return is_masked(platform)


def is_masked(platform: re_pb.Platform) -> bool:
    if _MASK_BYTES not in platform.SerializeToString():  # This is far quicker than a look at each property.
        return False
    return any(need.value == MASK and is_sensitive(need.name) for need in platform.properties)
