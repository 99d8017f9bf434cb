"""A small process that starts one command at a time and sees that nothing of it is left.

The bot runs this file as a script, once per slot, so it imports only the standard library.
It adopts the command's orphans, never holds an input open for writing, and outlives a killed
bot just long enough to end the command.
"""

import contextlib
import errno
import marshal
import os
import select
import signal
import socket
import sys
import time
from collections import namedtuple

# `files` are opened for the command as (descriptor, path, flags). A limit of 0 is no limit.
Request = namedtuple("Request", "program arguments env cwd stdout stderr files timeout grace memory_max output_max")
# `cause` is one of those below. `number` is the exit code, or the errno of UNSTARTED and UNWRITABLE.
Ending = namedtuple("Ending", "cause number seconds survivors")
EXITED, UNSTARTED, TIMED_OUT, STOPPED, OUT_OF_MEMORY, TOO_MUCH_OUTPUT, UNWRITABLE = range(7)

DESCRIPTORS_MAX = 128
MEMORY_CHECK_SECONDS = 0.05
KILL_PATIENCE_SECONDS = 30.0
_PR_SET_CHILD_SUBREAPER = 36
_PIPE_BYTES = 1 << 16


def send(channel: socket.socket, message: tuple[bytes | float, ...], descriptors: list[int]) -> None:
    """An empty message stops the command that is running, if one is."""
    data = marshal.dumps(tuple(message))
    data = len(data).to_bytes(8) + data
    sent = socket.send_fds(channel, [data[:8]], descriptors) if descriptors else 0
    channel.sendall(data[sent:])


def receive(channel: socket.socket) -> tuple[tuple[object, ...], list[int]]:
    header, descriptors, _, _ = socket.recv_fds(channel, 8, DESCRIPTORS_MAX)
    size = int.from_bytes(header + _exactly(channel, 8 - len(header)))
    return marshal.loads(_exactly(channel, size)), descriptors


