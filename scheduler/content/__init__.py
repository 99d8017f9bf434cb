"""The server's blobs, and what it knows about them: actions, input trees, pins and outputs."""

from .content import Content, OpenAction, Usage
from .copying import Copied, copy_blobs
from .opening import open_content
from .pins import Pin

__all__ = ["Content", "Copied", "OpenAction", "Pin", "Usage", "copy_blobs", "open_content"]
