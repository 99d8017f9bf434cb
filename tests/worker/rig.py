"""Hand-made actions, sent to a real server and its bots."""

import itertools
import os
import subprocess
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil

from matchyard.client import Client
from matchyard.client.blobs import Blobs
from matchyard.common.errors import Code
from matchyard.protos import dialect
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import SHA256, Digest
from tests.harness import MATCHYARD, Process, lacking, program, wait_until

_EXECUTION = re_pb.DESCRIPTOR.services_by_name["Execution"]
_bot_numbers = itertools.count()


class Link(NamedTuple):
    target: str


class Program(NamedTuple):
    data: bytes | str


class Tool(NamedTuple):
    """A program that is marked as Bazel marks the files of a persistent worker."""

    data: bytes | str


def need_bwrap():
    if subprocess.run([program("bwrap"), "--unshare-all", "--ro-bind", "/", "/", "true"]).returncode:
        lacking("bubblewrap does not work here")


def busybox_root(*applets):
    busybox = program("busybox")
    if subprocess.run(["ldd", busybox], capture_output=True).returncode == 0:
        lacking("busybox is not statically linked: install busybox-static")
    return {"bin": {"busybox": Program(Path(busybox).read_bytes())} | dict.fromkeys(applets, Link("/bin/busybox"))}


def busybox_image(folder, *applets):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / "busybox").write_bytes(busybox_root()["bin"]["busybox"].data)
    (folder / "bin" / "busybox").chmod(0o755)
    for applet in applets:
        (folder / "bin" / applet).symlink_to("busybox")
    return folder


def unique_sleep():
    """A number of seconds that tells one `sleep` from all others."""
    return f"300.{uuid.uuid4().int % 10**9}"


def sleepers(seconds):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", seconds]]


class PrefixedProcess(Process):
    prefix = ()

    def start(self):
        if subprocess.run([*self.prefix, "true"]).returncode:
            lacking("user namespaces do not work here")
        with self.log_path.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.popen = subprocess.Popen([*self.prefix, *MATCHYARD, *self.arguments], env=self.env, **streams)
        return self


class Done:
    def __init__(self, response, blobs, input_root):
        self.input_root = input_root
        self.result, self.status, self._blobs = response.result, response.status, blobs
        self.code, self.message = Code(response.status.code), response.status.message

    def read(self, digest):
        return self._blobs.read(Digest.from_proto(digest, self._blobs.function))

    @property
    def stdout(self):
        return self.read(self.result.stdout_digest).decode()

    @property
    def stderr(self):
        return self.read(self.result.stderr_digest).decode()

    @property
    def files(self):
        return {file.path: self.read(file.digest) for file in self.result.output_files}

    def tree(self, path):
        (entry,) = [entry for entry in self.result.output_directories if entry.path == path]
        return re_pb.Tree.FromString(self.read(entry.tree_digest))

    def ok(self):
        assert self.code == Code.OK, self.message
        assert self.result.exit_code == 0, self.stderr
        return self


class Yard:
    """A farm whose server runs. Actions go to the bot that was started last, unless they name another."""

    def __init__(self, farm):
        self.farm, self.client, self.bot = farm, Client(farm.address), None

    def start_bot(self, *flags, env=None, unprivileged=False, disk_bytes=None, prefix=()):
        """A user namespace makes root an ordinary user, or gives the bot a small disk of its own."""
        bot_id = f"bot{next(_bot_numbers)}"
        work_dir = self.farm.folder / bot_id
        if disk_bytes:
            mount = f'mkdir -p "$0" && mount -t tmpfs -o size={disk_bytes} none "$0" && exec "$@"'
            prefix = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", mount, work_dir]
        elif unprivileged and os.geteuid() == 0:
            prefix = [program("unshare"), "--map-user=1000", "--map-group=1000"]
        if prefix:
            arguments = ["bot", "--remote", self.farm.address, "--id", bot_id, "--work-dir", work_dir, *flags]
            bot = PrefixedProcess(arguments, self.farm.folder / f"{bot_id}.log", self.farm.env | (env or {}))
            bot.prefix, bot.work_dir = prefix, work_dir
            self.farm.processes.append(bot.start())
            wait_until(lambda: "registered" in bot.log or bot.popen.poll() is not None, "the bot")
            assert "registered" in bot.log, bot.log
        else:
            bot = self.farm.start_bot(bot_id, *flags, env=env)
        bot.id, self.bot = bot_id, bot
        return bot

    def start(
        self,
        script,
        inputs=None,
        *,
        needs=(),
        env=(),
        timeout=None,
        function=SHA256,
        bot=None,
        instance="",
        user="",
        **fields,
    ):
        """Returns a function that waits for the end. `script` is a shell's line, or the arguments themselves."""
        sources = {}

        def add(data):
            data = data.encode() if isinstance(data, str) else data
            sources[digest := Digest.of(data, function)] = data
            return digest.to_proto()

        def add_folder(entries):
            directory = re_pb.Directory()
            for name, entry in sorted(entries.items()):
                if isinstance(entry, dict):
                    directory.directories.add(name=name, digest=add_folder(entry))
                elif isinstance(entry, Link):
                    directory.symlinks.add(name=name, target=entry.target)
                elif isinstance(entry, Program):
                    directory.files.add(name=name, digest=add(entry.data), is_executable=True)
                elif isinstance(entry, Tool):
                    node = directory.files.add(name=name, digest=add(entry.data), is_executable=True)
                    node.node_properties.properties.add(name="bazel_tool_input")
                elif isinstance(entry, re_pb.FileNode):
                    directory.files.append(entry)
                else:
                    directory.files.add(name=name, digest=add(entry))
            return add(directory.SerializeToString())

        command = re_pb.Command(arguments=["sh", "-c", script] if isinstance(script, str) else script, **fields)
        for name, value in dict(env).items():
            command.environment_variables.add(name=name, value=value)
        # In the Command alone, as Buck2 sends it.
        for name, value in [("id", (bot or self.bot).id), *needs]:
            command.platform.properties.add(name=name, value=value)
        action = re_pb.Action(
            command_digest=add(command.SerializeToString()),
            input_root_digest=add_folder(inputs or {}),
            do_not_cache=True,
        )
        if timeout:
            action.timeout.FromMilliseconds(int(timeout * 1000))
        request = re_pb.ExecuteRequest(
            action_digest=add(action.SerializeToString()), digest_function=function, instance_name=instance
        )
        blobs = Blobs(self.client.connection, instance, function)
        blobs.upload(sources)
        operations = self.client.connection.method(_EXECUTION, "Execute")(
            request, timeout=100, metadata=[(dialect.USER_HEADER, user.encode())] if user else None
        )
        first = next(operations)

        def wait():
            *_, last = first, *operations
            return Done(re_pb.ExecuteResponse.FromString(last.response.value), blobs, action.input_root_digest)

        return wait

    def run(self, *arguments, **options):
        return self.start(*arguments, **options)()

    def close(self):
        self.client.close()
