"""The Remote Asset API's two services, with which clients find blobs and directories by name, and name them."""

import asyncio
import contextlib
import re
import time
from collections.abc import Sequence

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import DecodeError
from google.protobuf.timestamp_pb2 import Timestamp
from google.rpc import error_details_pb2, status_pb2

from ....common.errors import BadRequest, Code, Denied, MatchyardError, NotFound, NotReady, TimedOut
from ....common.text import clip
from ....protos import dialect
from ....protos import remote_asset_pb2 as asset_pb
from ....protos import remote_execution_pb2 as re_pb
from ....protos.records_pb2 import Asset
from ....storage.digests import FUNCTION_NAMES, Digest, digest_function, digests_from_protos
from ....storage.resource_names import check_instance_name
from ...access.rules import UPLOADERS
from ...assets.downloads import Downloads, Wanted
from ...assets.names import Names, key_of
from ...assets.qualifiers import BadQualifier, check_uris, parse_qualifiers
from ...transport.call import Call

REFERENCES_MAX = 10_000
# A client that ignores a reply's status would take an absent digest for an empty file. No blob has this one.
_IMPOSSIBLE = re_pb.Digest(hash="1" * 64, size_bytes=1)
_BLOB, _DIRECTORY = "pushed blob", "pushed directory"

Fetching = asset_pb.FetchBlobRequest | asset_pb.FetchDirectoryRequest
Pushing = asset_pb.PushBlobRequest | asset_pb.PushDirectoryRequest


def _seconds(value: Timestamp | Duration) -> float:
    """Protobuf's own conversion raises for a time past the year 9999, which a client may send to mean "never"."""
    return value.seconds + value.nanos / 1e9


def _wanted(request: Fetching | Pushing, call: Call, made_since: float = 0) -> Wanted:
    check_instance_name(request.instance_name)
    call.check_instance(request.instance_name)
    check_uris(request.uris)
    try:
        qualifiers = parse_qualifiers(request.qualifiers)
    except BadQualifier as error:
        raise _with_violation(error, call) from None
    function = digest_function(request.digest_function)
    return Wanted(request.instance_name, function, tuple(request.uris), qualifiers, made_since)


def _with_violation(error: BadQualifier, call: Call) -> BadQualifier:
    violations = error_details_pb2.BadRequest(
        field_violations=[{"field": "qualifiers.name", "description": str(error)}]
    )
    status = status_pb2.Status(code=error.code, message=str(error))
    status.details.add().Pack(violations)
    call.set_trailers([("grpc-status-details-bin", status.SerializeToString())])
    return error


def _pushed_keys(kind: str, wanted: Wanted, uris: Sequence[str]) -> list[bytes]:
    return [key_of(kind, wanted.instance, wanted.function, uri, wanted.qualifiers.naming) for uri in uris]


def _ignores_status(call: Call) -> bool:
    """Please, and Bazel before 8.2, would report only a missing blob. They do show the message of a call's error."""
    if not (metadata := call.header(dialect.REQUEST_METADATA_HEADER)):
        return "grpc-go/" in (call.header("user-agent") or "")  # Please says no more of itself on this call.
    with contextlib.suppress(DecodeError):
        tool = re_pb.RequestMetadata.FromString(metadata).tool_details
        version = tuple(map(int, re.findall("[0-9]{1,6}", tool.tool_version)[:2]))
        return tool.tool_name == "bazel" and version < (8, 2)
    return False


def _answered(reply: asset_pb.FetchBlobResponse | asset_pb.FetchDirectoryResponse, uri: str, asset: Asset) -> None:
    reply.uri = uri
    reply.status.SetInParent()
    if asset.expires_at:
        reply.expires_at.FromNanoseconds(int(asset.expires_at * 1e9))


