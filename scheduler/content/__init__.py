"""The server's blobs, and what it knows about them: actions, input trees, pins and outputs."""

from .content import Content, OpenAction, Usage
from .opening import open_content
from .pins import Pin

__all__ = ["Content", "OpenAction", "Pin", "Usage", "open_content"]
