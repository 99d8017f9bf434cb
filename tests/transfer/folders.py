"""A folder with one of everything, and a way to compare folders."""

import os
import random
from pathlib import Path

from matchyard.common.limits import MIB


def make_folder(folder):
    (folder / "src" / "deep").mkdir(parents=True)
    (folder / "empty").mkdir()
    (folder / "nothing").touch()
    (folder / "large").write_bytes(random.Random(0).randbytes(5 * MIB))
    for name in ("run", "src/same as run", "src/deep/naïve\n.txt"):
        (folder / name).write_text("echo hello\n")
    (folder / "run").chmod(0o755)
    (folder / "to-folder").symlink_to("src")
    (folder / "src" / "dangling").symlink_to("../nowhere")
    return folder


def contents(folder):
    def describe(path):
        if path.is_symlink():
            return "symlink", os.readlink(path)
        if path.is_dir():
            return "folder"
        return "executable" if path.stat().st_mode & 0o100 else "file", path.read_bytes()

    paths = [Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files]
    return {str(path.relative_to(folder)): describe(path) for path in paths}
