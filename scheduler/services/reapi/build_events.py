"""The Build Event Service, through which Bazel tells how a build goes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from google.protobuf.empty_pb2 import Empty

from ....common.errors import BadRequest, Denied
from ....common.limits import NAME_CHARS_MAX
from ....protos import publish_build_event_pb2 as bes
from ....storage.resource_names import check_instance_name
from ...builds.recording.recorder import Sender
from ...builds.recording.streams import Requests, Streams
from ...transport.call import Call


class BuildEventsService:
    DESCRIPTOR = bes.DESCRIPTOR.services_by_name["PublishBuildEvent"]

    def __init__(self, streams: Streams) -> None:
        self._streams = streams

    async def PublishLifecycleEvent(self, request: bes.PublishLifecycleEventRequest, call: Call) -> Empty:
        """The stream says all that these do, and Bazel can be told to leave them out."""
        _check_instance(request.project_id, call)
        return Empty()

    async def PublishBuildToolEventStream(
        self, requests: Requests, call: Call
    ) -> AsyncGenerator[bes.PublishBuildToolEventStreamResponse]:
        if (first := await anext(requests, None)) is None:
            return
        _check_instance(first.project_id, call)
        # Not from RequestMetadata, in which a warm Bazel goes on sending the id of an earlier build.
        stream = bes.StreamId.FromString(first.ordered_build_event.stream_id.SerializeToString())
        if not 0 < len(stream.invocation_id) <= NAME_CHARS_MAX or len(stream.build_id) > NAME_CHARS_MAX:
            raise BadRequest(f"a stream's invocation id has 1 to {NAME_CHARS_MAX} characters, and its build id no more")
        writer = call.identity.name if call.identity else ""
        sender = Sender(first.project_id, stream, writer, call.header("authorization") or "")
        numbers = self._streams.record(sender, first.ordered_build_event, requests)
        del first
        async with aclosing(numbers):
            async for number in numbers:
                yield bes.PublishBuildToolEventStreamResponse(sequence_number=number)


def _check_instance(instance: str, call: Call) -> None:
    check_instance_name(instance)
    try:
        call.check_instance(instance)
    except Denied as error:
        raise Denied(f"{error}: Bazel names the instance of its events with --bes_instance_name") from None
