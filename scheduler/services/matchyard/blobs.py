"""Serves Blobs, through which a client reports a damaged download and has the server check its own copy."""

from ....common.errors import BadRequest
from ....protos import reports_pb2
from ....storage.digests import digest_function, digests_from_protos
from ....storage.resource_names import check_instance_name
from ....storage.server import Storage
from ...transport.call import Call

CHECKED_MAX = 50_000


class BlobsService:
    DESCRIPTOR = reports_pb2.DESCRIPTOR.services_by_name["Blobs"]

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def CheckBlobs(self, request: reports_pb2.CheckBlobsRequest, call: Call) -> reports_pb2.CheckBlobsResponse:
        check_instance_name(request.instance_name)
        call.check_instance(request.instance_name)
        if len(request.digests) > CHECKED_MAX:
            raise BadRequest(f"{len(request.digests):,} blobs to check are over the limit of {CHECKED_MAX:,} a call")
        missing = await self._storage.check(
            digests_from_protos(request.digests, digest_function(request.digest_function))
        )
        return reports_pb2.CheckBlobsResponse(missing=[digest.to_proto() for digest in missing])
