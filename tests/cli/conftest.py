import signal

import pytest

from matchyard.client import Client, Remote
from tests.cli.rig import Gate, start_lab, unique
from tests.harness import wait_until


@pytest.fixture(scope="session", autouse=True)
def commands_hear_signals():
    """Under `nohup` or `&` these are ignored, which a child would inherit; a handler it does not."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="module")
def lab(shared_farm):
    return start_lab(shared_farm)


@pytest.fixture
def api(lab):
    """A client of the shared lab, which it leaves idle and with nothing held."""
    with Client(Remote(lab.address)) as client:
        yield client
        if unfinished := [job.id for job in client.jobs.list(state=["PENDING", "RUNNING"])]:
            client.jobs.cancel(unfinished)
        for bot in client.fleet.list():
            if bot.reservation:
                client.fleet.release(bot.reservation, [bot.id])
            if not bot.state.takes_work:
                client.fleet.resume(bot.id)
        for device in client.fleet.devices():
            if not device.state.takes_work:
                client.fleet.resume(device.bot, device=device.handle)
        wait_until(lambda: all(bot.state == "idle" for bot in client.fleet.list()), "the lab to be idle")


@pytest.fixture
def new_gate(tmp_path):
    """Makes gates, and opens them all at the end, so that no command outlives its test."""
    gates = []
    yield lambda: gates.append(Gate(tmp_path / f"gate-{unique()}")) or gates[-1]
    for gate in gates:
        gate.open()


@pytest.fixture
def gate(new_gate):
    return new_gate()
