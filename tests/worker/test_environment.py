"""The account, root path, name service and /sys that an action gets, and what a bot refuses to ignore."""

import contextlib
import io
import os
import re
import socket
import sys
import tarfile
from pathlib import Path

import pytest

from matchyard.common.errors import Code, NotReady, SetupError
from matchyard.common.needs.run_settings import read_run_settings
from matchyard.worker.execution import bubblewrap
from matchyard.worker.execution.launcher_pool import LauncherPool
from matchyard.worker.execution.plain import PlainExecutor
from matchyard.worker.execution.shared_files import FILES_MAX
from tests.clients import tools
from tests.harness import program
from tests.worker.rig import Yard, busybox_image, busybox_root, need_bwrap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

APPLETS = ("sh", "cat", "id", "ls")
WHO = "echo $(id -u) $(id -g) $(id -un) $(id -gn)"


def image(name):
    return ("container-image", name)


@pytest.fixture(scope="module")
def boxed(shared_farm, server, tmp_path_factory):
    """A sandboxed bot with three images: with no /etc, with no resolv.conf, and with a dangling link for one."""
    need_bwrap()
    flags, folder = [], tmp_path_factory.mktemp("images")
    for name in ("bare", "plain", "linked"):
        flags += ["--image", name, busybox_image(folder / name, *APPLETS)]
    for name in ("plain", "linked"):
        (folder / name / "etc").mkdir()
        (folder / name / "etc" / "passwd").write_text("+::::::\nbuilder:x:500:600::/home/builder:/bin/sh\n")
        (folder / name / "etc" / "group").write_text("staff:x:600:\nvideo:x:44:\n")
    (folder / "linked" / "var").mkdir()
    (folder / "linked" / "var" / "run").symlink_to("/run")
    (folder / "linked" / "etc" / "resolv.conf").symlink_to("/var/run/absent/resolv.conf")
    yard = Yard(shared_farm)
    yard.start_bot("--sandbox", "bwrap", *flags)
    yield yard
    yard.close()


def test_an_image_whose_etc_is_a_symlink_gets_accounts_and_name_service(yard, tmp_path):
    need_bwrap()
    targets, flags = {"relative": "usr/etc", "absolute": "/usr/etc"}, []
    for name, target in targets.items():
        flags += ["--image", name, busybox_image(tmp_path / name, *APPLETS)]
        (tmp_path / name / "usr" / "etc").mkdir(parents=True)
        (tmp_path / name / "usr" / "etc" / "own").write_text("kept\n")
        (tmp_path / name / "etc").symlink_to(target)
    yard.start_bot(*flags)
    for name in targets:
        done = yard.run(f"{WHO}; cat /etc/own /etc/hosts", needs=[image(name), ("dockerNetwork", "standard")])
        assert done.ok().stdout == "1000 1000 matchyard matchyard\nkept\n" + Path("/etc/hosts").read_text()


def test_tar_unpacks_another_users_archive(boxed):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo("theirs")).uid = member.gid = 4321
        tar.addfile(member)
    done = boxed.run([program("tar"), "-xf", "a.tar"], {"a.tar": archive.getvalue()}, output_paths=["theirs"])
    assert done.ok().files == {"theirs": b""}


@pytest.mark.parametrize(("env", "home"), [({}, "/tmp"), ({"HOME": "/matchyard/h"}, "/matchyard/h")])
def test_java_finds_the_home_that_the_environment_names(boxed, env, home):
    java = [os.path.realpath(program("java")), "-XshowSettings:properties", "-version"]
    settings = boxed.run(java, env=env).ok().stderr
    assert f"user.home = {home}\n" in settings
    assert "user.name = matchyard\n" in settings


@pytest.mark.parametrize(
    ("needs", "who"),
    [
        ([], "1000 1000 matchyard matchyard"),
        ([image("bare")], "1000 1000 matchyard matchyard"),
        ([("dockerRunAsRoot", "true")], "0 0 root root"),
        ([("unixUID", "0")], "0 0 root root"),
        ([image("bare"), ("dockerUser", "nobody")], "65534 65534 nobody nogroup"),
        ([image("plain"), ("dockerUser", "builder")], "500 600 builder staff"),
        ([image("plain"), ("dockerUser", "builder:video")], "500 44 builder video"),
        ([image("plain"), ("dockerUser", "77:88")], "77 88 matchyard matchyard"),
    ],
)
def test_the_account_is_an_ordinary_one_unless_the_action_names_another(boxed, needs, who):
    assert boxed.run(WHO, needs=needs).ok().stdout == f"{who}\n"


