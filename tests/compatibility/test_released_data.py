"""Today's server and bot open what the released ones left behind when they were killed."""

import json
import os
from dataclasses import replace

import pytest

from matchyard.client import Client, Command, Remote
from matchyard.common.errors import Denied, Unauthenticated
from tests.cli.rig import Gate, sh, until_printed
from tests.harness import wait_until
from tests.server.conftest import BACK_ENDS, back_end
from tests.server.test_sizes import MIB, large_result, stored_bytes
from tests.server.wire import Wire, response

pytestmark = [pytest.mark.xdist_group("server-replicas"), pytest.mark.timeout(300)]  # Shares its PostgreSQL and S3.


def upgrade(process):
    process.kill()
    process.env = {name: value for name, value in process.env.items() if name != "PYTHONPATH"}
    process.start()


@pytest.fixture(params=BACK_ENDS)
def flags(request, farm):
    flags, env = back_end(request)
    farm.env |= env
    return flags


@pytest.mark.slow
def test_todays_server_carries_on_from_the_released_ones_data(flags, farm, released, tmp_path):
    def old_cli(line, *more):
        return farm.cli(*line.split(), *more, env=released).stdout

    def old_submit(options, script):
        return int(old_cli(f"job submit {options} -- sh -c", script))

    def connect(name):
        return Client(Remote(farm.address, auth_token=tmp_path / f"{name}.token"))

    store = flags[:2] or ["--data-dir", tmp_path / "server"]
    for name, role in {"admin": "operator", "reader": "viewer", "bots": "bot", "gone": "client"}.items():
        (tmp_path / f"{name}.token").write_text(old_cli(f"token create {name} --role {role}", *store))
    old_cli("token revoke gone", *store)
    server = farm.start_server(*flags, "--auth", "--bot-timeout", "5m", env=released)
    farm.env |= {"MATCHYARD_AUTH_TOKEN": str(tmp_path / "admin.token")}
    as_bot = released | {"MATCHYARD_AUTH_TOKEN": str(tmp_path / "bots.token")}
    farm.start_bot("busy", "-w", "pool", "ci", env=as_bot)
    farm.start_bot("held", "-w", "pool", "lab", "--device", "P8", "model=pixel-8", env=as_bot)
    old_cli("fleet drain held --reason upgrade")
    old_cli("fleet quarantine held --device P8 --reason cracked")
    old_cli("fleet reserve nightly held --until 1h")

    (inputs := tmp_path / "in").mkdir()
    files = {"small": b"small", "medium": os.urandom(200_000), "large": os.urandom(5 << 20)}
    for name, data in files.items():
        (inputs / name).write_bytes(data)
    folder = old_cli("cas upload-dir in").strip()
    cached = "execute command --json --cache --pool ci --output copy in -- cp large copy"
    assert not json.loads(old_cli(cached))["cached"]
    completed = old_submit("--wait --pool ci --name build --group g --tag t --output made", "echo out | tee made")
    failed = old_submit("--pool ci", "exit 3")
    cancelled = old_submit("--pool nowhere", "true")
    old_cli(f"job cancel {cancelled}")
    old_submit(f"--wait --pool ci --after-any {failed}", "true")
    gate = Gate(tmp_path / "gate")
    running = old_submit("--pool ci", f"echo started; {gate}; echo ended")
    blocked = old_submit(f"--pool ci --after {running} --input-digest {folder}", "cat small")
    queued = old_submit("--pool lab --reservation nightly --priority -5", "echo lab")
    with connect("admin") as api:
        until_printed(api, running, b"started")
        ids = [job.id for job in api.jobs.list()]
        jobs, held = api.jobs.get_many(ids), api.fleet.get("held")
        events = api.fleet.history("held").events
    assert {job.state for job in jobs} == {"PENDING", "RUNNING", "COMPLETED", "FAILED", "CANCELLED"}

    upgrade(server)

    with connect("admin") as api:
        # The released server does not give these three.
        assert [replace(job, timeout=None, input_digest=None, phases={}) for job in api.jobs.get_many(ids)] == jobs
        assert [job.id for job in api.jobs.list()] == ids
        assert [job.id for job in api.jobs.list(name="build", group="g", tag="t", bot="busy")] == [completed]
        assert api.jobs.output(completed) == (b"out\n", b"")
        assert api.jobs.download(completed, tmp_path / "out")[0].read_text() == "out\n"
        now = api.fleet.get("held")
        assert (now.state, now.reason, now.reserved_until) == ("draining", "upgrade", held.reserved_until)
        assert now.devices == held.devices and now.devices[0].reason == "cracked"
        assert api.fleet.history("held").events[: len(events)] == events

        farm.cli("cas", "download-dir", folder, "back")
        assert {path.name: path.read_bytes() for path in (tmp_path / "back").iterdir()} == files
        (tmp_path / "copy").unlink()
        assert json.loads(farm.cli(*cached.split()).stdout)["cached"]
        assert (tmp_path / "copy").read_bytes() == files["large"]

        gate.open()
        api.fleet.resume("held")
        ended = api.jobs.wait_many([running, blocked, queued])
        assert [(job.state, len(job.attempts)) for job in ended] == [("COMPLETED", 1)] * 3
        assert [api.jobs.output(job.id)[0] for job in ended] == [b"started\nended\n", b"small", b"lab\n"]
        [again] = api.jobs.retry(failed)
        assert again > max(ids) and api.jobs.wait(again).exit_code == 3
    with connect("reader") as reader, pytest.raises(Denied):
        reader.jobs.submit(Command(["true"]))
    with connect("gone") as revoked, pytest.raises(Unauthenticated):
        revoked.jobs.get(completed)


