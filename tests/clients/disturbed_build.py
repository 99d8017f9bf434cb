"""A Bazel build that loses its connection on purpose, and tells a stall of the server from a hang of Bazel."""

import contextlib
import signal
import subprocess
import warnings

from tests.harness import wait_until

# Longer than Bazel's deadline for a call, which is a minute.
STALL_SECONDS, INTERRUPT_SECONDS = 120, 30


class DisturbedBuild:
    """Once in a long while, Bazel 7 hangs after its connection breaks.

    Only Execute and WaitExecution have no deadline. So a stall is the server's fault, and fails the test, if a thread
    of Bazel waits in one of those, or if any other call ran into its deadline. Otherwise Bazel was owed no answer. It
    is killed and started again, as its user would have to do, and then has to go on against the same server.
    """

    def __init__(self, bazel, *arguments, remote):
        self._bazel, self._calls_path = bazel, bazel.folder / "calls.log"
        self._start = lambda: bazel.start("build", *arguments, f"--remote_grpc_log={self._calls_path}", remote=remote)
        self._build = self._start()

    def run_until(self, condition):
        self._wait_until(lambda: condition() or not self._build.running)
        assert self._build.running, self._build.output

    def finish(self):
        self._wait_until(lambda: not self._build.running)
        return self._build.wait()

    def _wait_until(self, condition):
        with contextlib.suppress(AssertionError):
            return wait_until(condition, seconds=STALL_SECONDS)
        threads = "\n\n".join(stack for stack in self._bazel.threads() if "build.lib.remote" in stack)
        # Bazel flushes its log of calls when the command ends.
        self._build.popen.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._build.popen.wait(INTERRUPT_SECONDS)
        self._bazel.kill()
        report = f"{self._build.output}\n{threads}"
        if "GrpcRemoteExecutor" in threads:
            raise AssertionError(f"the build stalled on an execution:\n{report}")
        if b"deadline exceeded" in self._calls_path.read_bytes().lower():
            raise AssertionError(f"the build stalled on a call that the server did not answer:\n{report}")
        warnings.warn(f"Bazel hung, and is started again:\n{report}", stacklevel=3)
        self._build = self._start()
        return wait_until(condition, "the build to go on", STALL_SECONDS)
