"""Gives an action on macOS the paths that Bazel's Apple toolchain expects.

Bazel keeps paths out of its actions, since they differ between Macs. It names a version of Xcode and an SDK, and
leaves it to whoever runs the action to set DEVELOPER_DIR and SDKROOT from them.
"""

import contextlib
import os
import plistlib
from collections.abc import Mapping
from pathlib import Path

from ...common.errors import NotReady
from ...common.text import clip, natural_key
from ..system.hooks import HookFailed, run_hook

_TOOL_SECONDS_MAX = 60.0
_SDKS_REMEMBERED_MAX = 100


class Xcodes:
    """Finds the installed versions of Xcode, and remembers each path for as long as it exists. It is thread-safe."""

    def __init__(self, applications: Path = Path("/Applications"), tools: Path = Path("/usr/bin")) -> None:
        self._applications = applications
        self._tools = tools
        self._apps: list[Path] = []
        self._sdks: dict[tuple[str, str], str] = {}

    def variables(self, env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        """Returns the variables to add to an action's environment. One that the action sets is not replaced."""
        added = {}
        developer_dir = os.fsdecode(env.get(b"DEVELOPER_DIR", b""))
        if not developer_dir and (version := env.get(b"XCODE_VERSION_OVERRIDE")):
            developer_dir = self._developer_dir(os.fsdecode(version))
            added[b"DEVELOPER_DIR"] = os.fsencode(developer_dir)
        if b"SDKROOT" not in env and (platform := env.get(b"APPLE_SDK_PLATFORM")):
            added[b"SDKROOT"] = os.fsencode(self._sdk_root(developer_dir, os.fsdecode(platform)))
        return added

    def _developer_dir(self, wanted: str) -> str:
        if not (app := self._newest(wanted)):
            self._apps = self._search()
            app = self._newest(wanted)
        if not app:
            installed = ", ".join(sorted(filter(None, map(_version_of, self._apps)))) or "none"
            raise NotReady(f"the action needs Xcode {clip(wanted)}, and this bot has {installed}: see --xcode_version")
        return str(app / "Contents" / "Developer")

    def _newest(self, wanted: str) -> Path | None:
        """`wanted` is all or the start of a version, such as 15.2 or 15.2.0.15C500b."""
        fitting = {version: app for app in self._apps if f"{(version := _version_of(app))}.".startswith(f"{wanted}.")}
        return fitting[max(fitting, key=natural_key)] if fitting else None

    def _search(self) -> list[Path]:
        """Looks in /Applications, and asks Spotlight about other places. Build machines often have Spotlight off."""
        apps = set(self._applications.glob("Xcode*.app"))
        with contextlib.suppress(HookFailed):
            query = [str(self._tools / "mdfind"), "kMDItemCFBundleIdentifier == com.apple.dt.Xcode"]
            apps.update(map(Path, run_hook(query, _TOOL_SECONDS_MAX).splitlines()))
        return sorted(apps)

    def _sdk_root(self, developer_dir: str, platform: str) -> str:
        if not os.path.isdir(path := self._sdks.get((developer_dir, platform), "")):
            query = [str(self._tools / "xcrun"), "--sdk", platform.lower(), "--show-sdk-path"]
            try:
                path = run_hook(query, _TOOL_SECONDS_MAX, {"DEVELOPER_DIR": developer_dir} if developer_dir else {})
            except HookFailed as error:
                raise NotReady(f"cannot find the SDK for {clip(platform)}: xcrun {error}") from None
            path = path.strip()
            if len(self._sdks) >= _SDKS_REMEMBERED_MAX:
                self._sdks.clear()
            self._sdks[developer_dir, platform] = path
        return path


def _version_of(app: Path) -> str:
    """Returns the version as Bazel writes it, with three numbers and the build. It is empty if `app` is no Xcode."""
    try:
        facts = plistlib.loads((app / "Contents" / "version.plist").read_bytes())
        numbers = [*facts["CFBundleShortVersionString"].split("."), "0", "0"][:3]
        return ".".join([*numbers, facts["ProductBuildVersion"]])
    except (OSError, ValueError, KeyError):
        return ""
