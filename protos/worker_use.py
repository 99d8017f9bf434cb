"""Finds out from a result whether its command ran in a persistent worker."""

import contextlib

from google.protobuf.message import DecodeError

from ..common.text import clip
from . import jobs_pb2
from . import remote_execution_pb2 as re_pb


def worker_note(result: re_pb.ActionResult) -> str:
    """It is empty unless the action could use a worker, and ran on a bot that keeps some."""
    for entry in result.execution_metadata.auxiliary_metadata:
        with contextlib.suppress(DecodeError):
            if entry.Unpack(use := jobs_pb2.WorkerUse()):
                if use.request_number:
                    return f"it ran in a persistent worker, as request {use.request_number:,}"
                return f"it ran without a persistent worker: {clip(use.why_not, 500)}"
    return ""