def _exactly(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := channel.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += part
    return data


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _descendants() -> list[int]:
    """Empty where there is no /proc."""
    children: dict[int, list[int]] = {}
    listed_by_kernel = os.path.exists("/proc/thread-self/children")
    if not listed_by_kernel and sys.platform == "linux":
        for name in filter(str.isdigit, os.listdir("/proc")):
            if fields := _read(f"/proc/{name}/stat").rpartition(b")")[2].split():
                children.setdefault(int(fields[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.get(pid, ())
        if listed_by_kernel:
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    found += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())
    return found[1:]


def _uses_more_than(limit: int) -> bool:
    """Mapped files do not count. The slow figure, which counts shared pages once, only confirms the quick one."""

    def total(file: str, fields: tuple[bytes, ...]) -> int:
        lines = (line for pid in pids for line in _read(f"/proc/{pid}/{file}").splitlines())
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(fields))

    pids = _descendants()
    return (
        total("status", (b"RssAnon:", b"RssShmem:")) > limit
        and total("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")) > limit
    )


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


class _Run:
    def __init__(self, request: Request, wakeup: int) -> None:
        self._request = request
        self._wakeup = wakeup
        self._pid = 0
        self._exit_code: int | None = None
        # Pipes, not the files themselves: a script's `> /dev/stderr` would truncate a file.
        self._files_by_pipe: dict[int, int] = {}
        self._output_bytes = 0

    def run(self, channel: socket.socket) -> Ending:
        try:
            try:
                self._start()
            except OSError as error:
                return Ending(UNSTARTED, error.errno, 0.0, False)
            started = time.monotonic()
            try:
                cause, number = self._watch(channel, started), 0
            except OSError as error:
                cause, number = UNWRITABLE, error.errno or 0
            finally:
                seconds = time.monotonic() - started
                survivors = not self._kill_all()
            if cause != UNWRITABLE:
                cause, number = self._drain(cause)
            return Ending(cause, number, seconds, survivors)
        finally:
            for pipe, file in self._files_by_pipe.items():
                os.close(pipe)
                os.close(file)

    def _start(self) -> None:
        request = self._request
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        with contextlib.ExitStack() as stack:
            for number, path in ((1, request.stdout), (2, request.stderr)):
                file = os.open(path, os.O_WRONLY | os.O_APPEND)
                pipe, theirs = os.pipe()
                stack.callback(os.close, theirs)
                os.set_blocking(pipe, False)
                self._files_by_pipe[pipe] = file
                actions.append((os.POSIX_SPAWN_DUP2, theirs, number))
            actions += [(os.POSIX_SPAWN_OPEN, number, path, flags, 0o600) for number, path, flags in request.files]
            os.chdir(request.cwd)
            stack.callback(os.chdir, "/")

            def spawn(program: bytes, arguments: list[bytes]) -> int:
                ignored = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
                return os.posix_spawn(
                    program, arguments, request.env, file_actions=actions, setsid=True, setsigdef=ignored
                )

            try:
                self._pid = spawn(request.program, request.arguments)
            except OSError as error:
                # A script with no #! line is the shell's, as it is for execvp.
                if error.errno != errno.ENOEXEC:
                    raise
                self._pid = spawn(b"/bin/sh", [b"/bin/sh", request.program, *request.arguments[1:]])

    def _watch(self, channel: socket.socket, started: float) -> int:
        request = self._request
        give_up_at, check_at = started + request.timeout, started + MEMORY_CHECK_SECONDS
        watched = [channel.fileno(), self._wakeup, *self._files_by_pipe]
        while True:
            until = min(give_up_at, check_at) if request.memory_max else give_up_at
            ready = select.select(watched, [], [], min(max(until - time.monotonic(), 0), 3600))[0]
            for descriptor in ready:
                if descriptor in self._files_by_pipe and not self._pump(descriptor):
                    watched.remove(descriptor)
            if self._wakeup in ready:
                self._reap()
            if self._exit_code is not None:
                return EXITED
            if channel.fileno() in ready:
                return STOPPED
            if self._output_bytes > request.output_max:
                return TOO_MUCH_OUTPUT
            if (now := time.monotonic()) >= give_up_at:
                return TIMED_OUT
            if request.memory_max and now >= check_at:
                if _uses_more_than(request.memory_max):
                    return OUT_OF_MEMORY
                # However many processes there are, measuring takes at most a tenth of the time.
                check_at = now + max(MEMORY_CHECK_SECONDS, 10 * (time.monotonic() - now))

    def _pump(self, pipe: int) -> bool:
        data = os.read(pipe, _PIPE_BYTES)
        self._output_bytes += len(data)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._files_by_pipe[pipe], rest) :]
        return bool(data)

    def _drain(self, cause: int) -> tuple[int, int]:
        try:
            for pipe in self._files_by_pipe:
                with contextlib.suppress(BlockingIOError):
                    while self._output_bytes <= self._request.output_max and self._pump(pipe):
                        pass
        except OSError as error:
            return UNWRITABLE, error.errno or 0
        if cause == EXITED and self._output_bytes > self._request.output_max:
            cause = TOO_MUCH_OUTPUT
        return cause, 128 + signal.SIGKILL if self._exit_code is None else self._exit_code

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._wakeup, 4096)
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self._exit_code = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def _kill_all(self) -> bool:
        """False if something would not die: it has become another user's, or is stuck in a driver."""
        if self._exit_code is None and self._request.grace:
            _signal(-self._pid, signal.SIGTERM)
            give_up_at = time.monotonic() + self._request.grace
            while self._reap() and self._exit_code is None and time.monotonic() < give_up_at:
                select.select([self._wakeup], [], [], 0.05)
        _signal(-self._pid, signal.SIGKILL)
        give_up_at = time.monotonic() + KILL_PATIENCE_SECONDS
        while self._reap():
            if time.monotonic() > give_up_at:
                return False
            for pid in _descendants():
                _signal(pid, signal.SIGKILL)
            select.select([self._wakeup], [], [], 0.01)
        return True


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def main() -> None:
    channel = socket.socket(fileno=0)
    _adopt_orphans()
    os.umask(0o022)
    wakeup, waker = os.pipe()
    os.set_blocking(wakeup, False)
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # A service manager signals every process of the bot at once; the bot decides what stops when.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message, locks = receive(channel)
            if message:
                for lock in locks:
                    os.set_inheritable(lock, False)
                ending = _Run(Request(*message), wakeup).run(channel)
                for lock in locks:
                    os.close(lock)
                send(channel, ending, [])


if __name__ == "__main__":
    main()
