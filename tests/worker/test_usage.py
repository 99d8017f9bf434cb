"""What real commands are measured to use, and what they see of the amounts that they stated."""

import os
import re
import sys
from pathlib import Path

import pytest

from matchyard.client import Command
from matchyard.common.limits import MIB
from matchyard.common.needs.run_settings import read_run_settings, untranslated
from matchyard.worker.execution.amounts import Cores, with_amounts
from matchyard.worker.system import cgroups
from tests.cli.rig import column, until_printed
from tests.harness import lacking, program, wait_until
from tests.web.visits import Site
from tests.worker.rig import Yard, need_bwrap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# It takes that many MiB and seconds of processor time, says so, and then runs the rest of its arguments as Python.
HOG = """
import os, sys, time
held = b"x" * (int(sys.argv[1]) << 20)
while time.process_time() < float(sys.argv[2]): pass
print("ready", flush=True)
exec(" ".join(sys.argv[3:]))
"""
PYTHON = "/usr/bin/python3"


def hog(mebibytes, seconds=0, then="pass"):
    return f"{PYTHON} -ISc \"$HOG\" {mebibytes} {seconds} '{then}'"


@pytest.fixture(scope="module")
def server(shared_farm):
    if not os.path.exists(PYTHON):
        lacking(f"there is no {PYTHON}")
    return shared_farm.start_server(http=True)


@pytest.fixture(scope="module", params=["none", "bwrap"])
def each(request, shared_farm, server):
    if request.param == "bwrap":
        need_bwrap()
    yard = Yard(shared_farm)
    totals = ["-w", "resources:memory", "1GiB", "-w", "resources:big-licence", "3", "-w", "resources:cpu", "8"]
    bot = yard.start_bot("--sandbox", request.param, "--slots", "8", *totals, unprivileged=True)
    yard.is_sandboxed = request.param == "bwrap"
    yield yard
    bot.stop()
    yard.close()


def submit(yard, line, needs=(), timeout=None, **options):
    command = Command(["sh", "-c", line], env={"HOG": HOG}, needs=[("id", yard.bot.id), *needs], timeout=timeout)
    return yard.client.jobs.submit(command, **options)


def ended(yard, job_id):
    wait_until(lambda: yard.client.jobs.get(job_id).has_ended, "the job")
    return yard.client.jobs.get(job_id)


def attempt_of(yard, *arguments, **options):
    return ended(yard, submit(yard, *arguments, **options)).attempts[-1]


def latest_job(yard):
    return next(iter(yard.client.jobs.list()))


def test_a_short_command_is_measured_and_inherits_nothing_from_the_one_before(each):
    burst, short = attempt_of(each, hog(80)), attempt_of(each, "true")
    assert 70 * MIB < burst.peak_memory_bytes < 110 * MIB
    assert 0 < short.peak_memory_bytes < 30 * MIB
    assert 0 < short.cpu_seconds < burst.cpu_seconds


def test_processes_side_by_side_add_up_even_if_one_is_left_behind(each):
    daemon = hog(60, 0.3, 'open("done", "w"); time.sleep(60)')
    attempt = attempt_of(
        each, f"(setsid {daemon} &); " + hog(60, 0.3, 'os.system("until [ -e done ]; do sleep .05; done; sleep .7")')
    )
    assert 120 * MIB < attempt.peak_memory_bytes < 160 * MIB
    assert 0.55 < attempt.cpu_seconds < 1.1


def test_memory_that_processes_share_or_map_from_files_is_not_multiplied(each):
    mapped = 'import mmap; f = open("big", "w+b"); f.write(held); m = mmap.mmap(f.fileno(), 0); m[::4096]'
    attempt = attempt_of(each, hog(60, 0, f"{mapped}; os.fork(); os.fork(); time.sleep(0.7)"))
    assert 60 * MIB < attempt.peak_memory_bytes < 100 * MIB


def test_a_cancelled_command_that_has_to_be_killed_is_measured(each):
    job_id = submit(each, "trap '' TERM; " + hog(60, 0.3, "time.sleep(60)"), [("termination-grace-period", "0")])
    until_printed(each.client, job_id, b"ready")
    each.client.jobs.cancel([job_id])
    wait_until(lambda: each.client.jobs.get(job_id).attempts[-1].cpu_seconds, "the usage")
    attempt = each.client.jobs.get(job_id).attempts[-1]
    assert attempt.cpu_seconds > 0.25 and attempt.peak_memory_bytes > 60 * MIB


