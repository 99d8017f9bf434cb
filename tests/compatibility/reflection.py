"""What a running server says of its own services."""

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub


def reflect(address):
    """Returns the services' names, and a pool that holds only the files that the server sent."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        ask = ServerReflectionStub(channel).ServerReflectionInfo
        [listing] = ask(iter([ServerReflectionRequest(list_services="")]))
        names = sorted(service.name for service in listing.list_services_response.service)
        replies = list(ask(ServerReflectionRequest(file_containing_symbol=name) for name in names))
    sent = [data for reply in replies for data in reply.file_descriptor_response.file_descriptor_proto]
    waiting, pool = {file.name: file for file in map(FileDescriptorProto.FromString, sent)}, DescriptorPool()

    def add(name):
        if file := waiting.pop(name, None):
            for dependency in file.dependency:
                add(dependency)
            pool.Add(file)

    for name in list(waiting):
        add(name)
    return names, pool
