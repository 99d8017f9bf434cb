"""The server's storage: blobs, their eviction, pins, uploads and the action cache.

It deals in digests and REAPI messages, and knows nothing of scheduling. The rest of the server uses only the names
below. Inside, imports run one way:

    this folder    `Storage`, and the pins, uploads, message reading and action cache behind it
    stores/        read and write whole blobs, on disk or in S3
    catalog/       says which blobs are present and when each was used, and evicts them
    blobs/         holds the bytes: files, the bucket, and blobs that are still arriving
"""

from .action_cache import ActionCache, cache_key
from .blobs.incoming import IncomingBlob, digest_mismatch
from .blobs.sizes import SMALL_BYTES_MAX
from .cached_results import CachedResults, ResultTable
from .catalog.result_room import Purpose, PurposeOf
from .copying import Copied, copy_blobs
from .opening import open_storage
from .pins import Pin
from .storage import OpenAction, Storage, Usage
from .tree_building import TreeBuilder
from .tree_parsing import directory_parts
from .verifying import verify_data_dir

__all__ = [
    "SMALL_BYTES_MAX",
    "ActionCache",
    "CachedResults",
    "Copied",
    "IncomingBlob",
    "OpenAction",
    "Pin",
    "Purpose",
    "PurposeOf",
    "ResultTable",
    "Storage",
    "TreeBuilder",
    "Usage",
    "cache_key",
    "copy_blobs",
    "digest_mismatch",
    "directory_parts",
    "open_storage",
    "verify_data_dir",
]
