"""Serves the list of bots and each bot's page, with its buttons to drain, quarantine and resume."""

from starlette.responses import Response

from ....common.errors import BadRequest, NotFound
from ....protos import fleet_pb2
from ..request_context import RequestContext
from .filters import choose, parse_needs

BOTS_PER_PAGE = 50
HISTORY_SHOWN = 30
_STATES = {name.lower(): state for name, state in fleet_pb2.Availability.items() if state}
_HOLDS = {name.lower(): hold for name, hold in fleet_pb2.SetHoldRequest.Hold.items()}


async def list_bots(context: RequestContext) -> Response:
    found, why_none, problem = fleet_pb2.BotList(), None, ""
    instance = context.query("instance")
    try:
        request = fleet_pb2.ListBotsRequest(
            instance_name=instance,
            all_instances=not instance,
            needs=parse_needs(context.query("needs")),
            free=bool(context.query("free")),
            states=[choose(_STATES, name, "a bot's state") for name in context.queries("state")],
            page_size=BOTS_PER_PAGE,
            page_token=context.query("page"),
        )
        found = await context.ask("Fleet.ListBots", request)
        if request.needs.properties and not (found.total or request.states) and context.call.sees(instance):
            question = fleet_pb2.ExplainRequest(instance_name=instance, needs=request.needs)
            why_none = await context.ask("Fleet.Explain", question)
    except BadRequest as error:
        problem = str(error)
    farm = await context.ask("Fleet.GetOverview", fleet_pb2.GetOverviewRequest())
    status = 400 if problem else 200
    return await context.render("fleet.html", status, found=found, farm=farm, why_none=why_none, problem=problem)


async def show_bot(context: RequestContext) -> Response:
    bot_id = context.query("id")
    past = await context.ask("Fleet.GetHistory", fleet_pb2.GetHistoryRequest(bot=bot_id, limit=HISTORY_SHOWN))
    try:
        [bot] = (await context.ask("Fleet.ListBots", fleet_pb2.ListBotsRequest(ids=[bot_id], all_instances=True))).bots
    except NotFound:  # Old jobs still link to a bot that the scheduler has forgotten.
        bot = fleet_pb2.Bot(id=bot_id, state=fleet_pb2.DEAD, reason="not seen lately")
    return await context.render("bot.html", bot=bot, jobs=past.jobs[::-1], events=past.events[::-1])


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
