"""The launcher is a small process that runs one command at a time, and makes sure that nothing of it is left.

The bot runs this file as a script, once for each slot, so it may import only the standard library. As a separate
process it can adopt the command's orphans, and it can end the command after the bot has been killed.

To stop a command, it sends SIGTERM to the command's process group. Other groups that the command started get SIGTERM
when that group has gone, or halfway through the grace. Whatever is alive after the grace gets SIGKILL.
"""

import contextlib
import errno
import marshal
import os
import resource
import select
import signal
import socket
import sys
import time
from collections import namedtuple
from functools import partial

# A limit of 0 is no limit, and no `cores` means all. If there are `bubblewrap_options`, the program is bubblewrap, and
# the command is its grandchild. It then reads them from OPTIONS_FD, and writes its status to STATUS_FD.
# With `has_streams`, two descriptors come with the request, and become the command's stdin and stdout.
Request = namedtuple(
    "Request",
    "program arguments env cwd stdout stderr bubblewrap_options timeout grace grace_min memory_max output_max cores "
    "has_streams",
    defaults=[False],
)
# Stops the command that is running, if there is one, and leaves it at most `grace_max` more seconds.
Stop = namedtuple("Stop", "grace_max")
# `cause` is one of the constants below. `number` is the exit code, or the errno for UNSTARTED and UNWRITABLE.
# `unwritten` holds the ends of stdout and stderr for which the disk had no room.
# `has_seen_container` says that the usage covers a process in a PID namespace below the launcher's.
Report = namedtuple(
    "Report",
    "cause number seconds survivors unwritten bubblewrap_status cpu_seconds peak_memory_bytes has_seen_container",
    defaults=[(b"", b""), b"", 0.0, 0, False],
)
EXITED, UNSTARTED, TIMED_OUT, STOPPED, OUT_OF_MEMORY, TOO_MUCH_OUTPUT, UNWRITABLE = range(7)

ADOPTS_ORPHANS = sys.platform == "linux"
OPTIONS_FD, STATUS_FD = 3, 4
DESCRIPTORS_MAX = 128
MEMORY_CHECK_SECONDS = 0.05
# Without a cap, a command is first looked at after the shorter time, and less often as it goes on.
SAMPLE_SECONDS_MIN, SAMPLE_SECONDS_MAX = 0.1, 0.5
KILL_PATIENCE_SECONDS = 30.0
# Some programs close every possible descriptor, which takes minutes under a container's limit of a billion.
OPEN_FILES_MAX = 1 << 20
# Output for which the disk has no room stays in memory. Past this much, the command's writes wait for room.
HELD_OUTPUT_BYTES_MAX = 16 << 20
# Those waits are limited, because the room may be what the command itself holds.
BLOCKED_SECONDS_MAX = 120.0
_ROOM_CHECK_SECONDS = 0.1
_GRACE_CHECK_SECONDS = 0.02
_PR_SET_CHILD_SUBREAPER = 36
_PIPE_BYTES = 1 << 16
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def send(channel: socket.socket, message: tuple[bytes | float, ...], descriptors: list[int]) -> None:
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
    """Lists the launcher's descendants, parents first. The list is empty on a system without /proc."""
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


def _sizes(pid: int, file: str, *fields: bytes) -> list[int]:
    """Reads those fields of one of a process's files in /proc, in bytes."""
    text = _read(f"/proc/{pid}/{file}")
    return [1024 * int((text.partition(b"\n" + field)[2].split(None, 1) or [b"0"])[0]) for field in fields]


def _pid_namespaces(pid: int) -> int:
    """Counts the nested PID namespaces that the process is in, or returns 0 if it has gone."""
    return len(_read(f"/proc/{pid}/status").partition(b"\nNSpid:")[2].partition(b"\n")[0].split())


