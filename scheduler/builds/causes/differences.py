"""Lists how two actions differ: in their settings, environment, platform, arguments and inputs."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from ....common.errors import BadRequest
from ....common.limits import MIB
from ....common.units import format_duration
from ....protos import remote_execution_pb2 as re_pb
from ....protos.causes_pb2 import Difference
from ....storage.digests import Digest, MissingBlobs
from ....storage.server import Storage
from ...database.job_index import without_configuration
from ..job_tables import StoredJob
from .tree_differences import EXECUTABLE, TreeComparison

DIFFERENCES_PER_PART_MAX = 200
ARGUMENT_FILES_MAX = 4
ARGUMENT_CHARS_MAX = 2 * MIB
CONFIGURATION, ORDER = "configuration", "(their order)"


@dataclass
class Differences:
    items: list[Difference] = field(default_factory=list)
    has_more: bool = False
    lost: str = ""  # What could not be compared, because it is no longer in the store.

    def of(self, part: Difference.Part.ValueType) -> list[Difference]:
        return [one for one in self.items if one.part == part]

    def add(self, found: Iterable[Difference]) -> None:
        some = list(islice(found, DIFFERENCES_PER_PART_MAX + 1))
        self.items += some[:DIFFERENCES_PER_PART_MAX]
        self.has_more |= len(some) > DIFFERENCES_PER_PART_MAX


def difference(part: Difference.Part.ValueType, name: str, before: str | None, after: str | None) -> Difference:
    change = Difference.ADDED if before is None else Difference.REMOVED if after is None else Difference.CHANGED
    return Difference(part=part, change=change, name=name, before=before or "", after=after or "")


def _by_name(part: Difference.Part.ValueType, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Difference]:
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            yield difference(part, name, old.get(name), new.get(name))


def _properties(platform: re_pb.Platform) -> dict[str, str]:
    values: dict[str, str] = {}
    for one in platform.properties:
        values[one.name] = f"{values[one.name]}, {one.value}" if one.name in values else one.value
    return values


def _action_settings(job: StoredJob, action: re_pb.Action) -> dict[str, str]:
    folder, _, rest = job.origin.first_output.partition("/")
    settings = {
        CONFIGURATION: rest.partition("/")[0] if folder == "bazel-out" else "",
        "timeout": format_duration(action.timeout.ToNanoseconds() / 1e9) if action.timeout.ByteSize() else "",
        "salt": action.salt[:64].hex(),
        "caching": "off" if action.do_not_cache else "",
        "digest function": re_pb.DigestFunction.Value.Name(job.function),
    }
    return {name: value for name, value in settings.items() if value}


def _command_settings(command: re_pb.Command) -> dict[str, str]:
    outputs = command.output_paths or [*command.output_files, *command.output_directories]
    return {
        "working directory": command.working_directory,
        "list of outputs": without_configuration(" ".join(sorted(outputs))[:ARGUMENT_CHARS_MAX]),
    }


def _words(old: str, new: str, name: str = "") -> Iterator[Difference]:
    """A shell script is one argument, so arguments are compared word by word."""
    if (old := without_configuration(old[:ARGUMENT_CHARS_MAX])) == (
        new := without_configuration(new[:ARGUMENT_CHARS_MAX])
    ):
        return
    before, after = Counter(old.split()), Counter(new.split())
    removed, added = list(before - after), list(after - before)
    if len(removed) == len(added) == 1:
        yield difference(Difference.ARGUMENTS, name, removed[0], added[0])
    elif removed or added:
        yield from (difference(Difference.ARGUMENTS, name, None, word) for word in added)
        yield from (difference(Difference.ARGUMENTS, name, word, None) for word in removed)
    else:
        yield difference(Difference.ARGUMENTS, name or ORDER, "", "")


async def _command(storage: Storage, job: StoredJob) -> re_pb.Command | None:
    try:
        return (await storage.open_action(job.action)).command
    except (MissingBlobs, BadRequest):
        return None


async def compare(storage: Storage, old: StoredJob, new: StoredJob) -> Differences:
    found = Differences()
    if old.action == new.action:
        return found
    before, after = (re_pb.Action.FromString(job.origin.action) for job in (old, new))
    found.add(_by_name(Difference.SETTING, _action_settings(old, before), _action_settings(new, after)))
    found.add(_by_name(Difference.PLATFORM, _properties(old.origin.needs), _properties(new.origin.needs)))
    if before.command_digest != after.command_digest:
        await _compare_commands(found, await _command(storage, old), await _command(storage, new))
    if old.function == new.function:
        trees = TreeComparison(storage, DIFFERENCES_PER_PART_MAX + 1)
        old_root, new_root = (Digest.from_proto(one.input_root_digest, new.function) for one in (before, after))
        await trees.compare(old_root, new_root)
        found.lost = found.lost or ("inputs" if trees.is_partial else "")
        inputs = [difference(Difference.INPUT, *change) for change in trees.changes]
        found.add(await _without_argument_files(storage, found, inputs))
    return found


async def _compare_commands(found: Differences, old: re_pb.Command | None, new: re_pb.Command | None) -> None:
    if old is None or new is None:
        found.lost = "command"
        return
    found.add(_by_name(Difference.SETTING, _command_settings(old), _command_settings(new)))
    variables = ({one.name: one.value for one in command.environment_variables} for command in (old, new))
    found.add(_by_name(Difference.ENVIRONMENT, *variables))
    await asyncio.sleep(0)
    found.add(_words(" ".join(old.arguments), " ".join(new.arguments)))


async def _without_argument_files(
    storage: Storage, found: Differences, inputs: Sequence[Difference]
) -> list[Difference]:
    """Bazel moves long command lines into `.params` files. What differs in those goes to `found` as arguments."""
    files = [one for one in inputs if one.name.endswith(".params") and one.change == Difference.CHANGED]
    read = []
    for file in files[:ARGUMENT_FILES_MAX]:
        try:
            digests = [Digest.parse(side.removesuffix(EXECUTABLE)) for side in (file.before, file.after)]
            if max(digest.size for digest in digests) <= ARGUMENT_CHARS_MAX:
                old, new = [(await storage.read(digest)).decode(errors="replace") for digest in digests]
                found.add(_words(old, new, file.name))
                read.append(file)
        except (MissingBlobs, BadRequest):
            continue
    return [one for one in inputs if one not in read]
