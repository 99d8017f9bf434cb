import pytest

from tests.worker.rig import Yard, need_bwrap


@pytest.fixture(scope="module")
def server(shared_farm):
    return shared_farm.start_server()


@pytest.fixture
def yard(shared_farm, server):
    """The module's server, with no bots but those that the test starts."""
    before = len(shared_farm.processes)
    yard = Yard(shared_farm)
    yield yard
    yard.close()
    for bot in shared_farm.processes[before:]:
        bot.kill_tree()


@pytest.fixture(scope="module", params=["none", "bwrap", "none-unprivileged", "bwrap-unprivileged"])
def each_bot(request, shared_farm, server):
    """One bot in each sandbox, as this user and, if that is root, as an ordinary one."""
    sandbox, _, unprivileged = request.param.partition("-")
    if sandbox == "bwrap":
        need_bwrap()
    yard = Yard(shared_farm)
    flags = ["--sandbox", sandbox, "--slots", "2", "--max-output", "16MiB"]
    bot = yard.start_bot(*flags, env={"OF_THE_BOT": "private"}, unprivileged=bool(unprivileged))
    yield yard
    assert bot.stop() == 0
    assert not (bot.work_dir / "run").exists()
    assert "warning" not in bot.log
    yard.close()
