"""The gRPC services, one to a file. A handler only parses its request, calls the engine or the storage, and replies."""
