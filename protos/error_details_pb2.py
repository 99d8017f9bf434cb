"""Generated from error_details.proto by `make protos`. Do not edit."""


from .loading import load as _load

_load(
    globals(),
    unchanged=b'\n\x1egoogle/rpc/error_details.proto\x12\ngoogle.rpc"\x95\x01\n\x13PreconditionFailure\x12=\n\nviolations\x18\x01 \x03(\x0b2).google.rpc.PreconditionFailure.Violation\x1a?\n\tViolation\x12\x0c\n\x04type\x18\x01 \x01(\t\x12\x0f\n\x07subject\x18\x02 \x01(\t\x12\x13\n\x0bdescription\x18\x03 \x01(\tb\x06proto3',
    prefixed=b'\n$matchyard/protos/error_details.proto\x12\x1dmatchyard.standard.google.rpc"\xa8\x01\n\x13PreconditionFailure\x12P\n\nviolations\x18\x01 \x03(\x0b2<.matchyard.standard.google.rpc.PreconditionFailure.Violation\x1a?\n\tViolation\x12\x0c\n\x04type\x18\x01 \x01(\t\x12\x0f\n\x07subject\x18\x02 \x01(\t\x12\x13\n\x0bdescription\x18\x03 \x01(\tb\x06proto3',
)
