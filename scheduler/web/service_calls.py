"""Calls the server's own gRPC services from inside the process, without going through the network."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache
from typing import Any

from google.protobuf.message import Message

from ...common.errors import Unavailable
from ...protos.methods import Method, methods_of
from ..transport.call import Call
from .site import Site

TIMEOUT_SECONDS = 15.0


@cache
def _methods(descriptor: Any) -> dict[str, Method]:
    return {method.name: method for method in methods_of(descriptor)}


def _parsed(service: Any, method: str, reply: Message | bytes) -> Any:
    return _methods(service.DESCRIPTOR)[method].response.FromString(reply) if isinstance(reply, bytes) else reply


async def ask(site: Site, rpc: str, request: Message, call: Call, seconds: float = TIMEOUT_SECONDS) -> Any:
    """Makes a call that has one reply, and waits up to `seconds` for it. `rpc` is written as "Jobs.ListJobs"."""
    name, method = rpc.split(".")
    service = site.services[name]
    try:
        async with asyncio.timeout(seconds):
            return _parsed(service, method, await getattr(service, method)(request, call))
    except TimeoutError:
        raise Unavailable(site.trouble() or f"the scheduler did not answer within {seconds:g} seconds") from None


async def stream(site: Site, rpc: str, request: Message, call: Call) -> AsyncGenerator[Any]:
    name, method = rpc.split(".")
    service = site.services[name]
    async with aclosing(getattr(service, method)(request, call)) as replies:
        async for reply in replies:
            yield _parsed(service, method, reply)
