"""Writes `public.txt`, the record of what `docs/compatibility.md` calls public. `make public` runs it.

Whatever a running server, bot or command can show is taken from them, so the record does not depend on their code.
"""

import dataclasses
import inspect
import json
import re
import signal
import tempfile
import urllib.request
from pathlib import Path

import click
import grpc
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import matchyard.client
from matchyard.cli.main import cli
from matchyard.client import Client
from matchyard.common import errors
from matchyard.scheduler.web.app import entries
from tests.builds import events
from tests.cli.rig import sh, started, until_printed
from tests.compatibility import signatures
from tests.compatibility.inventory import commands
from tests.compatibility.reflection import reflect
from tests.harness import Farm, wait_until
from tests.server.wire import Wire
from tests.services import Postgres

PATH = Path(__file__).with_name("public.txt")
INTRODUCTION = """What is public, as docs/compatibility.md describes it. `make public` writes this file.
A new line is a new promise. A line that changes or goes may break somebody's program.
"""
# The API's values by their fields, which `--json` prints under the same names.
VALUES = {
    frozenset(field.name for field in dataclasses.fields(kind)): name
    for name in matchyard.client.__all__
    if dataclasses.is_dataclass(kind := getattr(matchyard.client, name))
}
# Tables of the configuration file that have fixed keys.
TABLES = [
    "",
    "[aliases]",
    "[on-demand.NAME]",
    "[reservations]",
    "[scheduling]",
    "[users.NAME]",
    "[[jwt]]",
    "[certificates.PATTERN]",
]


def python_api():
    yield "__version__"
    for name in sorted(matchyard.client.__all__):
        lines = [signatures.text(declaration) for declaration, _ in signatures.declarations(name)]
        is_alias = lines[0].startswith(f"{name}: TypeAlias")
        yield from lines if is_alias else [f"class {name}", *(f"  {line}" for line in lines)]


def error_classes():
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        if issubclass(kind, errors.MatchyardError):
            yield f"{name}({kind.__base__.__name__}): {kind.code.name}"


def command_line():
    shared = [option.opts for option in cli.params]
    connecting = [opts for opts in shared if opts != ["--version"]]
    for path, command, context in commands(cli):
        yield " ".join([path, *command.collect_usage_pieces(context)])
        options = [one for one in command.params if isinstance(one, click.Option)]
        own = [option for option in options if command is cli or option.opts not in shared]
        for option in sorted(own, key=lambda option: option.opts):
            flags, description = option.get_help_record(context) or (", ".join(option.opts), "")
            notes = re.findall(r"(?<=\[)(?:default|env|required)[^]]*", description)
            yield f"  {'; '.join([flags, *notes, *['repeatable'] * option.multiple])}"
        taken = [option.opts for option in options if option not in own]
        if sorted(taken) == sorted(connecting):
            yield "  and the options of matchyard itself"
        else:
            yield from (f"  {', '.join(opts)}" for opts in taken)


def _shape(value):
    """An object that has just the fields of one of the API's values goes by that value's name."""
    if isinstance(value, list):
        return f"[{' or '.join(sorted(set(map(_shape, value))))}]"
    if isinstance(value, dict):
        fields = ", ".join(f"{key}: {_shape(item)}" for key, item in sorted(value.items()))
        return VALUES.get(frozenset(value)) or f"{{{fields}}}"
    return {str: "text", int: "number", float: "number", bool: "boolean", type(None): "null"}[type(value)]


