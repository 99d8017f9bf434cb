"""Says which roles may call each RPC. Nobody may call an RPC that is not listed here.

The services themselves restrict a caller to its instances, and to its own jobs and leases.
"""

from ...common.errors import Denied
from ...common.text import clip
from ..identity import Identity, Role

HEALTH = "grpc.health.v1.Health"  # This is the only service that needs no identity.
BUILD_EVENTS = "google.devtools.build.v1.PublishBuildEvent"

_OPERATORS = frozenset([Role.OPERATOR])
_BOTS = _OPERATORS | {Role.BOT}
CACHE_WRITERS = _OPERATORS | {Role.CACHE_WRITER}
_CLIENTS = CACHE_WRITERS | {Role.CLIENT}
_READERS = _CLIENTS | {Role.VIEWER}
UPLOADERS = _CLIENTS | _BOTS
_ALL = frozenset(Role)

_REAPI = "build.bazel.remote.execution.v2"
RULES: dict[str, dict[str, frozenset[Role]]] = {
    HEALTH: {"Check": _ALL, "Watch": _ALL},
    "grpc.reflection.v1alpha.ServerReflection": {"ServerReflectionInfo": _ALL},
    f"{_REAPI}.Capabilities": {"GetCapabilities": _ALL},
    f"{_REAPI}.ContentAddressableStorage": {
        "FindMissingBlobs": _ALL,
        "BatchReadBlobs": _ALL,
        "GetTree": _ALL,
        "BatchUpdateBlobs": UPLOADERS,
    },
    "google.bytestream.ByteStream": {"Read": _ALL, "Write": UPLOADERS, "QueryWriteStatus": UPLOADERS},
    "matchyard.v1.Blobs": {"CheckBlobs": _ALL},
    f"{_REAPI}.ActionCache": {"GetActionResult": _READERS, "UpdateActionResult": CACHE_WRITERS},
    f"{_REAPI}.Execution": {"Execute": _CLIENTS, "WaitExecution": _READERS},
    "google.longrunning.Operations": {
        "GetOperation": _READERS,
        "WaitOperation": _READERS,
        "ListOperations": _READERS,
        "CancelOperation": _CLIENTS,
        "DeleteOperation": _CLIENTS,
    },
    "google.devtools.remoteworkers.v1test2.Bots": {
        "CreateBotSession": _BOTS,
        "UpdateBotSession": _BOTS,
        "PostBotEventTemp": _BOTS,
    },
    "matchyard.v1.Logs": {"AppendLog": _BOTS},
    "matchyard.v1.Jobs": {
        "GetFeatures": _READERS,
        "GetJobs": _READERS,
        "ListJobs": _READERS,
        "GetGroups": _READERS,
        "WatchJobs": _READERS,
        "ExplainJob": _READERS,
        "ReadLog": _READERS,
        "SubmitJobs": _CLIENTS,
        "RetryJobs": _CLIENTS,
        "CancelJobs": _CLIENTS,
        "UpdateJobs": _CLIENTS,
        "PruneJobs": _OPERATORS,
    },
    "build.bazel.remote.asset.v1.Fetch": {"FetchBlob": _READERS, "FetchDirectory": _READERS},
    "build.bazel.remote.asset.v1.Push": {"PushBlob": CACHE_WRITERS, "PushDirectory": CACHE_WRITERS},
    BUILD_EVENTS: {"PublishLifecycleEvent": _CLIENTS, "PublishBuildToolEventStream": _CLIENTS},
    "matchyard.v1.Builds": {
        "ListBuilds": _READERS,
        "GetBuild": _READERS,
        "ListTargets": _READERS,
        "ListOutputs": _READERS,
        "ListTests": _READERS,
        "GetConsole": _READERS,
        "ListFlakyTests": _READERS,
    },
    "matchyard.v1.Causes": {"DiffJob": _READERS, "ExplainBuild": _READERS},
    "matchyard.v1.Cache": {"GetEntry": _READERS, "RemoveEntry": _OPERATORS, "PurgeEntries": _OPERATORS},
    "matchyard.v1.Usage": {"GetUsageReport": _READERS},
    "matchyard.v1.Fleet": {
        "Explain": _READERS,
        "GetPresets": _READERS,
        "GetOverview": _READERS,
        "ListBots": _READERS,
        "GetHistory": _READERS,
        "SetHold": _OPERATORS,
        "Reserve": _OPERATORS,
        "ReserveDevice": _CLIENTS,
        "Forget": _OPERATORS,
    },
}


def check(identity: Identity, service: str, method: str) -> None:
    """Raises `Denied` unless the role allows the RPC. `service` is a full name, such as `matchyard.v1.Jobs`."""
    roles = RULES.get(service, {}).get(method, frozenset())
    if identity.role not in roles:
        able = " or ".join(role for role in Role if role in roles)
        cure = f"that takes the role {able}" if able else "no role may"
        raise Denied(f"{clip(identity.name)} has the role {identity.role}, and may not call {method}: {cure}")