def test_a_user_that_the_image_lacks_is_refused(boxed):
    done = boxed.run("true", needs=[image("plain"), ("dockerUser", "stranger")])
    assert (done.code, "the user 'stranger'" in done.message) == (Code.FAILED_PRECONDITION, True)


def test_the_numa_and_huge_page_folders_are_there(boxed):
    script = "ls -d /sys/devices/system/node /sys/kernel/mm/*hugepage*"
    on_the_host = [*Path("/sys").glob("devices/system/node"), *sorted(Path("/sys").glob("kernel/mm/*hugepage*"))]
    assert boxed.run(script).stdout.split() == list(map(str, on_the_host))


@pytest.mark.parametrize("name", ["bare", "plain", "linked"])
def test_an_image_gets_the_hosts_name_service_with_the_network(boxed, name):
    script = "cat /etc/resolv.conf /etc/hosts; ! echo > /etc/new"
    files = Path("/etc/resolv.conf").read_text() + Path("/etc/hosts").read_text()
    assert boxed.run(script, needs=[image(name), ("network", "on")]).ok().stdout == files
    assert boxed.run(script, needs=[image(name)]).stdout == ""


def test_the_hosts_resolv_conf_may_be_a_link_through_var_run(yard, tmp_path):
    need_bwrap()
    for folder in ("etc", "run/manager"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "run/manager/resolv.conf").write_text("search farm.test\n")
    (tmp_path / "etc/resolv.conf").symlink_to("../var/run/manager/resolv.conf")
    mount = 'mount --bind "$0/run" /var/run && mount --bind "$0/etc" /etc && exec "$@"'
    prefix = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    yard.start_bot("--sandbox", "bwrap", prefix=prefix)
    assert yard.run("cat /etc/resolv.conf", needs=[("network", "on")]).ok().stdout == "search farm.test\n"


@pytest.mark.parametrize("path", ["/b/s/w/src", "/usr/src/project", "/tmp/root", "/var/tmp/root"])
def test_the_input_root_is_where_the_action_asks(boxed, path):
    script = f"pwd; cat {path}/d/in > {path}/d/out; test ! -w /usr -a ! -w /usr/src"
    options = {"working_directory": "d", "output_paths": ["out"], "needs": [("InputRootAbsolutePath", path)]}
    done = boxed.run(script, {"d": {"in": "text"}}, **options).ok()
    assert (done.stdout, done.files) == (f"{path}/d\n", {"out": b"text"})


@pytest.mark.parametrize("path", ["/", "/proc/x", "/usr/bin/env/x"])
def test_a_root_path_that_cannot_be_had_is_refused(boxed, path):
    done = boxed.run("true", needs=[("InputRootAbsolutePath", path)])
    assert done.code in (Code.FAILED_PRECONDITION, Code.INVALID_ARGUMENT)
    assert "InputRootAbsolutePath" in done.message


def test_rootfs_has_an_ordinary_user_and_only_one_root_path(yard):
    need_bwrap()
    yard.start_bot("--sandbox", "rootfs")
    root = busybox_root(*APPLETS) | {"etc": {"passwd": "builder:x:500:600::/:/bin/sh\n"}}
    assert yard.run("id -u", root).ok().stdout == "1000\n"
    assert yard.run("id -u; id -g", root, needs=[("dockerUser", "builder")]).ok().stdout == "500\n600\n"
    assert "always has the input root at /" in yard.run("true", root, needs=[("InputRootAbsolutePath", "/b")]).message


ONLY_IN_A_SANDBOX = [
    ("dockerUser", "nobody", "{user}"),
    ("block-network", "true", "{network}"),
    ("InputRootAbsolutePath", "/b", "{root-inside}"),
]


@pytest.mark.parametrize(("key", "value", "_"), ONLY_IN_A_SANDBOX)
def test_a_bot_with_no_sandbox_refuses_what_only_a_sandbox_can_give(key, value, _):
    with pytest.raises(NotReady, match=f"{key}.* but this bot has no sandbox"):
        PlainExecutor(LauncherPool(0, Path())).admit(read_run_settings([(key, value)]))


def test_a_bot_with_no_sandbox_admits_its_own_user_and_ignores_unix_ids():
    PlainExecutor(LauncherPool(0, Path())).admit(
        read_run_settings([("dockerUser", str(os.geteuid())), ("unixUID", "77"), ("unixGID", "88")])
    )


