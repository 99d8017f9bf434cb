"""One gRPC service per file. A handler parses, calls and replies; `rpc` does the rest."""
