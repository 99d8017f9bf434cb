"""Who may reserve a single device."""

import contextlib
from datetime import timedelta

import pytest

from matchyard.client import Client, Remote
from matchyard.common.errors import Denied
from tests.access.secured import new_token

HOUR = timedelta(hours=1)


@contextlib.contextmanager
def lab(farm, config):
    """Yields the fleet as two clients and an operator see it."""
    (farm.folder / "farm.toml").write_text(config)
    roles = {"ada": "client", "bob": "client", "olga": "operator", "lab": "bot"}
    *users, bot = [new_token(farm, name, role) for name, role in roles.items()]
    farm.start_server("--auth", "--config", farm.folder / "farm.toml")
    farm.start_bot("lab", "--auth-token", bot, "--device", "A", "model=x", "--device", "B", "model=x")
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Client(Remote(farm.address, auth_token=token))).fleet for token in users]


def test_by_default_only_an_operator_may(farm):
    with lab(farm, "") as (ada, _, olga):
        with pytest.raises(Denied, match="only operators"):
            ada.reserve("mine", "lab", HOUR, device="A")
        assert olga.reserve("mine", "lab", 100 * HOUR, device="A")[0].devices[0].reservation == "mine"
        with pytest.raises(Denied, match="someone else"):
            ada.release("mine", "lab", device="A")


def test_the_configuration_lets_clients_within_limits_that_outlast_a_kill(farm):
    with lab(farm, '[reservations]\nclient-devices = 1\nclient-duration = "2h"') as (ada, bob, olga):
        with pytest.raises(Denied, match="at most 2h"):
            ada.reserve("mine", "lab", 3 * HOUR, device="A")
        for hours in (1, 2):
            ada.reserve("mine", "lab", hours * HOUR, device="A")
        farm.server.restart()
        with pytest.raises(Denied, match="at most 1 device"):
            ada.reserve("mine", "lab", HOUR, device="B")
        with pytest.raises(Denied, match="role operator"):
            ada.reserve("mine", "lab", HOUR)
        with pytest.raises(Denied, match="someone else"):
            bob.reserve("mine", "lab", HOUR, device="A")
        ada.release("mine", "lab", device="A")
        ada.reserve("mine", "lab", HOUR, device="B")
        assert olga.release("mine") == []
        assert not any(device.reservation for device in olga.devices())
