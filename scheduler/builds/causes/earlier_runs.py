"""Finds the job to compare an action with, and the job that made one of its inputs."""

import posixpath

from ....common.errors import BadRequest
from ....common.limits import MIB
from ....protos import jobs_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, MissingBlobs
from ....storage.server import Storage
from ...database.job_index import file_label, folder_label, run_label
from ...identity import Requester
from ..job_tables import JobTables, StoredJob, chosen_instances

RUNS_LOOKED_AT_MAX = 50
MAKERS_LOOKED_AT_MAX = 8
TREE_BYTES_MAX = 4 * MIB
# Bazel shows a made file again under these names, such as in a test's runfiles.
_ALIASES = (".runfiles/", "/_virtual_", "/_solib_")


class EarlierRuns:
    def __init__(self, jobs: JobTables, storage: Storage, requester: Requester) -> None:
        self._jobs, self._storage, self._requester = jobs, storage, requester
        self._instances = chosen_instances(requester, [])

    async def last_run(self, job: StoredJob) -> StoredJob | None:
        """Of the same target and output. Another instance or configuration will do only if there is no other."""
        origin, fallback = job.origin, None
        if (wanted := run_label(origin)) is None:
            return None
        ids = await self._jobs.with_labels([wanted], job.id, self._instances, RUNS_LOOKED_AT_MAX)
        for some in (ids[:1], ids[1:]):
            for other in await self._jobs.get(some, self._requester) if some else ():
                if not (other.progress.attempts or other.progress.cached):
                    continue
                if other.origin.first_output == origin.first_output:
                    if other.origin.instance_name == origin.instance_name:
                        return other
                    fallback = fallback or other
                elif other.origin.spec.group != origin.spec.group:  # One build may need both configurations.
                    fallback = fallback or other
        return fallback

    async def maker(self, user: StoredJob, path: str, file_hash: str) -> StoredJob | None:
        """The last job before `user` that made this input of it."""
        name, folders = posixpath.basename(path), path.split("/")[:-1]
        labels = [file_label(name, file_hash), *map(folder_label, folders[-16:])]
        ids = await self._jobs.with_labels(labels, user.id, self._instances, MAKERS_LOOKED_AT_MAX)
        by_alias = None
        for job_id in ids:
            for job in await self._jobs.get([job_id], self._requester, with_results=True):
                if job.progress.state != jobs_pb2.COMPLETED:
                    continue
                result = job.parsed_result()
                files = [file.path for file in result.output_files[:1000] if file.digest.hash == file_hash]
                if any(f"/{path}".endswith(f"/{made}") for made in files):
                    return job
                folder = next(
                    (one for one in result.output_directories[:1000] if path.startswith(f"{one.path}/")), None
                )
                if folder and await self._may_hold(job, folder, file_hash):
                    return job
                if files and any(alias in path for alias in _ALIASES):
                    by_alias = by_alias or job
        return by_alias

    async def _may_hold(self, job: StoredJob, folder: re_pb.OutputDirectory, file_hash: str) -> bool:
        """Another branch's job may have made the same folder since, with other content."""
        try:
            tree = Digest.from_proto(folder.tree_digest, job.function)
            return tree.size > TREE_BYTES_MAX or file_hash.encode() in await self._storage.read(tree)
        except (MissingBlobs, BadRequest):
            return True
