"""A secret that is replaced while an action runs stays hidden from that action."""

import shutil
import sys

import pytest

from matchyard.worker.execution.hiding import FROZEN_ENTRIES_MAX
from tests.harness import wait_until
from tests.worker.rig import need_bwrap, sleepers, unique_sleep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def by_rename(folder, version):
    (folder / "next").write_text(f"secret-{version}")
    (folder / "next").replace(folder / "key")


def by_deleting(folder, version):
    (folder / "key").unlink(missing_ok=True)
    (folder / "key").write_text(f"secret-{version}")


def by_relinking(folder, version):
    """Kubernetes does this to a mounted secret."""
    (folder / f"..{version}").mkdir()
    (folder / f"..{version}" / "key").write_text(f"secret-{version}")
    (folder / f"..{version}" / "public").write_text("public")
    (folder / "..next").symlink_to(f"..{version}")
    (folder / "..next").replace(folder / "..data")
    if version == 1:
        for name in ("key", "public"):
            (folder / name).symlink_to(f"..data/{name}")
    else:
        shutil.rmtree(folder / f"..{version - 1}")


def start_bot(yard, shown, key, **options):
    need_bwrap()
    yard.start_bot("--sandbox", "bwrap", "--sandbox-mount", shown, "--secret", "key", key, **options)


def seen_after(yard, shown, change, needs=()):
    """Returns all that a running action can read in `shown` once `change` has been made."""
    script = f"sleep {(seconds := unique_sleep())}; grep -Rsh . {shown} | sort -u"
    wait = yard.start(script, needs=needs)
    wait_until(lambda: sleepers(seconds))
    change()
    sleepers(seconds)[0].kill()
    return wait().stdout.split()


@pytest.mark.parametrize("rotate", [by_rename, by_deleting, by_relinking])
@pytest.mark.parametrize("unprivileged", [False, True])
def test_neither_the_old_secret_nor_the_new_one_is_seen(yard, tmp_path, rotate, unprivileged):
    (folder := tmp_path / "keys").mkdir()
    rotate(folder, 1)
    (folder / "sub").mkdir()
    (folder / "sub" / "tool").write_text("tool")
    (tmp_path / "target").write_text("target")
    (folder / "link").symlink_to("../target")
    start_bot(yard, tmp_path, folder / "key", unprivileged=unprivileged)
    public = ["public"] if rotate is by_relinking else []
    assert seen_after(yard, tmp_path, lambda: rotate(folder, 2)) == [*public, "target", "tool"]
    script = f"cd {folder}; cat link key; touch new && echo wrote; echo $MATCHYARD_SECRET_KEY"
    assert yard.run(script, needs=[("secret", "key")]).ok().stdout == "targetsecret-2\n"


def test_a_secret_may_be_named_by_a_link_to_a_link(yard, tmp_path):
    for name in ("conf", "keys"):
        (tmp_path / name).mkdir()
    by_relinking(tmp_path / "keys", 1)
    for name in ("key", "alias"):
        (tmp_path / "conf" / name).symlink_to("../keys/key")
    (tmp_path / "keys" / "alias").symlink_to("key")
    start_bot(yard, tmp_path, tmp_path / "conf" / "key")
    assert seen_after(yard, tmp_path, lambda: by_relinking(tmp_path / "keys", 2)) == ["public"]


@pytest.mark.parametrize("place", ["keys/root", "keys", "beside"])
def test_no_place_for_the_input_root_uncovers_a_secret(yard, tmp_path, place):
    (folder := tmp_path / "keys").mkdir()
    by_rename(folder, 1)
    (tmp_path / "tool").write_text("tool")
    start_bot(yard, tmp_path, folder / "key")
    seen = seen_after(yard, tmp_path, lambda: by_rename(folder, 2), [("InputRootAbsolutePath", str(tmp_path / place))])
    assert seen == ["tool"]


def test_a_secret_in_a_crowded_folder_is_still_hidden_from_each_new_action(yard, tmp_path):
    for number in range(FROZEN_ENTRIES_MAX):
        (tmp_path / str(number)).write_text("tool\n")
    by_rename(tmp_path, 1)
    start_bot(yard, tmp_path, tmp_path / "key")
    for version in (2, 3):
        assert yard.run(f"cat {tmp_path}/*").stdout == "tool\n" * FROZEN_ENTRIES_MAX
        by_rename(tmp_path, version)
