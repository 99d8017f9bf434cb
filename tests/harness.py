"""Real Matchyard processes for tests and benchmarks."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

ROOT = Path(__file__).parent.parent
MATCHYARD = [sys.executable, "-P", "-m", "matchyard.cli"]
TRANSPORT = os.environ.get("MATCHYARD_TRANSPORT", "auto")  # Every server of the suite uses it.


def wait_until(condition, what="the condition", seconds=60):
    """Polls until `condition()` is true, and returns its value."""
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


def lacking(reason):
    """Skips a test that lacks an outside program; in CI, fails it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    return shutil.which(name) or lacking(f"{name} is not installed")


_ports_tried = iter(range(10**9))


def free_port():
    """Below the kernel's own range, so that no outgoing connection takes it while its server restarts."""
    while True:
        port = 12000 + (os.getpid() % 200) * 100 + next(_ports_tried) % 100
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def clean_environment(**extra):
    kept = {key: value for key, value in os.environ.items() if not key.startswith("MATCHYARD_")}
    return kept | {"MATCHYARD_TRANSPORT": TRANSPORT} | extra


class Process:
    """One long-running `matchyard` command, which can be killed and started again."""

    def __init__(self, arguments, log_path, env):
        self.arguments, self.log_path, self.env = [str(a) for a in arguments], log_path, env
        self.popen = None

    def start(self):
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                [*MATCHYARD, *self.arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env
            )
        return self

    @property
    def pid(self):
        return self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def stop(self):
        """SIGTERM. Returns the exit code."""
        self.popen.terminate()
        return self.popen.wait(60)

    def restart(self):
        self.kill()
        return self.start()

    def kill_tree(self):
        if self.popen.poll() is None:
            descendants = psutil.Process(self.pid).children(recursive=True)
            self.kill()
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)


class Server(Process):
    address = http = data_dir = None

    def start(self, wait=True):
        super().start()
        if wait:
            wait_until(self.is_serving, "the server to serve")
        return self

    def is_serving(self):
        assert self.popen.poll() is None, f"the server exited:\n{self.log}"
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(self.address, options) as channel:
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=2)
            except grpc.RpcError:
                return False
        return reply.status == health_pb2.HealthCheckResponse.SERVING


class Farm:
    """A server, bots and the CLI, all within one folder. `close` ends every process."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.env = clean_environment(XDG_DATA_HOME=str(self.folder / "home"))
        self.processes = []
        self.server = None

    @property
    def address(self):
        return self.server.address

    def start_server(self, *flags, name="server", http=False, wait=True, env=None):
        """The first server started is the one that bots and the CLI are pointed at."""
        address, data_dir = f"127.0.0.1:{free_port()}", self.folder / name
        http_address = f"127.0.0.1:{free_port()}" if http else "off"
        arguments = ["server", "--listen", address, "--http", http_address, "--data-dir", data_dir, *flags]
        server = Server(arguments, self.folder / f"{name}.log", self.env | (env or {}))
        server.address, server.data_dir, server.http = address, data_dir, http and f"http://{http_address}"
        self.server = self.server or server
        self.processes.append(server)
        return server.start(wait)

    def start_bot(self, bot_id, *flags, wait=True, env=None):
        """Unsandboxed, with two slots, unless `flags` say otherwise."""
        work_dir = self.folder / f"bot-{bot_id}"
        arguments = ["bot", "--remote", self.address, "--id", bot_id, "--work-dir", work_dir]
        arguments += ["--sandbox", "none", "--slots", "2", *flags]
        bot = Process(arguments, self.folder / f"bot-{bot_id}.log", self.env | (env or {}))
        bot.work_dir = work_dir
        self.processes.append(bot.start())

        def registered():
            assert bot.popen.poll() is None, f"the bot exited:\n{bot.log}"
            return "registered" in bot.log

        if wait:
            wait_until(registered, f"bot {bot_id} to register")
        return bot

    def cli(self, *arguments, check=True, env=None, **options):
        """Runs one command to its end; with `check`, it has to exit with 0."""
        remote = {"MATCHYARD_REMOTE": self.address} if self.server else {}
        options = {"capture_output": True, "text": True, "timeout": 100, "cwd": self.folder} | options
        done = subprocess.run([*MATCHYARD, *map(str, arguments)], env=self.env | remote | (env or {}), **options)
        assert "Traceback" not in str(done.stderr), done.stderr
        assert not check or done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)

    def close(self):
        for process in reversed(self.processes):
            process.kill_tree()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        for process in self.processes:
            print(f"--- {process.log_path.name}\n{process.log[-4000:]}")
            assert "Traceback" not in process.log, process.log[-8000:]
