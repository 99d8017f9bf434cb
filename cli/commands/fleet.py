"""Defines `matchyard fleet`, which lists and manages bots and their devices."""

import math
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING

import click

from ...common.errors import NotFound
from ...common.text import clip, count
from .. import flags, views
from ..options import DURATION, connection_options, open_client, verbose_option
from ..output import note, print_json, print_json_list, say
from .fleet_run import run

if TYPE_CHECKING:
    from ...client import Bot
    from ...client.fleet import Fleet

HISTORY_MAX = 1000
JOBS_NAMED_MAX = 10


def _check_handle(ctx: click.Context, param: click.Parameter, handle: str | None) -> str:
    if handle == "":  # This most likely comes from a shell variable that is not set.
        raise click.BadParameter("it is empty: name a device, or leave the flag out for the whole bot")
    return handle or ""


_some_bots = click.argument("ids", nargs=-1, required=True, metavar="ID...")
_device = click.option("--device", callback=_check_handle, metavar="HANDLE", help="Only this device of the bot.")


@click.group()
@connection_options
@verbose_option
def fleet() -> None:
    """Inspect and manage bots and their devices."""


fleet.add_command(run)


@fleet.command("list")
@flags.need_options
@click.option("--free", is_flag=True, help="Only those that could start such a job now.")
@flags.reporting_options
def list_bots(free: bool, as_json: bool) -> None:
    """List the bots that fit the needs given, of every instance unless one is named."""
    client = open_client()
    needs = flags.needs(client)
    bots = client.fleet.list(needs, free=free)
    (print_json_list if as_json else views.print_bots)(bots)
    if not (bots or as_json):
        note("No bot matches: `matchyard explain` says why." if needs or free else "Add a bot with `matchyard bot`.")


@fleet.command()
@_some_bots
@flags.reporting_options
def show(ids: tuple[str, ...], as_json: bool) -> None:
    """Show all that is known of some bots."""
    bots = open_client().fleet.get_many(ids)
    if as_json:
        print_json(bots)
    else:
        views.print_each(bots, views.print_bot)


@fleet.command()
@flags.need_options
@flags.reporting_options
def devices(as_json: bool) -> None:
    """List the attached and missing devices of the bots that fit the needs given."""
    client = open_client()
    (print_json_list if as_json else views.print_devices)(client.fleet.devices(flags.needs(client), missing=True))


@fleet.command()
@flags.reporting_options
def presets(as_json: bool) -> None:
    """List the server's presets, and the needs that each stands for."""
    found = open_client().fleet.presets()
    if as_json:
        print_json([{"name": name, "needs": needs} for name, needs in found.items()])
    elif found:
        views.print_presets(found)
    else:
        note("There are no presets: add them to the server's --config.")


@fleet.command()
@click.argument("bot_id", metavar="BOT")
@click.option(
    "--between", type=flags.JOB_ID, nargs=2, metavar="JOB JOB", help="From the start of one job to the end of another."
)
@click.option(
    "--limit",
    type=click.IntRange(1, HISTORY_MAX),
    default=100,
    show_default=True,
    metavar="N",
    help="The newest N jobs, and as many events.",
)
@flags.reporting_options
def history(bot_id: str, between: tuple[int, int] | None, limit: int, as_json: bool) -> None:
    """Show what ran on a bot and what happened to it, oldest first."""
    found = open_client().fleet.history(bot_id, between=between, limit=limit)
    if as_json:
        print_json(found)
    else:
        views.print_history(bot_id, found)
    if limit in (len(found.jobs), len(found.events)):
        note(f"Only the newest {limit:,} are shown: raise --limit, or see `matchyard job list --bot`.")


def _change_holds(
    ids: tuple[str, ...],
    device: str,
    as_json: bool,
    change: Callable[["Fleet", str], "Bot"],
    *,
    resumes: bool = False,
    wait_seconds: float | None = None,
) -> None:
    farm = open_client().fleet
    if len(ids) > 1:
        # All bots are checked first, so that one mistake changes none of them. `resume` skips the check for the
        # device, because a held device may be unplugged, and is then not always listed.
        for bot in farm.get_many(ids):
            if device and not resumes and all(one.handle != device for one in bot.devices + bot.missing_devices):
                raise NotFound(
                    f"the bot '{clip(bot.id)}' has no device '{clip(device)}': see `matchyard fleet devices`"
                )
    bots = [change(farm, bot_id) for bot_id in ids]
    if wait_seconds is not None and (busy := [bot.id for bot in bots if bot.job_ids]):
        drained = {bot.id: bot for bot in farm.wait_drained(busy, wait_seconds, device=device, on_progress=note)}
        bots = [drained.get(bot.id, bot) for bot in bots]
    if as_json:
        print_json(bots)
        return
    for bot in bots:
        if held := next((one for one in bot.devices + bot.missing_devices if one.handle == device), None):
            say(f"{held.handle} on {bot.id} is {held.state}" + (f": {held.reason}" if held.reason else ""))
        else:
            say(f"{bot.id} is {views.bot_status(bot)}")


