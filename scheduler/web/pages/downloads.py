"""Sends users' files and logs with headers that keep a browser from running them as a page."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

_SANDBOX_HEADERS = {"content-security-policy": "sandbox; default-src 'none'; frame-ancestors 'none'"}


async def streamed(pieces: AsyncGenerator[bytes], media_type: str, headers: dict[str, str] | None = None) -> Response:
    """Reads the first piece before it replies, so that an early failure can still become an error page."""
    first = await anext(pieces, b"")

    async def body() -> AsyncGenerator[bytes]:
        async with aclosing(pieces):
            yield bytes(first)
            async for piece in pieces:
                yield bytes(piece)

    return StreamingResponse(body(), media_type=media_type, headers=_SANDBOX_HEADERS | (headers or {}))


async def attachment(pieces: AsyncGenerator[bytes], name: str, size: int) -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(name[-200:], safe='')}"
    headers = {"content-disposition": disposition, "content-length": str(size)}
    return await streamed(pieces, "application/octet-stream", headers)
