"""Generated from operations.proto by `make protos`. Do not edit."""

from google.protobuf import any_pb2 as _any_pb2
from google.protobuf import empty_pb2 as _empty_pb2
from google.rpc import status_pb2 as _status_pb2
from .loading import load as _load

_load(
    globals(),
    unchanged=b'\n#google/longrunning/operations.proto\x12\x12google.longrunning\x1a\x19google/protobuf/any.proto\x1a\x1bgoogle/protobuf/empty.proto\x1a\x17google/rpc/status.proto"\xa8\x01\n\tOperation\x12\x0c\n\x04name\x18\x01 \x01(\t\x12&\n\x08metadata\x18\x02 \x01(\x0b2\x14.google.protobuf.Any\x12\x0c\n\x04done\x18\x03 \x01(\x08\x12#\n\x05error\x18\x04 \x01(\x0b2\x12.google.rpc.StatusH\x00\x12(\n\x08response\x18\x05 \x01(\x0b2\x14.google.protobuf.AnyH\x00B\x08\n\x06result"&\n\x16CancelOperationRequest\x12\x0c\n\x04name\x18\x01 \x01(\t2c\n\nOperations\x12U\n\x0fCancelOperation\x12*.google.longrunning.CancelOperationRequest\x1a\x16.google.protobuf.Emptyb\x06proto3',
    prefixed=b'\n!matchyard/protos/operations.proto\x12%matchyard.standard.google.longrunning\x1a\x19google/protobuf/any.proto\x1a\x1bgoogle/protobuf/empty.proto\x1a\x17google/rpc/status.proto"\xa8\x01\n\tOperation\x12\x0c\n\x04name\x18\x01 \x01(\t\x12&\n\x08metadata\x18\x02 \x01(\x0b2\x14.google.protobuf.Any\x12\x0c\n\x04done\x18\x03 \x01(\x08\x12#\n\x05error\x18\x04 \x01(\x0b2\x12.google.rpc.StatusH\x00\x12(\n\x08response\x18\x05 \x01(\x0b2\x14.google.protobuf.AnyH\x00B\x08\n\x06result"&\n\x16CancelOperationRequest\x12\x0c\n\x04name\x18\x01 \x01(\t2v\n\nOperations\x12h\n\x0fCancelOperation\x12=.matchyard.standard.google.longrunning.CancelOperationRequest\x1a\x16.google.protobuf.Emptyb\x06proto3',
)
