"""Defines `matchyard bot`, which turns its flags into a bot's settings and runs the bot."""

import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import click

from ...common.errors import BadRequest, SetupError
from ...common.limits import NAME_CHARS_MAX, SLOTS_MAX
from ...common.paths import default_work_dir, user_data_dir
from ...common.text import checked_text, clip
from ...common.units import format_duration, parse_duration
from ..flag_file import ConfigurableCommand, parse_again
from ..flags import FOLDER, NEW_FOLDER, combine_options
from ..options import (
    DURATION,
    SIZE,
    Parsed,
    check_registry_auth,
    connection_options,
    connection_value,
    log_format_option,
    persistent_workers_option,
    pull_images_option,
    registry_auth_option,
    remote,
    sandbox_option,
    start_logging,
    verbose_option,
)
from ..pair_option import PairOption

if TYPE_CHECKING:
    from ...worker.settings import Settings

T = TypeVar("T")
_CAS_FILES = {
    "auth-token": "The token for --remote-cas.",
    "client-key": "The private key for mutual TLS with --remote-cas.",
    "client-cert": "The certificate for mutual TLS with --remote-cas.",
    "server-cert": "The certificate or authority to trust for --remote-cas.",
}


def _parse_pairs(text: str) -> list[tuple[str, str]]:
    parts = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(key.strip() and equals for key, equals, _ in parts):
        raise BadRequest(f"'{clip(text)}' is not a list of properties: write it like model=pixel-8,api=34")
    return [(key.strip(), value.strip()) for key, _, value in parts]


def _parse_period(text: str) -> float:
    if (seconds := parse_duration(text)) < 0.01:
        raise BadRequest(f"'{clip(text)}' is too short: the least is 10ms")
    return seconds


def _parse_grace(text: str) -> float:
    from ...common.needs.run_settings import GRACE_SECONDS_MAX

    if (seconds := parse_duration(text)) > GRACE_SECONDS_MAX:
        raise BadRequest(f"'{clip(text)}' is too long: the most is {format_duration(GRACE_SECONDS_MAX)}")
    return seconds


def _parse_id(text: str) -> str:
    if not 0 < len(checked_text(text)) <= NAME_CHARS_MAX:
        raise BadRequest(f"a bot's id has 1 to {NAME_CHARS_MAX} characters")
    return text


def _parse_secret_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise BadRequest("a secret's name is up to 64 letters, digits, - or _")
    return text


PERIOD = Parsed("duration", _parse_period)
GRACE = Parsed("duration", _parse_grace)


def _duration_option(flag: str, default: str, help_text: str, kind: Parsed = PERIOD) -> Any:
    return click.option(flag, type=kind, default=default, show_default=True, help=help_text)


def _repeated_option(*names: str, help: str, **options: Any) -> Any:
    return click.option(*names, multiple=True, help=f"{help} Repeatable.", **options)


_identity_options = combine_options(
    _repeated_option(
        "-w",
        "--worker-property",
        "properties",
        cls=PairOption,
        nargs=2,
        metavar="KEY VALUE",
        help="What this host offers, in place of what was detected for KEY. Also written KEY=VALUE.",
    ),
    click.option("--id", type=Parsed("name", _parse_id), help="Its name in the fleet.  [default: the host's name]"),
    click.option("--parent", metavar="INSTANCE", help="The one instance to serve.  [default: every instance]"),
    click.option("--slots", type=click.IntRange(1, SLOTS_MAX), metavar="N", help="Jobs at once.  [default: cores]"),
    click.option("--work-dir", type=NEW_FOLDER, metavar="FOLDER", help="The folder for its cache and running jobs."),
    click.option(
        "--max-storage",
        "storage_bytes_max",
        type=SIZE,
        default="20GiB",
        show_default=True,
        help="The cache's size, with pulled images.",
    ),
    click.option(
        "--max-output",
        "output_bytes_max",
        type=SIZE,
        default="64GiB",
        show_default=True,
        help="The most that one job may print, and the most that it may return in files.",
    ),
    click.option("--dummy", is_flag=True, help="Complete every job without running it."),
    _duration_option("--update-period", "1s", "How often to poll a server that does not hold calls open."),
    _duration_option("--stop-timeout", "30s", "How long running jobs get to finish after SIGTERM.", DURATION),
    click.option("--exit-when-idle", type=PERIOD, help="Leave the fleet and exit after this long without a job."),
    _duration_option(
        "--grace", "10s", "How long a stopped command has between SIGTERM and SIGKILL, unless its job says.", GRACE
    ),
)
_isolation_options = combine_options(
    sandbox_option,
    _repeated_option(
        "--sandbox-mount",
        "sandbox_mounts",
        type=click.Path(exists=True, path_type=Path),
        help="A host path that jobs in the bwrap sandbox may also read.",
    ),
    click.option("--no-network", is_flag=True, help="Take no job that asks for the network."),
    pull_images_option,
    registry_auth_option,
    _repeated_option(
        "--image", type=(str, FOLDER), metavar="NAME FOLDER", help="Serve a container-image from this root."
    ),
    _repeated_option(
        "--image-wrapper", nargs=2, metavar="NAME COMMAND", help="Serve a container-image by this command."
    ),
    _repeated_option(
        "--secret",
        type=(Parsed("name", _parse_secret_name), click.Path(path_type=Path)),
        metavar="NAME FILE",
        help="Give this file's text to jobs that need secret=NAME.",
    ),
)
_worker_options = combine_options(
    persistent_workers_option,
    _duration_option("--persistent-worker-idle", "10m", "How long an unused persistent worker stays alive."),
    click.option(
        "--persistent-worker-memory",
        type=SIZE,
        help="The most memory that idle persistent workers hold together.  [default: a quarter of the host's]",
    ),
)
_device_options = combine_options(
    _repeated_option(
        "--device",
        "devices",
        type=(str, Parsed("properties", _parse_pairs)),
        metavar="HANDLE K=V,K=V",
        help="An attached device.",
    ),
    _repeated_option(
        "--device-probe",
        "device_probes",
        metavar="COMMAND",
        help="Finds devices: adb, nvidia-smi, or a shell line that prints JSON.",
    ),
    _duration_option("--probe-period", "10s", "How often to look for devices."),
    _duration_option("--device-grace", "0s", "How long a leased device may be away, as for a reboot.", DURATION),
    click.option("--before-lease", default="", metavar="COMMAND", help="Run for each leased device, before the job."),
    click.option("--after-lease", default="", metavar="COMMAND", help="Run for each leased device, after the job."),
    _duration_option("--recovery-period", "5m", "How often to try a failed before- or after-lease command again."),
    click.option("--health-command", default="", metavar="COMMAND", help="While this fails, the bot takes no job."),
    _duration_option("--health-period", "30s", "How often to run the health command."),
    _duration_option("--hook-timeout", "5m", "How long a probe, a lease command or the health command may run."),
)
_cas_options = combine_options(
    click.option("--remote-cas", metavar="URL", help="Where blobs are, if not at --remote."),
    *(click.option(f"--cas-{flag}", metavar="FILE", help=text) for flag, text in _CAS_FILES.items()),
)