def test_a_wrapper_is_told_what_the_action_asks_or_the_action_is_refused(yard):
    full = "echo {user} {network} {root-inside} {workdir}"
    yard.start_bot("--image-wrapper", "bare", "env", "--image-wrapper", "full", full)
    for key, value, placeholder in [*ONLY_IN_A_SANDBOX, ("dockerRunAsRoot", "true", "{user}")]:
        done = yard.run("true", needs=[(key, value), image("bare")])
        assert done.code == Code.FAILED_PRECONDITION
        assert re.search(f"{key}.* has no {placeholder}", done.message)

    needs = [image("full"), ("dockerUser", "a:b"), ("block-network", "true"), ("InputRootAbsolutePath", "/b")]
    assert yard.run(["go"], needs=needs, working_directory="w").ok().stdout == "a:b none /b /b/w go\n"
    assert yard.run(["go"], needs=[image("full")]).ok().stdout.startswith(f"{os.geteuid()}:{os.getegid()} ")
    assert yard.run("true", needs=[image("full"), ("InputRootAbsolutePath", "/b:ro")]).code == Code.INVALID_ARGUMENT


def test_a_bot_runs_an_action_outside_its_image_only_if_it_claims_the_image(farm):
    """The server lets the key through unmatched, so the bot alone has to notice."""
    (config := farm.folder / "config.toml").write_text('pass-through = ["container-image"]')
    farm.start_server("--config", config)
    with contextlib.closing(Yard(farm)) as yard:
        yard.start_bot("-w", "container-image", "claimed")
        yard.run("true", needs=[image("claimed")]).ok()
        done = yard.run("true", needs=[image("other")])
    assert (done.code, "the image other, which this bot" in done.message) == (Code.FAILED_PRECONDITION, True)


@pytest.mark.parametrize("tool", ["docker", "docker27"])
def test_dockers_own_failure_is_the_bots_fault(yard, tmp_path_factory, tool):
    """The real client meets a socket that it may not open, and one that is absent. Its exit code differs by version."""
    path = tmp_path_factory.mktemp("d") / "s"
    flags = ["--image-wrapper", "plain", "env"]
    for name, address in [("docker", path), ("absent", path.with_name("absent"))]:
        flags += ["--image-wrapper", name, f"{tools.docker(tool)} --host unix://{address} run {{image}}"]
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(str(path))
        path.chmod(0)
        yard.start_bot(*flags, unprivileged=True)
        done = yard.run("true", needs=[image("docker")])
    assert done.code != Code.OK
    assert "the wrapper for docker failed" in done.message
    assert "permission denied" in done.message
    assert yard.run("/etc/passwd", needs=[image("plain")]).result.exit_code == 126
    script = "echo a test failed >&2; echo failed to connect to the docker API >&2; exit 1"
    assert yard.run(script, needs=[image("plain")]).result.exit_code == 1
    yard.start_bot(*flags)
    assert "the wrapper for absent failed" in yard.run("true", needs=[image("absent")]).message


@pytest.mark.parametrize("restricted", [0, 1])
def test_apparmor_is_named_with_the_cure_when_it_restricts_user_namespaces(tmp_path, monkeypatch, restricted):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    (tmp_path / "setting").write_text(f"{restricted}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(bubblewrap, "APPARMOR_RESTRICTION", tmp_path / "setting")
    with pytest.raises(SetupError, match="uid map") as refused:
        bubblewrap.Bubblewrap(None)
    cure = f"profile bwrap {tmp_path}/bwrap flags=(unconfined) {{ userns, }}"
    assert ("AppArmor" in str(refused.value), cure in str(refused.value)) == (restricted, restricted)


def test_an_environment_that_is_larger_than_a_pipe_arrives_whole(boxed):
    env = {name: name * 100_000 for name in "ABC"}
    assert boxed.run('printf %s "$A$B$C"', env=env).ok().stdout == "".join(env.values())


def test_sandboxes_share_a_passwd_file_only_while_it_is_right(yard):
    need_bwrap()
    bot = yard.start_bot("--sandbox", "bwrap")

    def home_in_passwd(home):
        return yard.run("head -1 /etc/passwd | cut -d: -f6", env={"HOME": home}).ok().stdout.strip()

    def shared():
        return [path for path in (bot.work_dir / "run").iterdir() if path.is_file()]

    for harm in (lambda path: path.write_text("matchyard:x:1000:1000::/wrong:/bin/sh\n"), Path.unlink):
        assert home_in_passwd("/first") == "/first"
        assert len(shared()) == 2
        for path in shared():
            harm(path)
    homes = [f"/home/{number}" for number in range(FILES_MAX + 1)]
    assert list(map(home_in_passwd, ["/first", *homes])) == ["/first", *homes]
    assert len(shared()) == FILES_MAX
