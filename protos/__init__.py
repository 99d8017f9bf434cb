"""This package holds the wire formats. `make protos` regenerates every `*_pb2*` file from the `.proto` beside it."""
