"""Generated from semver.proto by `make protos`. Do not edit."""


from .loading import load as _load

_load(
    globals(),
    unchanged=b'\n\x1dmatchyard/protos/semver.proto\x12\x12build.bazel.semver"I\n\x06SemVer\x12\r\n\x05major\x18\x01 \x01(\x05\x12\r\n\x05minor\x18\x02 \x01(\x05\x12\r\n\x05patch\x18\x03 \x01(\x05\x12\x12\n\nprerelease\x18\x04 \x01(\tb\x06proto3',
    prefixed=b'\n\x1dmatchyard/protos/semver.proto\x12%matchyard.standard.build.bazel.semver"I\n\x06SemVer\x12\r\n\x05major\x18\x01 \x01(\x05\x12\r\n\x05minor\x18\x02 \x01(\x05\x12\r\n\x05patch\x18\x03 \x01(\x05\x12\x12\n\nprerelease\x18\x04 \x01(\tb\x06proto3',
)
