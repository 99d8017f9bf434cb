"""What a sandbox keeps from an action, and the images and secrets that a bot can give it."""

import socket
import sys

import grpc
import pytest

from matchyard.common.errors import Code
from tests.harness import program
from tests.worker.rig import Link, Program, Yard, busybox_root, need_bwrap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(scope="module")
def boxed(shared_farm, server, tmp_path_factory):
    """A sandboxed bot whose work folder and secrets lie within a folder that it shows to actions."""
    need_bwrap()
    yard = Yard(shared_farm)
    yard.shown = tmp_path_factory.mktemp("shown")
    for name in ("tool", "deploy", "other", "token"):
        (yard.shown / name).write_text(f"text-of-{name}\n")
    yard.start_bot(
        *("--sandbox", "auto", "--sandbox-mount", yard.shown, "--work-dir", yard.shown / "work"),
        *("--secret", "deploy-key", yard.shown / "deploy", "--secret", "other", yard.shown / "other"),
        *("--auth-token", yard.shown / "token", "-vv"),
        env={"OF_THE_BOT": "private"},
        unprivileged=True,
    )
    yield yard
    yard.close()


def test_the_host_is_read_only_and_mostly_absent(boxed, tmp_path):
    script = f"""
        pwd; cat {boxed.shown}/tool
        for folder in / /usr /etc {boxed.shown}; do test -w $folder && echo writable $folder; done
        ls -d {tmp_path} /root /home /run; grep CapEff /proc/self/status
    """
    assert boxed.run(script).stdout == "/matchyard\ntext-of-tool\nCapEff:\t0000000000000000\n"


def test_the_bots_own_things_are_out_of_reach(boxed):
    script = f"cd {boxed.shown}; cat deploy other token; ls -A work; cat /proc/*/environ /proc/*/cmdline"
    seen = boxed.run(script).stdout
    assert "PATH=" in seen
    for private in ("text-of-", "cache", "OF_THE_BOT", "--remote"):
        assert private not in seen


def test_a_mount_cannot_cover_the_sandboxs_own_folders(boxed, tmp_path):
    refused = boxed.farm.cli("bot", "--sandbox-mount", "/", "--work-dir", tmp_path, check=False)
    assert "a sandbox has its own /" in refused.stderr


def test_tmp_is_private(boxed):
    boxed.run("touch /tmp/left /var/tmp/too /dev/shm/also").ok()
    assert boxed.run("ls /tmp/left /var/tmp/too /dev/shm/also").stdout == ""


def test_an_action_of_root_has_none_of_roots_powers(yard):
    need_bwrap()
    yard.start_bot("--sandbox", "bwrap")
    script = "grep CapEff /proc/self/status; test -s /etc/shadow && echo shadow; test -w /usr && echo usr"
    assert yard.run(script).stdout == "CapEff:\t0000000000000000\n"


