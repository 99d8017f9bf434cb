"""Brings what a command produced to the server, however long that takes, so that the command never has to run again.

The outputs are kept until the server has accepted the report, because it may ask for them a second time.
"""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from google.rpc import status_pb2

from ...client.blobs import Blobs, Source
from ...common.errors import Code, Exhausted, MessageTooLarge, NotReady
from ...common.limits import KIB, MESSAGE_BYTES_MAX, MIB
from ...common.units import format_size
from ...protos import dialect
from ...protos import remote_execution_pb2 as re_pb
from ...storage.digests import Digest
from ..inputs.blob_cache import BlobCache
from ..session.held_lease import HeldLease, Stopped, status
from ..session.waiting import server_trouble, wait_out
from ..system.shortages import shortage_behind
from ..system.tree_paths import TreeView
from ..system.work_folder import WorkDir
from .collector import OutputCollector, Printed
from .declared import Output

T = TypeVar("T")

RESULT_BYTES_MAX = MESSAGE_BYTES_MAX // 2
# A stopped lease may spend this long on reading and uploading what its command wrote.
STOPPED_SECONDS_MAX = 30.0
# If the result cannot be delivered whole, stdout and stderr are each cut to the first of these sizes that can.
CUT_SIZES = (MIB, 16 * KIB, 0)
RESEND_PAUSE_SECONDS = 0.5
# A server of the first release gives a blob that can never fit the status of a full disk, with these words.
_NEVER_FITS = "larger than the whole store"


class Produced(NamedTuple):
    """Where to find what a command has produced."""

    stdout: Printed
    stderr: Printed
    view: TreeView
    outputs: list[Output]


class Delivery:
    """Fills in and uploads one result. It is the lease's `KeptResult` until the server has accepted that."""

    def __init__(
        self, lease: HeldLease, blobs: Blobs, result: re_pb.ActionResult, work_dir: WorkDir, cache: BlobCache | None
    ) -> None:
        """The output files end up in `cache`. Give none if a living process may still have them open."""
        self._lease, self._result, self._work_dir, self._cache = lease, result, work_dir, cache
        header = (dialect.RESULT_HEADER, f"{lease.session_name} {lease.id}".encode())
        self._blobs = Blobs(blobs.connection, blobs.instance_name, blobs.function, headers=(header,))
        self._was_stopped = lease.stop_status is not None
        self._give_up_at: float | None = None
        self.has_files = False

    def deliver(
        self, outcome: status_pb2.Status, produced: Produced, command: re_pb.Command, bytes_max: int
    ) -> status_pb2.Status:
        """Returns the lease's status, which is `outcome` unless the outputs cannot be delivered."""
        self._collector = OutputCollector(command, self._blobs.function, bytes_max, self._check)
        try:
            self._patiently(lambda: self._collect(produced))
            # The server accepts blobs inside a report only if the lease succeeded.
            if outcome.code or not self._lease.carry_in_report(self._collector.sources):
                self._upload(self._collector.sources, self._check)
        except (NotReady, Stopped) as error:
            # What the command printed may explain it, so that is still delivered.
            is_cut = self._deliver_only_logs(produced, may_be_whole=isinstance(error, NotReady))
            if isinstance(error, Stopped):
                return outcome if outcome.code else self._lease.stop_status or outcome
            cause = f"{error}; its log is cut" if is_cut else str(error)
            if outcome.code:
                return status(outcome.code, f"{outcome.message}, and {cause}")
            return status(Code.FAILED_PRECONDITION, cause)
        self._outcome = outcome
        self.has_files = self._collector.set_aside(self._work_dir.new_path, self._cache)
        self._lease.kept = self
        return outcome

    def send_again(self) -> None:
        """Uploads whatever the server has lost, and gives the lease its report again."""
        lease = self._lease
        try:
            lease.stopping.wait(RESEND_PAUSE_SECONDS)
            self._upload(self._collector.sources, self._check)
        except Exception as error:
            code = error.code if isinstance(error, NotReady) else Code.INTERNAL
            lease.finish(lease.stop_status or status(code, f"the outputs cannot be sent again: {error}"), None)
        else:
            lease.finish(self._outcome, self._result)

    def release(self) -> None:
        self._collector.release(self._cache)

    def _collect(self, produced: Produced) -> None:
        self._clear_outputs()
        self._add_logs(produced, None)
        self._collector.add_outputs(produced.view, produced.outputs, self._result)
        if self._result.ByteSize() > RESULT_BYTES_MAX:
            raise NotReady(f"the list of outputs is over {RESULT_BYTES_MAX // MIB} MiB: ask for their folder")

    def _clear_outputs(self) -> None:
        if self._collector.clear():
            for field, _ in self._result.ListFields():
                if field.name.startswith("output_"):
                    self._result.ClearField(field.name)  # type: ignore[arg-type]

    def _add_logs(self, produced: Produced, bytes_max: int | None) -> None:
        self._result.stdout_digest.CopyFrom(self._collector.add_stream(produced.stdout, bytes_max))
        self._result.stderr_digest.CopyFrom(self._collector.add_stream(produced.stderr, bytes_max))

    def _deliver_only_logs(self, produced: Produced, *, may_be_whole: bool) -> bool:
        """Returns whether they had to be cut. A stop does not interrupt cut logs, since they take a single call."""
        if may_be_whole:
            with contextlib.suppress(NotReady, Stopped):
                self._upload_logs(produced, None, self._check)
                return False
        for size in CUT_SIZES:
            with contextlib.suppress(NotReady):
                self._upload_logs(produced, size, None)
                break
        return True

    def _upload_logs(self, produced: Produced, bytes_max: int | None, check: Callable[[], None] | None) -> None:
        self._clear_outputs()
        self._patiently(lambda: self._add_logs(produced, bytes_max))
        self._upload(self._collector.sources, check)

    def _upload(self, sources: Mapping[Digest, Source], check: Callable[[], None] | None) -> None:
        """Waits for as long as the server is away or has no room. Raises `NotReady` if it will never have any."""
        size, store_bytes = sum(digest.size for digest in sources), self._lease.store_bytes
        if store_bytes and size > store_bytes:
            raise NotReady(
                f"what the command produced ({format_size(size)}) is {_NEVER_FITS}, {format_size(store_bytes)}: "
                "raise the server's --max-storage"
            )

        def upload() -> None:
            try:
                self._blobs.upload(sources, check)
            except Exhausted as error:
                if isinstance(error, MessageTooLarge) or _NEVER_FITS in str(error):
                    raise NotReady(f"an output cannot be stored: {error}") from None
                raise

        self._patiently(upload)

    def _patiently(self, attempt: Callable[[], T]) -> T:
        return wait_out(self._lease, attempt, "its command has ended, and the bot keeps the result", _trouble_of)

    def _check(self) -> None:
        """Raises `Stopped` at once if the lease was withdrawn after its command had ended, and later after any stop."""
        if self._lease.stop_status is None:
            return
        self._give_up_at = self._give_up_at or time.monotonic() + STOPPED_SECONDS_MAX
        if (self._lease.is_withdrawn and not self._was_stopped) or time.monotonic() > self._give_up_at:
            raise Stopped


def _trouble_of(error: Exception) -> str:
    return f"the bot's {shortage}" if (shortage := shortage_behind(error)) else server_trouble(error)
