"""Identifies the objects in a bucket. Unlike `bucket`, this module can be imported without the `s3` extra."""

from typing import NamedTuple

from ....common.errors import SetupError
from ...digests import FUNCTION_NAMES, Digest

# A bucket and its catalog each record this version of their format.
FORMAT_VERSION = 1


class BucketObject(NamedTuple):
    """One upload of a blob. `serial` is random, so deleting an evicted blob can never hit a newer upload of it."""

    digest: Digest
    serial: int

    @property
    def path(self) -> str:
        digest = self.digest
        return f"blobs/{digest.hash[:2]}/{FUNCTION_NAMES[digest.function]}-{digest.hash}-{digest.size}.{self.serial:x}"


def check_format(version: int, where: str) -> None:
    if version > FORMAT_VERSION:
        raise SetupError(
            f"{where} has format {version}, and this Matchyard reads up to {FORMAT_VERSION}: upgrade Matchyard"
        )