def json_fields(farm):
    (farm.folder / "in").mkdir()
    (farm.folder / "in/script.sh").write_text("echo hello | tee made")
    blob = farm.cli("cas", "upload-file", "in/script.sh").stdout.strip()
    folder = farm.cli("cas", "upload-dir", "in").stdout.strip()
    run = "--output made -p device:phone:model pixel-8"
    job = int(farm.cli(*f"job submit --wait {run} --input in -- sh script.sh".split()).stdout)
    waiting = int(farm.cli("job", "submit", "--pool", "nowhere", "--", "true").stdout)
    cached = int(farm.cli("job", "submit", "--wait", "--cache", "--", "true").stdout)
    (farm.folder / "pipeline.toml").write_text('[one]\ncommand = ["true"]')
    farm.start_bot("gone").stop()
    with Wire(farm.address, "") as wire:
        tested = events.tested("//:a", "FAILED", "PASSED")
        build = events.Stream(wire).end(events.file_set("0", ["a"]), events.completed("//:a", "0"), *tested)
    farm.start_server(name="stopped").stop()
    with Postgres() as postgres:
        # A command, its arguments and, where a flag changes what it prints, that flag.
        calls = [
            ("execute command", f"{run} in -- sh script.sh"),
            ("execute request-dummy", "--wait-for-completion"),
            ("explain", ""),
            ("job submit", "-- true"),
            ("job list", ""),
            *((f"job {name}", job) for name in ("show", "wait", "logs", "outputs", "outputs --list", "retry")),
            ("job why", waiting),
            ("job update", f"{waiting} --priority 1"),
            ("job cancel", waiting),
            ("job diff", f"{cached} {job}"),
            ("job pipeline", "pipeline.toml"),
            ("build list", ""),
            *((f"build {name}", build) for name in ("show", "targets", "tests", "why")),
            ("build tests --since 1d", ""),
            ("build outputs", f"{build} //:a"),
            *((f"cache {name}", f"--job {cached}") for name in ("show", "remove")),
            ("cache purge", "--all"),
            ("usage", ""),
            ("fleet presets", ""),
            ("fleet forget", "gone"),
            ("job reproduce", f"{job} again"),
            ("fleet run", "in/script.sh"),
            ("fleet run --no-wait", "in/script.sh"),
            ("fleet list", ""),
            ("fleet devices", ""),
            ("fleet on-demand", ""),
            *((f"fleet {name}", "one") for name in ("show", "history", "drain")),
            ("fleet quarantine", "one --reason broken"),
            ("fleet resume", "one"),
            ("fleet reserve", "nightly one --until 1h"),
            ("job prune", "--older-than 1d"),
            ("cas upload-file", "in/script.sh"),
            ("cas upload-dir", "in"),
            ("cas upload-dummy", ""),
            ("cas download-file", f"{blob} file"),
            ("cas download-dir", f"{folder} folder"),
            ("cas verify", "--data-dir stopped"),
            ("token create", "ci --role client --instance ci --data-dir stopped"),
            ("token list", "--data-dir stopped"),
            ("migrate", f"--data-dir stopped --store {postgres.new_database()}"),
        ]
        for command, arguments in calls:
            printed = farm.cli(*command.split(), "--json", *str(arguments).split()).stdout
            yield f"matchyard {command} --json: {_shape(json.loads(printed))}"
    farm.cli("fleet", "reserve", "nightly", "--release")
    with_json = {path for path, command, _ in commands(cli) if any("--json" in one.opts for one in command.params)}
    assert with_json == {f"matchyard {command.partition(' --')[0]}" for command, _ in calls}, "add the command above"


def exit_codes(farm):
    with Client(farm.address) as api:
        cancelled, waiting = (api.jobs.submit(sh("true", needs={"pool": "nowhere"})) for _ in range(2))
        api.jobs.cancel(cancelled)
        failed, timed_out = api.jobs.submit(sh("exit 3")), api.jobs.submit(sh("exec sleep 60", timeout=0.1))
        cases = {
            "success": ["fleet", "list"],
            "an error, such as a job that does not exist": ["job", "show", 1_000_000],
            "a mistake in the command line": ["job", "list", "--no-such-flag"],
            "execute: the command exits with 3": ["execute", "command", "--", "sh", "-c", "exit 3"],
            "execute: SIGKILL ends the command": ["execute", "command", "--", "sh", "-c", "kill -9 $$"],
            "execute: the command times out": ["execute", "command", "--timeout", "100ms", "--", "sleep", "60"],
            "execute: the program is missing": ["execute", "command", "--", "./no-such-program"],
            "job wait: the job exits with 3": ["job", "wait", failed],
            "job wait: the job times out": ["job", "wait", timed_out],
            "job wait: the job is cancelled": ["job", "wait", cancelled],
            "job wait: one job exits with 3 and one is cancelled": ["job", "wait", failed, cancelled],
            "job wait: --timeout passes": ["job", "wait", "--timeout", "100ms", waiting],
            "fleet run: no bot matches": ["fleet", "run", "--pool", "nowhere", "in/script.sh"],
        }
        for case, arguments in cases.items():
            yield f"{farm.cli(*arguments, check=False).returncode:3}  {case}"
        with started(farm, "execute", "command", "--", "sh", "-c", "echo started; exec sleep 60") as process:
            [running] = wait_until(lambda: list(api.jobs.list(state="RUNNING")), "the command to start")
            until_printed(api, running.id, b"started")
            process.send_signal(signal.SIGINT)
            yield f"{process.wait(60):3}  Ctrl-C"
    yield f"{farm.start_bot('stopped').stop():3}  a bot after SIGTERM"
    yield f"{farm.start_server(name='stopped').stop():3}  a server after SIGTERM"


