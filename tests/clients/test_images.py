"""Bazel builds in a pulled image, and a wrapper runs actions through podman. Neither bot is root."""

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest

from matchyard.common.errors import Code
from tests.access.secured import wait_for_log
from tests.clients import tools
from tests.harness import MATCHYARD, Process, wait_until
from tests.registry import Registry, busybox_layer, layer, path_with_pullers
from tests.worker.rig import Yard, need_bwrap, sleepers, unique_sleep

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

USER_ID = 54321
OTHER_USER = {"user": USER_ID, "group": USER_ID, "extra_groups": []}
RULES = """
def _run(ctx):
    out = ctx.actions.declare_file(ctx.label.name + ".txt")
    script = "echo $(cat /release) $TOOLCHAIN $(cat $2) > $1"
    arguments = ["-c", script, "-", out.path, ctx.file.src.path]
    ctx.actions.run(executable = "/bin/sh", arguments = arguments, inputs = [ctx.file.src], outputs = [out])
    return [DefaultInfo(files = depset([out]))]

run = rule(_run, attrs = {"src": attr.label(allow_single_file = True)})
"""


@pytest.fixture
def registry(tmp_path):
    (tmp_path / "registry").mkdir()
    with contextlib.closing(Registry(tmp_path / "registry")) as registry:
        yield registry


@pytest.fixture
def home():
    """A folder that another user can reach, unlike those of pytest."""
    folder = Path(tempfile.mkdtemp(prefix="matchyard-"))
    yield folder
    subprocess.run(["chmod", "-R", "u+rwx", folder])
    shutil.rmtree(folder)


@pytest.fixture
def yard(home, farm):
    farm.start_server()
    with contextlib.closing(Yard(farm)) as yard:
        yield yard


class OtherUsersProcess(Process):
    python = None

    def start(self):
        with self.log_path.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command = [self.python, *MATCHYARD[1:], *self.arguments]
            self.popen = subprocess.Popen(command, env=self.env, cwd="/", **streams, **OTHER_USER)
        return self


