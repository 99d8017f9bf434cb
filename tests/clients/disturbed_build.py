"""A Bazel build that loses its connection on purpose."""

from tests.harness import wait_until

STALL_SECONDS = 200


class DisturbedBuild:
    """If it stalls, the failure shows what Bazel's threads wait for."""

    def __init__(self, bazel, *arguments, remote):
        bazel.renew()
        self._bazel, self._build = bazel, bazel.start("build", *arguments, remote=remote)

    def run_until(self, condition):
        self._wait_until(lambda: condition() or not self._build.running)
        assert self._build.running, self._build.output

    def finish(self):
        self._wait_until(lambda: not self._build.running)
        return self._build.wait()

    def _wait_until(self, condition):
        try:
            wait_until(condition, "the build to go on", STALL_SECONDS)
        except AssertionError as stall:
            stall.add_note(self._build.output)
            stall.add_note("\n\n".join(stack for stack in self._bazel.threads() if "build.lib.remote" in stack))
            self._bazel.kill()
            raise
