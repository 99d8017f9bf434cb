"""Defines `matchyard build`, which shows what build tools have reported."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from ...common.text import count
from ...common.units import format_duration, format_size
from .. import flags
from ..options import F, connection_options, open_client, verbose_option
from ..output import local_time, note, print_json, print_json_list, print_record, print_table, relay, say

if TYPE_CHECKING:
    from ...client import Build, BuildTest, FlakyTest

_build_id = click.argument("build_id", metavar="ID")
_label = click.option("--label", default="", metavar="TEXT", help="Only the labels that contain this.")


def _filter(flag: str, metavar: str, help_text: str) -> Callable[[F], F]:
    return click.option(flag, multiple=True, metavar=metavar, help=help_text)


@click.group()
@connection_options
@verbose_option
def build() -> None:
    """Find builds, and see their failures and tests. An ID is Bazel's invocation id, or the link that it prints."""


def _command(found: "Build") -> str:
    return " ".join([found.command, *found.patterns]) if found.has_events else count(sum(found.jobs.values()), "job")


def _took(found: "Build") -> str:
    return (
        format_duration((found.ended_at - found.started_at).total_seconds())
        if found.ended_at and found.started_at
        else ""
    )


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {status.lower().replace('_', ' ')}" for status, number in counts.items())


@build.command("list")
@_filter("--user", "NAME", "Only this user's.")
@_filter("--branch", "NAME", "Only those of this branch.")
@_filter("--commit", "SHA", "Only those of the commit that starts so.")
@_filter("--status", "STATUS", "One of running, succeeded, failed, interrupted and disconnected.")
@click.option("--since", type=flags.PAST, help="Started from then on: 2031-05-17T18:30, or 2h for that long ago.")
@click.option("--until", type=flags.PAST, help="Started up to then.")
@click.option("--limit", type=flags.POSITIVE, default=50, show_default=True, metavar="N", help="Only the newest N.")
@flags.reporting_options
def list_builds(limit: int, as_json: bool, **filters: Any) -> None:
    """List builds, newest first, of every instance unless one is named."""
    builds = open_client().builds.list(**filters)
    shown = (one for _, one in zip(range(limit), builds, strict=False))
    if as_json:
        print_json_list(shown)
    else:
        rows = (
            [
                one.id,
                one.status,
                local_time(one.started_at),
                _took(one),
                one.user,
                one.branch,
                one.commit[:10],
                _command(one),
            ]
            for one in shown
        )
        header = ["ID", "STATUS", "STARTED", "TOOK", "USER", "BRANCH", "COMMIT", "COMMAND"]
        print_table(header, rows, may_cut=True, spare=["TOOK", "COMMIT", "BRANCH", "USER", "STARTED"])
    if next(builds, None):
        note("There are more: raise --limit, or add --until.")


@build.command()
@_build_id
@flags.reporting_options
def show(build_id: str, as_json: bool) -> None:
    """Show a build, with its first failure and that failure's output."""
    found = open_client().builds.get(build_id)
    if as_json:
        print_json(found)
        return
    actions = found.cache_hits + found.cache_misses
    fields = {
        "State": f"{found.status} {found.exit_name}".strip() if found.status == "FAILED" else found.status,
        "Command": (found.has_events and _command(found)) or "",
        "Options": list(found.typed_options),
        "User": found.user,
        "Host": found.host,
        "Instance": found.instance_name,
        "Commit": found.commit,
        "Branch": found.branch,
        "CI": found.ci_url,
        "Started": local_time(found.started_at),
        "Took": _took(found),
        "Targets": _counts(found.targets),
        "Tests": _counts(found.tests),
        "Jobs": _counts(found.jobs),
        "Cache hits": f"{found.cache_hits:,} of {count(actions, 'action')}" if actions else "",
        "Notes": list(found.notes),
        "Failures": [
            " ".join(
                filter(None, [one.label, f"(job {one.job_id})" if one.job_id else "", one.message.partition("\n")[0]])
            )
            for one in found.failures
        ],
    }
    print_record(f"Build {found.id}", fields)
    if found.failures and (first := found.failures[0]).output:
        say("")
        say(f"The output of {first.label or 'the build'}:")
        relay("stdout", first.output.rstrip("\n").encode() + b"\n")