def python_for_other_user(home):
    """Root's own Python is often in its home folder, so this is Debian's, with the same packages."""
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", home / "venv"], check=True)
    (packages,) = home.glob("venv/lib/*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    subprocess.run(["chown", "-hR", f"{USER_ID}:{USER_ID}", home], check=True)
    trial = [home / "venv/bin/python", "-c", f"import os, matchyard.worker.bot; os.listdir('{tools.TOOLS}')"]
    return trial[0] if subprocess.run(trial, cwd="/", **OTHER_USER).returncode == 0 else None


def start_ordinary_bot(yard, home, *flags, env):
    """Root hands `home` to another user. Where that user cannot reach the checkout, a user namespace stands in."""
    env = env | {"HOME": str(home), "XDG_DATA_HOME": str(home), "XDG_RUNTIME_DIR": str(home)}
    flags = ["--work-dir", home / "work", *flags]
    if os.geteuid() or not (python := python_for_other_user(home)):
        subprocess.run(["chown", "-hR", f"{os.geteuid()}:{os.getegid()}", home], check=True)
        yard.start_bot(*flags, env=env, unprivileged=True)
        return
    arguments = ["bot", "--remote", yard.farm.address, "--id", "ordinary", *flags]
    yard.bot = bot = OtherUsersProcess(arguments, yard.farm.folder / "ordinary.log", yard.farm.env | env)
    bot.python, bot.id = python, "ordinary"
    yard.farm.processes.append(bot.start())
    wait_for_log(bot, "registered")


@pytest.mark.xdist_group("bazel7")
def test_bazel_builds_in_an_image_that_is_pulled_by_digest_with_a_token(warm_bazel, yard, registry, home):
    need_bwrap()
    name = registry.push("team/builder", busybox_layer(), layer({"release": "image"}), tag="1", env=["TOOLCHAIN=env"])
    flags = ["--pull-images", f"{registry.address}/team", "--registry-auth", shutil.copy(registry.auth_file, home)]
    start_ordinary_bot(yard, home, "--slots", "4", *flags, env=path_with_pullers())
    sources = {"a": "source", "b": "source", "c": "source", "last": ":a"}
    targets = [f'run(name = "{target}", src = "{source}")' for target, source in sources.items()]
    bazel = warm_bazel(7)
    bazel.load({"rules.bzl": RULES, "source": "input", "BUILD": "\n".join(['load(":rules.bzl", "run")', *targets])})

    def build(image, *flags, check=True):
        flag = f"--remote_default_exec_properties=container-image={image}"
        return bazel.run("build", "//:all", flag, *flags, remote=yard.farm.address, check=check)

    assert build(name).runners == {"remote": 4}
    assert (bazel.bin / "last.txt").read_text() == "image env image env input\n"
    assert registry.pulls == ["team/builder"]
    assert {yard.client.jobs.get(job.id).image for job in yard.client.jobs.list()} == {name.removeprefix("docker://")}
    bazel.clean()
    by_tag = build(f"docker://{registry.address}/team/builder:1", "--remote_print_execution_messages=all")
    assert "cached results will not follow a tag" in by_tag.output
    bazel.clean()
    assert "manifest unknown" in build(f"docker://{registry.address}/team/builder:absent", check=False).output


def test_the_wrapper_runs_actions_with_podman(yard, registry, home):
    programs = tools.podman_programs()
    name = registry.push("public/builder", busybox_layer(), layer({"release": "image"}), env=["TOOLCHAIN=env"])
    (config := home / ".config" / "containers").mkdir(parents=True)
    (config / "policy.json").write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    # These flags suit a user with no subordinate ids, no systemd and no cgroups of its own.
    podman = (
        f"{programs}/podman --runtime {programs}/runc --cgroup-manager cgroupfs --events-backend none "
        f"--root {home}/root --runroot {home}/run --tmpdir {home}/tmp --network-config-dir {home}/networks "
        "--storage-driver vfs --storage-opt vfs.ignore_chown_errors=true"
    )
    run = "run --rm --init --network {network} --env-file {env-file} -v {root}:{root-inside} -w {workdir}"
    wrapper = f"{podman} {run} --init-path {tools.catatonit()} --quiet --tls-verify=false {{image}}"
    env = {"PATH": f"{programs}:{os.environ['PATH']}"}
    start_ordinary_bot(yard, home, "--sandbox", "none", "--image-wrapper", "*", wrapper, env=env)
    try:
        needs = [("container-image", name), ("InputRootAbsolutePath", "/b/w")]
        script = "echo $(cat /release ../in) $TOOLCHAIN $OWN $PWD $(ls /sys/class/net) > out; exit 3"
        inputs, fields = {"in": " input", "sub": {}}, {"working_directory": "sub", "output_paths": ["out"]}
        done = yard.run(script, inputs, needs=needs, env={"OWN": "own"}, **fields)
        assert done.code == Code.OK, done.message
        assert (done.result.exit_code, done.files) == (3, {"out": b"image input env own /b/w/sub lo\n"}), done.stderr

        wait = yard.start(["sleep", seconds := unique_sleep()], needs=needs, timeout=5)
        wait_until(lambda: sleepers(seconds), "the container")
        assert yard.run("cat /release", needs=needs).ok().stdout == "image"
        assert wait().code == Code.DEADLINE_EXCEEDED
        wait_until(lambda: not sleepers(seconds), "the container to end", 10)
        yard.run("x=$(cat /dev/zero | busybox head -c 100000000 | busybox tr '\\0' x); sleep 1", needs=needs).ok()
        (attempt,) = next(iter(yard.client.jobs.list())).attempts
        assert attempt.peak_memory_bytes > 100_000_000 and attempt.cpu_seconds > 0

        done = yard.run("true", needs=[("container-image", f"{registry.address}/public/absent")])
        assert "the wrapper for" in done.message and "manifest unknown" in done.message
    finally:
        # Without root, podman leaves a process behind that holds its user namespace.
        for pid_file in home.rglob("pause.pid"):
            with contextlib.suppress(psutil.Error):
                if (pause := psutil.Process(int(pid_file.read_text()))).name() in (
                    "podman pause",
                    "podman",
                    "catatonit",
                ):
                    pause.kill()
