"""Defines `client.jobs`, which submits, finds, follows and cancels batch jobs."""

import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict, Unpack

from ..common.errors import BadRequest, Exhausted, NotFound, NotReady, TimedOut, Unavailable
from ..common.limits import JOBS_PER_REQUEST_MAX
from ..common.text import checked_text, clip, count
from ..common.units import format_duration
from ..protos import jobs_pb2
from ..storage.digests import digest_function
from . import decode
from .blobs import Blobs, local_errors
from .causes import JobDiff, diff_job
from .command import Command
from .connection import Connection
from .durations import Duration, deadline_after, to_seconds, to_timestamp
from .features import require
from .files import download_outputs
from .fleet import Fleet
from .logs import JOBS, LogReader
from .needs import several
from .pipelines import Pipeline
from .reproduce import reproduce
from .request_ids import naming_unknown_outcome, request_id_or_new
from .streams import Replies
from .submission import (
    COUNT_MAX,
    JobOptions,
    Submission,
    check_keywords,
    check_priority,
    check_range,
    job_ids,
    job_spec,
)
from .sweeps import EachEnv, OnWarning
from .values import Explanation, Job, JobPage, JobState, LogChunk, Output

PAGE_SIZE = 500
# Full records carry their results, so many of them would pass the limit on a message.
IDS_PER_GET_MAX = 200
# A shorter timeout might pass before a stream had told of the jobs that have ended already.
FIRST_ANSWER_SECONDS = 5.0
STOPPING_CHECKED_EVERY_SECONDS = 0.2


class JobFilter(TypedDict, total=False):
    """A job passes if it has one of the values of each keyword, and all of the tags."""

    id: int | Iterable[int]
    name: str | Iterable[str]
    user: str | Iterable[str]
    account: str | Iterable[str]
    group: str | Iterable[str]
    tag: str | Iterable[str]
    pool: str | Iterable[str]
    reservation: str | Iterable[str]
    bot: str | Iterable[str]
    state: str | Iterable[str]
    # These two bound the time of submission. A `timedelta` means that long ago.
    since: datetime | timedelta | None
    until: datetime | timedelta | None


def _state(name: str) -> str:
    if name.upper() not in JobState.__members__:
        raise BadRequest(f"'{clip(name)}' is not a job's state: the states are {', '.join(JobState)}")
    return name.upper()


def _timestamp(moment: datetime | timedelta | None) -> float:
    # 0 means "not set", so a moment before the epoch becomes the one just after it.
    return max(to_timestamp(moment), 1e-6) if moment or isinstance(moment, timedelta) else 0


