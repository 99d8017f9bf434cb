"""Lays out a job's inputs beside a script that runs its command on this machine."""

import posixpath
import shlex
from pathlib import Path

from ..common.errors import BadRequest, NotFound, SetupError
from ..common.text import clip, printable
from ..protos import remote_execution_pb2 as re_pb
from ..storage.digests import Digest, MissingBlobs
from .blobs import Blobs, local_errors
from .files import download_directory
from .values import Job

INPUTS = "inputs"
SCRIPT = "run.sh"


def reproduce(blobs: Blobs, job: Job, folder: Path) -> Path:
    with local_errors("write to", folder):
        if folder.exists() and any(folder.iterdir()):
            raise SetupError(f"{folder} is not empty: name a new folder")
    try:
        action = re_pb.Action.FromString(blobs.read(job.action_digest))
        command = re_pb.Command.FromString(blobs.read(Digest.from_proto(action.command_digest, blobs.function)))
        text = _script(job, command)
        download_directory(blobs, Digest.from_proto(action.input_root_digest, blobs.function), folder / INPUTS)
    except MissingBlobs as error:
        raise NotFound(f"job {job.id}'s inputs are no longer all stored: {error.digests[0]} is gone") from None
    script = folder / SCRIPT
    with local_errors("write", script):
        script.write_bytes(text.encode())
        script.chmod(0o755)
    return script


def _within_root(*parts: str) -> str:
    path = posixpath.normpath(posixpath.join(*parts))
    if path.startswith("/") or path.partition("/")[0] == "..":
        raise BadRequest(f"the job's path '{clip(path)}' leaves its input root")
    return "./" + path


def _environment(job: Job, command: re_pb.Command) -> dict[str, str]:
    variables: dict[str, str] = {}
    if job.submitted:
        variables |= {"MATCHYARD_JOB_ID": str(job.id), "MATCHYARD_BOT_ID": job.bot}
    return variables | {variable.name: variable.value for variable in command.environment_variables}


def _script(job: Job, command: re_pb.Command) -> str:
    if not command.arguments:
        raise BadRequest(f"job {job.id} is a dummy: it has no command to run")
    start = _within_root(command.working_directory)
    outputs = command.output_paths or [*command.output_files, *command.output_directories]
    folders = sorted({start, *(posixpath.dirname(_within_root(start, path)) for path in outputs)} - {".", "./."})
    notes = [f"Runs job {job.id} as a bot would, but with this machine's tools and no sandbox."]
    notes += [f"It needed {key}={value}" for key, values in job.needs.items() for value in values]
    notes += [f"It had device {label}: {handle}" for one in job.attempts[-1:] for label, handle in one.devices.items()]
    arguments = list(command.arguments)
    if "=" in arguments[0]:
        # `env` would take the program for one more variable.
        arguments = ["/bin/sh", "-c", 'exec "$@"', "sh", *arguments]
    words = [shlex.quote(f"{name}={value}") for name, value in _environment(job, command).items()]
    lines = [
        "#!/bin/sh",
        *(f"# {printable(note)}" for note in notes),
        "set -e",
        f'CDPATH= cd -- "$(dirname -- "$0")/{INPUTS}"',
        *(f"mkdir -p {shlex.quote(path)}" for path in folders),
        *([f"cd {shlex.quote(start)}"] if start != "./." else []),
        " \\\n  ".join(['exec env -i PATH="$PATH"', *words, shlex.join(arguments)]),
    ]
    return "\n".join(lines) + "\n"
