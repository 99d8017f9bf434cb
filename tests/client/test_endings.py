"""A program that uses the API can be interrupted anywhere, and always exits. Each runs in a process of its own."""

import subprocess
import sys
import threading

import pytest

from matchyard.client.threads import Wakeup
from tests.harness import ROOT

pytestmark = pytest.mark.xdist_group(__name__)

PRELUDE = """
import contextlib, faulthandler, gc, os, sys
import grpc
from matchyard.client import Client, Command, Digest
from matchyard.client.blobs import Blobs
from matchyard.common.errors import MatchyardError
from tests.harness import wait_until

faulthandler.dump_traceback_later(60, exit=True)
client = Client(sys.argv[1])
blobs, data = Blobs(client.connection), os.urandom(3 << 19)
blobs.upload({Digest.of(data): data})
job = client.jobs.wait(client.jobs.submit(Command(["echo", "hello"]))).id
"""

INTERRUPTING = """
sys.unraisablehook = lambda _: None  # Python reports and drops an interrupt that lands in a finalizer.
PLACES = ("/grpc/", "/concurrent/", "/threading.py", "/queue.py", "/threads.py", "/receiver.py", "/streams.py",
          "/connection.py", "/execute.py", "/operations.py")
lines, before = set(), -1

def interrupt_at_a_new_line(frame, event, _):
    if event == "line" and (line := (frame.f_code, frame.f_lineno)) not in lines:
        lines.add(line)
        raise KeyboardInterrupt
    return interrupt_at_a_new_line if any(place in frame.f_code.co_filename for place in PLACES) else None

work()  # For its imports.
while before < len(lines):
    before = len(lines)
    sys.settrace(interrupt_at_a_new_line)
    with contextlib.suppress(KeyboardInterrupt):
        work()
    sys.settrace(None)
    assert client.jobs.output(job) == (b"hello\\n", b"")
client.close()
print(len(lines))
"""


@pytest.fixture(scope="module")
def run(shared_farm):
    shared_farm.start_server()
    shared_farm.start_bot("one")

    def run(program):
        command = [sys.executable, "-c", PRELUDE + program, shared_farm.address]
        done = subprocess.run(command, cwd=ROOT, env=shared_farm.env, capture_output=True, text=True, timeout=100)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.mark.parametrize(
    "work",
    [
        "client.jobs.wait(job)",
        "client.execute(Command(['true'], cache=True))",
        "client.request_dummies(2, wait=True)",
        "blobs.read(Digest.of(data))",
        "blobs.upload({Digest.of(new := os.urandom(8) + data): new})",
    ],
)
@pytest.mark.slow
def test_a_client_works_and_closes_after_ctrl_c_at_any_line(run, work):
    assert int(run(f"work = lambda: {work}\n{INTERRUPTING}")) > 20


def test_no_call_is_left_for_the_last_garbage_collection(run):
    """Its finalizer would wait for a lock that a stopped daemon thread may hold."""
    program = """
gc.collect()
gc.disable()
errors = []
for fail in (
    lambda: blobs.read(Digest.of(data + b"absent")),
    lambda: client.jobs.wait(job + 10**6),
    lambda: client.execute(Command(["sh", "-c", "echo up; sleep 100"]), on_output=lambda *_: 1 / 0),
):
    try:
        fail()
    except (MatchyardError, ZeroDivisionError) as error:
        errors.append(error)
half_read = client.jobs.logs(client.jobs.submit(Command(["sh", "-c", "echo up; sleep 5"])), follow=True)
next(half_read)
client.close()
is_call = lambda thing: type(thing).__name__.endswith("Rendezvous")
wait_until(lambda: not any(map(is_call, gc.get_objects())), "every call to be freed", 20)
probe = grpc.insecure_channel(sys.argv[1]).unary_unary("/no.Such/Method").future(b"")
print(len(errors), is_call(probe), probe.code().name)
"""
    assert run(program) == "3 True UNIMPLEMENTED\n"


def test_a_closed_client_leaves_no_thread(run):
    program = """
import threading
client.execute(Command(["sleep", "0.5"]), on_output=print)
client.request_dummies(3, wait=True)
client.close()
wait_until(lambda: threading.active_count() == 1, "the threads to end", 20)
print(threading.enumerate()[0].name)
"""
    assert run(program) == "MainThread\n"


def test_a_client_can_be_closed_as_the_program_ends(run):
    program = """
import atexit
class Owner:
    def __init__(self):
        self.client = Client(sys.argv[1])
        self.client.jobs.wait(job)
    def __del__(self):
        self.client.close()
owner = Owner()
atexit.register(lambda: print(client.jobs.get(job).state, client.close()))
"""
    assert run(program) == "COMPLETED None\n"


def test_a_wait_ends_however_little_time_it_had_left():
    wakeup = Wakeup()

    def wait_often():
        for _ in range(1000):
            wakeup.set()
            wakeup.set()
            wakeup.wait(1e-9)
            wakeup.wait(1e-9)

    (waiter := threading.Thread(target=wait_often, daemon=True)).start()
    waiter.join(60)
    assert not waiter.is_alive()
