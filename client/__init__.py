"""The Python API: `from matchyard.client import Client, Command`. `docs/python.md` is its manual.

Names are imported on first use, so that the bot and `--help` do not pay for what they never touch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..common.errors import MatchyardError
    from ..storage.digests import Digest, Function
    from .build_values import (
        Build,
        BuildFailure,
        BuildFile,
        BuildTarget,
        BuildTest,
        BuildTestAttempt,
        FlakyRun,
        FlakyTest,
    )
    from .builds import Builds
    from .cache import Cache, CacheEntry, Purge
    from .causes import BuildCauses, Cause, CauseGroup, CauseStep, Difference, JobDiff
    from .client import Client
    from .command import Command
    from .connection import Remote
    from .dependencies import Dependencies, InputFrom, Step
    from .durations import Duration
    from .execute import OnOutput, OnProgress
    from .fleet import Fleet
    from .jobs import JobFilter, Jobs
    from .needs import Needs, NeedValue, Pairs
    from .pipelines import Pipeline
    from .submission import JobOptions
    from .sweeps import EachEnv, OnWarning
    from .usage_reports import UsageReport, UsageRow
    from .values import (
        Attempt,
        Availability,
        Bot,
        BotEvent,
        Device,
        Explanation,
        History,
        Job,
        JobPage,
        JobState,
        LogChunk,
        OnDemandEntry,
        Operation,
        Output,
        Properties,
        Reason,
        Resource,
        Result,
        Rollout,
        Stream,
        Verdict,
    )

    __version__: str

__all__ = [
    "Attempt",
    "Availability",
    "Bot",
    "BotEvent",
    "Build",
    "BuildCauses",
    "BuildFailure",
    "BuildFile",
    "BuildTarget",
    "BuildTest",
    "BuildTestAttempt",
    "Builds",
    "Cache",
    "CacheEntry",
    "Cause",
    "CauseGroup",
    "CauseStep",
    "Client",
    "Command",
    "Dependencies",
    "Device",
    "Difference",
    "Digest",
    "Duration",
    "EachEnv",
    "Explanation",
    "FlakyRun",
    "FlakyTest",
    "Fleet",
    "Function",
    "History",
    "InputFrom",
    "Job",
    "JobDiff",
    "JobFilter",
    "JobOptions",
    "JobPage",
    "JobState",
    "Jobs",
    "LogChunk",
    "MatchyardError",
    "NeedValue",
    "Needs",
    "OnDemandEntry",
    "OnOutput",
    "OnProgress",
    "OnWarning",
    "Operation",
    "Output",
    "Pairs",
    "Pipeline",
    "Properties",
    "Purge",
    "Reason",
    "Remote",
    "Resource",
    "Result",
    "Rollout",
    "Step",
    "Stream",
    "UsageReport",
    "UsageRow",
    "Verdict",
]

_MODULES = {
    "Build": ".build_values",
    "BuildCauses": ".causes",
    "BuildFailure": ".build_values",
    "BuildFile": ".build_values",
    "BuildTarget": ".build_values",
    "BuildTest": ".build_values",
    "BuildTestAttempt": ".build_values",
    "Builds": ".builds",
    "Cache": ".cache",
    "CacheEntry": ".cache",
    "Cause": ".causes",
    "CauseGroup": ".causes",
    "CauseStep": ".causes",
    "Client": ".client",
    "Command": ".command",
    "Dependencies": ".dependencies",
    "Difference": ".causes",
    "Digest": "..storage.digests",
    "Duration": ".durations",
    "EachEnv": ".sweeps",
    "FlakyRun": ".build_values",
    "FlakyTest": ".build_values",
    "Fleet": ".fleet",
    "Function": "..storage.digests",
    "InputFrom": ".dependencies",
    "JobDiff": ".causes",
    "JobFilter": ".jobs",
    "JobOptions": ".submission",
    "Jobs": ".jobs",
    "MatchyardError": "..common.errors",
    "NeedValue": ".needs",
    "Needs": ".needs",
    "OnOutput": ".execute",
    "OnProgress": ".execute",
    "OnWarning": ".sweeps",
    "Pairs": ".needs",
    "Pipeline": ".pipelines",
    "Purge": ".cache",
    "Remote": ".connection",
    "Step": ".dependencies",
    "UsageReport": ".usage_reports",
    "UsageRow": ".usage_reports",
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("matchyard")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES.get(name, ".values"), __name__), name)