class Meter:
    """Measures the processor time and the peak memory of a command's processes together.

    The kernel reports on each process that is waited for, which costs nothing, and is all that a short command needs.
    Samples add what that leaves out: processes that use memory at the same time, and those that die with their sandbox.
    """

    def __init__(self, memory_max: int) -> None:
        self._memory_max = memory_max
        self._started = time.monotonic()
        first_seconds = MEMORY_CHECK_SECONDS if memory_max else SAMPLE_SECONDS_MIN
        self.sample_at = self._started + first_seconds if sys.platform == "linux" else float("inf")
        self._reaped_seconds = self._sampled_seconds = 0.0
        self._sampled_bytes = 0
        self.has_seen_container = False
        # Of any one process. The kernel's peak includes mapped files, which are taken off as far as samples saw them.
        self._largest_bytes = self._mapped_bytes = self._bubblewrap_bytes = 0

    @property
    def cpu_seconds(self) -> float:
        return max(self._reaped_seconds, self._sampled_seconds)

    @property
    def peak_memory_bytes(self) -> int:
        return max(self._sampled_bytes, (self._largest_bytes or self._bubblewrap_bytes) - self._mapped_bytes)

    def note_reaped(self, usage: resource.struct_rusage, *, is_bubblewrap: bool) -> None:
        self._reaped_seconds += usage.ru_utime + usage.ru_stime
        if is_bubblewrap:
            # Its peak is the launcher's own, which it inherits, unless it has waited for the sandbox's init process.
            self._bubblewrap_bytes = usage.ru_maxrss * _MAXRSS_BYTES
        else:
            self._largest_bytes = max(self._largest_bytes, usage.ru_maxrss * _MAXRSS_BYTES)

    def sample(self) -> bool:
        """Looks at the living processes. Returns whether they use more memory than the cap."""
        now, spent_before = time.monotonic(), time.process_time()
        pids, ticks, sizes = _descendants(), 0, []
        for pid in pids:
            # These are its own user and system time, and those of the children that it has waited for.
            ticks += sum(map(int, _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15]))
            private, shared, mapped, peak = _sizes(pid, "status", b"RssAnon:", b"RssShmem:", b"RssFile:", b"VmHWM:")
            sizes.append(private + shared)
            self._largest_bytes, self._mapped_bytes = max(self._largest_bytes, peak), max(self._mapped_bytes, mapped)
        if not self.has_seen_container:
            self.has_seen_container = max(map(_pid_namespaces, pids), default=0) > _pid_namespaces(os.getpid())
        self._sampled_seconds = max(self._sampled_seconds, self._reaped_seconds + ticks / os.sysconf("SC_CLK_TCK"))
        used, largest, cap = sum(sizes), max(sizes, default=0), self._memory_max or float("inf")
        # That sum counts shared pages several times. The exact one is slow, so it is read only when it matters.
        if used > cap or used > 1.05 * max(largest, self._sampled_bytes):
            used = sum(sum(_sizes(pid, "smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:")) for pid in pids)
        self._sampled_bytes = max(self._sampled_bytes, used)
        # However many processes there are, sampling takes at most a tenth of the time, or a fiftieth without a cap.
        spent = time.process_time() - spent_before
        if self._memory_max:
            self.sample_at = now + max(MEMORY_CHECK_SECONDS, 10 * spent)
        else:
            pause = min(max(SAMPLE_SECONDS_MIN, (now - self._started) / 20), SAMPLE_SECONDS_MAX)
            self.sample_at = now + max(pause, 50 * spent)
        return used > cap