@fleet.command()
@_some_bots
@_device
@click.option("--reason", default="", metavar="TEXT", help="Why, for others to read.")
@click.option("--wait", is_flag=True, help="Return only once their jobs have ended.")
@click.option("--timeout", type=DURATION, help="Give up waiting after this long, with exit code 1. The drain stays.")
@flags.reporting_options
def drain(ids: tuple[str, ...], device: str, reason: str, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Let bots finish what they run, and give them no more until `resume`."""
    if timeout is not None and not wait:
        raise click.UsageError("--timeout needs --wait")
    _change_holds(
        ids,
        device,
        as_json,
        lambda farm, bot_id: farm.drain(bot_id, device=device, reason=reason),
        wait_seconds=math.inf if wait and timeout is None else timeout,
    )


@fleet.command()
@_some_bots
@_device
@click.option("--reason", required=True, metavar="TEXT", help="What is wrong, for others to read.")
@flags.reporting_options
def quarantine(ids: tuple[str, ...], device: str, reason: str, as_json: bool) -> None:
    """Mark bots as broken, and give them no work until `resume`."""
    _change_holds(ids, device, as_json, lambda farm, bot_id: farm.quarantine(bot_id, reason, device=device))


@fleet.command()
@_some_bots
@_device
@flags.reporting_options
def resume(ids: tuple[str, ...], device: str, as_json: bool) -> None:
    """End a drain or a quarantine."""
    _change_holds(ids, device, as_json, lambda farm, bot_id: farm.resume(bot_id, device=device), resumes=True)


@fleet.command()
@click.argument("name")
@click.argument("ids", nargs=-1, metavar="[BOT]...")
@click.option("--until", type=flags.FUTURE, help="When it ends: 2031-05-17T18:30, or 2h for that long.")
@click.option("--for", "after", type=flags.LATER_BY, help="How long it lasts, such as 2h or 1:30:00.")
@click.option("--release", is_flag=True, help="Free these bots now, or all of the reservation's.")
@_device
@flags.reporting_options
def reserve(
    name: str,
    ids: tuple[str, ...],
    device: str,
    until: datetime | None,
    after: datetime | None,
    release: bool,
    as_json: bool,
) -> None:
    """Keep bots, or one device, for jobs submitted with `--reservation NAME`.

    \b
    Examples:
      matchyard fleet reserve release-tests lab-1 lab-2 --until 4h
      matchyard fleet reserve debugging lab-1 --device R5CT10 --for 1h
    """
    if sum(map(bool, (until, after, release))) != 1:
        raise click.UsageError("give one of --until, --for and --release")
    until = until or after
    if until and not ids:
        raise click.UsageError("name the bots to reserve, after the reservation's name")
    farm = open_client().fleet
    bots = farm.reserve(name, ids, until, device=device) if until else farm.release(name, ids, device=device)
    if as_json:
        print_json_list(bots)
    elif device:
        views.print_devices(one for one in bots[0].devices + bots[0].missing_devices if one.handle == device)
    elif bots:
        views.print_bots(bots)
    if not device:
        whole = sum(bot.reservation == name for bot in bots)
        parts = f", and devices of {count(len(bots) - whole, 'other')}" if whole < len(bots) else ""
        note(f"Reservation {name} holds {count(whole, 'bot')}{parts}.")
    elif until and (job_id := next((one.job_id for one in bots[0].devices if one.handle == device), None)):
        note(f"Job {job_id} still has the device, until it ends.")


@fleet.command()
@_some_bots
@_device
@flags.reporting_options
def forget(ids: tuple[str, ...], device: str, as_json: bool) -> None:
    """Retire dead bots, or a missing device, with their holds. Jobs that are pinned to them fail."""
    farm, failed = open_client().fleet, list[int]()
    for bot_id in dict.fromkeys(ids):
        failed += (job_ids := farm.forget(bot_id, device=device))
        if not as_json:
            named = ", ".join(map(str, job_ids[:JOBS_NAMED_MAX])) + (", …" if len(job_ids) > JOBS_NAMED_MAX else "")
            jobs = f"; {count(len(job_ids), 'pinned job')} failed: {named}" if job_ids else ""
            say(f"{f'{device} on ' if device else ''}{bot_id} is forgotten{jobs}")
    if as_json:
        print_json({"failed_job_ids": failed})


@fleet.command("on-demand")
@flags.reporting_options
def on_demand(as_json: bool) -> None:
    """List the on-demand entries, with the bots that each wants and has."""
    found = open_client().fleet.on_demand()
    if as_json:
        print_json_list(found)
    elif found:
        views.print_on_demand(found)
    else:
        note("There are no on-demand entries: add them to the server's --config.")
