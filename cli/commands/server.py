"""Defines `matchyard server`, and `matchyard up`, which starts a local bot as well."""

from pathlib import Path
from typing import Any

import click

from ...common.errors import BadRequest
from ...common.limits import KIB, MIB, SLOTS_MAX
from ...common.paths import user_data_dir
from ...common.units import parse_duration, parse_size
from ..flags import combine_options
from ..options import (
    Parsed,
    check_registry_auth,
    log_format_option,
    persistent_workers_option,
    pull_images_option,
    registry_auth_option,
    sandbox_option,
    start_logging,
    verbose_option,
)
from ..output import note, say

TIMEOUT_SECONDS_MIN = 0.1
STORAGE_BYTES_MIN = MIB


def _parse_timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < TIMEOUT_SECONDS_MIN:
        raise BadRequest("it has to be at least 100ms")
    return seconds


def _parse_storage(text: str) -> int:
    if (size := parse_size(text)) < STORAGE_BYTES_MIN:
        raise BadRequest("it has to be at least 1MiB")
    return size


def _parse_window(text: str) -> int:
    if not 256 * KIB <= (size := parse_size(text)) <= 64 * MIB:
        raise BadRequest("it has to be from 256KiB to 64MiB")
    return size


def _with_default(flag: str, default: str, help_text: str, **options: Any) -> Any:
    return click.option(flag, default=default, show_default=True, help=help_text, **options)


def _file(flag: str, help_text: str) -> Any:
    return click.option(flag, type=click.Path(path_type=Path), metavar="FILE", help=help_text)


def _check_origin(text: str) -> str:
    from ...scheduler.assets.origins import parse_rule

    parse_rule(text)
    return text


def _size(flag: str, help_text: str) -> Any:
    return click.option(flag, type=Parsed("size", _parse_storage), help=help_text)


def _timeout(flag: str, default: str, help_text: str) -> Any:
    return _with_default(flag, default, help_text, type=Parsed("duration", _parse_timeout))


data_dir_option = click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=lambda: user_data_dir() / "server",
    metavar="FOLDER",
    help="The folder for jobs, the cache and blobs.  [default: matchyard/server in your data folder]",
)
store_option = click.option(
    "--store",
    default="",
    metavar="URL",
    envvar="MATCHYARD_STORE",
    help="Keep jobs, the cache and tokens in PostgreSQL: postgresql://… [env: MATCHYARD_STORE]",
)
blobs_option = click.option("--blobs", default="", metavar="URL", help="Keep blobs in S3: s3://BUCKET/PREFIX.")
max_storage_option = _with_default(
    "--max-storage", "20GiB", "Evict the least recently used blobs past this.", type=Parsed("size", _parse_storage)
)