def routes():
    return sorted((f"{entry.method:4} {entry.path}" for entry in entries()), key=lambda line: (line[5:], line))


def metrics(farm):
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = browser.open(f"{farm.server.http}/metrics", timeout=60).read().decode()
    for family in sorted(text_string_to_metric_families(text), key=lambda family: family.name):
        # Which figures there are for the process depends on the system and on prometheus-client.
        if not family.name.startswith("matchyard_process_"):
            labels = ", ".join(sorted({label for sample in family.samples for label in sample.labels} - {"le"}))
            name = family.name + "_total" * (family.type == "counter")
            yield f"{name}{labels and f'{{{labels}}}'}: {family.type}"


def _own_types(descriptor, found):
    """Gathers Matchyard's own messages and enums, as far as they can be reached from this one."""
    if descriptor and descriptor.full_name.startswith("matchyard.") and descriptor.full_name not in found:
        found[descriptor.full_name] = descriptor
        for field in getattr(descriptor, "fields", ()):
            _own_types(field.message_type or field.enum_type, found)


def _members(descriptor):
    if hasattr(descriptor, "values"):
        return [f"{value.name} = {value.number}" for value in descriptor.values]
    descriptor.CopyToProto(message := DescriptorProto())
    lines = []
    for field in message.field:
        label = "repeated " * (field.label == field.LABEL_REPEATED) + "optional " * field.proto3_optional
        kind = field.type_name[1:] or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        lines.append(f"{label}{kind} {field.name} = {field.number}")
    return lines


def _is_served(channel, method):
    """Asks with a request that does not parse, so that nothing happens."""
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")(iter([b"\xff"]), timeout=60)
    return call.code() != grpc.StatusCode.UNIMPLEMENTED


def rpcs(farm):
    names, pool = reflect(farm.address)
    types = {}
    with grpc.insecure_channel(farm.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for name in names:
            yield f"service {name}"
            for method in pool.FindServiceByName(name).methods:
                if _is_served(channel, method):
                    request = "stream " * method.client_streaming + method.input_type.name
                    reply = "stream " * method.server_streaming + method.output_type.name
                    yield f"  {method.name}({request}) -> {reply}"
                    _own_types(method.input_type, types)
                    _own_types(method.output_type, types)
    for name, descriptor in sorted(types.items()):
        yield name
        yield from (f"  {member}" for member in _members(descriptor))


def configuration_keys(farm):
    """A server that finds an unknown key in a table lists the keys that the table takes."""
    for table in TABLES:
        (farm.folder / "probe.toml").write_text(f"{table}\nzzzz = 1\n")
        flags = ["--config", "probe.toml", "--data-dir", "probe", "--http", "off", "--listen", "unix:probe.socket"]
        [keys] = re.findall(r"unknown key; use (.*)", farm.cli("server", *flags, check=False).stderr)
        yield table or "(at the top)"
        yield from (f"  {key}" for key in sorted(keys.split(", ")))


def snapshot(farm):
    (config := farm.folder / "on-demand.toml").write_text('[on-demand.pods]\nproperties = { pool = "pods" }')
    farm.start_server("--config", config, http=True)
    farm.start_bot("one", "--device", "P8", "model=pixel-8")
    sections = {
        "matchyard.client": python_api(),
        "matchyard.common.errors": error_classes(),
        "Commands and flags": command_line(),
        "JSON fields": json_fields(farm),
        "Exit codes": exit_codes(farm),
        "HTTP routes": routes(),
        "Metrics": metrics(farm),
        "RPCs": rpcs(farm),
        "Configuration keys": configuration_keys(farm),
    }
    return INTRODUCTION + "".join(f"\n# {title}\n\n" + "\n".join(lines) + "\n" for title, lines in sections.items())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        farm = Farm(scratch)
        try:
            PATH.write_text(snapshot(farm))
        finally:
            farm.close()
