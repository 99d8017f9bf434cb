"""What a bot learns from its host: cgroup limits, the limit on open files, and Xcode."""

import plistlib
import resource
import sys

import pytest

from matchyard.common.errors import NotReady
from matchyard.common.paths import default_work_dir, user_data_dir
from matchyard.worker.execution.xcode import Xcodes
from matchyard.worker.session import host_properties as host
from matchyard.worker.system import cgroups

GIB = 2**30
V2 = "30 23 0:26 {top} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """22 1 8:1 / / rw - ext4 /dev/sda1 rw
35 23 0:31 {top} {folder}/set rw - cgroup cgroup rw,cpuset
36 23 0:32 {top} {folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct
37 23 0:33 {top} {folder}/memory rw - cgroup cgroup rw,memory
38 23 0:34 / {folder}/unified rw - cgroup2 cgroup2 rw"""
IN_V1 = "5:cpuset:/\n4:cpu,cpuacct:{0}\n3:memory:{0}\n0::{0}"
NO_V1_LIMIT = 9223372036854771712


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")
    path.chmod(mode)


LAYOUTS = {
    "a container": (V2, "/", "0::/", {"cpu.max": "150000 100000", "memory.max": GIB}, (1.5, GIB)),
    "a unit in a slice": (
        V2,
        "/",
        "0::/a.slice/b.service",
        {
            "a.slice/cpu.max": "200000 100000",
            "a.slice/memory.max": 2 * GIB,
            "a.slice/b.service/cpu.max": "max 100000",
            "a.slice/b.service/memory.max": GIB,
            "other.slice/memory.max": 5,
        },
        (2, GIB),
    ),
    "no limit": (V2, "/", "0::/a", {"a/cpu.max": "max 100000", "a/memory.max": "max"}, (None, None)),
    "outside the mounted part": (V2, "/", "0::/../a", {"memory.max": 5}, (None, None)),
    "a version 1 unit": (
        V1,
        "/",
        IN_V1.format("/a/b"),
        {
            "cpu/a/cpu.cfs_quota_us": 25000,
            "cpu/a/cpu.cfs_period_us": 50000,
            "cpu/a/b/cpu.cfs_quota_us": -1,
            "cpu/a/b/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": NO_V1_LIMIT,
            "memory/a/b/memory.limit_in_bytes": GIB,
        },
        (0.5, GIB),
    ),
    "a version 1 container in a pod": (
        V1,
        "/pod/c",
        IN_V1.format("/pod/c"),
        {
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": NO_V1_LIMIT,
            "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {GIB}\ntotal_rss 7",
        },
        (3, GIB),
    ),
    "no cgroups": ("", "/", "", {}, (None, None)),
}


@pytest.mark.parametrize(("mounts", "top", "membership", "files", "limits"), LAYOUTS.values(), ids=list(LAYOUTS))
def test_the_least_limit_of_any_enclosing_cgroup_counts(tmp_path, mounts, top, membership, files, limits):
    write(tmp_path / "mountinfo", mounts.format(top=top, folder=f"{tmp_path}/c\\040g"))
    write(tmp_path / "cgroup", membership)
    for name, text in files.items():
        write(tmp_path / "c g" / name, text)
    assert (cgroups.cpu_limit(tmp_path), cgroups.memory_limit(tmp_path)) == limits


def test_a_share_of_a_core_is_one_core(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: 0.25)
    assert host.cores() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_an_action_may_open_as_many_files_as_the_hard_limit_allows(yard):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.prlimit(yard.start_bot().pid, resource.RLIMIT_NOFILE, (300, hard))
    assert int(yard.run("ulimit -Sn").ok().stdout) == min(hard, 2**20)


def test_a_new_work_folder_on_macos_has_no_space_and_an_old_one_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    (old := user_data_dir() / "bots" / "old").mkdir(parents=True)
    assert default_work_dir(old) == tmp_path / "Library/Application Support/matchyard/bots/old"
    assert default_work_dir(old.with_name("new")) == tmp_path / ".local/share/matchyard/bots/new"


def test_the_paths_of_xcode_follow_from_what_bazel_names(tmp_path):
    """With scripts in place of Apple's tools, which only a Mac has."""
    for app, version, build in [("Xcode.app", "15.2", "15C5"), ("far/X.app", "15.10.1", "15Z1")]:
        facts = {"CFBundleShortVersionString": version, "ProductBuildVersion": build}
        write(tmp_path / app / "Contents/version.plist", plistlib.dumps(facts).decode())
    write(tmp_path / "mdfind", f"#!/bin/sh\necho {tmp_path}/far/X.app", 0o755)
    write(tmp_path / "xcrun", '#!/bin/sh\n[ $2 = iphoneos ] && echo "$DEVELOPER_DIR/$2.sdk"', 0o755)
    xcodes = Xcodes(tmp_path, tmp_path)

    def added(**env):
        found = xcodes.variables({name.encode(): value.encode() for name, value in env.items()})
        return {name.decode(): value.decode().removeprefix(str(tmp_path)) for name, value in found.items()}

    assert added(XCODE_VERSION_OVERRIDE="15.2.0.15C5", APPLE_SDK_PLATFORM="iPhoneOS") == {
        "DEVELOPER_DIR": "/Xcode.app/Contents/Developer",
        "SDKROOT": "/Xcode.app/Contents/Developer/iphoneos.sdk",
    }
    assert added(XCODE_VERSION_OVERRIDE="15") == {"DEVELOPER_DIR": "/far/X.app/Contents/Developer"}
    assert added(XCODE_VERSION_OVERRIDE="9", DEVELOPER_DIR="/own", APPLE_SDK_PLATFORM="iPhoneOS") == {
        "SDKROOT": "/own/iphoneos.sdk"
    }
    assert added(APPLE_SDK_PLATFORM="iPhoneOS", SDKROOT="/own") == added() == {}
    with pytest.raises(NotReady, match=r"needs Xcode 15\.1, and this bot has .*15\.2\.0\.15C5"):
        added(XCODE_VERSION_OVERRIDE="15.1")
    with pytest.raises(NotReady, match="the SDK for Toaster"):
        added(APPLE_SDK_PLATFORM="Toaster")