class FetchService:
    DESCRIPTOR = asset_pb.DESCRIPTOR.services_by_name["Fetch"]

    def __init__(self, names: Names, downloads: Downloads) -> None:
        self._names, self._downloads = names, downloads

    async def FetchDirectory(
        self, request: asset_pb.FetchDirectoryRequest, call: Call
    ) -> asset_pb.FetchDirectoryResponse:
        wanted = _wanted(request, call, _seconds(request.oldest_content_accepted))
        reply = asset_pb.FetchDirectoryResponse(digest_function=wanted.function, root_directory_digest=_IMPOSSIBLE)
        keys = _pushed_keys(_DIRECTORY, wanted, wanted.uris)
        if found := await self._names.find(keys, wanted.function, wanted.made_since):
            _answered(reply, wanted.uris[found[0]], found[1])
            reply.root_directory_digest.CopyFrom(found[1].digest)
        else:
            reply.status.code = Code.NOT_FOUND
            reply.status.message = "no directory has been pushed under that name, or a part of it has been evicted"
        return reply

    async def FetchBlob(self, request: asset_pb.FetchBlobRequest, call: Call) -> asset_pb.FetchBlobResponse:
        wanted = _wanted(request, call, _seconds(request.oldest_content_accepted))
        reply = asset_pb.FetchBlobResponse(digest_function=wanted.function, blob_digest=_IMPOSSIBLE)
        found = await self._stored(wanted, call)
        try:
            uri, asset = found or await self._download(wanted, _seconds(request.timeout), call)
        except MatchyardError as error:
            if wanted.urls and _ignores_status(call):
                # With any other code they would try again, as the server already has.
                raise (error if isinstance(error, NotFound) else NotReady(str(error))) from None
            reply.status.code, reply.status.message = error.code, str(error)
        else:
            _answered(reply, uri, asset)
            reply.blob_digest.CopyFrom(asset.digest)
        return reply

    async def _stored(self, wanted: Wanted, call: Call) -> tuple[str, Asset] | None:
        """Only a checksum lets a push stand in for a URL that the server would download."""
        uris = [uri for uri in wanted.uris if wanted.qualifiers.checksums or not self._downloads.would_contact(uri)]
        if found := await self._names.find(_pushed_keys(_BLOB, wanted, uris), wanted.function, wanted.made_since):
            return uris[found[0]], found[1]
        if not wanted.urls:
            return None
        try:
            wanted.qualifiers.check_downloadable()
        except BadQualifier as error:
            raise _with_violation(error, call) from None
        found = await self._downloads.earlier(wanted)
        return found and (wanted.uris[found[0]], found[1])

    async def _download(self, wanted: Wanted, seconds: float, call: Call) -> tuple[str, Asset]:
        if not wanted.urls:
            raise NotFound("nothing has been pushed under that name, or a part of it has been evicted")
        if call.identity and call.identity.role not in UPLOADERS:
            raise Denied(f"it is not in the store, and {clip(call.user)} has a role that may not cause a download")
        try:
            async with asyncio.timeout(seconds if seconds > 0 else None):
                index, asset = await self._downloads.download(wanted)
        except TimeoutError:
            raise TimedOut(f"the download has not ended within the request's {seconds:g} seconds") from None
        return wanted.uris[index], asset


class PushService:
    DESCRIPTOR = asset_pb.DESCRIPTOR.services_by_name["Push"]

    def __init__(self, names: Names) -> None:
        self._names = names

    async def PushBlob(self, request: asset_pb.PushBlobRequest, call: Call) -> asset_pb.PushBlobResponse:
        wanted = _wanted(request, call)
        digest, checksums = Digest.from_proto(request.blob_digest, wanted.function), wanted.qualifiers.checksums
        comparable = [one.hex for one in checksums if one.algorithm == FUNCTION_NAMES[wanted.function]]
        if checksums and len(comparable) == len(checksums) and digest.hash not in comparable:
            raise BadRequest(f"the blob {digest} does not have the checksum {checksums[0]}")
        await self._push(_BLOB, wanted, request, Asset(digest=request.blob_digest, blobs=[request.blob_digest]))
        return asset_pb.PushBlobResponse()

    async def PushDirectory(self, request: asset_pb.PushDirectoryRequest, call: Call) -> asset_pb.PushDirectoryResponse:
        root = request.root_directory_digest
        await self._push(_DIRECTORY, _wanted(request, call), request, Asset(digest=root, directories=[root]))
        return asset_pb.PushDirectoryResponse()

    async def _push(self, kind: str, wanted: Wanted, request: Pushing, asset: Asset) -> None:
        if (number := len(request.references_blobs) + len(request.references_directories)) > REFERENCES_MAX:
            raise BadRequest(f"the push has {number:,} references; the limit is {REFERENCES_MAX:,}")
        asset.blobs.extend(request.references_blobs)
        asset.directories.extend(request.references_directories)
        asset.DiscardUnknownFields()
        digests_from_protos([*asset.blobs, *asset.directories], wanted.function)
        asset.made_at = time.time()
        if request.expire_at.ByteSize():
            asset.expires_at = min(max(_seconds(request.expire_at), 1), 2**35)
        # This refuses what is no Directory, and counts as a use. What is missing may still be uploaded.
        await self._names.is_partly_gone(asset, wanted.function)
        await self._names.store(_pushed_keys(kind, wanted, wanted.uris), asset)
