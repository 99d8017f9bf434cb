"""Generated from worker_protocol.proto by `make protos`. Do not edit."""


from .loading import load as _load

_load(
    globals(),
    unchanged=b'\n&matchyard/protos/worker_protocol.proto\x12\x0cblaze.worker"%\n\x05Input\x12\x0c\n\x04path\x18\x01 \x01(\t\x12\x0e\n\x06digest\x18\x02 \x01(\x0c"E\n\x0bWorkRequest\x12\x11\n\targuments\x18\x01 \x03(\t\x12#\n\x06inputs\x18\x02 \x03(\x0b2\x13.blaze.worker.Input"\\\n\x0cWorkResponse\x12\x11\n\texit_code\x18\x01 \x01(\x05\x12\x0e\n\x06output\x18\x02 \x01(\t\x12\x12\n\nrequest_id\x18\x03 \x01(\x05\x12\x15\n\rwas_cancelled\x18\x04 \x01(\x08b\x06proto3',
    prefixed=b'\n&matchyard/protos/worker_protocol.proto\x12\x1fmatchyard.standard.blaze.worker"%\n\x05Input\x12\x0c\n\x04path\x18\x01 \x01(\t\x12\x0e\n\x06digest\x18\x02 \x01(\x0c"X\n\x0bWorkRequest\x12\x11\n\targuments\x18\x01 \x03(\t\x126\n\x06inputs\x18\x02 \x03(\x0b2&.matchyard.standard.blaze.worker.Input"\\\n\x0cWorkResponse\x12\x11\n\texit_code\x18\x01 \x01(\x05\x12\x0e\n\x06output\x18\x02 \x01(\t\x12\x12\n\nrequest_id\x18\x03 \x01(\x05\x12\x15\n\rwas_cancelled\x18\x04 \x01(\x08b\x06proto3',
)
