"""The server's storage: blobs, their eviction, pins, uploads and the action cache. It knows nothing of jobs.

The scheduler uses only the names below.
"""

from .action_cache import ActionCache, cache_key
from .cached_results import CachedResults, ResultTable
from .copying import Copied, copy_blobs
from .opening import open_storage
from .pins import Pin
from .storage import OpenAction, Storage, Usage

__all__ = [
    "ActionCache",
    "CachedResults",
    "Copied",
    "OpenAction",
    "Pin",
    "ResultTable",
    "Storage",
    "Usage",
    "cache_key",
    "copy_blobs",
    "open_storage",
]
