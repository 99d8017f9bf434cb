"""Matchyard and its peers, each started afresh on loopback. Each context manager gives an address."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import released
from tests.clients import tools
from tests.harness import ROOT, Farm, free_port, wait_until
from tests.services import S3, Postgres

# The quickest of the settings that we tried, for throughput and for latency.
_BUILDGRID_PACES = {
    False: {"interval": 1.0, "jitter": 1.0, "polls": ""},
    True: {"interval": 0.05, "jitter": 0.01, "polls": "poll-interval: 0.02, bot-poll-interval: 0.02,"},
}
_BUILDGRID_CONFIG = """
server: [!channel {{address: "{address}", insecure-mode: true}}]
thread-pool-size: 3000
authorization: {{method: none}}
monitoring: {{enabled: false}}
connections: [&database !sql-connection {{connection-string: "{url}", pool-size: 10, max-overflow: 20}}]
storages: [&blobs !disk-storage {{path: "{folder}"}}]
caches: [&results !lru-action-cache {{storage: *blobs, max-cached-refs: 100000}}]
schedulers:
  - &jobs !sql-scheduler {{
      sql: *database, storage: *blobs, action-cache: *results, proactive-fetch-to-capacity: true, {polls}
      property-set: !dynamic-property-set {{match-property-keys: [feature]}},
      assigners: [!priority-age-assigner {{
        count: 1, interval: {interval}, jitter-factor: {jitter}, failure-backoff: 5}}]
    }}
instances:
  - name: ""
    services:
      - !execution {{scheduler: *jobs}}
      - !action-cache {{cache: *results}}
      - !cas {{storage: *blobs}}
      - !bytestream {{storage: *blobs}}
"""


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="matchyard-bench-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextlib.contextmanager
def farm():
    with scratch() as folder, contextlib.closing(Farm(folder)) as started:
        yield started


@contextlib.contextmanager
def matchyard(*flags, bot=False, env=None, is_release=False):
    """With its default settings. `bot` adds a sandboxed one with two slots."""
    with farm() as started:
        if is_release:
            env = (env or {}) | released.unpack(started.folder / "release")
        started.start_server(*flags, http=True, env=env)
        if bot:
            started.start_bot("bot", "--sandbox", "bwrap")
        yield started.address


@contextlib.contextmanager
def matchyard_on_postgres(with_s3=False, is_release=False):
    with Postgres(fsync=True) as postgres, S3() if with_s3 else contextlib.nullcontext() as s3:
        flags = ["--store", postgres.new_database(), *(["--blobs", s3.new_bucket()] if s3 else [])]
        with matchyard(*flags, env=s3 and s3.env, is_release=is_release) as address:
            yield address


def _accepts(address):
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@contextlib.contextmanager
def _serving(command, address, folder, **options):
    def is_up():
        assert process.poll() is None, f"{command[0]} exited:\n{(folder / 'log').read_text()[-4000:]}"
        return _accepts(address)

    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
    try:
        wait_until(is_up, f"{command[0]} to serve")
        yield process.pid
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _free_address():
    return f"127.0.0.1:{free_port()}"


@contextlib.contextmanager
def null():
    address = _free_address()
    with (
        scratch() as folder,
        _serving([sys.executable, "-m", "benchmarks.null_server", address], address, folder, cwd=ROOT),
    ):
        yield address


@contextlib.contextmanager
def buildgrid(for_latency=False):
    bgd, address = tools.TOOLS / "buildgrid" / "bin" / "bgd", _free_address()
    with scratch() as folder, Postgres(fsync=True) as postgres:
        url = postgres.new_database()
        subprocess.run([bgd, "migrate", "apply", url], check=True, capture_output=True)
        config = _BUILDGRID_CONFIG.format(
            address=address, url=url, folder=folder / "cas", **_BUILDGRID_PACES[for_latency]
        )
        (folder / "config.yml").write_text(config)
        with _serving([bgd, "server", "start", folder / "config.yml"], address, folder):
            yield address


@contextlib.contextmanager
def casd(executing=False):
    with casd_process(executing) as (address, _):
        yield address


@contextlib.contextmanager
def casd_process(executing):
    """Gives its process id too. With `executing`, it runs actions in its own sandbox, two at a time."""
    program, address = tools.buildbox_casd(), _free_address()
    flags = [f"--bind={address}"]
    if executing:
        flags += [f"--buildbox-run={program.with_name('buildbox-run')}", "--jobs=2"]
        flags += [f"--runner-arg=--bind-mount={path}:{path}" for path in ("/usr", "/bin", "/lib", "/lib64")]
    env = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}"}
    with scratch() as folder, _serving([program, *flags, folder / "cas"], address, folder, env=env) as pid:
        yield address, pid