def test_the_network_is_there_only_when_asked_for(boxed):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = [program("bash"), "-c", f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"]
        assert "refused" in boxed.run(connect).stderr
        boxed.run(connect, needs=[("network", "on")]).ok()
        boxed.run(connect, needs=[("dockerNetwork", "standard")]).ok()


def test_a_bot_that_forbids_the_network_fits_no_job_that_asks(yard):
    bot = yard.start_bot("--no-network")
    verdicts = [yard.client.fleet.explain([("id", bot.id), ("network", value)]) for value in ("on", "off")]
    assert [any(row.verdict == "fits" for row in verdict.rows) for verdict in verdicts] == [False, True]


def test_the_loader_variables_of_an_action_do_not_reach_bubblewrap(boxed):
    assert boxed.run(["true"], env={"LD_PRELOAD": "/absent.so"}).ok().stderr.count("absent.so") == 1


def test_memory_is_capped(boxed):
    hog = "x=$(head -c 60000000 /dev/zero | tr '\\0' a); sleep {}; echo ${{#x}}"
    done = boxed.run(hog.format(60), needs=[("resources:memory", "20MiB")])
    assert (done.code, done.result.exit_code) == (Code.OK, 137)
    assert "20 MiB of memory" in done.stderr
    assert boxed.run(hog.format(0.2), needs=[("resources:memory", "500MiB")]).ok().stdout == "60000000\n"


def test_a_secret_goes_only_to_a_job_that_names_it(boxed):
    def secrets(*needs):
        return sorted(boxed.run("env | grep SECRET", needs=[("secret", need) for need in needs]).stdout.split())

    both = ["MATCHYARD_SECRET_DEPLOY_KEY=text-of-deploy", "MATCHYARD_SECRET_OTHER=text-of-other"]
    assert secrets() == secrets("*") == secrets("!none") == []
    assert secrets("deploy-key") == both[:1]
    assert secrets("deploy-key&other") == secrets("deploy-key", "other") == both
    (boxed.shown / "other").write_text("text-of-new")
    assert secrets("other") == ["MATCHYARD_SECRET_OTHER=text-of-new"]
    assert "text-of" not in boxed.bot.log + boxed.farm.server.log


@pytest.mark.parametrize("unprivileged", [False, True])
def test_rootfs_makes_the_input_root_the_root(yard, unprivileged):
    need_bwrap()
    bot = yard.start_bot("--sandbox", "rootfs", unprivileged=unprivileged)
    root = busybox_root("sh", "id", "ls", "mkdir") | {"install": Link("/real"), "real": {}}
    script = "id -u; id -g; pwd; ls /; echo made > /install/file"
    options = {"working_directory": "build/x", "output_paths": ["../..", "../../install/file"]}
    done = yard.run(script, root, needs=[("unixUID", "1234"), ("unixGID", "56")], **options).ok()
    top = ["bin", "build", "dev", "install", "proc", "real", "tmp"]
    assert done.stdout.split() == ["1234", "56", "/build/x", *top]
    assert done.files == {"../../install/file": b"made\n"}
    assert [folder.name for folder in done.tree("../..").root.directories] == ["bin", "build", "real"]

    assert yard.run(["/usr/bin/env"], root).code == Code.FAILED_PRECONDITION
    assert "/proc has to be a directory" in yard.run("true", root | {"proc": Link("real")}).message
    with pytest.raises(grpc.RpcError, match="unixUID=me"):
        yard.run("true", root, needs=[("unixUID", "me")])
    assert bot.stop() == 0


def test_images_from_a_folder_and_from_a_wrapper(yard, tmp_path):
    need_bwrap()
    (image := tmp_path / "image" / "bin").mkdir(parents=True)
    (image / "sh").write_bytes(busybox_root()["bin"]["busybox"].data)
    (image / "sh").chmod(0o755)
    (wrapper := tmp_path / "wrapper").write_text(
        '#!/bin/sh\necho "$1 $2 ${A-unset} ${OF_THE_BOT-unset}"; cat "$3"; cd "$4"; shift 4; exec "$@"'
    )
    wrapper.chmod(0o755)
    bot = yard.start_bot(
        *("--image", "docker://folder:1", image.parent),
        *("--image-wrapper", "docker://wrapped:1", f"{wrapper} {{image}} {{network}} {{env-file}} {{workdir}}"),
        env={"OF_THE_BOT": "private"},
    )
    assert set(yard.client.fleet.get(bot.id).properties["container-image"]) == {
        "docker://folder:1",
        "docker://wrapped:1",
    }

    folder, wrapped = ([("container-image", f"docker://{name}:1")] for name in ("folder", "wrapped"))
    done = yard.run("echo /b* /u* *; echo x > /bin/x || echo made > o", {"in": ""}, needs=folder, output_paths=["o"])
    assert (done.ok().stdout, done.files) == ("/bin /u* in\n", {"o": b"made\n"})

    done = yard.run(["./say"], {"say": Program("#!/bin/sh\necho hi")}, needs=wrapped, env={"A": "b"})
    assert done.ok().stdout == "wrapped:1 none unset unset\nA=b\nhi\n"
    assert "no such image" in yard.run("echo no such image >&2; exit 125", needs=wrapped).message
    assert yard.run("true", needs=wrapped, env={"A": "b\nC=d"}).code == Code.INVALID_ARGUMENT


def test_without_bubblewrap_auto_warns_and_bwrap_refuses(yard, tmp_path):
    env = {"PATH": str(tmp_path)}
    bot = yard.start_bot("--sandbox", "auto", env=env)
    yard.run("true").ok()
    assert bot.log.count("without a sandbox") == 1
    refused = yard.farm.cli("bot", "--sandbox", "bwrap", "--work-dir", tmp_path / "work", env=env, check=False)
    assert refused.returncode == 1
    assert "not installed" in refused.stderr
