"""Records what concerns a build as a whole: its command, its origin and its ending."""

import time
from collections.abc import Iterable, Iterator, Sequence

from ....common.limits import KIB, NAME_CHARS_MAX
from ....protos import build_event_stream_pb2 as bep
from ....protos.builds_pb2 import Build, BuildFailure
from ..files import INLINE_BYTES_MAX, build_file
from ..tool_text import LABEL_CHARS_MAX, mended
from . import provenance
from .draft import Draft
from .times import moment

PATTERNS_MAX = 20
OPTIONS_MAX, OPTIONS_CHARS_MAX = 2000, 128 * KIB
OPTIONS_READ_MAX = 20_000
METADATA_MAX, METADATA_CHARS_MAX = 200, 1000
LOGS_MAX = RUNNERS_MAX = 32

_INTERRUPTED = 8
# These carry the client's whole environment, and every line of its rc files.
_HIDDEN_OPTIONS = ("--client_env", "--default_override", "--rc_source")
_HITS = ("remote cache hit", "disk cache hit")
_NOT_RUNNERS = ("total", "internal", "action cache hit", *_HITS)


def on_started(draft: Draft, event: bep.BuildEvent) -> None:
    build, started = draft.build, event.started
    build.started_at = min(moment(started.start_time) or build.started_at, build.started_at)
    build.command, build.tool_version = started.command[:50], started.build_tool_version[:50]
    build.host, build.user = mended(started.host, NAME_CHARS_MAX), build.user or mended(started.user, NAME_CHARS_MAX)
    draft.details.workspace, draft.has_new_details = mended(started.workspace_directory, 1000), True


def on_expanded(draft: Draft, event: bep.BuildEvent) -> None:
    if (patterns := event.id.pattern.pattern) and not draft.build.patterns:
        draft.build.patterns.extend(draft.text(one, LABEL_CHARS_MAX // 3) for one in patterns[:PATTERNS_MAX])
        if len(patterns) > PATTERNS_MAX:
            draft.build.patterns.append(f"and {len(patterns) - PATTERNS_MAX:,} more")


def _learn(draft: Draft, flag: str, value: str) -> None:
    """A secret is either the flag's value, or the second half of it."""
    draft.secrets.learn(flag, value)
    name, _, value = value.partition("=")
    draft.secrets.learn(name, value)


def on_command_line(draft: Draft, event: bep.BuildEvent) -> Iterator[None]:
    sections = event.structured_command_line.sections[:20]
    options = [option for section in sections for option in section.option_list.option[:OPTIONS_READ_MAX]]
    for option in options:
        _learn(draft, option.option_name, option.option_value)
        name, _, value = option.option_value.partition("=")
        if option.option_name == "client_env" and name in provenance.VARIABLES:
            draft.record.environment[name] = draft.text(value, METADATA_CHARS_MAX)
        yield
    _fill_in(draft)


def on_options(draft: Draft, event: bep.BuildEvent) -> Iterator[None]:
    parsed, details = event.options_parsed, draft.details
    for option in parsed.cmd_line[:OPTIONS_MAX]:
        _learn(draft, *option.split("=", 1)) if "=" in option else None
        yield
    for sent, kept in ((parsed.explicit_cmd_line, details.typed_options), (parsed.cmd_line, details.options)):
        del kept[:]
        for option in _redacted(draft, sent):
            kept.append(option)
            yield
    draft.has_new_details = True


def _redacted(draft: Draft, options: Sequence[str]) -> Iterator[str]:
    room = OPTIONS_CHARS_MAX
    for index, option in enumerate(options):
        if index == OPTIONS_MAX or room < 0:
            draft.note("Some options are left out, because there were too many.")
            return
        if not option.startswith(_HIDDEN_OPTIONS):
            yield (option := mended(draft.secrets.redact_option(mended(option, 8 * KIB)), 4 * KIB))
            room -= len(option)


def on_workspace_status(draft: Draft, event: bep.BuildEvent) -> None:
    """What the user has said with --build_metadata wins, whichever comes first."""
    items = event.workspace_status.item[:METADATA_MAX]
    _add_metadata(draft, [(item.key, item.value) for item in items if item.key not in draft.details.metadata])


def on_metadata(draft: Draft, event: bep.BuildEvent) -> None:
    _add_metadata(draft, event.build_metadata.metadata.items())


def _add_metadata(draft: Draft, pairs: Iterable[tuple[str, str]]) -> None:
    metadata = draft.details.metadata
    for key, value in pairs:
        key = mended(key, NAME_CHARS_MAX)
        if len(metadata) >= METADATA_MAX and key not in metadata:
            draft.note(f"Only {METADATA_MAX} keys of metadata are kept.")
            break
        draft.secrets.learn(key, value)
        metadata[key] = draft.secrets.redact_value(key, draft.text(value, METADATA_CHARS_MAX))
    draft.has_new_details = True
    _fill_in(draft)


def _fill_in(draft: Draft) -> None:
    provenance.fill_in(
        draft.build, draft.details.metadata, draft.record.environment, keeps_user=bool(draft.record.writer)
    )


def on_finished(draft: Draft, event: bep.BuildEvent) -> None:
    build, finished = draft.build, event.finished
    build.exit_code, build.exit_name = finished.exit_code.code, finished.exit_code.name[:100]
    build.status = {0: Build.SUCCEEDED, _INTERRUPTED: Build.INTERRUPTED}.get(build.exit_code, Build.FAILED)
    build.ended_at = max(min(moment(finished.finish_time) or time.time(), time.time()), build.started_at)
    if build.status == Build.FAILED and not draft.details.failures:
        message = draft.text(finished.failure_detail.message) or f"The build ended with {build.exit_name}."
        draft.add_failure(BuildFailure(kind=BuildFailure.BUILD, message=message))


def on_metrics(draft: Draft, event: bep.BuildEvent) -> None:
    counts = event.build_metrics.action_summary.runner_count[:RUNNERS_MAX]
    runners = {one.name[:100]: min(max(one.count, 0), 10**8) for one in counts if one.name != "total"}
    draft.build.cache_hits = sum(number for name, number in runners.items() if name in _HITS)
    draft.build.cache_misses = sum(number for name, number in runners.items() if name not in _NOT_RUNNERS)
    draft.details.runners.clear()
    draft.details.runners.update(runners)
    draft.has_new_details = True


def on_logs(draft: Draft, event: bep.BuildEvent) -> None:
    del draft.details.logs[:]
    for sent in event.build_tool_logs.log[:LOGS_MAX]:
        file = build_file(sent)
        file.text = draft.text(file.text, INLINE_BYTES_MAX // 2)
        draft.details.logs.append(file)
    draft.has_new_details = True


def on_end_of_stream(draft: Draft) -> None:
    """After a flag that Bazel cannot parse, there is no `finished`."""
    build, draft.record.has_ended = draft.build, True
    if build.status == Build.RUNNING:
        build.status, build.ended_at = Build.FAILED, time.time()
        if not draft.details.failures:
            draft.add_failure(BuildFailure(kind=BuildFailure.BUILD, message="The tool stopped without a result."))
