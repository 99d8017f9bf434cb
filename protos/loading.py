"""Builds the classes of each `*_pb2` module, so that they can share a process with another package's stubs.

protobuf's default descriptor pool takes each name once, and every REAPI package claims the same names in it. A pool of
our own would avoid that, but classes from two pools do not mix: `Lease(status=status_pb2.Status())` would raise. So
each `.proto` file is loaded twice:

- The classes come from a copy in the default pool, in which every package that is not ours has `PREFIX` before it.
  Their `Status`, `Any` and `Timestamp` fields are therefore the usual classes.
- Each `DESCRIPTOR` comes from the unchanged file, in `POOL`. `Any.Pack`, RPC paths and reflection take names from
  there, so the prefix never reaches the wire.

Other packages also carry their own copies of Google's `operations.proto` and `error_details.proto`, which clash with
those in googleapis-common-protos. The client therefore uses the two short stand-ins in this folder.
"""

from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.internal import builder
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

PREFIX = "matchyard.standard."
POOL = descriptor_pool.DescriptorPool()

_classes: dict[str, type[Message]] = {}


def load(module: dict[str, Any], unchanged: bytes, prefixed: bytes) -> None:
    """Fills a stub module's globals from two serialized copies of its file."""
    registered = descriptor_pool.Default().AddSerializedFile(prefixed)
    builder.BuildTopDescriptorsAndMessages(registered, module["__name__"], module)
    for dependency in registered.dependencies:
        if not dependency.name.startswith("matchyard/"):
            copy_file(dependency, POOL)
    file = module["DESCRIPTOR"] = POOL.AddSerializedFile(unchanged)
    for name, enum in file.enum_types_by_name.items():
        module[name] = EnumTypeWrapper(enum)
    for name, message in file.message_types_by_name.items():
        _describe(module[name], message, name)


def copy_file(file: FileDescriptor, pool: descriptor_pool.DescriptorPool) -> None:
    """Adds a file and all that it imports to another pool, which keeps any file that it has by that name."""
    try:
        pool.FindFileByName(file.name)
    except KeyError:
        for dependency in file.dependencies:
            copy_file(dependency, pool)
        pool.AddSerializedFile(file.serialized_pb)


def _describe(kind: Any, descriptor: Descriptor, path: str) -> None:
    kind.DESCRIPTOR, kind.__qualname__ = descriptor, path
    _classes[descriptor.full_name] = kind
    for enum in descriptor.enum_types:
        setattr(kind, enum.name, EnumTypeWrapper(enum))
    for nested in descriptor.nested_types:
        _describe(getattr(kind, nested.name), nested, f"{path}.{nested.name}")
        # protobuf would pickle a nested message by its full name, and look that up in the default pool.
        getattr(kind, nested.name).__reduce__ = _reduce_by_class


def _reduce_by_class(message: Any) -> tuple[Any, ...]:
    return type(message), (), message.__getstate__()


def message_class(descriptor: Descriptor) -> type[Message]:
    """The class that a program would import for this message. A stand-in gives way to the real one, if it is loaded."""
    if descriptor.file.pool is not POOL:
        return GetMessageClass(descriptor)
    if descriptor.file.name.startswith("matchyard/"):
        return _classes[descriptor.full_name]
    try:
        return GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(descriptor.full_name))
    except KeyError:
        return _classes[descriptor.full_name]
