"""Follows one Execute call from start to end. It uses only standard REAPI, so it works with any server."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from google.rpc import status_pb2

from ..common.errors import Code, MatchyardError, NotFound, NotReady, Unavailable, error_for
from ..common.text import clip
from ..protos import dialect, error_details_pb2
from ..protos import operations_pb2 as operations_pb
from ..protos import remote_execution_pb2 as re_pb
from ..storage.digests import SHA256, Digest
from .command import Upload
from .connection import Connection, Headers
from .needs import Needs
from .request_ids import naming_unknown_outcome, request_id_or_new
from .streams import Replies
from .threads import shielded
from .values import Operation

# An action is sent again at most this often, after its blobs were evicted or its operation was forgotten.
RESENDS_MAX = 3
CANCEL_TIMEOUT_SECONDS = 5.0
DUMMIES_AT_ONCE = 16
# The title names an action in listings. It travels in a header, where room is scarce.
TITLE_CHARS_MAX = 200

_EXECUTION = re_pb.DESCRIPTOR.services_by_name["Execution"]
_OPERATIONS = operations_pb.DESCRIPTOR.services_by_name["Operations"]


class Execution:
    """`name` is set once the server has accepted the action, and `response` once it has ended."""

    def __init__(
        self,
        connection: Connection,
        upload: Upload,
        action: Digest,
        title: str,
        *,
        priority: int = 0,
        detached: bool = False,
        request_id: str = "",
    ) -> None:
        self.name = ""
        self.response: re_pb.ExecuteResponse | None = None
        self.is_cancelled = False  # The server has confirmed it.
        self._connection, self._upload = connection, upload
        self._request = re_pb.ExecuteRequest(instance_name=connection.instance_name, action_digest=action.to_proto())
        self._request.execution_policy.priority = priority
        if action.function != SHA256:
            self._request.digest_function = action.function
        metadata = re_pb.RequestMetadata(target_id=clip(title, TITLE_CHARS_MAX))
        headers: Headers = ((dialect.REQUEST_METADATA_HEADER, metadata.SerializeToString()),)
        if detached:
            headers += ((dialect.DETACHED_HEADER, "true"),)
        self._replies = Replies(connection, _EXECUTION, self._next_call)
        self._headers = headers
        self._request_id, self._resends = request_id_or_new(request_id), 0
        self._is_first_try = not request_id
        self._is_abandoned = False

    def _next_call(self) -> tuple[str, Any]:
        """Every try of one request has the same id, so that a lost reply does not run the action twice."""
        if self.name:
            return "WaitExecution", re_pb.WaitExecutionRequest(name=self.name)
        self._replies.headers = (*self._headers, (dialect.REQUEST_ID_HEADER, f"{self._request_id}/{self._resends}"))
        if self._is_first_try:
            self._replies.headers += ((dialect.FIRST_TRY_HEADER, "true"),)
            self._is_first_try = False
        return "Execute", self._request

    def updates(self) -> Iterator[None]:
        """Yields after each update from the server, until there is a response."""
        while self.response is None and not self._is_abandoned:
            try:
                with naming_unknown_outcome(self._connection, self._request_id):
                    yield from self._follow(may_resend=self._resends < RESENDS_MAX)
            except (NotFound, NotReady) as error:
                # Some servers refuse missing inputs with the call itself.
                can_resend = bool(self.name) if isinstance(error, NotFound) else self._upload.is_incomplete()
                if not can_resend or self._resends >= RESENDS_MAX:
                    raise
                self.name = ""
            if not self.name and not self._is_abandoned:
                self._resends += 1
                self._upload.send()

    def _follow(self, *, may_resend: bool) -> Iterator[None]:
        has_update = False
        for operation in self._replies:
            has_update, self.name = True, operation.name or self.name
            if not self.name:
                raise MatchyardError("the server sent an operation without a name")
            if operation.done:
                response = _response(operation)
                if may_resend and _lacks_blobs(response.status):
                    self.name = ""
                    return
                self.response = response
            yield
            if operation.done:
                return
        if not has_update and not self._is_abandoned:
            raise Unavailable("the server ended the call without a word about the action")

    def leave(self) -> None:
        """Stops following the action, or never sends it. Any thread may call this."""
        self._is_abandoned = True
        self._replies.cancel()

    def abandon(self) -> None:
        """Leaves the action, and asks once that it be cancelled."""
        self.leave()
        if self.name and self.response is None:
            # If this fails, the server cancels the action later, because nobody is watching it.
            with contextlib.suppress(MatchyardError):
                request = operations_pb.CancelOperationRequest(name=self.name)
                self._connection.call_once(_OPERATIONS, "CancelOperation", request, CANCEL_TIMEOUT_SECONDS)
                self.is_cancelled = True


def _response(operation: operations_pb.Operation) -> re_pb.ExecuteResponse:
    response = re_pb.ExecuteResponse()
    if operation.HasField("error"):
        response.status.CopyFrom(operation.error)
    elif not operation.response.Unpack(response) or not (response.status.code or response.HasField("result")):
        raise MatchyardError("the server ended the action without a result")
    return response


def _lacks_blobs(status: status_pb2.Status) -> bool:
    failure = error_details_pb2.PreconditionFailure()
    return status.code == Code.FAILED_PRECONDITION and any(
        detail.Unpack(failure) and any(violation.type == "MISSING" for violation in failure.violations)
        for detail in status.details
    )


def error_of(status: status_pb2.Status) -> MatchyardError:
    code = Code(status.code) if 0 < status.code <= max(Code) else Code.UNKNOWN
    return error_for(code, status.message or f"the action ended with {code.name}")


def request_dummies(connection: Connection, number: int, needs: Needs, *, wait: bool) -> list[Operation]:
    upload = Upload(connection)
    action = upload.add_dummy(needs)
    upload.send()
    executions = [Execution(connection, upload, action, "dummy", detached=True) for _ in range(number)]

    def start(execution: Execution) -> None:
        next(execution.updates(), None)

    def finish(execution: Execution) -> None:
        for _ in execution.updates():
            pass

    def run() -> None:
        pool = ThreadPoolExecutor(DUMMIES_AT_ONCE)
        try:
            # All are queued before any is waited for, or a full pool would hold the rest back.
            for step in (start, finish) if wait else (start,):
                list(pool.map(step, executions))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    try:
        shielded(run)
    finally:
        for execution in executions:
            execution.leave()
    return [_operation(execution) for execution in executions]


def _operation(execution: Execution) -> Operation:
    if (response := execution.response) is None:
        return Operation(execution.name, done=False, bot="", error="")
    error = f"exit code {response.result.exit_code}" if response.result.exit_code else ""
    if response.status.code:
        error = str(error_of(response.status))
    return Operation(execution.name, done=True, bot=response.result.execution_metadata.worker, error=error)