def _by_name(pairs: tuple[tuple[str, T], ...], flag: str) -> dict[str, T]:
    if len(named := dict(pairs)) < len(pairs):
        raise click.UsageError(f"{flag} gives one name twice")
    return named


def _work_dir_for(bot_id: str) -> Path:
    return default_work_dir(user_data_dir() / "bots" / re.sub(r"^\.", "%2E", quote(bot_id, safe="")))


@click.command(cls=ConfigurableCommand)
@click.option("--config", metavar="FILE", expose_value=False, help="A TOML file of these flags, which override it.")
@_identity_options
@_isolation_options
@_worker_options
@_device_options
@connection_options
@_cas_options
@log_format_option
@verbose_option
@click.option("--exit-with-stdin", is_flag=True, hidden=True)
@click.pass_context
def bot(ctx: click.Context, /, **given: Any) -> None:
    """Start a bot that runs jobs on this machine. SIGHUP makes it read --config and its certificates again."""
    from ...common.allocator import keep_freed_buffers
    from ...worker.reloading import ReloadingBot

    def read_again() -> "Settings":
        try:
            with parse_again(ctx) as fresh:
                return _settings(**fresh.params)
        except click.ClickException as error:
            raise SetupError(error.format_message()) from None

    start_logging(given["log_format"], service=True)
    keep_freed_buffers()
    ReloadingBot(_settings(**given), read_again).run(exit_with_stdin=given["exit_with_stdin"])


def _settings(log_format: str, exit_with_stdin: bool, remote_cas: str | None, **given: Any) -> "Settings":
    from ...client.connection import Remote
    from ...protos import dialect
    from ...worker.session.host_properties import cores
    from ...worker.settings import Settings

    server, cas = remote(), None
    names = [flag.replace("-", "_") for flag in _CAS_FILES]
    cas_files = {name: Path(path) for name in names if (path := given.pop(f"cas_{name}"))}
    if remote_cas:
        # Without credentials of its own, the CAS is taken to be part of the same service, and gets the server's.
        cas = Remote(remote_cas, "", **(cas_files or {name: getattr(server, name) for name in names}))
    elif cas_files:
        raise click.UsageError("the --cas-… flags need --remote-cas")

    bot_id, parent = given.pop("id") or socket.gethostname(), given.pop("parent")
    folders, wrappers = given.pop("image"), given.pop("image_wrapper")
    _by_name(folders + wrappers, "--image or --image-wrapper")
    check_registry_auth(given["pull_images"], given["registry_auth"])
    secrets = given.pop("secret")
    _by_name(tuple((name.upper().replace("-", "_"), path) for name, path in secrets), "--secret")
    forbids_network = given.pop("no_network") or (dialect.NETWORK, dialect.NETWORK_FORBIDDEN) in given["properties"]
    return Settings(
        remote=server,
        remote_cas=cas,
        id=bot_id,
        parent=checked_text(connection_value("instance-name") if parent is None else parent),
        slots=given.pop("slots") or min(cores(), SLOTS_MAX),
        work_dir=given.pop("work_dir") or _work_dir_for(bot_id),
        allow_network=not forbids_network,
        image_folders=dict(folders),
        image_wrappers=dict(wrappers),
        secrets=dict(secrets),
        **given,
    )
