"""With default flags, a cut that is only just shorter than --bot-timeout costs a bot nothing."""

import contextlib
import time

import pytest

from tests.cutting_proxy import CuttingProxy
from tests.harness import wait_until
from tests.worker.test_session import sleeping_job, submit

CUT_SECONDS = 29.5


@pytest.mark.slow
def test_a_bot_keeps_its_job_through_a_cut_that_refuses_or_swallows_every_connection(yard):
    with contextlib.ExitStack() as stack:
        refusing, swallowing = proxies = [stack.enter_context(CuttingProxy(yard.farm.address)) for _ in range(2)]
        bots = [yard.start_bot("--remote", proxy.address) for proxy in proxies]
        jobs = [sleeping_job(yard, bots=[bot.id], max_attempts=1) for bot in bots]
        ends_at = time.monotonic() + CUT_SECONDS
        refusing.cut()
        swallowing.is_swallowing = True
        swallowing.swallow()
        submit(yard, "true", bots=[bots[1].id])  # This ends the open update, so the bot's silence starts now.
        time.sleep(ends_at - time.monotonic())
        refusing.is_refusing = swallowing.is_swallowing = False
        wait_until(lambda: all("the server is back" in bot.log or "session has ended" in bot.log for bot in bots))
        assert ["session has ended" in bot.log for bot in bots] == [False, False]
        for job, sleeper in jobs:
            sleeper.kill()
            assert yard.client.jobs.wait(job, 30).exit_code == 0
