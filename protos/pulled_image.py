"""Finds out from a result which pulled image its command ran in."""

import contextlib

from google.protobuf.message import DecodeError

from ..common.needs.image_names import tag_warning
from ..common.text import clip
from . import jobs_pb2
from . import remote_execution_pb2 as re_pb


def pulled_image(result: re_pb.ActionResult | None) -> jobs_pb2.PulledImage | None:
    for entry in result.execution_metadata.auxiliary_metadata if result else ():
        with contextlib.suppress(DecodeError):
            if entry.Unpack(image := jobs_pb2.PulledImage()):
                return jobs_pb2.PulledImage(name=clip(image.name, 400), tag=clip(image.tag, 128))
    return None


def image_warning(result: re_pb.ActionResult | None) -> str:
    """It is empty unless the action named its image by a tag."""
    image = pulled_image(result)
    return tag_warning(image.tag, image.name) if image and image.tag else ""
