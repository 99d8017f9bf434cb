"""Ctrl-C on `matchyard up` lets a running command use its grace, unless it is pressed again."""

import signal

import pytest

from matchyard.client import Client, Command
from tests.harness import Process, free_port, wait_until
from tests.worker.rig import sleepers, unique_sleep


@pytest.mark.parametrize("is_pressed_again", [False, True])
def test_up_waits_for_a_commands_grace(farm, is_pressed_again):
    address, seconds, last_words = f"127.0.0.1:{free_port()}", unique_sleep(), farm.folder / "last-words"
    arguments = ["up", "--listen", address, "--http", "off", "--sandbox", "none"]
    farm.processes.append(up := Process(arguments, farm.folder / "up.log", farm.env).start())
    wait_until(lambda: "registered" in up.log, "the local bot")
    with Client(address) as client:
        client.jobs.submit(Command(["sh", "-c", f"trap '' TERM; sleep {seconds}; touch {last_words}"], grace=600))
    (sleeper,) = wait_until(lambda: sleepers(seconds), "the job to start")
    up.popen.send_signal(signal.SIGINT)
    wait_until(lambda: "press Ctrl-C again" in up.log, "up to say that it waits")
    if is_pressed_again:
        up.popen.send_signal(signal.SIGINT)
    else:
        sleeper.kill()
    assert up.popen.wait(60) == 0
    assert not sleepers(seconds)
    assert is_pressed_again or last_words.exists()
