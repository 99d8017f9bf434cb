"""Measurements, each side by side with what it is compared to."""

import os

# gRPC reads these when it is imported.
os.environ.update(GRPC_VERBOSITY="NONE", GRPC_ENABLE_FORK_SUPPORT="0")
