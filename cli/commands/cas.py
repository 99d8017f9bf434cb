"""Defines `matchyard cas`, which puts files and folders into the content store and gets them back."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..flags import DIGEST
from ..options import connection_options, exit_cleanly_on_signals, json_option, remote, start_logging, verbose_option
from .cas_verify import verify

if TYPE_CHECKING:
    from ...client.blobs import Blobs
    from ...storage.digests import Digest


PATH = click.Path(path_type=Path, readable=False)


@click.group()
@connection_options
@verbose_option
def cas() -> None:
    """Upload, download and check blobs. A digest is written HASH/SIZE."""


cas.add_command(verify)


def _command(function: Callable[..., None]) -> click.Command:
    name = function.__name__.replace("_", "-")
    return cas.command(name)(connection_options(verbose_option(json_option(function))))


@contextlib.contextmanager
def _blobs(digest: "Digest | None" = None) -> Iterator["Blobs"]:
    """Connects to the content store, using the digest function of the blob that is wanted from it."""
    from ...client.blobs import Blobs
    from ...client.connection import Connection
    from ...storage.digests import SHA256

    start_logging()
    exit_cleanly_on_signals()
    with Connection(remote()) as connection:
        yield Blobs(connection, function=digest.function if digest else SHA256)


def _record(digest: "Digest", path: Path) -> dict[str, str]:
    return {"digest": str(digest), "path": str(path)}


@_command
def upload_dummy(as_json: bool) -> None:
    """Upload an action that does nothing, and print its digest."""
    from ...protos import remote_execution_pb2 as re_pb
    from ...storage.digests import Digest

    # An empty Command and an empty input root are both the empty blob.
    empty = Digest.of(b"").to_proto()
    action = re_pb.Action(command_digest=empty, input_root_digest=empty, do_not_cache=True).SerializeToString()
    digest = Digest.of(action)
    with _blobs() as blobs:
        blobs.upload({digest: action})
    click.echo(json.dumps({"digest": str(digest)}) if as_json else digest)


@_command
@click.argument("files", nargs=-1, required=True, type=PATH)
def upload_file(files: tuple[Path, ...], as_json: bool) -> None:
    """Upload files, and print their digests in order."""
    from ...client.files import digest_file

    digests = [digest_file(path) for path in files]
    with _blobs() as blobs:
        blobs.upload(dict(zip(digests, files, strict=True)))
    click.echo(json.dumps(list(map(_record, digests, files))) if as_json else "\n".join(map(str, digests)))


@_command
@click.argument("folder", type=PATH)
def upload_dir(folder: Path, as_json: bool) -> None:
    """Upload a folder, and print its digest."""
    from ...client.files import upload_directory

    with _blobs() as blobs:
        digest = upload_directory(blobs, folder)
    click.echo(json.dumps(_record(digest, folder)) if as_json else digest)


@_command
@click.argument("digest", type=DIGEST)
@click.argument("file", type=PATH)
def download_file(digest: "Digest", file: Path, as_json: bool) -> None:
    """Download a blob to FILE."""
    from ...client import files

    with _blobs(digest) as blobs:
        files.download_file(blobs, digest, file)
    if as_json:
        click.echo(json.dumps(_record(digest, file)))


@_command
@click.argument("digest", type=DIGEST)
@click.argument("folder", type=PATH)
def download_dir(digest: "Digest", folder: Path, as_json: bool) -> None:
    """Download a folder's contents into FOLDER."""
    from ...client.files import download_directory

    with _blobs(digest) as blobs:
        download_directory(blobs, digest, folder)
    if as_json:
        click.echo(json.dumps(_record(digest, folder)))
