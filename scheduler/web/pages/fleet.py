"""Serves the list of bots and each bot's page, with its buttons to drain, quarantine and resume."""

from typing import NamedTuple

from starlette.responses import Response

from ....common.errors import BadRequest, NotFound
from ....protos import fleet_pb2, jobs_pb2
from ....protos.job_phases import mishap_of
from ..request_context import RequestContext
from .filters import choose, parse_needs

BOTS_PER_PAGE = 50
HISTORY_SHOWN = 30
_MISSING = "missing"
_STATES = {name.lower(): state for name, state in fleet_pb2.Availability.items() if state}
_HOLDS = {name.lower(): hold for name, hold in fleet_pb2.SetHoldRequest.Hold.items()}


async def list_bots(context: RequestContext) -> Response:
    found, why_none, problem = fleet_pb2.BotList(), None, ""
    instance, states = context.query("instance").strip(), [name.lower() for name in context.queries("state")]
    try:
        request = fleet_pb2.ListBotsRequest(
            instance_name=instance,
            all_instances=not instance,
            needs=parse_needs(context.query("needs")),
            free=bool(context.query("free")),
            states=[choose(_STATES, name, "a bot's state") for name in states if name != _MISSING],
            missing_devices=_MISSING in states,
            by_holds=True,
            page_size=BOTS_PER_PAGE,
            page_token=context.query("page"),
        )
        found = await context.ask("Fleet.ListBots", request)
        if (request.needs.properties or request.free) and not found.totals.get(""):
            question = fleet_pb2.ExplainRequest(instance_name=instance, all_instances=not instance, needs=request.needs)
            why_none = await context.ask("Fleet.Explain", question)
    except BadRequest as error:
        problem = str(error)
    return await context.render("fleet.html", 400 if problem else 200, found=found, why_none=why_none, problem=problem)


class Run(NamedTuple):
    """A job's last attempt on one bot."""

    job: jobs_pb2.Job
    attempt: jobs_pb2.Attempt
    mishap: str  # This says what became of the attempt, unless the job's own state does.


def _run_on(job: jobs_pb2.Job, bot_id: str) -> Run:
    index = max(index for index, attempt in enumerate(job.attempts) if attempt.bot == bot_id)
    return Run(job, job.attempts[index], mishap_of(job, index))


async def show_bot(context: RequestContext) -> Response:
    bot_id = context.query("id")
    past = await context.ask("Fleet.GetHistory", fleet_pb2.GetHistoryRequest(bot=bot_id, limit=HISTORY_SHOWN))
    try:
        [bot] = (await context.ask("Fleet.ListBots", fleet_pb2.ListBotsRequest(ids=[bot_id], all_instances=True))).bots
    except NotFound:  # Old jobs still link to a bot that the scheduler has forgotten.
        bot = fleet_pb2.Bot(id=bot_id, state=fleet_pb2.DEAD, reason="not seen lately")
        may_hold = False
    else:
        may_hold = context.may("Fleet.SetHold") and (context.sees_all or bool(bot.instance_name))
    runs = [_run_on(job, bot_id) for job in past.jobs[::-1]]
    return await context.render("bot.html", bot=bot, may_hold=may_hold, runs=runs, events=past.events[::-1])


async def set_hold(context: RequestContext) -> Response:
    form = await context.form()
    request = fleet_pb2.SetHoldRequest(
        bot=context.query("bot"),
        device=context.query("device"),
        hold=choose(_HOLDS, form.get("hold", ""), "a hold"),
        reason=form.get("reason", "").strip(),
    )
    await context.ask("Fleet.SetHold", request)
    return context.redirect("/fleet/bot", id=request.bot)
