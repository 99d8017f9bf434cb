"""Serves the lists of builds and of flaky tests."""

from starlette.responses import Response

from ....common.errors import BadRequest
from ....protos import builds_pb2
from ..request_context import RequestContext
from .filters import choose, spellings, timestamp
from .sample_commands import SampleCommands

BUILDS_PER_PAGE = TESTS_PER_PAGE = 50
STATUSES = {name.lower(): status for name, status in builds_pb2.Build.Status.items() if status}


async def list_builds(context: RequestContext) -> Response:
    found, problem = builds_pb2.BuildList(), ""
    try:
        chosen = builds_pb2.BuildFilter(
            users=spellings(context.queries("user")),
            branches=spellings(context.queries("branch")),
            commits=filter(None, map(str.strip, context.queries("commit"))),
            statuses=[choose(STATUSES, name, "a build's status") for name in context.queries("status")],
            since=timestamp(context.query("since")),
            until=timestamp(context.query("until")),
            instance_names=[name.strip() for name in context.queries("instance")],
        )
        request = builds_pb2.ListBuildsRequest(
            filter=chosen, page_size=BUILDS_PER_PAGE, page_token=context.query("page")
        )
        found = await context.ask("Builds.ListBuilds", request)
    except BadRequest as error:
        problem = str(error)
    values = {"found": found, "statuses": STATUSES, "problem": problem, "commands": SampleCommands(context)}
    return await context.render("builds/list.html", 400 if problem else 200, **values)


async def list_flaky_tests(context: RequestContext) -> Response:
    found, problem = builds_pb2.FlakyTestList(), ""
    try:
        request = builds_pb2.ListFlakyTestsRequest(
            since=timestamp(context.query("since")),
            label=context.query("label").strip(),
            instance_names=[name.strip() for name in context.queries("instance")],
            page_size=TESTS_PER_PAGE,
            page_token=context.query("page"),
        )
        found = await context.ask("Builds.ListFlakyTests", request)
    except BadRequest as error:
        problem = str(error)
    return await context.render("builds/flaky.html", 400 if problem else 200, found=found, problem=problem)