def _recent(test: "FlakyTest") -> str:
    return " ".join(run.status.lower() for run in test.recent[:10])


def _test_row(test: "BuildTest") -> list[object]:
    failed = [one for one in test.attempts if one.status != "PASSED"]
    logs = [file.digest for one in failed[-1:] or test.attempts[-1:] for file in one.files if file.name == "test.log"]
    took = "cached" if test.cached else format_duration(test.seconds) if test.attempts else ""
    return [test.label, test.status, took, test.shards or "", test.attempt_count, logs[0] if logs else ""]


@build.command()
@click.argument("build_id", metavar="[ID]", required=False)
@_label
@_filter("--status", "STATUS", "With ID: only those with this status, such as failed or flaky.")
@click.option("--since", type=flags.PAST, help="Without ID: flaky from then on.  [default: 7d]")
@flags.reporting_options
def tests(build_id: str | None, label: str, status: tuple[str, ...], since: datetime | None, as_json: bool) -> None:
    """List a build's tests, the worst first. Without ID, list the tests that were flaky in any build."""
    if (status and build_id is None) or (since and build_id is not None):
        raise click.UsageError("--status is for one build's tests, and --since for the flaky tests of all builds")
    builds = open_client().builds
    if build_id is not None:
        results = builds.tests(build_id, label=label, status=status)
        if as_json:
            print_json_list(results)
        else:
            print_table(["TEST", "STATUS", "TOOK", "SHARDS", "ATTEMPTS", "LOG"], map(_test_row, results), spare=["LOG"])
    elif as_json:
        print_json_list(builds.flaky_tests(label=label, since=since))
    else:
        rows = (
            [one.label, one.runs, one.flaky, one.failed, local_time(one.last_flaky_at), _recent(one)]
            for one in builds.flaky_tests(label=label, since=since)
        )
        print_table(["TEST", "RUNS", "FLAKY", "FAILED", "LAST FLAKY", "RECENT"], rows, may_cut=True)


@build.command()
@_build_id
@_label
@_filter("--status", "STATUS", "One of failed, unfinished, skipped and built.")
@flags.reporting_options
def targets(build_id: str, label: str, status: tuple[str, ...], as_json: bool) -> None:
    """List a build's targets, the worst first."""
    found = open_client().builds.targets(build_id, label=label, status=status)
    if as_json:
        print_json_list(found)
    else:
        rows = ([one.label, one.status, one.kind, one.message] for one in found)
        print_table(["TARGET", "STATUS", "KIND", "MESSAGE"], rows, may_cut=True)


@build.command()
@_build_id
@click.argument("label")
@flags.reporting_options
def outputs(build_id: str, label: str, as_json: bool) -> None:
    """List the files that a build made for one target. `cas download-file` takes their digests."""
    files = open_client().builds.outputs(build_id, label)
    if as_json:
        print_json_list(files)
    else:
        rows = ([one.name, one.digest and format_size(one.digest.size), one.digest] for one in files)
        print_table(["FILE", "SIZE", "DIGEST"], rows)


@build.command()
@_build_id
@connection_options
@verbose_option
def console(build_id: str) -> None:
    """Print what a build's tool has printed so far."""
    relay("stdout", open_client().builds.console(build_id).encode())


@build.command()
@_build_id
@flags.reporting_options
def why(build_id: str, as_json: bool) -> None:
    """Say why a build's actions ran, grouped by their first cause."""
    found = open_client().builds.why(build_id)
    if as_json:
        print_json(found)
        return
    for group in found.groups:
        say(f"{count(group.actions, 'action')} ran because {group.cause.text}")
        for job_id, target in group.examples[:3]:
            say(f"  job {job_id}  {target}")
    if found.unlisted:
        say(f"{count(found.unlisted, 'action')} had other causes.")
    if not found.executed:
        say("The build ran no action here.")
    if found.is_cut:
        note("The build has more jobs than the limit, so only its first ones are explained.")
