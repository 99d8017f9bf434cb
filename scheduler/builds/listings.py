"""Lists builds, and the tests that were flaky in them."""

import math
import time
from functools import partial

from ...common.errors import BadRequest
from ...protos import builds_pb2
from ...protos.build_records_pb2 import BuildRecord
from ...protos.builds_pb2 import Build, FlakyTest, Test
from ..database.builds import search
from ..database.builds.rows import BuildRow
from ..database.connections import Database
from ..identity import Requester
from . import summaries
from .job_tables import JobTables, chosen_instances
from .paging import page_size, read_token, token_of, whole

VALUES_PER_FILTER_MAX = 100
BUILDS_PER_PAGE_MAX = 200
# A page of builds ends early once it has counted this many jobs, or has passed over this many builds.
JOBS_COUNTED_MAX, BUILDS_LOOKED_AT_MAX = 200_000, 1000
FLAKY_TESTS_MAX, FLAKY_TESTS_PER_PAGE_MAX = 10_000, 100
FLAKY_SINCE_SECONDS = 7 * 86400
RECENT_RUNS = 20


def _check_times(*times: float) -> None:
    if any(map(math.isnan, times)):
        raise BadRequest("a time is a number of seconds since 1970")


class Listings:
    def __init__(self, database: Database, jobs: JobTables) -> None:
        self._database, self._jobs = database, jobs

    async def builds(self, request: builds_pb2.ListBuildsRequest, requester: Requester) -> builds_pb2.BuildList:
        chosen, size = request.filter, page_size(request.page_size, BUILDS_PER_PAGE_MAX)
        _check_times(chosen.since, chosen.until)
        for field, values in chosen.ListFields():
            if not isinstance(values, float) and len(values) > VALUES_PER_FILTER_MAX:
                raise BadRequest(f"the filter has {len(values):,} {field.name}; the limit is {VALUES_PER_FILTER_MAX}")
        chosen.instance_names[:] = chosen_instances(requester, chosen.instance_names)
        position = read_token(request.page_token, float, whole) if request.page_token else (math.inf, 0)
        await self._jobs.catch_up()
        reply, counted, looked_at = builds_pb2.BuildList(), 0, 0
        while candidates := await self._next_builds(chosen, position, size + 1):
            for one in candidates:
                if len(reply.builds) == size or counted > JOBS_COUNTED_MAX or looked_at == BUILDS_LOOKED_AT_MAX:
                    reply.next_page_token = token_of(*position)
                    return reply
                position, looked_at = (one.started_at, one.key), looked_at + 1
                if isinstance(one, BuildRow):
                    reply.builds.append(summaries.from_row(one))
                elif build := await self._from_jobs(one):
                    counted += sum(build.jobs.values())
                    if not chosen.statuses or build.status in chosen.statuses:
                        reply.builds.append(build)
        return reply

    async def _next_builds(
        self, chosen: builds_pb2.BuildFilter, before: search.Position, limit: int
    ) -> list[BuildRow | search.JobBuild]:
        now = time.time()
        found: list[BuildRow | search.JobBuild] = await self._database.read(
            lambda session: [
                *search.with_events(session, chosen, before, now, limit),
                *search.without_events(session, chosen, before, limit),
            ]
        )
        return sorted(found, key=lambda one: (one.started_at, one.key), reverse=True)[:limit]

    async def _from_jobs(self, build: search.JobBuild) -> Build | None:
        [group] = await self._jobs.groups([(build.id, [build.instance])])
        return group and summaries.from_jobs(group, build.instance)

    async def flaky_tests(
        self, request: builds_pb2.ListFlakyTestsRequest, requester: Requester
    ) -> builds_pb2.FlakyTestList:
        _check_times(request.since)
        since, instances = request.since or time.time() - FLAKY_SINCE_SECONDS, request.instance_names
        find = partial(search.flaky_tests, since=since, instances=chosen_instances(requester, instances))
        found = await self._database.read(partial(find, limit=FLAKY_TESTS_MAX))
        found = [(name, instance) for name, instance in found if request.label.encode() in name]
        [start] = read_token(request.page_token, whole) if request.page_token else [0]
        end = start + page_size(request.page_size, FLAKY_TESTS_PER_PAGE_MAX)
        reply = builds_pb2.FlakyTestList(next_page_token=token_of(end) if end < len(found) else "")
        for name, instance in found[start:end]:
            query = partial(search.runs_of_test, name=name, instance=instance, since=since, limit=RECENT_RUNS)
            reply.tests.append(_flaky_test(name.decode(), await self._database.read(query)))
        return reply


def _flaky_test(label: str, runs: search.TestRuns) -> FlakyTest:
    test = FlakyTest(label=label)
    for status, number, last_at in runs.by_status:
        test.runs += number
        if status == Test.FLAKY:
            test.flaky, test.last_flaky_at = number, last_at
        elif status != Test.PASSED:
            test.failed += number
    for status, ran_at, results, record in runs.recent:
        build = BuildRecord.FromString(record).build
        test.instance_name = build.instance_name
        test.recent.add(
            build_id=build.id,
            status=Test.Status.ValueType(status),
            started_at=ran_at,
            seconds=sum(one.seconds for one in builds_pb2.TestList.FromString(results).tests),
            commit=build.commit,
            branch=build.branch,
        )
    return test
