"""Generated from unparsed.proto by `make protos`. Do not edit."""


from .loading import load as _load

_load(
    globals(),
    unchanged=b'\n\x1fmatchyard/protos/unparsed.proto\x12\x12matchyard.unparsed"g\n\x1fUnparsedFindMissingBlobsRequest\x12\x15\n\rinstance_name\x18\x01 \x01(\t\x12\x14\n\x0cblob_digests\x18\x02 \x03(\x0c\x12\x17\n\x0fdigest_function\x18\x03 \x01(\x05b\x06proto3',
    prefixed=b'\n\x1fmatchyard/protos/unparsed.proto\x12\x12matchyard.unparsed"g\n\x1fUnparsedFindMissingBlobsRequest\x12\x15\n\rinstance_name\x18\x01 \x01(\t\x12\x14\n\x0cblob_digests\x18\x02 \x03(\x0c\x12\x17\n\x0fdigest_function\x18\x03 \x01(\x05b\x06proto3',
)
