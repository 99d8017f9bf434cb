"""The requirement language, row by row, through real placement."""

import pytest

from matchyard.common.errors import BadRequest
from matchyard.common.limits import DEVICES_PER_BOT_MAX, NEEDS_PER_JOB_MAX, PROPERTIES_PER_BOT_MAX, SLOTS_MAX
from matchyard.common.needs.language import DEVICES_PER_JOB_MAX
from matchyard.common.needs.vocabulary import Vocabulary
from tests.core.rig import Rig, offer, where

# What the job says, what the bot "b1" has, and whether it fits.
CASES = [
    ("", "", True),
    ("", "gpu=a100", True),
    ("gpu=a100", "gpu=t4 gpu=a100 os=linux", True),
    ("gpu=a100", "gpu=t4", False),
    ("gpu=a100", "", False),
    ("gpu=a100", "gpu=A100", False),
    ("gpu=a100", "GPU=a100", False),
    ("gpu=", "gpu=", True),
    ("gpu=", "", True),
    ("gpu==", "gpu=", True),
    ("gpu==", "", False),
    # All of
    ("feature=a feature=b", "feature=a feature=b feature=c", True),
    ("feature=a feature=b", "feature=a", False),
    ("feature=a&b", "feature=b feature=a", True),
    ("feature=a&b", "feature=b", False),
    ("ISA=x86-64 ISA=x86-avx2", "isa=amd64 isa=x86-avx2", True),
    ("ISA=x86-64 ISA=x86-avx2", "isa=amd64", False),
    ("isa=x86-64&x86-avx2", "isa=amd64", False),
    # Any of
    ("os=linux os=macos", "os=macos", True),
    ("os=linux os=macos", "os=windows", False),
    ("OSFamily=linux OSFamily=macos", "os=linux", True),
    ("isa=x86-64 isa=arm-a64", "ISA=arm-a64", True),
    ("Arch=amd64 Arch=arm64", "ISA=x86-64", True),
    ("os=linux OSFamily=macos", "os=linux", False),
    ("gpu=a100|h100", "gpu=h100", True),
    ("gpu=a100|h100", "gpu=t4", False),
    # Aliases
    ("OSFamily=Darwin", "os=MacOS", True),
    ("os=LINUX", "OSFamily=Linux", True),
    ("Arch=x86_64", "isa=AMD64", True),
    ("ISA=aarch64", "Arch=arm64", True),
    ("ISA=aarch64", "Arch=amd64", False),
    ("os=!darwin", "os=macos", False),
    # Comparisons
    ("xcode=>=15.2", "xcode=15.2", True),
    ("xcode=>=15.2", "xcode=15.10", True),
    ("xcode=>=15.2", "xcode=15.0 xcode=16", True),
    ("xcode=>=15.2", "xcode=15.1.9", False),
    ("xcode=>=15.2", "xcode=beta", False),
    ("xcode=>=15.2", "", False),
    ("xcode=>15", "xcode=15.0.0", False),
    ("xcode=>15", "xcode=15.0.1", True),
    ("xcode=<=15", "xcode=15.0", True),
    ("xcode=<15", "xcode=9", True),
    ("xcode=<15", "xcode=15", False),
    ("xcode=>=15 xcode=<16", "xcode=15.4", True),
    ("xcode=>=15 xcode=<16", "xcode=16.0", False),
    ("disk=>=2GiB", "disk=2048MiB", True),
    ("disk=>=2GiB", "disk=2GB", False),
    ("disk=>=2GiB", "disk=2147483648", True),
    ("disk=>=1.5GiB", "disk=1.25GiB", False),
    # Presence and negation
    ("gpu=*", "gpu=t4", True),
    ("gpu=*", "", False),
    ("gpu=!t4", "gpu=a100", True),
    ("gpu=!t4", "", True),
    ("gpu=!t4", "gpu=a100 gpu=t4", False),
    ("gpu=* gpu=!t4", "", False),
    # Identity
    ("id=b1", "", True),
    ("id=b2", "id=b2", False),
    ("id=b1|b2", "", True),
    ("id=!b1", "", False),
    ("id=!b2", "", True),
    ("id=b1 gpu=t4", "", False),
    ("pool=lab", "pool=ci pool=lab", True),
    ("pool=lab", "pool=ci", False),
    # Literals and the bot's wildcard
    ("tag==a|b", "tag=a|b", True),
    ("tag==a|b", "tag=a", False),
    ("tag==>=3", "tag=4", False),
    ("tag===x", "tag==x", True),
    ("container-image=docker://a|b&c", "container-image=docker://a|b&c", True),
    ("container-image=docker://a|b", "container-image=docker://a", False),
    ("container-image=docker://a", "", False),
    ("container-image=docker://a", "container-image=*", True),
    ("xcode=>=15 xcode=a&b", "xcode=*", True),
    ("resources:cpu=1", "resources:cpu=*", False),
    # Pass-through keys
    ("unixUID=0 unixGID=0 recycle-runner=true persistentWorkerKey=>=|&", "", True),
    ("network=on", "", True),
    ("network=on", "network=off", False),
    ("dockerNetwork=standard", "network=off", False),
    ("network=off dockerNetwork=off", "network=off", True),
    # Resources
    ("resources:cpu=4 resources:memory=8GiB", "resources:cpu=4 resources:memory=8192MiB", True),
    ("resources:cpu=4.5", "resources:cpu=4", False),
    ("resources:licence=1", "resources:cpu=4", False),
    ("resources:licence=0", "", True),
]


