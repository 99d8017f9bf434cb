"""A bot's jobs ride out a bad network and a deleted folder."""

import shutil
import time

import pytest

from tests.cutting_proxy import CuttingProxy
from tests.harness import wait_until
from tests.worker.rig import Yard
from tests.worker.test_session import sleeping_job


@pytest.mark.slow
def test_a_cut_late_in_an_open_update_costs_nothing(farm):
    """Neither the 11 s of the update nor the 7 s of the cut reach the timeout, though the two together do."""
    farm.start_server("--bot-timeout", "16s")
    yard = Yard(farm)
    with CuttingProxy(farm.address) as proxy:
        bot = yard.start_bot("--remote", proxy.address)
        job, sleeper = sleeping_job(yard, max_attempts=1)
        time.sleep(11)
        proxy.cut()
        time.sleep(7)
        proxy.is_refusing = False
        wait_until(lambda: "the server is back" in bot.log or "session has ended" in bot.log)
        assert bot.log.count("registered") == 1
        sleeper.kill()
        assert yard.client.jobs.wait(job, 30).exit_code == 0
    yard.close()


@pytest.mark.slow
def test_a_bot_gives_up_a_swallowed_connection_before_the_server_gives_up_the_bot(yard):
    with CuttingProxy(yard.farm.address) as proxy:
        bot = yard.start_bot("--remote", proxy.address)
        job, sleeper = sleeping_job(yard, max_attempts=1)
        proxy.swallow()
        sleeper.kill()
        assert yard.client.jobs.wait(job, 90).exit_code == 0
        assert bot.log.count("registered") == 1


def test_a_bot_makes_its_run_folder_again(yard):
    bot = yard.start_bot()
    assert yard.run("cat a", {"a": "first"}).ok().stdout == "first"
    shutil.rmtree(bot.work_dir / "run", ignore_errors=True)
    assert yard.run("cat a", {"a": "first"}).ok().stdout == "first"
    assert yard.run("cat b", {"b": "second"}).ok().stdout == "second"