def test_usage_and_a_kill_at_the_cap_are_shown_everywhere(each, server):
    if not each.is_sandboxed:
        pytest.skip("only a sandbox has a cap")
    job = ended(each, submit(each, hog(90, 0, "time.sleep(60)"), [("resources:memory", "50MiB")]))
    [attempt], killed = job.attempts, "illed for using more than its 50 MiB of memory"
    assert (job.exit_code, attempt.killed_for_memory) == (137, True)
    assert attempt.peak_memory_bytes > 50 * MIB and attempt.cpu_seconds > 0
    assert killed in job.message and killed in each.farm.cli("job", "why", str(job.id)).stdout
    shown, page = each.farm.cli("job", "show", str(job.id)).stdout, Site(server.http).get(f"/jobs/{job.id}").text
    peak = f"{attempt.peak_memory_bytes / MIB:.1f}".removesuffix(".0") + " MiB"
    assert re.search(rf"\d+ms +{peak} +k{killed}", shown)
    assert re.search(rf"\d+ms {peak} K{killed}", page)
    as_json = str(each.farm.json("job", "show", str(job.id)))
    assert f"'cpu_seconds': {attempt.cpu_seconds}, 'peak_memory_bytes': {attempt.peak_memory_bytes}" in as_json


def test_a_command_is_told_what_it_stated_and_no_estimate(each):
    def told(*needs, **options):
        lines = each.run("env | grep -E 'RESOURCE|JAVA'; true", needs=needs, **options).ok().stdout.splitlines()
        return dict(line.removeprefix("MATCHYARD_RESOURCE_").split("=", 1) for line in lines)

    stated = [("resources:cpu", "0.5"), ("resources:memory", "100MiB"), ("resources:big-licence", "2")]
    assert told(*stated, env={"JAVA_TOOL_OPTIONS": "-Da=b"}) == {
        "CPU": "0.5",
        "MEMORY": "104857600",
        "BIG_LICENCE": "2",
        "JAVA_TOOL_OPTIONS": "-XX:MaxRAM=209715200 -XX:ErgoHeapSizeLimit=52428800 -Da=b",
    }
    assert told(stated[1], env={"JAVA_TOOL_OPTIONS": ""}) == {"MEMORY": "104857600"}
    assert told(("min-cores", "2")) == {"CPU": "2"}
    assert told() == told(("EstimatedCPU", "1"), ("EstimatedMemory", "100MB")) == {}


def test_a_bot_reads_the_amounts_by_itself_if_its_server_does_not_send_them():
    settings = read_run_settings(untranslated([("resources:cpu", "10"), ("resources:disk", "1KiB"), ("os", "linux")]))
    assert with_amounts(settings, {}) == {b"MATCHYARD_RESOURCE_CPU": b"10", b"MATCHYARD_RESOURCE_DISK": b"1024"}


def test_nproc_follows_the_stated_cores(each):
    if (cores := len(os.sched_getaffinity(0))) < 2:
        lacking("this machine has one core")
    for needs, expected in [("resources:cpu=1", 1), ("resources:cpu=0.5", 1), ("EstimatedCPU=1", cores)]:
        assert each.run(["nproc"], needs=[needs.split("=")]).ok().stdout == f"{expected}\n"


def test_commands_get_different_cores_while_there_are_enough(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    cores, two = Cores(), read_run_settings(untranslated([("resources:cpu", "2")]))
    with cores.lend(two) as first, cores.lend(two) as second:
        for _ in range(10):
            with cores.lend(two) as third:
                assert sorted(first + second + third) == list(range(6))


def test_two_bots_on_one_host_get_different_cores(monkeypatch):
    # No real bot, and no other test, claims cores with these numbers.
    usable = [10_000 * os.getpid() + number for number in range(4)]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(usable))
    one, other, two = Cores(), Cores(), read_run_settings(untranslated([("resources:cpu", "2")]))
    for _ in range(20):
        with one.lend(two) as first, other.lend(two) as second, other.lend(two) as third:
            assert sorted(first + second) == usable and sorted(third) == sorted(first)


def test_a_jvm_can_use_most_of_what_it_stated(each):
    source = """class Hold { public static void main(String[] arguments) {
        System.out.println(Runtime.getRuntime().maxMemory() >> 20);
    } }"""
    command = [os.path.realpath(program("java")), "Hold.java"]
    done = each.run(command, {"Hold.java": source}, needs=[("resources:memory", "1GiB")])
    assert 700 < int(done.ok().stdout) <= 768


