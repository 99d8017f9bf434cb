"""Defines `client.builds`, which finds builds and reads them."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import unquote

from ..common.errors import BadRequest
from ..common.text import checked_text, clip
from ..protos import builds_pb2
from ..storage.digests import Digest, digest_function
from .build_values import Build, BuildFailure, BuildFile, BuildTarget, BuildTest, BuildTestAttempt, FlakyRun, FlakyTest
from .causes import BuildCauses, explain_build
from .connection import Connection
from .jobs import _timestamp
from .needs import several
from .newer_calls import NewerService, value_of


def _texts(given: str | Iterable[str]) -> list[str]:
    return [checked_text(text).strip() for text in several(given)]


def _statuses(enum: Any, given: str | Iterable[str]) -> list[Any]:
    known = {name: number for name, number in enum.items() if number}
    for name in (names := [text.upper().replace("-", "_") for text in _texts(given)]):
        if name not in known:
            raise BadRequest(f"'{clip(name)}' is not a status: choose from {', '.join(known)}")
    return [known[name] for name in names]


def _files(messages: Iterable[builds_pb2.BuildFile]) -> tuple[BuildFile, ...]:
    def digest(file: builds_pb2.BuildFile) -> Digest | None:
        return Digest.from_proto(file.digest, digest_function(file.digest_function)) if file.digest.hash else None

    return tuple(value_of(BuildFile, file, digest=digest(file)) for file in messages)


def _build(message: builds_pb2.Build) -> Build:
    details = message.details
    return value_of(
        Build,
        message,
        exit_code=message.exit_code if message.HasField("exit_code") else None,
        failures=tuple(
            value_of(BuildFailure, one, files=_files(one.files), job_id=one.job_id or None) for one in details.failures
        ),
        typed_options=tuple(details.typed_options),
        options=tuple(details.options),
        metadata=dict(sorted(details.metadata.items())),
        logs=_files(details.logs),
    )


def _test(message: builds_pb2.Test) -> BuildTest:
    attempts = tuple(value_of(BuildTestAttempt, one, files=_files(one.files)) for one in message.attempts)
    return value_of(BuildTest, message, attempts=attempts)


class Builds:
    """This is the type of `client.builds`. A build is named by its tool's invocation id, or by its page's address."""

    def __init__(self, connection: Connection, instances: Sequence[str]) -> None:
        self._connection, self._instances = connection, instances
        self._service = NewerService(connection, builds_pb2.DESCRIPTOR.services_by_name["Builds"], "builds")

    def _name(self, build_id: str) -> builds_pb2.BuildName:
        build_id = checked_text(build_id).strip()
        if build_id.startswith(("http://", "https://")):
            build_id = unquote(build_id.partition("#")[0].partition("?")[0].rstrip("/").rpartition("/")[2])
        return builds_pb2.BuildName(id=build_id, instance_name=self._instances[0] if self._instances else None)

    def list(
        self,
        *,
        user: str | Iterable[str] = (),
        branch: str | Iterable[str] = (),
        commit: str | Iterable[str] = (),
        status: str | Iterable[str] = (),
        since: datetime | timedelta | None = None,
        until: datetime | timedelta | None = None,
    ) -> Iterator[Build]:
        """Newest first. A build passes if it has any value of each filter. The start of a commit is enough."""
        chosen = builds_pb2.BuildFilter(
            users=_texts(user),
            branches=_texts(branch),
            commits=_texts(commit),
            statuses=_statuses(builds_pb2.Build.Status, status),
            since=_timestamp(since),
            until=_timestamp(until),
            instance_names=self._instances,
        )
        pages = self._service.pages("ListBuilds", builds_pb2.ListBuildsRequest(filter=chosen))
        return (_build(build) for page in pages for build in page.builds)

    def get(self, build_id: str) -> Build:
        return _build(self._service.call("GetBuild", self._name(build_id)))

    def targets(self, build_id: str, *, label: str = "", status: str | Iterable[str] = ()) -> Iterator[BuildTarget]:
        """The worst status comes first. `label` is any part of a label."""
        statuses = _statuses(builds_pb2.Target.Status, status)
        request = builds_pb2.ListTargetsRequest(
            build=self._name(build_id), label=checked_text(label), statuses=statuses, page_size=1000
        )
        return (
            value_of(BuildTarget, one) for page in self._service.pages("ListTargets", request) for one in page.targets
        )

    def outputs(self, build_id: str, label: str) -> Iterator[BuildFile]:
        """The files that one target made."""
        request = builds_pb2.ListOutputsRequest(build=self._name(build_id), label=checked_text(label), page_size=1000)
        return (file for page in self._service.pages("ListOutputs", request) for file in _files(page.files))

    def tests(self, build_id: str, *, label: str = "", status: str | Iterable[str] = ()) -> Iterator[BuildTest]:
        """The worst status comes first. `label` is any part of a label."""
        statuses = _statuses(builds_pb2.Test.Status, status)
        request = builds_pb2.ListTestsRequest(build=self._name(build_id), label=checked_text(label), statuses=statuses)
        return (_test(test) for page in self._service.pages("ListTests", request) for test in page.tests)

    def console(self, build_id: str) -> str:
        """What the tool has printed so far, without colours or erased progress lines."""
        request, texts = builds_pb2.GetConsoleRequest(build=self._name(build_id)), []
        while (reply := self._service.call("GetConsole", request)).next_offset < reply.size and reply.text:
            texts.append(reply.text)
            request.offset = reply.next_offset
        return "".join([*texts, reply.text, reply.unsettled])

    def flaky_tests(self, *, label: str = "", since: datetime | timedelta | None = None) -> Iterator[FlakyTest]:
        """Those that were flaky most often come first. Without `since`, it covers a week."""
        request = builds_pb2.ListFlakyTestsRequest(
            since=_timestamp(since), label=checked_text(label), instance_names=self._instances
        )
        return (
            value_of(FlakyTest, test, recent=tuple(value_of(FlakyRun, run) for run in test.recent))
            for page in self._service.pages("ListFlakyTests", request)
            for test in page.tests
        )

    def why(self, build_id: str) -> BuildCauses:
        """Groups the actions that the build has run here by their first cause."""
        return explain_build(self._connection, self.get(build_id).id, ())