def test_large_results_of_the_released_server_are_served_and_can_be_pruned(flags, farm, released):
    server = farm.start_server(*flags, env=released)
    with Wire(server.address) as wire:
        action, result = wire.action(), large_result()
        wire.UpdateActionResult(action_digest=action, action_result=result)
        for _ in range(12):
            assert response(wire.Execute(action_digest=action)).cached_result
        ids = [job.id for job in wire.ListJobs().jobs]
        # Today's command leaves the format to the server, which may be running still.
        farm.cli("token", "create", "ada", "--role", "viewer", *(flags[:2] or ["--data-dir", server.data_dir]))
        assert response(wire.Execute(action_digest=action)).cached_result
        assert len(wire.ListJobs().jobs) == 13

        upgrade(server)

        assert [job.result for job in wire.GetJobs(ids=ids).jobs] == [result] * 12
        assert response(wire.Execute(action_digest=action)).result == result
        assert stored_bytes(server, flags) > 12 * MIB
        assert wire.PruneJobs().pruned == 14
        assert wire.GetActionResult(action_digest=action) == result
        assert stored_bytes(server, flags) < 4 * MIB


@pytest.mark.slow
def test_the_released_servers_builds_are_listed_and_its_cache_can_be_purged(flags, farm, released):
    server = farm.start_server(*flags, env=released)
    with Wire(server.address, "") as wire, Client(server.address) as client:
        header = "build.bazel.remote.execution.v2.requestmetadata-bin", b"\x1a\x03old"
        bot, (stream, name) = wire.bot(), wire.start(metadata=[header])
        bot.run(execution_metadata={"worker": bot.id})
        response(stream)

        upgrade(server)

        assert [(build.id, build.status) for build in client.builds.list()] == [("old", "SUCCEEDED")]
        assert client.cache.get(job=wire.job(name).id).writer is None
        purges = [client.cache.purge(dry_run=True, **one) for one in ({"bot": bot.id}, {"bot": "b"}, {"writer": "w"})]
        assert [(purge.entries, purge.unknown) for purge in purges] == [(1, 0), (0, 0), (0, 1)]
        assert client.cache.purge(writer="w", include_unknown=True).entries == 1


def test_the_format_is_not_upgraded_under_a_released_replica(farm, postgres, s3, released):
    flags = ["--store", postgres.new_database(), "--blobs", s3.new_bucket()]
    old = farm.start_server(*flags, env=released | s3.env)
    new = farm.start_server(*flags, name="new", env=s3.env, wait=False)
    wait_until(lambda: new.popen.poll(), "today's server to give up", seconds=30)
    assert "stop every replica" in new.log
    old.restart()  # It would refuse a newer format.
    old.kill()
    new.start()


def test_todays_bot_takes_over_the_released_ones_work_folder(farm, released, tmp_path):
    farm.start_server()
    bot = farm.start_bot("one", env=released)
    (inputs := tmp_path / "in").mkdir()
    (inputs / "data").write_bytes(data := os.urandom(2 << 20))
    gate = Gate(tmp_path / "gate")

    def holders(name):
        return {path: path.stat().st_ino for path in bot.work_dir.rglob(name)}

    with Client(farm.address) as api:
        copy = Command(["cp", "data", "copy"], inputs=inputs, outputs=["copy"])
        blob = api.execute(copy).outputs[0].digest
        interrupted = api.jobs.submit(sh(f"touch left-behind; echo started; {gate}", inputs=inputs))
        until_printed(api, interrupted, b"started")
        kept, [litter] = holders(f"*{blob.hash}*"), holders("left-behind")
        assert kept

        upgrade(bot)

        wait_until(lambda: len(api.jobs.get(interrupted).attempts) == 2, "the job to start again")
        gate.open()
        assert api.jobs.wait(interrupted).state == "COMPLETED"
        assert api.execute(copy, download_to=tmp_path / "out").downloaded[0].read_bytes() == data
    assert holders(f"*{blob.hash}*") == kept, "the cached input was fetched again"
    wait_until(lambda: not litter.exists(), "the interrupted job's folder to go")
