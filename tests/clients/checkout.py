"""A project to build with a real client."""

import subprocess


class Checkout:
    """A new copy of {path: text} that belongs to a new user, so that only the server can have a result for it."""

    def __init__(self, home, files, env=None):
        self.home, self.folder = home, home / "project"
        self._env = {"PATH": "/usr/bin:/bin", "HOME": str(home), "USER": "builder", "LANG": "C.UTF-8"} | (env or {})
        for path, text in files.items():
            (self / path).parent.mkdir(parents=True, exist_ok=True)
            (self / path).write_text(text)

    def __truediv__(self, path):
        return self.folder / path

    def run(self, *command, check=True):
        """Returns the ended process, whose `stdout` has its errors too."""
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=400,
        )
        print(done.stdout)
        assert not check or done.returncode == 0, f"{command[0]} exited with {done.returncode}"
        return done
