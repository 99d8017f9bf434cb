"""Defines `matchyard fleet run`, which runs a script once on every matching bot."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...common.errors import BadRequest, NotFound, NotReady, SetupError
from ...common.text import clip, count, natural_key, printable
from .. import flags, views
from ..options import DURATION, open_client
from ..output import note, print_ids, print_json, relay
from ..progress import follow, how_to_follow, with_outputs

if TYPE_CHECKING:
    from ...client import Bot, Client, Digest, Job, Rollout


def _source(script: str, name: str) -> "Path | Digest":
    from ...client import Digest

    if os.path.lexists(script):
        return Path(script)
    try:
        digest = Digest.parse(script)
    except BadRequest:
        raise SetupError(f"there is no file {clip(script)}, and it is not a digest (HASH/SIZE) either") from None
    if not name:
        raise click.UsageError("a stored digest needs --name")
    return digest


def _print_output(client: "Client", job: "Job", stream: str) -> None:
    """Prints the job's stdout and stderr to the same stream, so that both stay under their heading."""
    relay(stream, f"--- {printable(f'{job.bot}, job {job.id}: {views.outcome(job)}')}\n".encode())
    is_line_open = False
    try:
        for chunk in client.jobs.logs(job.id):
            relay(stream, chunk.data)
            is_line_open = not chunk.data.endswith(b"\n")
    except (NotReady, NotFound) as error:
        note(f"Warning: cannot show the output of job {job.id}: {error}")
    if is_line_open:
        relay(stream, b"\n")


def _why_skipped(bot: "Bot", reservation: str) -> str:
    if bot.state.takes_work and bot.reservation == reservation:
        return "whose devices that fit are drained, quarantined, reserved or out of service"
    aside = ", outside the reservation" if bot.state.takes_work and not bot.reservation else ""
    return f"which is {views.bot_status(bot)}{aside}"


def _report_rollout(
    client: "Client", rollout: "Rollout", needs: list[tuple[str, str]], named: list[str], reservation: str
) -> None:
    for bot in rollout.skipped:
        note(f"Warning: skipping {bot.id}, {_why_skipped(bot, reservation)}")
    for bot_id in sorted(set(named).difference(bot.id for bot in (*rollout.bots, *rollout.skipped)), key=natural_key):
        note(f"Warning: skipping {bot_id}, which does not fit the needs: see `matchyard fleet show`")
    if not rollout.bots:
        if rollout.skipped or named:
            cause = f"every bot that {'was named' if named else 'does'} was skipped"
        else:
            cause = client.fleet.explain(needs).summary
        raise NotReady(f"no healthy bot matches: {cause}")
    note(f"{count(len(rollout.job_ids), 'job')} on {count(len(rollout.bots), 'bot')}, in group {rollout.group}")


def _warn_of_dead_bots(client: "Client", jobs: "list[Job]") -> None:
    succeeded = {job.bot for job in jobs if not job.exit_status}
    if dead := [bot.id for bot in client.fleet.list() if bot.id in succeeded and bot.state == "dead"]:
        named = clip(", ".join(dead), 200)
        note(f"Warning: the script succeeded on {named}, now dead: --await-restart makes that a failure")


@click.command()
@click.argument("script")
@click.argument("arguments", nargs=-1, metavar="[-- ARGS...]")
@flags.need_options
@click.option("--serial", is_flag=True, help="One bot at a time, in natural order.")
@click.option("--batches", type=flags.POSITIVE, metavar="N", help="N bots at a time, each batch after the last.")
@click.option("--repeat", type=flags.POSITIVE, default=1, metavar="N", help="Run N times on each bot.")
@click.option("--stop-after-failures", type=flags.POSITIVE, metavar="N", help="Start no more once N have failed.")
@click.option(
    "--await-restart", type=DURATION, help="Fail a job unless its bot restarts and is healthy within this time."
)
@flags.run_options
@flags.job_options
@click.option("--show-output", is_flag=True, help="Print the output of successes too.")
@click.option("--no-wait", is_flag=True, help="Print the jobs' ids and return.")
@flags.reporting_options
def run(
    script: str,
    arguments: tuple[str, ...],
    serial: bool,
    batches: int | None,
    env: tuple[tuple[str, str], ...],
    timeout: float | None,
    grace: float | None,
    name: str,
    show_output: bool,
    no_wait: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Run SCRIPT once on every matching healthy bot.

    Prints each failure's output, and exits with the highest exit code, or 1 if no bot matches. The jobs are a group on
    the server, and go on if this command is stopped.

    SCRIPT needs no executable bit, and .py, .pyz and .zip files run with python3. SCRIPT may also be the digest of
    a stored file or folder, with --name giving the script's file name. If the folder has no such file, ARGS are the
    command.

    \b
    Example:
      matchyard fleet run --pool lab --batches 5 --stop-after-failures 1 upgrade.sh -- 1.4
    """
    from ...client.values import worst_exit_status

    if serial and batches:
        raise click.UsageError("give --serial or --batches, not both")
    source = _source(script, name)
    client = open_client()
    needs = flags.needs(client)
    command = client.script(source, arguments, name=name)
    command = replace(command, needs=needs, env=dict(env), timeout=timeout, grace=grace)
    rollout = client.fleet.run(command, batch_size=1 if serial else batches, name=name or Path(script).name, **options)
    _report_rollout(client, rollout, needs, options["bots"], options["reservation"])
    if no_wait:
        print_ids(rollout.job_ids, as_json)
        note(how_to_follow(rollout.job_ids, rollout.group))
        return

    def on_end(job: "Job") -> None:
        if job.attempts and (job.exit_status or show_output):
            _print_output(client, job, "stderr" if as_json else "stdout")

    jobs = follow(client, rollout.job_ids, group=rollout.group, on_end=on_end)
    note(views.count_by_state(jobs))
    if options["await_restart"] is None:
        _warn_of_dead_bots(client, jobs)
    if as_json:
        print_json(with_outputs(client, jobs))
    sys.exit(worst_exit_status(jobs))
