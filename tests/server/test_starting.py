"""Starting a server: its flags, its mistakes, health and reflection."""

import socket

import grpc
import psutil
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from matchyard.client import Client, Remote
from tests.cli.rig import Gate, sh, until_bots_wait, until_printed
from tests.harness import Process, free_port, wait_until
from tests.server.wire import Wire


def refused(farm, *flags):
    done = farm.cli("server", "--listen", "127.0.0.1:0", "--http", "off", "--data-dir", "other", *flags, check=False)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    return line


def test_ordinary_mistakes_get_one_line_with_the_cure(farm):
    server = farm.start_server()
    (farm.folder / "damaged").mkdir()
    (farm.folder / "damaged" / "matchyard.sqlite").write_text("not a database" * 100)
    assert "is in use: stop what listens there, or choose another with --listen" in refused(
        farm, "--listen", server.address
    )
    assert "choose another with --http" in refused(farm, "--http", server.address)
    assert "is in use by a server" in refused(farm, "--data-dir", server.data_dir)
    assert "write HOST:PORT" in refused(farm, "--listen", "50051")
    assert "cannot read absent.toml" in refused(farm, "--config", "absent.toml")
    assert "not a database" in refused(farm, "--data-dir", "damaged")


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_an_address_beyond_this_machine_needs_insecure(farm, flag):
    assert "--insecure" in refused(farm, flag, "0.0.0.0:0")
    assert not (farm.folder / "other").exists()


def test_reflection_describes_every_service(farm):
    with grpc.insecure_channel(farm.start_server().address, [("grpc.enable_http_proxy", 0)]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        names = list(database.get_services())
        assert {"build.bazel.remote.execution.v2.Execution", "grpc.health.v1.Health", "matchyard.v1.Jobs"} <= set(names)
        for name in names:
            assert name.rpartition(".")[2] in [s.name for s in database.FindFileContainingSymbol(name).service]


def test_a_unix_socket_serves_and_is_not_taken_over(farm, tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('s') / 's'}"
    server = farm.start_server("--listen", address, wait=False)
    for _ in range(2):
        with Wire(address) as wire:
            assert wire.GetCapabilities().execution_capabilities.exec_enabled
        assert "in use" in refused(farm, "--listen", address)
        server.kill()
        server.start(wait=False)


def test_up_runs_commands_and_its_idle_bot_leaves_with_it(farm):
    address = f"127.0.0.1:{free_port()}"
    up = Process(["up", "--listen", address, "--http", "off"], farm.folder / "up.log", farm.env).start()
    farm.processes.append(up)
    wait_until(lambda: "registered" in up.log, "the local bot")
    assert f"--remote_executor=grpc://{address}" in up.log
    (farm.folder / "in").mkdir()
    assert farm.cli("--remote", address, "execute", "command", "in", "--", "echo", "hi").stdout == "hi\n"
    with Client(Remote(address)) as api:
        until_bots_wait(api)
    children = psutil.Process(up.pid).children()
    up.kill()

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert children
    wait_until(lambda: all(map(is_gone, children)), "the bot to stop")
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) != 0


def test_a_running_job_rides_out_a_kill_of_up_and_not_its_stop(farm):
    address, gate = f"127.0.0.1:{free_port()}", Gate(farm.folder / "gate")
    arguments = ["up", "--listen", address, "--http", "off", "--sandbox", "none"]
    farm.processes.append(up := Process(arguments, farm.folder / "up.log", farm.env).start())
    wait_until(lambda: "registered" in up.log, "the local bot")
    with Client(Remote(address)) as api:
        job_id = api.jobs.submit(sh(f"echo begun; {gate}"), max_attempts=1)
        until_printed(api, job_id, b"begun")
        up.restart()
        wait_until(lambda: "waiting for the last run's bot" in up.log, "the second run")
        gate.open()
        assert api.jobs.wait(job_id).state == "COMPLETED"

        until_printed(api, endless := api.jobs.submit(sh("echo $$; exec sleep 1000")), b"\n")
        sleeper = int(api.jobs.output(endless)[0])
    assert up.stop() == 0
    assert not psutil.pid_exists(sleeper)
