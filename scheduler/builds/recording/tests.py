"""Records the attempts of tests, and their verdicts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ....protos import build_event_stream_pb2 as bep
from ....protos.builds_pb2 import BuildFailure, Test, TestList
from ...database.builds.rows import Item, Kind
from ..files import build_file
from ..tool_text import plain_label
from .draft import Draft, recount
from .times import moment

ATTEMPTS_MAX = 100
FILES_PER_ATTEMPT_MAX = 1000
# Past this, an attempt keeps only its log, and a new configuration is left out.
RECORD_BYTES_MAX = 256 * 1024
LOG = "test.log"

_STATUSES = {
    bep.PASSED: Test.PASSED,
    bep.FLAKY: Test.FLAKY,
    bep.TIMEOUT: Test.TIMEOUT,
    bep.FAILED: Test.FAILED,
    bep.REMOTE_FAILURE: Test.REMOTE_FAILURE,
    bep.FAILED_TO_BUILD: Test.FAILED_TO_BUILD,
}
_VERDICTS = {Test.FAILED: "failed", Test.TIMEOUT: "timed out", Test.REMOTE_FAILURE: "could not be run remotely"}


@contextmanager
def _changing(draft: Draft, named: bep.BuildEventId.TestResultId | bep.BuildEventId.TestSummaryId) -> Iterator[Test]:
    name, configuration = plain_label(named.label).encode(), named.configuration.id[:200]
    record = TestList.FromString(draft.get(Kind.TEST, name))
    test = next((one for one in record.tests if one.configuration == configuration), None)
    before = Test.Status.Name(test.status) if test else ""
    test = test or record.tests.add(configuration=configuration, status=Test.UNFINISHED)
    yield test
    ran = [one.started_at for one in record.tests if one.attempts and not one.cached and one.status != Test.UNFINISHED]
    worst = min(one.status for one in record.tests)
    item = Item(Kind.TEST, name, record.SerializeToString(), worst, max(ran) if ran else None)
    if len(item.record) > 4 * RECORD_BYTES_MAX:
        draft.note("Some results of tests are left out, because one test had too many.")
    elif draft.put(item):
        recount(draft.build.tests, before, Test.Status.Name(test.status))


def on_result(draft: Draft, event: bep.BuildEvent) -> None:
    named, result = event.id.test_result, event.test_result
    attempt = Test.Attempt(
        run=max(named.run, 1),
        shard=max(named.shard, 1),
        attempt=max(named.attempt, 1),
        status=_STATUSES.get(result.status, Test.UNFINISHED),
        started_at=moment(result.test_attempt_start) or time.time(),
        seconds=max(result.test_attempt_duration.seconds + result.test_attempt_duration.nanos / 1e9, 0),
        cached=result.cached_locally or result.execution_info.cached_remotely,
        message=draft.text(result.status_details, 500),
    )
    with _changing(draft, named) as test:
        room = RECORD_BYTES_MAX - test.ByteSize()
        for sent in result.test_action_output[:FILES_PER_ATTEMPT_MAX]:
            file = build_file(sent, sent.name)
            file.text = draft.text(file.text)
            if (room := room - file.ByteSize()) > 0 or file.name == LOG:
                attempt.files.append(file)
        if len(attempt.files) < len(result.test_action_output):
            draft.note("Some outputs of tests are left out, because one test had too many.")
        test.cached = attempt.cached and (test.cached or not test.attempt_count)
        test.started_at = min(test.started_at or attempt.started_at, attempt.started_at)
        test.seconds, test.shards = test.seconds + attempt.seconds, max(test.shards, attempt.shard)
        test.attempt_count += 1
        test.attempts.append(attempt)
        if len(test.attempts) > ATTEMPTS_MAX:
            passed = [index for index, one in enumerate(test.attempts) if one.status == Test.PASSED]
            del test.attempts[passed[-1] if passed else -1]
        test.attempts.sort(key=lambda one: (one.run, one.shard, one.attempt))


def on_summary(draft: Draft, event: bep.BuildEvent) -> None:
    named = event.id.test_summary
    with _changing(draft, named) as test:
        test.status = _STATUSES.get(event.test_summary.overall_status, Test.UNFINISHED)
        test.shards = max(test.shards, event.test_summary.shard_count)
        if verdict := _VERDICTS.get(test.status):
            last = {(one.run, one.shard): one for one in test.attempts}
            failed = next((one for one in last.values() if one.status != Test.PASSED), Test.Attempt())
            where = f" in shard {failed.shard} of {test.shards}" if test.shards > 1 and failed.shard else ""
            draft.add_failure(
                BuildFailure(
                    kind=BuildFailure.TEST,
                    label=plain_label(named.label),
                    mnemonic="TestRunner",
                    message=f"The test {verdict}{where}. {failed.message}".strip(),
                    files=[file for file in failed.files if file.name == LOG],
                )
            )


def on_aborted(draft: Draft, event: bep.BuildEvent) -> None:
    """A test that was skipped on purpose is only a skipped target."""
    if event.id.HasField("test_summary") and event.aborted.reason != bep.Aborted.SKIPPED:
        with _changing(draft, event.id.test_summary):
            pass