def _confine(cores: tuple[int, ...] | set[int]) -> None:
    """Sets the cores that the launcher runs on, which a command inherits. They may have gone since they were chosen."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cores)


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def _groups_of(pids: list[int]) -> list[int]:
    groups = []
    for pid in pids:
        with contextlib.suppress(OSError):
            groups.append(os.getpgid(pid))
    return groups


class _Supervisor:
    """Starts one command, saves what it prints, enforces its limits, and kills what it leaves behind."""

    def __init__(self, request: Request, descriptors: list[int], wakeup: int) -> None:
        self._request = request
        self._streams = descriptors if request.has_streams else []
        self._wakeup = wakeup
        self._pid = 0
        self._exit_code: int | None = None
        # The command writes to pipes and not to the files, because a script's `> /dev/stderr` would truncate a file.
        self._files_by_pipe: dict[int, int] = {}
        self._unwritten: dict[int, bytearray] = {}
        self._open_pipes: list[int] = []
        self._output_bytes = 0
        self._options_pipe: int | None = None
        self._status_pipe: int | None = None
        self._unsent_options = memoryview(request.bubblewrap_options)
        self._write_errno: int | None = None
        self._blocked_seconds = 0.0
        self._grace_ends_at = 0.0
        self._has_bot_gone = False
        self._meter = Meter(request.memory_max)

    def run(self, channel: socket.socket) -> Report:
        try:
            try:
                self._start()
            except OSError as error:
                return Report(UNSTARTED, error.errno, 0.0, False)
            started = time.monotonic()
            try:
                cause = self._watch(channel, started + self._request.timeout)
                if cause not in (EXITED, OUT_OF_MEMORY):
                    self._terminate(channel)
                    self._meter.sample()
            finally:
                seconds = time.monotonic() - started
                survivors = not self._kill_all()
            ending = self._drain(cause)
            unwritten, meter = tuple(map(bytes, self._unwritten.values())), self._meter
            usage = meter.cpu_seconds, meter.peak_memory_bytes, meter.has_seen_container
            return Report(*ending, seconds, survivors, unwritten, self._status(), *usage)
        finally:
            for descriptor in (*self._unwritten, *self._files_by_pipe.values(), self._options_pipe, self._status_pipe):
                if descriptor is not None:
                    os.close(descriptor)

    def _start(self) -> None:
        request = self._request
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        with contextlib.ExitStack() as stack:
            for number, path in ((1, request.stdout), (2, request.stderr)):
                pipe, theirs = os.pipe()
                stack.callback(os.close, theirs)
                os.set_blocking(pipe, False)
                self._unwritten[pipe] = bytearray()
                self._files_by_pipe[pipe] = os.open(path, os.O_WRONLY | os.O_APPEND)
                self._open_pipes.append(pipe)
                actions.append((os.POSIX_SPAWN_DUP2, theirs, number))
            actions += [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(self._streams)]
            if request.bubblewrap_options:
                options, self._options_pipe = os.pipe()
                stack.callback(os.close, options)
                self._status_pipe, status = os.pipe()
                stack.callback(os.close, status)
                os.set_blocking(self._options_pipe, False)
                os.set_blocking(self._status_pipe, False)
                actions += [(os.POSIX_SPAWN_DUP2, options, OPTIONS_FD), (os.POSIX_SPAWN_DUP2, status, STATUS_FD)]
                self._send_options(self._options_pipe)
            os.chdir(request.cwd)
            stack.callback(os.chdir, "/")
            if request.cores:
                stack.callback(_confine, os.sched_getaffinity(0))
                _confine(request.cores)

            def spawn(program: bytes, arguments: list[bytes]) -> int:
                ignored = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
                start = partial(os.posix_spawn, program, arguments, request.env, file_actions=actions)
                try:
                    return start(setsid=True, setsigdef=ignored)
                except NotImplementedError:
                    # As in conda-forge's Python. The launcher's own session has no terminal either.
                    return start(setpgroup=0, setsigdef=ignored)

            try:
                self._pid = spawn(request.program, request.arguments)
            except OSError as error:
                # A script with no #! line is run by the shell, as execvp does.
                if error.errno != errno.ENOEXEC:
                    raise
                self._pid = spawn(b"/bin/sh", [b"/bin/sh", request.program, *request.arguments[1:]])

    def _send_options(self, pipe: int) -> None:
        """Writes as many of the options as the pipe takes, and closes it after the last."""
        try:
            self._unsent_options = self._unsent_options[os.write(pipe, self._unsent_options) :]
        except BrokenPipeError:
            self._unsent_options = memoryview(b"")
        if not self._unsent_options:
            self._options_pipe = None
            os.close(pipe)

    def _status(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            if self._status_pipe is not None:
                return os.read(self._status_pipe, _PIPE_BYTES)
        return b""

    def _watch(self, channel: socket.socket, give_up_at: float) -> int:
        while True:
            wait = self._wait_for_room if self._held_bytes() > HELD_OUTPUT_BYTES_MAX else self._wait
            is_stopped = wait(min(give_up_at, self._meter.sample_at), channel.fileno())
            if self._exit_code is not None:
                return EXITED
            if self._write_errno is not None:
                return UNWRITABLE
            if is_stopped:
                return STOPPED
            if self._output_bytes > self._request.output_max:
                return TOO_MUCH_OUTPUT
            is_late = time.monotonic() >= give_up_at
            if self._blocked_seconds > (0 if is_late else BLOCKED_SECONDS_MAX):
                self._write_errno = errno.ENOSPC
                return UNWRITABLE
            if is_late:
                return TIMED_OUT
            if self._is_over_memory():
                return OUT_OF_MEMORY

    def _wait(self, until: float, *others: int) -> bool:
        """Copies output and reaps children, once. Returns whether one of `others` can be read."""
        seconds = min(max(until - time.monotonic(), 0), 3600)
        unsent = [] if self._options_pipe is None else [self._options_pipe]
        ready, writable, _ = select.select([*others, self._wakeup, *self._open_pipes], unsent, [], seconds)
        if writable:
            self._send_options(*writable)
        self._open_pipes = [pipe for pipe in self._open_pipes if pipe not in ready or self._pump(pipe)]
        if self._wakeup in ready:
            self._reap()
        return any(descriptor in ready for descriptor in others)

    def _wait_for_room(self, until: float, channel: int) -> bool:
        """Like `_wait`, but it reads no output, so that the command blocks when it prints."""
        started = time.monotonic()
        ready, _, _ = select.select([channel, self._wakeup], [], [], min(max(until - started, 0), _ROOM_CHECK_SECONDS))
        self._blocked_seconds += time.monotonic() - started
        for pipe in self._unwritten:
            self._save(pipe)
        if self._wakeup in ready:
            self._reap()
        return channel in ready

    def _held_bytes(self) -> int:
        return sum(map(len, self._unwritten.values()))

    def _is_over_memory(self) -> bool:
        return time.monotonic() >= self._meter.sample_at and self._meter.sample()

    def _terminate(self, channel: socket.socket) -> None:
        """Sends SIGTERM, and returns when everything has ended or the grace is over. The memory cap still holds."""
        self._grace_ends_at = time.monotonic() + max(self._request.grace, self._request.grace_min)
        if self._request.bubblewrap_options:
            # bubblewrap is paused, because it would end the sandbox as soon as the command has gone, while the
            # command's children are still writing.
            _signal(self._pid, signal.SIGSTOP)
        signalled: set[int] = set()
        started = time.monotonic()
        while groups := self._living_groups():
            is_half_over = time.monotonic() >= (started + self._grace_ends_at) / 2
            if signalled.isdisjoint(groups) or is_half_over:
                for group in set(groups) - signalled if signalled else groups[:1]:
                    _signal(-group, signal.SIGTERM)
                    signalled.add(group)
            look_at = min(time.monotonic() + _GRACE_CHECK_SECONDS, self._grace_ends_at)
            while time.monotonic() < look_at:
                if self._wait(look_at, *([] if self._has_bot_gone else [channel.fileno()])):
                    self._read_stop(channel)
            if look_at >= self._grace_ends_at or self._is_over_memory():
                return
        if self._request.bubblewrap_options and signalled:
            # Only bubblewrap can say what the command exited with.
            _signal(self._pid, signal.SIGCONT)
            give_up_at = time.monotonic() + KILL_PATIENCE_SECONDS
            while self._exit_code is None and time.monotonic() < give_up_at:
                self._wait(time.monotonic() + _GRACE_CHECK_SECONDS)

    def _read_stop(self, channel: socket.socket) -> None:
        try:
            stop = Stop(*receive(channel)[0])
        except (EOFError, ConnectionError):
            self._has_bot_gone = True
        else:
            ends_at = time.monotonic() + max(stop.grace_max, self._request.grace_min)
            self._grace_ends_at = min(self._grace_ends_at, ends_at)

    def _living_groups(self) -> list[int]:
        """Lists the process groups of the command and its descendants. The command's own comes first."""
        if sys.platform == "linux":
            # The first two are bubblewrap itself, and the init process that it puts in the sandbox.
            return _groups_of(_descendants()[2 if self._request.bubblewrap_options else 0 :])
        try:
            os.killpg(self._pid, 0)
        except OSError:
            return []
        return [self._pid]

    def _pump(self, pipe: int) -> bool:
        """Copies output from a pipe to its file, and returns whether the pipe is still open.

        Output that cannot be kept is still read, so that a command in its grace does not block on the pipe.
        """
        data = os.read(pipe, _PIPE_BYTES)
        is_kept = self._write_errno is None and self._output_bytes <= self._request.output_max
        self._output_bytes += len(data)
        if is_kept:
            self._unwritten[pipe] += data
            self._save(pipe)
        return bool(data)

    def _save(self, pipe: int) -> None:
        rest, file = self._unwritten[pipe], self._files_by_pipe[pipe]
        try:
            while rest:
                del rest[: os.write(file, rest)]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._can_wait_for_room(file):
                self._write_errno = error.errno or 0

    def _can_wait_for_room(self, file: int) -> bool:
        """Not if this output is what fills the disk. A command in its grace is never blocked, so it may hold more."""
        disk = os.fstatvfs(file)
        is_cause = self._output_bytes > max(HELD_OUTPUT_BYTES_MAX, disk.f_blocks * disk.f_frsize // 2)
        return not is_cause and self._held_bytes() <= 2 * HELD_OUTPUT_BYTES_MAX

    def _drain(self, cause: int) -> tuple[int, int]:
        """Saves the rest of the output, and returns the report's cause and number."""
        for pipe in self._open_pipes:
            with contextlib.suppress(BlockingIOError):
                while self._output_bytes <= self._request.output_max and self._pump(pipe):
                    pass
        if self._write_errno is not None:
            return UNWRITABLE, self._write_errno
        if cause == EXITED and self._output_bytes > self._request.output_max:
            cause = TOO_MUCH_OUTPUT
        if self._exit_code is None:
            return cause, 128 + signal.SIGKILL
        # Not every client looks at the status before the exit code, so a stopped command never shows 0.
        return cause, self._exit_code or (0 if cause == EXITED else 128 + signal.SIGTERM)

    def _reap(self) -> bool:
        """Collects the children that have ended, and returns whether any child is left."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._wakeup, 4096)
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                is_bubblewrap = ended[0] == self._pid and bool(self._request.bubblewrap_options)
                self._meter.note_reaped(ended[2], is_bubblewrap=is_bubblewrap)
                if ended[0] == self._pid:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self._exit_code = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def _kill_all(self) -> bool:
        """Returns False if a process would not die, because it is now another user's or is stuck in a driver."""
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


def _raise_open_files_limit() -> None:
    """Commands inherit this limit. Bazel raises it too, so a build that passes locally may need far over 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES_MAX if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES_MAX)
    while 0 <= soft < wanted:
        try:
            return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (ValueError, OSError):
            # macOS calls its hard limit infinite, and refuses what is over the kernel's own.
            wanted = wanted * 7 // 8
    return None


def main() -> None:
    channel = socket.socket(fileno=0)
    _adopt_orphans()
    _raise_open_files_limit()
    os.umask(0o022)
    wakeup, waker = os.pipe()
    os.set_blocking(wakeup, False)
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # A service manager signals all of the bot's processes at once, but only the bot decides when a command stops.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message, descriptors = receive(channel)
            # A Stop that is read here came too late for its command.
            if len(message) == len(Request._fields):
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                report = _Supervisor(Request(*message), descriptors, wakeup).run(channel)
                for descriptor in descriptors:
                    os.close(descriptor)
                send(channel, report, [])


if __name__ == "__main__":
    main()