def test_a_wrappers_container_is_measured_if_it_is_in_sight_and_keeps_its_java_options(yard):
    need_bwrap()
    wrappers = {
        "near": "bwrap --unshare-user --unshare-pid --dev-bind / /",
        "far": """sh -c 'cat "$0"; sleep 0.3' {env-file}""",
    }
    flags = [word for pair in wrappers.items() for word in ("--image-wrapper", *pair)]
    yard.start_bot(*flags, "-w", "resources:memory", "1GiB")
    command = [PYTHON, "-ISc", HOG, "60", "0.3", "time.sleep(0.3)"]
    yard.run(command, needs=[("container-image", "near")]).ok()
    (attempt,) = latest_job(yard).attempts
    assert attempt.cpu_seconds > 0.25 and 60 * MIB < attempt.peak_memory_bytes < 100 * MIB
    needs = [("container-image", "far"), ("resources:memory", "256MiB")]
    assert yard.run("true", needs=needs).ok().stdout == f"MATCHYARD_RESOURCE_MEMORY={256 * MIB}\n"
    assert latest_job(yard).attempts[0].cpu_seconds is None
    assert "=-XX:MaxRAM" in yard.run("true", needs=needs, env={"JAVA_TOOL_OPTIONS": "-Da=b"}).ok().stdout


def test_a_jvm_fits_its_heap_and_threads_to_what_it_stated(each):
    source = """class Churn { public static void main(String[] arguments) {
        byte[][] kept = new byte[400][];
        for (int i = 0; i < 10000; i++) kept[i % kept.length] = new byte[100000];
        System.out.println((Runtime.getRuntime().maxMemory() >> 20) + " " + Runtime.getRuntime().availableProcessors());
    } }"""
    needs = [("resources:memory", "256MiB"), ("resources:cpu", "1")]
    done = each.run([os.path.realpath(program("java")), "Churn.java"], {"Churn.java": source}, needs=needs)
    heap, processors = map(int, done.ok().stdout.split())
    assert heap <= 128 and processors == 1


@pytest.mark.slow
def test_what_was_learned_packs_jobs_after_the_server_is_killed(farm, tmp_path):
    server, yard, gate = farm.start_server(), Yard(farm), tmp_path / "gate"
    yard.start_bot("--sandbox", "none", "--slots", "8", "-w", "resources:memory", "256MiB")
    assert attempt_of(yard, hog(100), name="link").expected_memory_bytes is None
    server.kill()
    server.start()
    line = f"env; until [ -e {gate} ]; do sleep 0.05; done"
    ids = [submit(yard, line, name="link") for _ in range(4)]
    until_printed(yard.client, ids[1], b"PATH")
    for _ in ("before a second kill", "after it"):
        assert column(farm.cli("job", "list").stdout, "STATE")[:4] == ["PENDING", "PENDING", "RUNNING", "RUNNING"]
        assert "the 128 MiB that earlier runs suggest" in farm.cli("job", "why", str(ids[2])).stdout
        server.kill()
        server.start()
    gate.touch()
    assert {ended(yard, job_id).attempts[-1].expected_memory_bytes for job_id in ids} == {128 * MIB}
    assert "RESOURCE" not in farm.cli("job", "logs", str(ids[0])).stdout
    yard.close()


def test_an_action_that_the_kernel_killed_runs_again(yard, tmp_path):
    """In the bot's own mount namespace, a plain file stands in for the kernel's count, and the action raises it."""
    (counter := tmp_path / "vmstat").write_text("pgfault 7\noom_kill 0\n")
    mounts = 'mount -t tmpfs none /sys/fs/cgroup && mount --bind "$0" /proc/vmstat && exec "$@"'
    yard.start_bot(
        "--sandbox", "none", prefix=[program("unshare"), "--map-root-user", "--mount", "sh", "-c", mounts, counter]
    )

    def run(kills, failure):
        once = f"[ -e {tmp_path}/{kills} ] && exit; touch {tmp_path}/{kills}; echo oom_kill {kills // 10} > {counter}"
        exit_code = yard.run(f"{once}; {failure}").result.exit_code
        return exit_code, [attempt.killed_for_memory for attempt in latest_job(yard).attempts]

    assert run(10, "kill -9 $$") == (0, [True, False])
    assert latest_job(yard).attempts[1].expected_memory_bytes == 256 * MIB
    assert run(11, "kill -9 $$") == (137, [False]), "the kernel has killed nothing since"
    assert run(20, "echo 'gcc: fatal error: Killed signal terminated program cc1' >&2; exit 1") == (0, [True, False])
    assert run(30, "echo 'an assertion failed'; exit 1") == (1, [False]), "the victim was another process"


def test_the_kernels_count_is_read_from_the_narrowest_cgroup_that_has_one(tmp_path):
    (tmp_path / "cgroup").write_text("0::/slice/bot\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 / {tmp_path}/fs rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "fs/slice/bot").mkdir(parents=True)
    assert cgroups.oom_kill_counter(tmp_path) == Path("/proc/vmstat")
    (tmp_path / "fs/slice/memory.events").write_text("oom 4\noom_kill 3\noom_group_kill 9\n")
    assert cgroups.oom_kills(cgroups.oom_kill_counter(tmp_path).read_bytes()) == 3
    assert cgroups.oom_kills(b"oom_kill_disable 0\nunder_oom 0\noom_kill 5\n") == 5
