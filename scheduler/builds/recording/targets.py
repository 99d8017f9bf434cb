"""Records what happens to targets, their outputs, and the actions that fail."""

from collections.abc import Iterator, Sequence

from ....protos import build_event_stream_pb2 as bep
from ....protos.build_records_pb2 import TargetRecord
from ....protos.builds_pb2 import BuildFailure, Target
from ...database.builds.rows import Item, Kind
from ..files import build_file
from ..redaction import without_evident_secrets
from ..tool_text import LABEL_CHARS_MAX, mended, plain_label
from .draft import Draft, recount

VARIANTS_MAX = 64
SETS_PER_TARGET_MAX = 256
FILES_PER_ITEM = 500
_NAME_CHARS_MAX = 200

_SKIPPING = (bep.Aborted.SKIPPED, bep.Aborted.NO_ANALYZE, bep.Aborted.NO_BUILD)
_FAILING = (bep.Aborted.LOADING_FAILURE, bep.Aborted.ANALYSIS_FAILURE)
_REASONS = {number: name.lower().replace("_", " ") for name, number in bep.Aborted.AbortReason.items()}


def _update(draft: Draft, label: str, news: Target, file_sets: Sequence[str] = ()) -> None:
    """A target is announced without its configuration, so its first result fills that in."""
    name = plain_label(label).encode()
    record = TargetRecord.FromString(draft.get(Kind.TARGET, name))
    alike = [variant for variant in record.variants if variant.target.aspect == news.aspect]
    same = (one for one in alike if not news.configuration or one.target.configuration in (news.configuration, ""))
    if (variant := next(same, None)) is None:
        if len(record.variants) >= VARIANTS_MAX:
            draft.note(f"Only {VARIANTS_MAX} configurations and aspects of each target are kept.")
            return
        variant = record.variants.add(target=Target(kind=alike[0].target.kind if alike else ""))
    before = variant.target.status
    if before and news.status == Target.UNFINISHED:
        news.status = before
    variant.target.MergeFrom(news)
    if file_sets:
        variant.file_sets[:] = file_sets
    worst = min(one.target.status for one in record.variants)
    if draft.put(Item(Kind.TARGET, name, record.SerializeToString(), worst)):
        recount(draft.build.targets, Target.Status.Name(before), Target.Status.Name(news.status))


def _news(named: bep.BuildEventId.TargetCompletedId) -> Target:
    return Target(configuration=named.configuration.id[:_NAME_CHARS_MAX], aspect=mended(named.aspect, _NAME_CHARS_MAX))


def on_configured(draft: Draft, event: bep.BuildEvent) -> None:
    named, kind = event.id.target_configured, mended(event.configured.target_kind, _NAME_CHARS_MAX)
    aspect = mended(named.aspect, _NAME_CHARS_MAX)
    _update(draft, named.label, Target(status=Target.UNFINISHED, kind=kind.removesuffix(" rule"), aspect=aspect))


def on_completed(draft: Draft, event: bep.BuildEvent) -> Iterator[None]:
    named, completed = event.id.target_completed, event.completed
    news, file_sets = _news(named), []
    for index, group in enumerate(completed.output_group[:SETS_PER_TARGET_MAX]):
        file_sets += [one.id[:_NAME_CHARS_MAX] for one in group.file_sets[:SETS_PER_TARGET_MAX]]
        if group.inline_files:
            file_sets.append(f"{index} {news.configuration} {news.aspect[-50:]} {plain_label(named.label)[-200:]}")
            yield from _store_set(draft, file_sets[-1], bep.NamedSetOfFiles(files=group.inline_files))
    news.status, news.has_outputs = Target.BUILT if completed.success else Target.FAILED, bool(file_sets)
    news.message = draft.text(completed.failure_detail.message)
    _update(draft, named.label, news, file_sets[:SETS_PER_TARGET_MAX])
    # What depends on a failed action fails with that action's message.
    if news.message and all(failure.message != news.message for failure in draft.details.failures):
        draft.add_failure(BuildFailure(kind=BuildFailure.TARGET, label=plain_label(named.label), message=news.message))


def on_aborted(draft: Draft, event: bep.BuildEvent) -> None:
    named, reason, which = event.id, event.aborted.reason, event.id.WhichOneof("id")
    message = draft.text(event.aborted.description) or _REASONS.get(reason, "aborted")
    status = Target.SKIPPED if reason in _SKIPPING else Target.FAILED if reason in _FAILING else Target.UNFINISHED
    news = Target()
    if which == "target_completed":
        label, news = named.target_completed.label, _news(named.target_completed)
    elif which == "target_configured":
        label, news.aspect = named.target_configured.label, mended(named.target_configured.aspect, _NAME_CHARS_MAX)
    elif which in ("pattern", "pattern_skipped"):
        label = mended(" ".join(getattr(named, which).pattern[:20]), LABEL_CHARS_MAX)
    elif which in ("unconfigured_label", "configured_label"):
        label = getattr(named, which).label
    else:
        return
    if which.startswith("target_"):
        news.status, news.message = status, message
        _update(draft, label, news)
    if status == Target.FAILED and all(failure.label != plain_label(label) for failure in draft.details.failures):
        draft.add_failure(BuildFailure(kind=BuildFailure.TARGET, label=plain_label(label), message=message))


def on_action(draft: Draft, event: bep.BuildEvent) -> None:
    action, named = event.action, event.id.action_completed
    if action.success:
        return
    failure = BuildFailure(
        kind=BuildFailure.ACTION,
        label=plain_label(named.label or named.primary_output),
        mnemonic=mended(action.type, _NAME_CHARS_MAX),
        message=draft.text(action.failure_detail.message),
    )
    for stream in ("stdout", "stderr"):
        if action.HasField(stream):
            failure.files.append(file := build_file(getattr(action, stream), stream))
            failure.files[-1].text = draft.text(file.text)
    draft.add_failure(failure)


def on_file_set(draft: Draft, event: bep.BuildEvent) -> Iterator[None]:
    return _store_set(draft, event.id.named_set.id[:_NAME_CHARS_MAX], event.named_set_of_files)


def _store_set(draft: Draft, name: str, files: bep.NamedSetOfFiles) -> Iterator[None]:
    """A large set becomes a chain of smaller ones. This yields after each."""
    files.DiscardUnknownFields()
    size = max(len(files.files), len(files.file_sets))
    for start in range(0, size, FILES_PER_ITEM):
        part, end = files, start + FILES_PER_ITEM
        if size > FILES_PER_ITEM:
            part = bep.NamedSetOfFiles(files=files.files[start:end], file_sets=files.file_sets[start:end])
            if end < size:
                part.file_sets.add(id=f"{name} from {end}")
        for file in part.files:
            if not file.uri:
                file.ClearField("contents")
            elif "@" in file.uri:
                file.uri = without_evident_secrets(file.uri)
        if not draft.put(
            Item(Kind.FILE_SET, (f"{name} from {start}" if start else name).encode(), part.SerializeToString())
        ):
            return
        yield
