"""Calls the services that the first release lacked, and turns their replies into values."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from ..common.errors import Unimplemented
from .connection import Connection
from .decode import _time

T = TypeVar("T")


class NewerService:
    def __init__(self, connection: Connection, service: ServiceDescriptor, what: str) -> None:
        self._connection, self._service, self._what = connection, service, what

    def call(self, name: str, request: Any) -> Any:
        try:
            return self._connection.call(self._service, name, request)
        except Unimplemented:
            raise Unimplemented(f"the server is too old for {self._what}: upgrade it") from None

    def pages(self, name: str, request: Any) -> Iterator[Any]:
        while True:
            yield (reply := self.call(name, request))
            if not reply.next_page_token:
                return
            request.page_token = reply.next_page_token


def value_of(kind: type[T], message: Message, **given: object) -> T:
    """Fills the dataclass's other fields from those of the same names. An enum becomes its name, a `…_at` a time."""
    for name in (field.name for field in dataclasses.fields(kind) if field.name not in given):  # type: ignore[arg-type]
        value, enum = getattr(message, name), message.DESCRIPTOR.fields_by_name[name].enum_type
        if enum:
            value = enum.values_by_number[value].name if value in enum.values_by_number else f"UNKNOWN_{value}"
        elif name.endswith("_at"):
            value = _time(value)
        elif isinstance(value, Mapping):
            value = dict(sorted(value.items()))
        elif isinstance(value, Sequence) and not isinstance(value, str):
            value = tuple(value)
        given[name] = value
    return kind(**given)