class Jobs:
    """This is the type of `client.jobs`. Job ids are unique across instances."""

    def __init__(self, connection: Connection, fleet: Fleet, *, all_instances: bool) -> None:
        self._connection, self._fleet = connection, fleet
        self._instances = [] if all_instances else [connection.instance_name]

    def submit(self, command: Command, **options: Unpack[JobOptions]) -> int:
        """Queues one job and returns its id. The job goes on after this client has gone."""
        submission = Submission(self._connection, options.get("request_id", ""))
        submission.add(submission.template(command, job_spec(options)))
        return submission.send()[0]

    def submit_group(
        self,
        commands: Sequence[Command],
        *,
        each: str | Iterable[str] = "",
        each_env: EachEnv | None = None,
        back_to_back: bool = False,
        on_warning: OnWarning = warnings.warn,
        **options: Unpack[JobOptions],
    ) -> list[int]:
        """Queues all of the commands or none, as one group, and returns their ids.

        With `back_to_back` they run in order on one bot and its devices, with nothing between.
        With `each`, the key of a need, the commands are submitted once for each value of that need.
        The values are those that the first command gives, or else those of the bots that fit it.
        `on_warning` is told of each value that is skipped, because no bot or device that has it is working.
        `each_env` does the same with the values of environment variables. Several keys or variables make the product.
        """
        pipeline = Pipeline(self._connection, self._fleet, options, "group")
        if commands:
            pipeline.add(commands, each=each, each_env=each_env, back_to_back=back_to_back, on_warning=on_warning)
        return pipeline.submit()

    def pipeline(self, **options: Unpack[JobOptions]) -> Pipeline:
        """Starts a submission of several steps. The options are the defaults of every step."""
        return Pipeline(self._connection, self._fleet, options)

    def get(self, job_id: int) -> Job:
        return self.get_many([job_id])[0]

    def get_many(self, ids: Iterable[int]) -> list[Job]:
        """Returns the jobs' full records, in the order asked for. Raises `NotFound` if any is unknown."""
        return [decode.job(record) for record in self._records(job_ids(ids))]

    def page(self, size: int = 100, token: str = "", **filters: Unpack[JobFilter]) -> JobPage:
        """Returns at most `size` jobs, newest first. `token` is an earlier page's `next_page`."""
        return self._page(self._filter(filters), size, checked_text(token))

    def latest(self, **filters: Unpack[JobFilter]) -> list[Job]:
        """Returns the jobs that pass the filters, oldest first, without those that have a later copy among them."""
        require(self._connection, "pipelines", "--latest")
        by_original: dict[int, Job] = {}
        for job in self.list(**filters):
            by_original.setdefault(job.retry_of or job.id, job)
        return [*reversed(by_original.values())]

    def why(self, job_id: int, timeout: Duration | None = None) -> Explanation:
        """Says why the job waits, or what state it is in. Raises `TimedOut` if no answer comes within `timeout`."""
        request = jobs_pb2.ExplainJobRequest(id=job_ids(job_id)[0])
        return decode.explanation(self._call("ExplainJob", request, deadline_after(timeout)))

    def watch(self, ids: int | Iterable[int], timeout: Duration | None = None) -> Iterator[Job]:
        """Yields each job as it is now, and again whenever its state, reason or attempt changes, until all end."""
        seen: dict[int, object] = dict.fromkeys(job_ids(ids))
        timeout = None if timeout is None else to_seconds(timeout)
        ends_at = deadline_after(timeout)

        def changed_jobs(records: Iterable[jobs_pb2.Job]) -> Iterator[Job]:
            for job in map(decode.job, records):
                if job.id in seen and seen[job.id] != (status := (job.state, job.reason, len(job.attempts))):
                    seen[job.id] = status
                    if job.has_ended:
                        del seen[job.id]
                    yield job

        def request() -> tuple[str, jobs_pb2.JobIds]:
            return "WatchJobs", jobs_pb2.JobIds(ids=islice(seen, JOBS_PER_REQUEST_MAX))

        try:
            if timeout is not None and timeout < FIRST_ANSWER_SECONDS:
                yield from changed_jobs(self._records(list(seen), FIRST_ANSWER_SECONDS))
            while unfinished := len(seen):
                for reply in Replies(self._connection, JOBS, request, ends_at=ends_at):
                    yield from changed_jobs(reply.jobs)
                    if not seen:
                        return
                if len(seen) == unfinished:
                    raise Unavailable(f"the server stopped reporting on {count(unfinished, 'job')}: wait again")
        except TimedOut:
            if timeout is None:
                raise
            raise TimedOut(
                f"{count(len(seen), 'job')} had not ended after {format_duration(max(timeout, 0))}"
            ) from None

    def wait(self, job_id: int, timeout: Duration | None = None) -> Job:
        """Returns the job once it has ended in any way. Raises `TimedOut` after `timeout` seconds; the job goes on."""
        return self.wait_many([job_id], timeout)[0]

    def wait_many(self, ids: Iterable[int], timeout: Duration | None = None) -> list[Job]:
        ids = job_ids(ids)
        for _ in self.watch(ids, timeout):
            pass
        return self.get_many(ids)

    def logs(self, job_id: int, *, follow: bool = False, attempt: int | None = None) -> Iterator[LogChunk]:
        """Yields the job's output so far. With `follow`, it goes on yielding new output until the job ends.

        It starts with the latest attempt. `attempt`, which counts from 1, asks for that one alone.
        """
        if attempt is not None:
            check_range(attempt, 1, COUNT_MAX, "an attempt's number")
            require(self._connection, "retries", "--attempt")
        if follow:
            # Calls are retried only once the server has answered, and a quiet job's stream may say nothing.
            self.why(job_id)
        else:
            self._record_once_stopped(job_id)
        return iter(LogReader(self._connection, job_id, follow=follow, only_attempt=attempt or 0))

    def output(self, job_id: int, *, attempt: int | None = None) -> tuple[bytes, bytes]:
        """Returns what the job's latest attempt, or that one, has written to stdout and to stderr so far."""
        chunks = list(self.logs(job_ids(job_id)[0], attempt=attempt))
        latest = [chunk for chunk in chunks if chunk.attempt == chunks[-1].attempt]
        stdout, stderr = (b"".join(c.data for c in latest if c.stream == name) for name in ("stdout", "stderr"))
        return stdout, stderr

    def outputs(self, job_id: int) -> tuple[Output, ...]:
        """Returns the job's outputs.

        Like `logs`, `output` and `download`, it first waits for a cancelled command to stop. `get` does not.
        """
        return decode.job(self._record_once_stopped(job_id)).outputs

    def download(self, job_id: int, folder: Path | str) -> list[Path]:
        """Writes an ended job's outputs under `folder`, and returns their paths."""
        record = self._record_once_stopped(job_id)
        if not (job := decode.job(record)).has_ended:
            raise NotReady(f"job {job_id} is {job.state}, so it has no outputs yet: wait for it first")
        return download_outputs(self._blobs(record), record.result, Path(folder)) if job.outputs else []

    def download_group(
        self, group: str | Iterable[str], folder: Path | str, *, on_warning: OnWarning = warnings.warn
    ) -> dict[int, list[Path]]:
        """Writes the outputs of each job of a group under `folder`/ID, and returns their paths by job.

        A job that has not ended, or whose outputs have been evicted, is left out, and `on_warning` is told of it.
        """
        if not (groups := several(group)) or not (ids := sorted(job.id for job in self.list(group=groups))):
            raise NotFound(f"no job is in the group '{clip(', '.join(groups))}': see `matchyard job list`")
        paths = {}
        for job_id in ids:
            try:
                paths[job_id] = self.download(job_id, own := Path(folder, str(job_id)))
                with local_errors("create the folder", own):
                    own.mkdir(parents=True, exist_ok=True)
            except (NotReady, NotFound) as error:
                on_warning(f"skipping job {job_id}: {error}")
        return paths

    def reproduce(self, job_id: int, folder: Path | str) -> Path:
        """Lays out the job's inputs in a new folder, beside a script that runs it here. Returns the script."""
        [record] = self._records(job_ids(job_id))
        return reproduce(self._blobs(record), decode.job(record), Path(folder))

    def cancel(
        self, ids: int | Iterable[int] = (), *, group: str | Iterable[str] = (), tag: str | Iterable[str] = ()
    ) -> list[int]:
        """Cancels the jobs that pass all of what is given, killing those that run. Returns those it cancelled."""
        request = jobs_pb2.CancelJobsRequest(filter=self._chosen("cancel", ids, group, tag))
        return list(self._call("CancelJobs", request).ids)

    def update(
        self,
        ids: int | Iterable[int] = (),
        *,
        group: str | Iterable[str] = (),
        tag: str | Iterable[str] = (),
        priority: int,
    ) -> list[int]:
        """Changes the waiting jobs that pass all of what is given. Returns those, and none that runs or has ended."""
        chosen = self._chosen("change", ids, group, tag)
        request = jobs_pb2.UpdateJobsRequest(filter=chosen, priority=check_priority(priority))
        require(self._connection, "preemption", "`job update`")
        return list(self._call("UpdateJobs", request).ids)

    def retry(
        self,
        ids: int | Iterable[int] = (),
        *,
        group: str | Iterable[str] = (),
        tag: str | Iterable[str] = (),
        failed: bool = False,
        rerun: bool = False,
        request_id: str = "",
    ) -> list[int]:
        """Submits a copy of each ended job, and returns the new ids. The copies wait for each other as the jobs did.

        `group`, `tag` and `failed` choose among the jobs that have not been retried yet. Their copies keep every
        dependency, whereas jobs that are given only by id lose those on jobs that are left out.
        With `rerun`, a copy runs even if the cache has its result, and replaces that.
        """
        request = jobs_pb2.RetryJobsRequest(request_id=request_id_or_new(request_id), rerun=rerun)
        if rerun:
            require(self._connection, "rerun", "--rerun")
        if (groups := several(group)) + (tags := several(tag)) or failed:
            request.filter.CopyFrom(self._chosen("retry", ids, groups, tags))
            if not self._page(request.filter, 1, "").jobs:
                raise NotFound("no job has that group and those tags: `matchyard job list` shows what there is")
            request.filter.states.extend([jobs_pb2.FAILED] if failed else [])
            require(self._connection, "pipelines", "a retry by --group, --tag or --failed")
        else:
            request.ids.extend(job_ids(ids))
        with naming_unknown_outcome(self._connection, request.request_id):
            return list(self._call("RetryJobs", request).ids)

    def diff(self, job_id: int, other: int | None = None, *, with_values: bool = False) -> JobDiff:
        """Says why a job ran, by comparing it with the last run of the same target and output, or with `other`.

        The values of variables are withheld without `with_values`, and always if they are named like secrets.
        """
        return diff_job(self._connection, job_ids(job_id)[0], 0 if other is None else job_ids(other)[0], with_values)

    def prune(self, older_than: Duration) -> int:
        """Forgets jobs, of every instance, that ended more than `older_than` seconds ago. Returns how many."""
        older_than = to_seconds(older_than)
        if not older_than >= 0:
            raise BadRequest(f"an age is 0 seconds or more, not {older_than}")
        return int(self._call("PruneJobs", jobs_pb2.PruneJobsRequest(older_than_seconds=older_than)).pruned)

    def _call(self, name: str, request: Any, ends_at: float | None = None) -> Any:
        return self._connection.call(JOBS, name, request, ends_at=ends_at)

    def _records(self, ids: Sequence[int], timeout_each: float | None = None) -> list[jobs_pb2.Job]:
        """Asks for fewer at a time whenever the records do not fit in one reply."""
        records: list[jobs_pb2.Job] = []
        start, size = 0, IDS_PER_GET_MAX
        while page := ids[start : start + size]:
            try:
                records += self._call("GetJobs", jobs_pb2.JobIds(ids=page), deadline_after(timeout_each)).jobs
                start += len(page)
            except Exhausted:
                if len(page) == 1:
                    raise
                size = len(page) // 2
        return records

    def _record_once_stopped(self, job_id: int) -> jobs_pb2.Job:
        """Waits until the job is no longer stopping. The server limits how long that takes."""
        while (record := self._records(job_ids(job_id))[0]).stopping:
            time.sleep(STOPPING_CHECKED_EVERY_SECONDS)
        return record

    def _blobs(self, record: jobs_pb2.Job) -> Blobs:
        return Blobs(self._connection, record.instance_name, digest_function(record.spec.digest_function))

    def _page(self, chosen: jobs_pb2.JobFilter, size: int, token: str) -> JobPage:
        if size < 1:
            raise BadRequest(f"a page holds at least 1 job, not {size}")
        jobs: list[Job] = []
        while len(jobs) < size:
            wanted = min(size - len(jobs), PAGE_SIZE)
            reply = self._call("ListJobs", jobs_pb2.ListJobsRequest(filter=chosen, page_size=wanted, page_token=token))
            jobs += map(decode.job, reply.jobs)
            if not (token := reply.next_page_token):
                break
        return JobPage(tuple(jobs), token)

    def _chosen(
        self, verb: str, ids: int | Iterable[int], group: str | Iterable[str], tag: str | Iterable[str]
    ) -> jobs_pb2.JobFilter:
        chosen = self._filter(JobFilter(id=ids, group=group, tag=tag))
        if not (chosen.ids or chosen.groups or chosen.tags):
            raise BadRequest(f"say which jobs to {verb}: by id, group or tag")
        if chosen.ids:
            self._records(chosen.ids)  # A mistyped id is an error, and not merely nothing to do.
            del chosen.instance_names[:]
        return chosen

    def _filter(self, filters: JobFilter) -> jobs_pb2.JobFilter:
        check_keywords(filters, JobFilter.__annotations__)
        return jobs_pb2.JobFilter(
            ids=job_ids(filters.get("id", ())),
            names=several(filters.get("name", ())),
            users=several(filters.get("user", ())),
            accounts=several(filters.get("account", ())),
            groups=several(filters.get("group", ())),
            tags=several(filters.get("tag", ())),
            pools=several(filters.get("pool", ())),
            reservations=several(filters.get("reservation", ())),
            bots=several(filters.get("bot", ())),
            states=[jobs_pb2.JobState.Value(_state(name)) for name in several(filters.get("state", ()))],
            since=_timestamp(filters.get("since")),
            until=_timestamp(filters.get("until")),
            instance_names=self._instances,
        )

    # This method comes last, because it hides the built-in `list` from the rest of the class's body.
    def list(self, **filters: Unpack[JobFilter]) -> Iterator[Job]:
        """Yields every job that passes the filters, newest first. They are fetched a page at a time."""
        chosen = self._filter(filters)
        page = self._page(chosen, PAGE_SIZE, "")
        yield from page.jobs
        while page.next_page:
            page = self._page(chosen, PAGE_SIZE, page.next_page)
            yield from page.jobs