@pytest.mark.parametrize("bot_first", [True, False])
@pytest.mark.parametrize(("needs", "properties", "fits"), CASES)
def test_fit(rig, needs, properties, fits, bot_first):
    if bot_first:
        rig.bot("b1", properties)
    job = rig.submit(needs)
    if not bot_first:
        rig.bot("b1", properties)
    assert where(job) == ("b1" if fits else None)


@pytest.mark.parametrize(
    ("need", "form"),
    [
        ("xcode=>=fifteen", "one version (15.2) or one quantity (2GiB)"),
        ("xcode=>=", "one version"),
        ("xcode=>=15&<16", "one version"),
        ("gpu=a|b&c", "one kind at a time"),
        ("gpu=!a|b", "one kind at a time"),
        ("gpu=a|!b", "one kind at a time"),
        ("gpu=a|", "one kind at a time"),
        ("gpu=!", "one kind at a time"),
        ("gpu=a|*", "one kind at a time"),
        ("resources:cpu=lots", "such as 4, 0.5 or 8GiB"),
        ("resources:cpu=-1", "such as 4"),
        ("resources:cpu=500m", "such as 4"),
        ("resources:=1", "resources:NAME"),
        ("device:phone=pixel", "device:LABEL:KEY"),
        ("device::model=pixel", "device:LABEL:KEY"),
        ("device:phone:api=>=new", "one version"),
    ],
)
def test_a_malformed_need_is_named_with_the_expected_form(rig, need, form):
    with pytest.raises(BadRequest) as error:
        rig.demand(need)
    assert need in str(error.value)
    assert form in str(error.value)


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ("resources:cpu=1 resources:cpu=2", "one amount for each resource"),
        ("device:a-b:x=1 device:A_B:x=1", "would share MATCHYARD_DEVICE_A_B"),
        ("=x", "empty key"),
        ("k" * 257 + "=x", "over 256 characters"),
        ("k=" + "x" * 4097, "over 4096 characters"),
        ([(f"k{i}", "") for i in range(NEEDS_PER_JOB_MAX + 1)], "the limit is 256"),
        ([(f"device:d{i}:x", "1") for i in range(DEVICES_PER_JOB_MAX + 1)], "the limit is 64"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_needs_that_conflict_or_pass_a_limit(rig, needs, message):
    with pytest.raises(BadRequest, match=message):
        rig.demand(needs)


@pytest.mark.parametrize(
    ("details", "message"),
    [
        ({"properties": "resources:cpu=many"}, "resources:cpu=many is not an amount"),
        ({"slots": -1}, "capacity '-1'"),
        ({"slots": SLOTS_MAX + 1}, "up to 1024"),
        ({"devices": {"": ""}}, "handle has 1 to"),
        ({"devices": {f"d{i}": "" for i in range(DEVICES_PER_BOT_MAX + 1)}}, "the limit is 256"),
        ({"properties": [("k", "v")] * PROPERTIES_PER_BOT_MAX}, "the limit is 8,192"),
    ],
)
def test_a_malformed_offer(details, message):
    with pytest.raises(BadRequest, match=message):
        offer(**details)


def test_order_and_pass_through_values_make_no_new_shape(rig):
    assert rig.demand("a=1 b=2 recycle-runner=true") == rig.demand("persistentWorkerKey=x b=2 a=1")


def test_the_configuration_adds_pass_through_keys_and_aliases():
    rig = Rig(Vocabulary(["trace"], {"accelerator": "gpu"}, {"gpu": {"ampere": "a100"}, "OSFamily": {"Tux": "Linux"}}))
    rig.bot("b1", "gpu=a100 os=linux")
    assert where(rig.submit("trace=1 accelerator=ampere os=tux")) == "b1"


def test_a_bot_serves_its_own_instance_or_all(rig):
    rig.bot("only-a", instance="a")
    other = rig.submit(instance="b")
    assert rig.why(other) == "0 of 1 bot can start it: 1 serves only the instance 'a'"
    assert where(rig.submit(instance="a")) == "only-a"
    rig.bot("any")
    assert where(other) == "any"


def test_blake3_goes_only_to_bots_that_offer_it(rig):
    rig.bot("old")
    job = rig.submit(function="blake3")
    assert "lacks support for BLAKE3" in rig.why(job)
    rig.bot("new", configs="digest-function=blake3")
    assert where(job) == "new"


@pytest.mark.parametrize(("name", "fits"), [("a", False), ("b0", True), ("b50x", False), ("b998", True), ("z", False)])
def test_a_long_list_of_bots(rig, name, fits):
    rig.bot(name)
    listed = [f"b{i}" for i in range(0, 1000, 2)]
    assert rig.explain(bots=listed).summary.startswith("1 of 1" if fits else "0 of 1")
    assert bool(rig.submit(bots=listed).lease) == fits
