"""Sends build events by hand, for what real Bazel cannot be made to do on demand."""

import queue
import uuid

from matchyard.protos import build_event_stream_pb2 as bep
from matchyard.protos import publish_build_event_pb2 as bes

PATH = "/google.devtools.build.v1.PublishBuildEvent/PublishBuildToolEventStream"
END = None


def request(build_id, instance, number, event, tool_build_id="tool"):
    sent = bes.PublishBuildToolEventStreamRequest(project_id=instance)
    ordered = sent.ordered_build_event
    ordered.stream_id.invocation_id, ordered.stream_id.build_id = build_id, tool_build_id
    ordered.sequence_number = number
    if event is END:
        ordered.event.component_stream_finished.SetInParent()
    else:
        ordered.event.bazel_event.value = (
            event if isinstance(event, bytes) else bep.BuildEvent(**event).SerializeToString()
        )
    return sent


class Stream:
    def __init__(self, wire, build_id=None, first=1, tool_build_id="tool", headers=()):
        self.id, self.number = build_id or str(uuid.uuid4()), first - 1
        self._instance, self._tool_build_id, self._requests = wire.instance, tool_build_id, queue.SimpleQueue()
        open_stream = wire.channel.stream_stream(
            PATH,
            bes.PublishBuildToolEventStreamRequest.SerializeToString,
            bes.PublishBuildToolEventStreamResponse.FromString,
        )
        self.call = open_stream(iter(self._requests.get, None), 100, headers, wait_for_ready=True)
        self.call.add_done_callback(lambda _: self._requests.put(None))

    def send(self, *events):
        """Returns once each has been acknowledged, in order."""
        numbers = range(self.number + 1, self.number + 1 + len(events))
        for self.number, event in zip(numbers, events, strict=True):
            self._requests.put(request(self.id, self._instance, self.number, event, self._tool_build_id))
        assert [next(self.call).sequence_number for _ in events] == list(numbers)
        return self

    def end(self, *events):
        self.send(*events, END)
        self._requests.put(None)
        assert list(self.call) == []
        return self.id


def started(command="build", **fields):
    return {"started": {"command": command, **fields}}


def finished(code=0):
    return {"finished": {"exit_code": {"code": code, "name": "BUILD_FAILURE" if code else "SUCCESS"}}}


def printed(text):
    return {"progress": {"stderr": text}}


def metadata(**values):
    return {"build_metadata": {"metadata": values}}


def configured(label):
    return {"id": {"target_configured": {"label": label}}, "configured": {"target_kind": "genrule rule"}}


def completed(label, *sets, success=True, configuration="k8"):
    return {
        "id": {"target_completed": {"label": label, "configuration": {"id": configuration}}},
        "completed": {"success": success, "output_group": [{"file_sets": [{"id": one} for one in sets]}]},
    }


def file_set(name, files=(), sets=()):
    files = [{"name": one, "uri": f"bytestream://host/main/blobs/{'a' * 64}/1"} for one in files]
    return {
        "id": {"named_set": {"id": name}},
        "named_set_of_files": {"files": files, "file_sets": [{"id": one} for one in sets]},
    }


def tested(label, *statuses, cached=False):
    """The events of one test, whose attempts had these statuses."""
    results = [
        {
            "id": {"test_result": {"label": label, "attempt": attempt}},
            "test_result": {"status": status, "cached_locally": cached},
        }
        for attempt, status in enumerate(statuses, 1)
    ]
    verdict = "FLAKY" if len(statuses) > 1 and statuses[-1] == "PASSED" else statuses[-1]
    return [*results, {"id": {"test_summary": {"label": label}}, "test_summary": {"overall_status": verdict}}]
