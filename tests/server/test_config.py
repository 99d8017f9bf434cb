"""The configuration file."""

import re

import pytest

from matchyard.common.errors import SetupError
from matchyard.protos import jobs_pb2
from matchyard.scheduler.core.model import UserLimits
from matchyard.scheduler.startup.config import read_config
from tests.harness import ROOT
from tests.server.wire import Code, Wire, platform, refusal

# The manual's own example, so that it cannot go stale.
EXAMPLE = re.search(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)[1]


def read(tmp_path, data):
    (path := tmp_path / "matchyard.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_config(path)


@pytest.mark.parametrize(
    "data",
    [
        EXAMPLE,
        "\ufeff" + EXAMPLE,
        EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.replace("\n", "\r"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.strip(),
    ],
    ids=["plain", "byte-order mark", "CRLF", "CR", "UTF-16", "no final newline"],
)
def test_how_the_file_was_saved_changes_nothing(tmp_path, data):
    config = read(tmp_path, data)
    assert config.presets["android-lab"] == [
        ("pool", "lab"),
        ("device:phone:os", "android"),
        ("device:phone:api", ">=34"),
    ]
    assert config.policy.limits("anyone") == UserLimits(200, 50_000)
    assert config.policy.limits("ci") == UserLimits(1000, 50_000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# presets\n\n[preset.a]\nos = 'linux'", "line 3: preset: unknown key; did you mean presets?"),
        ("pass-through = 'one'", "line 1: pass-through: expected a list, found text"),
        ("pass-through = [\n'a',\n3]", "line 1: pass-through[2]: expected text in quotes, found a whole number"),
        ("pass-through = ['resources:cpu']", "has a meaning of its own"),
        ("[presets.a]\nxcode = '1'\n[presets.b]\nxcode = 15.10", "line 4: presets.b.xcode: expected text in quotes"),
        ("[presets.a]\n'resources:cpu' = 'many'", 'line 2: presets.a."resources:cpu": malformed need'),
        ("[scheduling]\nattempts = true", "line 2: scheduling.attempts: expected a whole number, found true or false"),
        ("[scheduling]\nattempts = 0", "from 1 to 100"),
        ("[users.ci]\nruning = 2", "line 2: users.ci.runing: unknown key; did you mean running?"),
        ("[aliases.keys]\na = 'b'\nb = 'c'", "line 2: aliases.keys.a: 'b' is itself an alias"),
        ("[on-demand.big]\nproperties = {'resources:cpu' = 'lots'}", "line 1: on-demand.big: the bot's resources:cpu"),
        ("pass-through =\u00a0[]", "line 1, column 15): retype the no-break space there"),
        ("pass-through = [“a”]", "retype the left double quotation mark"),
        ("pass-through = ['']", "a key cannot be empty"),
        ("a = ", "is not valid TOML"),
        ("a = " + "[" * 5000, "too deeply"),
        (b"\n# caf\xe9", "line 2: this is not UTF-8"),
        ("#" * 2**21, "limit of 1 MiB"),
    ],
    ids=range(18),
)
def test_a_mistake_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(SetupError, match=re.escape(message)) as raised:
        read(tmp_path, text)
    assert "matchyard.toml" in str(raised.value)


def test_the_server_acts_on_it(farm):
    (path := farm.folder / "matchyard.toml").write_text(EXAMPLE.replace("2_000_000", "2"))
    with Wire(farm.start_server("--config", path).address) as wire:
        assert list(wire.GetPresets().presets) == ["android-lab"]
        _first = wire.start(wire.action({"accelerator": "A100", "ticket": "anything"}))
        assert len(wire.bot({"gpu": "a100"}).session.leases) == 1
        _stream, name = wire.start(wire.action({"os": "macos", "xcode": ">=16"}))
        assert wire.job(name).reason == jobs_pb2.WaitingForScheduling
        assert "started on demand" in wire.Explain(needs=platform({"os": "macos"})).summary
        assert "limit of 2" in refusal(Code.RESOURCE_EXHAUSTED, wire.Execute, action_digest=wire.action())


def test_an_on_demand_bot_may_pull_images(tmp_path):
    offer = read(tmp_path, "[on-demand.cloud]\npull-images = ['a.example/team']").on_demand["cloud"].offer
    assert offer.runtime.pulls("docker://a.example/team/gcc:13") and not offer.runtime.pulls("a.example/gcc")
    with pytest.raises(SetupError, match=r"on-demand.cloud: 'team' is not REGISTRY"):
        read(tmp_path, "[on-demand.cloud]\npull-images = ['team']")
