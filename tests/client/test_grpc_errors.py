"""The client tells gRPC's own refusals from a server's errors that have the same code."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from matchyard.client import Client
from matchyard.common.errors import Exhausted, MessageTooLarge


@pytest.mark.parametrize(("id_length", "expected"), [(10, Exhausted), (4000, MessageTooLarge)])
def test_a_message_over_the_limit_is_told_from_a_full_disk(id_length, expected):
    def full_disk(request, context):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the disk is full")

    methods = {"ListBots": grpc.unary_unary_rpc_method_handler(full_disk)}
    handlers = [grpc.method_handlers_generic_handler("matchyard.v1.Fleet", methods)]
    server = grpc.server(ThreadPoolExecutor(1), handlers, options=[("grpc.max_receive_message_length", 1000)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with Client(f"127.0.0.1:{port}") as client, pytest.raises(Exhausted) as caught:
            client.fleet.get("b" * id_length)
    finally:
        server.stop(None).wait()
    assert type(caught.value) is expected
