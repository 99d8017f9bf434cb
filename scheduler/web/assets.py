"""Serves the stylesheet, the script and the icon. They say nothing about the farm, so they need no login."""

from hashlib import sha256
from importlib.resources import files

from starlette.responses import Response

from ...common.errors import NotFound
from ...common.text import clip
from .request_context import RequestContext

_TYPES = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
_CONTENTS = {name: (files(__package__) / "static" / name).read_bytes() for name in _TYPES}
_TAGS = {name: f'"{sha256(data).hexdigest()[:16]}"' for name, data in _CONTENTS.items()}


async def serve(context: RequestContext) -> Response:
    name = context.request.path_params["name"]
    if name not in _TYPES:
        raise NotFound(f"there is no file '{clip(name)}'")
    headers = {"etag": _TAGS[name], "cache-control": "no-cache"}
    if context.request.headers.get("if-none-match") == _TAGS[name]:
        return Response(status_code=304, headers=headers)
    return Response(_CONTENTS[name], headers=headers, media_type=_TYPES[name])
