"""Describes RPCs from their descriptors, in place of generated service stubs."""

from typing import NamedTuple

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from .loading import message_class


class Method(NamedTuple):
    service: str
    name: str
    request: type[Message]
    response: type[Message]
    streams_requests: bool
    streams_responses: bool

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"

    @property
    def kind(self) -> str:
        """The kind of RPC as gRPC's function names spell it, such as "unary_stream"."""
        return "_".join("stream" if streams else "unary" for streams in (self.streams_requests, self.streams_responses))


def methods_of(service: ServiceDescriptor) -> list[Method]:
    return [
        Method(
            service.full_name,
            method.name,
            message_class(method.input_type),
            message_class(method.output_type),
            method.client_streaming,
            method.server_streaming,
        )
        for method in service.methods
    ]
