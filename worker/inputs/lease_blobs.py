"""Reads an action's blobs from its lease if the server has sent them along, and from the blob store otherwise."""

from collections.abc import Iterable, Mapping

from ...client.blobs import Blobs
from ...client.connection import Connection
from ...storage.digests import Digest, Function


class LeaseBlobs(Blobs):
    def __init__(
        self, connection: Connection, instance_name: str, function: Function, carried: Mapping[Digest, bytes]
    ) -> None:
        super().__init__(connection, instance_name, function)
        self._carried = carried

    def read_many(self, digests: Iterable[Digest]) -> dict[Digest, bytes]:
        digests = list(digests)
        found = {digest: self._carried[digest] for digest in digests if digest in self._carried}
        return found | super().read_many(digest for digest in digests if digest not in found)