_server_options = combine_options(
    _with_default(
        "--listen", "127.0.0.1:50051", "The address for clients and bots. Also unix:PATH.", metavar="HOST:PORT"
    ),
    _with_default(
        "--transport",
        "auto",
        "The gRPC server. `auto` takes h2corn, which is faster, if the extra `fast` is installed. "
        "[env: MATCHYARD_TRANSPORT]",
        type=click.Choice(["auto", "grpcio", "h2corn"]),
        envvar="MATCHYARD_TRANSPORT",
    ),
    _with_default(
        "--receive-window",
        "1088KiB",
        "How much of an upload may be on its way. Raise it for callers that are far away.",
        type=Parsed("size", _parse_window),
    ),
    _with_default("--http", "127.0.0.1:8980", "The address for the dashboard and metrics.", metavar="HOST:PORT|off"),
    click.option("--public-url", default="", metavar="URL", help="The dashboard as users reach it, if not at --http."),
    data_dir_option,
    _file("--config", "A TOML file of presets, aliases, caps, JWT issuers and certificates' roles."),
    max_storage_option,
    _size(
        "--max-action-cache", "Evict the least recently used results past this.  [default: a tenth of --max-storage]"
    ),
    _size("--max-history", "Forget the oldest ended jobs past this.  [default: no limit]"),
    _with_default(
        "--max-builds", "2GiB", "Forget the events of the oldest builds past this.", type=Parsed("size", _parse_storage)
    ),
    click.option(
        "--fetch-from",
        type=Parsed("host", _check_origin),
        multiple=True,
        metavar="HOST[:PORT]",
        help="Download files from there for clients. '*' is any part of a public host's name. Repeatable.",
    ),
    click.option(
        "--fetch-proxy",
        default="",
        metavar="URL",
        envvar="MATCHYARD_FETCH_PROXY",
        help="Make those downloads through this HTTP proxy. [env: MATCHYARD_FETCH_PROXY]",
    ),
    _timeout("--unmatched-timeout", "60s", "Fail an action that no known bot could run after this long."),
    _timeout("--unwatched-timeout", "60s", "Cancel an action whose client has been gone for this long."),
    _timeout("--bot-timeout", "30s", "Treat a bot as dead after this much silence."),
    _timeout("--job-retention", "30d", "Forget jobs and builds after this long."),
    click.option("--fsync", is_flag=True, help="Lose nothing even in a power cut, at a cost in speed."),
    click.option(
        "--cpu-affinity/--no-cpu-affinity",
        default=True,
        help="Keep threads on fixed cores while the load is light, so that calls are quicker.  [default: on]",
    ),
    click.option("--auth", is_flag=True, help="Require a token, a JWT or a client certificate from every caller."),
    _file("--tls-cert", "Serve TLS, for gRPC and HTTP, with this certificate chain."),
    _file("--tls-key", "The private key of --tls-cert."),
    _file("--tls-client-ca", "Require a certificate signed by this authority from every gRPC caller."),
    click.option("--insecure", is_flag=True, help="Listen beyond this machine without both --auth and TLS."),
    store_option,
    blobs_option,
    click.option(
        "--peer-listen",
        default="",
        metavar="HOST:PORT",
        help="The address for the other replicas.  [default: any port on the host of --listen]",
    ),
    click.option("--advertise", default="", metavar="HOST[:PORT]", help="Where other replicas reach --peer-listen."),
    log_format_option,
    verbose_option,
)


@click.command()
@_server_options
@click.option("--check", is_flag=True, help="Validate the flags, --config and the certificates, and exit.")
def server(log_format: str, check: bool, **given: Any) -> None:
    """Start a server. It runs until SIGTERM or Ctrl-C, and loses nothing if it is killed.

    SIGHUP makes it read --config and its certificates again.
    """
    from ...scheduler.startup.checks import check_settings
    from ...scheduler.startup.process import serve
    from ...scheduler.startup.settings import Settings

    start_logging(log_format, service=True)
    if not check:
        serve(Settings(**given))
        return
    trust = check_settings(Settings(**given)).files.config.trust
    for warning in trust.warnings if trust else ():
        note(f"OPEN TO STRANGERS: {warning}")
    say("The settings are valid.")


@click.command()
@_server_options
@click.option(
    "--slots", type=click.IntRange(1, SLOTS_MAX), metavar="N", help="The bot's jobs at once.  [default: cores]"
)
@sandbox_option
@pull_images_option
@registry_auth_option
@persistent_workers_option
def up(
    log_format: str,
    slots: int | None,
    sandbox: str,
    pull_images: tuple[str, ...],
    registry_auth: Path | None,
    persistent_workers: int,
    **given: Any,
) -> None:
    """Start a server and one local bot: all that a build needs."""
    from ...scheduler.startup.process import serve
    from ...scheduler.startup.settings import Settings
    from .local_bot import LocalBot

    start_logging(log_format, service=True)
    settings = Settings(**given)
    flags = ["--sandbox", sandbox, "--log-format", log_format, *(["--slots", str(slots)] if slots else [])]
    check_registry_auth(pull_images, registry_auth)
    flags += [f"--pull-images={prefix}" for prefix in pull_images]
    flags += [f"--registry-auth={registry_auth}"] if registry_auth else []
    flags += [f"--persistent-workers={persistent_workers}"] if persistent_workers else []
    serve(settings, LocalBot(settings, flags).run)
