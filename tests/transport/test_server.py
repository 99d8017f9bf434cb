"""Which transport a server takes, and what only whole processes can show of each."""

import codecs
import os
import subprocess
import sys
from pathlib import Path

import grpc
import psutil
import pytest

from tests.access.certificates import Authority
from tests.access.secured import start_tls_server, wait_for_log
from tests.compatibility.reflection import reflect
from tests.harness import ROOT, free_port, lacking, program

AUTO = ["--transport", "auto"]


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


def test_auto_takes_h2corn_and_the_flag_beats_the_variable(farm):
    assert "over h2corn" in farm.start_server(*AUTO, env={"MATCHYARD_TRANSPORT": "grpcio"}).log
    assert "over grpcio" in farm.start_server(name="other", env={"MATCHYARD_TRANSPORT": "grpcio"}).log


def test_a_server_on_h2corn_loads_grpcio_only_for_reflection(farm):
    def has_grpcio():
        return any("cygrpc" in mapped.path for mapped in psutil.Process(server.pid).memory_maps())

    if sys.platform != "linux":
        pytest.skip("psutil lists a process's libraries only on Linux")
    server = farm.start_server("--transport", "h2corn", http=True)
    farm.start_bot("bot")
    farm.cli("execute", "command", "--", "true")
    assert not has_grpcio()
    reflect(server.address)
    assert has_grpcio()


def test_auto_takes_h2corn_for_tls_but_not_for_client_certificates(farm, authority):
    assert "over h2corn" in start_tls_server(farm, authority, *AUTO).log
    log = start_tls_server(farm, authority, *AUTO, "--tls-client-ca", authority.cert, name="mutual").log
    assert "keeping grpcio" in log and "over grpcio" in log


@pytest.mark.parametrize("transport", ["grpcio", "h2corn"])
def test_a_client_certificate_is_required_and_names_its_caller(farm, authority, transport):
    (config := farm.folder / "config.toml").write_text('[certificates."*"]\nrole = "operator"\n')
    flags = ["--auth", "--tls-client-ca", authority.cert, "--config", config, "--transport", transport]
    start_tls_server(farm, authority, *flags)
    ann = authority.client_flags("ann")
    job = farm.cli(*ann, "job", "submit", "--", "true").stdout.strip()
    assert farm.json(*ann, "job", "show", job)[0]["user"] == "ann"
    stranger = Authority(farm.folder / "stranger").client_flags("ann")
    for flags in (ann[:2], [*ann[:2], *stranger[2:]]):
        assert farm.cli(*flags, "job", "list", check=False).returncode == 1


def test_a_certificate_that_h2corn_refuses_keeps_grpcio(farm):
    cert, key = farm.folder / "cert", farm.folder / "key"
    request = ["req", "-x509", "-newkey", "rsa:1024", "-nodes", "-subj", "/CN=localhost", "-keyout", key, "-out", cert]
    subprocess.run([program("openssl"), *request], check=True, capture_output=True)
    tls = ["--tls-cert", cert, "--tls-key", key]
    place = ["--listen", f"127.0.0.1:{free_port()}", "--http", "off"]
    refused = farm.cli("server", *place, *tls, "--transport", "h2corn", check=False)
    assert refused.returncode == 1 and "pass --transport grpcio" in refused.stderr
    server = farm.start_server(*tls, *AUTO, wait=False)
    wait_for_log(server, "over grpcio")


@pytest.mark.parametrize("transport", ["grpcio", "h2corn"])
def test_files_that_were_saved_on_windows_work_at_both_ends(farm, authority, transport):
    server_flags, client_flags = authority.server_flags(), authority.client_flags("ann")
    for path in {*server_flags[1::2], *client_flags[1::2]}:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    server = farm.start_server(*server_flags, "--tls-client-ca", authority.cert, "--transport", transport, wait=False)
    wait_for_log(server, "serving on")
    farm.cli(*client_flags, "job", "list")


def test_auto_serves_a_caller_that_names_the_unix_sockets_path_as_its_authority(farm, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    wait_for_log(farm.start_server("--listen", f"unix:{path}", *AUTO, wait=False), "serving on")
    with grpc.insecure_channel(f"unix:{path}", [("grpc.default_authority", str(path))]) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["grpcio", "h2corn"])
def test_a_caller_that_vanishes_is_noticed(transport):
    program("ip")
    apart = [program("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*apart, "true"]).returncode:
        lacking("this user may not make a network namespace")
    subprocess.run([*apart, sys.executable, "-m", "tests.transport.vanishing", transport], cwd=ROOT, check=True)


@pytest.mark.parametrize(("transport", "prefix"), [("h2corn", "tokio"), ("grpcio", "event_engine")])
def test_only_the_threads_that_serve_the_event_loop_wait_their_turn(farm, transport, prefix):
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("the server changes only Linux's usual scheduling policy")
    server = farm.start_server("--transport", transport)
    names = {int(task.name): (task / "comm").read_text() for task in Path(f"/proc/{server.pid}/task").iterdir()}
    assert {os.sched_getscheduler(thread) for thread in names if names[thread].startswith(prefix)} == {os.SCHED_BATCH}
    assert os.sched_getscheduler(server.pid) == os.SCHED_OTHER


def test_grpcios_poller_waits_its_turn_although_python_has_started_it():
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("the server changes only Linux's usual scheduling policy")
    script = """
import asyncio, os, threading
from matchyard.scheduler.transport.grpcio_server import GrpcioTransport, Tuning

async def main():
    transport = GrpcioTransport(Tuning())
    print([os.sched_getscheduler(thread.native_id) for thread in threading.enumerate()])

asyncio.run(main())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == str([os.SCHED_OTHER, os.SCHED_BATCH])
