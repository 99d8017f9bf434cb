"""Persistent workers together with the rest: placement, restarts, replicas, pulled images and the release."""

import contextlib
from types import SimpleNamespace

import pytest

from matchyard.protos.worker_use import worker_note
from tests.access.secured import wait_for_log
from tests.cli.rig import until_bots_wait
from tests.harness import Process, free_port
from tests.registry import Registry, busybox_layer, layer, path_with_pullers
from tests.worker.rig import Tool, Yard, need_bwrap
from tests.worker.scripted import SHELL_WORKER, ask, report_of, start, workers_of

ANY_BOT = SimpleNamespace(id="*")


def warm_one_bot_each(yard, *flags):
    """Returns each user's worker. Without warmth, one of the two bots would be preferred for both users."""
    bots = {user: yard.start_bot("--persistent-workers", "2", *flags) for user in ("ann", "bob")}
    workers = {user: ask(yard, user=user, bot=bot)["worker"] for user, bot in bots.items()}
    return workers, bots


def assert_each_finds_their_worker(yard, workers, bots):
    for user in [*workers, *workers]:
        # Only a bot that is waiting for work can be preferred. The first run shows that it is back after a restart.
        for name in sorted(bots, key=lambda name: name != user):
            yard.run("true", bot=bots[name]).ok()
        until_bots_wait(yard.client)
        assert ask(yard, user=user, bot=ANY_BOT)["worker"] == workers[user]


def test_a_job_goes_to_the_bot_with_its_worker_also_after_a_kill_of_the_server(farm):
    server = farm.start_server()
    with contextlib.closing(Yard(farm)) as yard:
        workers, bots = warm_one_bot_each(yard)
        assert_each_finds_their_worker(yard, workers, bots)
    server.restart()
    with contextlib.closing(Yard(farm)) as yard:
        assert_each_finds_their_worker(yard, workers, bots)


@pytest.mark.slow
def test_workers_stay_in_use_when_another_replica_takes_over(farm, postgres, s3):
    flags = ["--store", postgres.new_database(), "--blobs", s3.new_bucket()]
    first = farm.start_server(*flags, name="first", env=s3.env)
    wait_for_log(first, "this replica now schedules")
    farm.server = second = farm.start_server(*flags, name="second", env=s3.env)
    with contextlib.closing(Yard(farm)) as yard:
        workers, bots = warm_one_bot_each(yard)
        first.kill()
        wait_for_log(second, "this replica now schedules")
        assert_each_finds_their_worker(yard, workers, bots)


def test_up_passes_the_flag_on_and_a_job_shows_only_what_its_own_request_used(farm):
    farm.server = SimpleNamespace(address=f"127.0.0.1:{free_port()}")
    arguments = ["up", "--listen", farm.address, "--http", "off", "--persistent-workers", "1"]
    farm.processes.append(up := Process(arguments, farm.folder / "up.log", farm.env).start())
    wait_for_log(up, "registered")
    heavy = "import time\nheld = b'x' * (80 << 20)\nwhile time.process_time() < 0.5: pass"
    with contextlib.closing(Yard(farm)) as yard:
        assert [ask(yard, code, bot=ANY_BOT)["requests"] for code in (heavy, "", "")] == [1, 2, 3]
    first, _, last = farm.json("job", "show", 1, 2, 3)
    assert last["notes"] == ["it ran in a persistent worker, as request 3"]
    [heavy], [light] = first["attempts"], last["attempts"]
    assert heavy["cpu_seconds"] > 0.4 > light["cpu_seconds"]
    assert heavy["peak_memory_bytes"] > 80 << 20 > light["peak_memory_bytes"] > 1 << 20
    [worker] = workers_of(up)
    assert up.stop() == 0 and not worker.is_running()


@pytest.mark.parametrize("old_part", ["server", "bot"])
def test_with_a_released_server_or_bot_actions_run_plainly(farm, released, old_part):
    """A released server does not say whose job a lease is, so no worker could be kept to one user."""
    farm.start_server(env=released if old_part == "server" else None)
    with contextlib.closing(Yard(farm)) as yard:
        yard.start_bot(env=released) if old_part == "bot" else yard.start_bot("--persistent-workers", "1")
        done = start(yard)().ok()
        assert not report_of(done)["worker"] and not worker_note(done.result)


@pytest.mark.slow
def test_a_worker_lives_in_a_pulled_image_and_keeps_that_from_eviction(yard, tmp_path):
    need_bwrap()
    with contextlib.closing(Registry(tmp_path)) as registry:
        names = ("one", "two", "three")
        images = {
            name: registry.push(f"public/{name}", busybox_layer(), layer({"name": name, "fill": bytes(6 << 20)}))
            for name in names
        }
        flags = ["--pull-images", registry.address, "--persistent-workers", "1", "--max-storage", "24MiB"]
        bot = yard.start_bot(*flags, env=path_with_pullers(), unprivileged=True)

        def in_worker(name):
            needs = [("persistentWorkerKey", "k"), ("persistentWorkerProtocol", "json")]
            inputs = {"worker": Tool(SHELL_WORKER), "flags": ""}
            return yard.run(["./worker", "@flags"], inputs, needs=[*needs, ("container-image", images[name])])

        assert in_worker("one").ok().stderr == "one 1"
        for name in names[1:]:
            assert yard.run("cat /name", needs=[("container-image", images[name])]).ok().stdout == name
        kept = bot.work_dir.glob("pulled-images/*/root/name")
        assert {path.read_text() for path in kept} == {"one", "three"}
        assert [in_worker(name).ok().stderr for name in ("one", "three", "one")] == ["one 2", "three 1", "one 1"]
