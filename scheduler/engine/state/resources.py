"""What a server has whether or not it is the one that schedules."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ....common.budget import Budget, HasRoom
from ....common.needs.vocabulary import Vocabulary
from ....common.units import SIZE_MAX
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, Function
from ....storage.server import ActionCache, OpenAction, Pin, PurposeOf, Storage, TreeBuilder
from ...core.model import Policy
from ...core.scaling.entries import Failure, OnDemand
from .counters import Counters
from .live_logs import LiveLogs
from .result_writers import ResultWriters


@dataclass(frozen=True, kw_only=True)
class Resources:
    vocabulary: Vocabulary
    presets: Mapping[str, Sequence[tuple[str, str]]]
    preset_instances: Mapping[str, Sequence[str]] = field(default_factory=dict)  # For those that not all may see.
    on_demand: Mapping[str, OnDemand]
    command_runner: "CommandRunner | None" = None  # Needed once an entry has had commands.
    policy: Policy
    retention_seconds: float
    cache_bytes_max: int = SIZE_MAX
    history_bytes_max: int | None = None
    commit_gather_seconds: float = 0
    storage: Storage
    cache: ActionCache
    live_logs: LiveLogs
    counters: Counters
    result_writers: ResultWriters = field(default_factory=ResultWriters)
    budget: Budget = field(default_factory=Budget)
    # The dashboard's address as users reach it, without a final slash. It is empty if there is no dashboard.
    web_url: str = ""
    # All versions share this list, which holds the newest once there has been a reload.
    _reloaded: list["Resources"] = field(default_factory=list, repr=False, compare=False)

    def reconfigure(self, **fields: Any) -> None:
        """Makes a newer version. An engine notices within a tick, and starts again from its journal with that."""
        self._reloaded[:] = [replace(self.newest(), **fields)]

    def newest(self) -> "Resources":
        return self._reloaded[0] if self._reloaded else self


class CommandRunner(Protocol):
    """Runs the commands of on-demand entries. Each method returns how its command failed, if it did."""

    async def start(self, bot_id: str, arguments: Sequence[str]) -> Failure | None: ...
    async def stop(self, bot_id: str, arguments: Sequence[str]) -> Failure | None: ...


class StorageCalls(Protocol):
    """All that the engine asks of the storage, besides looking up cached results."""

    max_bytes: int
    trees: TreeBuilder

    async def open_action(self, digest: Digest) -> OpenAction: ...
    async def pin_inputs(self, opened: OpenAction) -> Pin: ...
    async def pin_tree(self, root: Digest) -> Pin: ...
    async def write(self, data: bytes, function: Function) -> Digest: ...
    def release(self, pin: Pin) -> None: ...
    def has_outputs_at_hand(self, result: re_pb.ActionResult, function: Function) -> bool: ...
    async def missing_outputs(self, result: re_pb.ActionResult, function: Function) -> list[Digest]: ...
    def start_evicting(self) -> None: ...
    def stop_evicting(self) -> None: ...

    # These move the bytes that travel inside leases, results and logs.
    def take_for_lease(self, command: Digest, root: Digest) -> list[bytes]: ...
    async def write_verified(self, blobs: Mapping[Digest, bytes], purpose_of: PurposeOf) -> None: ...
    def stream(
        self, digest: Digest, offset: int = 0, limit: int = 0, has_room: HasRoom = ...
    ) -> AsyncGenerator[bytes]: ...
    async def inline(
        self,
        result: re_pb.ActionResult,
        function: Function,
        *,
        stdout: bool,
        stderr: bool,
        files: Sequence[str],
        reserve: Callable[[int], Awaitable[None]],
    ) -> None: ...
