"""REAPI's Capabilities service, which says what this server can do. The answer is the same for every instance."""

from ....common.limits import BATCH_BYTES_MAX, BLOB_BYTES_MAX, PRIORITY_MAX, PRIORITY_MIN
from ....protos import remote_execution_pb2 as re_pb
from ....protos.semver_pb2 import SemVer
from ....storage.digests import FUNCTION_NAMES, SHA256
from ...access.rules import CACHE_WRITERS
from ...transport.call import Call


class CapabilitiesService:
    DESCRIPTOR = re_pb.DESCRIPTOR.services_by_name["Capabilities"]

    async def GetCapabilities(self, request: re_pb.GetCapabilitiesRequest, call: Call) -> re_pb.ServerCapabilities:
        call.check_instance(request.instance_name)
        may_update = call.identity is None or call.identity.role in CACHE_WRITERS
        priorities = re_pb.PriorityCapabilities()
        priorities.priorities.add(min_priority=PRIORITY_MIN, max_priority=PRIORITY_MAX)
        return re_pb.ServerCapabilities(
            cache_capabilities=re_pb.CacheCapabilities(
                digest_functions=FUNCTION_NAMES,
                action_cache_update_capabilities=re_pb.ActionCacheUpdateCapabilities(update_enabled=may_update),
                cache_priority_capabilities=priorities,
                max_batch_total_size_bytes=BATCH_BYTES_MAX,
                max_cas_blob_size_bytes=BLOB_BYTES_MAX,
                symlink_absolute_path_strategy=re_pb.SymlinkAbsolutePathStrategy.ALLOWED,
                supported_compressors=[re_pb.Compressor.ZSTD],
                supported_batch_update_compressors=[re_pb.Compressor.ZSTD],
            ),
            execution_capabilities=re_pb.ExecutionCapabilities(
                digest_function=SHA256,
                digest_functions=FUNCTION_NAMES,
                exec_enabled=True,
                execution_priority_capabilities=priorities,
                supported_node_properties=["mtime", "unix_mode"],
            ),
            low_api_version=SemVer(major=2),
            high_api_version=SemVer(major=2, minor=3),
        )
