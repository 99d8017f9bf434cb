"""Which bots fit an action's image, and how placement prefers a bot that has something warm."""

import pytest

from matchyard.common.errors import BadRequest
from matchyard.common.needs.image_names import covers, is_public_address, parse_image_name, parse_prefix
from matchyard.scheduler.core.model import Reason
from tests.core.rig import Rig, offer, where

DIGEST = "sha256:" + "ab" * 32
IMAGE = f"registry.example/team/gcc@{DIGEST}"
NEED = f"container-image=docker://registry.example/team/gcc:13@{DIGEST}"
COLD = [("matchyard-revision", "2"), ("pulls-images", "registry.example/team")]
WARM = [*COLD, ("warm", f"image {IMAGE}")]


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("debian", "docker.io/library/debian:latest"),
        ("docker://bazel/ubuntu:22.04", "docker.io/bazel/ubuntu:22.04"),
        ("index.docker.io/debian:12", "docker.io/library/debian:12"),
        ("localhost/a", "localhost/a:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        (f"Registry.Example:5000/a/b__c:1@{DIGEST}", f"registry.example:5000/a/b__c@{DIGEST}"),
        ("[::1]:5000/a", "[::1]:5000/a:latest"),
        *(
            (text, "None")
            for text in [
                *("", "*", "-x", "a.io/", "a.io/A", "a.io/a/../b", "a.io//b", "a.io/b:", "a.io/b\n", "a.io:99999/b"),
                *("u:p@a.io/b", "https://a.io/b", "a.io/b@sha256:12", "Host/b", "a.io/" + "b" * 300, "a.io/b:é"),
            ]
        ),
    ],
)
def test_names_are_read_as_docker_reads_them(text, full):
    assert str(parse_image_name(text)) == full


@pytest.mark.parametrize(
    ("prefix", "covered", "others"),
    [
        ("a.io/team", ["a.io/team", "a.io/team/x:1", "A.io/team/x/y"], ["a.io/teams/x", "a.io/x", "a.io:1/team/x"]),
        ("docker://a.io/", ["a.io/x"], ["a.io.evil.example/x", "a.io", "x/a.io"]),
        ("docker.io/library", ["debian:12"], ["bazel/debian"]),
        ("127.0.0.1:5000", ["127.0.0.1:5000/x"], ["127.0.0.1:50001/x", "localhost:5000/x"]),
        (
            "*",
            ["debian", "a.io:5/x"],
            ["localhost/x", "a.localhost:5/x", "127.0.0.1:5/x", "[::1]/x", "10.0.0.1/x", "X"],
        ),
    ],
)
def test_a_prefix_covers_whole_segments(prefix, covered, others):
    prefixes = frozenset({parse_prefix(prefix)})
    assert [text for text in covered + others if covers(prefixes, parse_image_name(text))] == covered


@pytest.mark.parametrize("text", ["", "team", "https://a.io", "a.io/x:1", "a.io/*", "*.io", "a.io/X", "me:pw@a.io"])
def test_a_bad_prefix_is_refused(text):
    with pytest.raises(BadRequest, match=r"is not REGISTRY\[/PREFIX\]") as caught:
        parse_prefix(text)
    assert "pw" not in str(caught.value)


def test_only_public_addresses_are_public():
    public = ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]
    others = ["0.0.0.0", "127.9.9.9", "10.1.1.1", "172.16.0.1", "192.168.0.1", "169.254.1.1", "100.64.0.1", "224.0.0.1"]
    others += ["::", "::1", "fe80::1", "fd00::1", "fec0::1", "ff0e::1", "::ffff:10.0.0.1", "64:ff9b::a00:1"]
    others += ["2002:a00:1::", "::10.0.0.1", "64:ff9b:1::1"]
    assert list(filter(is_public_address, public + others)) == public


def test_a_bot_fits_the_images_that_it_pulls_whatever_its_own_sandbox():
    rig = Rig()
    rig.bot("plain")
    rig.bot("puller", "container-image=other", configs=COLD)
    assert where(rig.submit(f"{NEED} dockerUser=root")) == "puller"
    assert rig.submit("container-image=registry.example/teams/gcc").reason == Reason.NoMatchingBot


def test_a_refusal_gives_the_flag_unless_a_bot_has_it():
    rig, flag = Rig(), "start a bot with --pull-images registry.example/team"
    assert rig.explain(NEED).summary.endswith(flag)
    for properties in ("", "container-image=other"):
        rig.bot("plain", properties)
        assert rig.explain(NEED).summary.endswith(flag)
    rig.bot("any", configs=[("pulls-images", "*")])
    assert rig.explain("container-image=10.0.0.1:5000/gcc").summary.endswith("--pull-images 10.0.0.1:5000")
    summary = rig.explain(f"{NEED} os=plan9").summary
    assert "os=plan9" in summary and "image" not in summary


def test_a_warm_bot_is_preferred_while_it_has_room():
    rig = Rig()
    for name in "abcd":
        rig.bot(name, "label=rare" if name == "c" else "", configs=WARM if name == "c" else COLD, slots=2)
    assert [where(rig.submit(NEED)) for _ in range(3)] == ["c", "c", "a"]


def test_warmth_overrules_no_need_and_spares_devices():
    rig = Rig()
    rig.bot("cold", "os=linux", configs=COLD, slots=9)
    rig.bot("elsewhere", "os=linux", configs=WARM, instance="other")
    rig.bot("gpu", "os=linux", configs=WARM, devices={"0": "kind=gpu"})
    assert where(rig.submit(NEED)) == "cold"
    rig.bot("warm", "os=macos", configs=WARM)
    assert where(rig.submit(f"{NEED} os=linux")) == "cold"
    assert where(rig.submit(NEED, bots=["cold"])) == "cold"
    assert where(rig.submit(NEED)) == "warm"


def test_warmth_follows_what_bots_report_and_disturbs_no_class():
    rig = Rig()
    first, second = rig.bot("first", configs=COLD), rig.bot("second", configs=COLD)
    for warm, cold in [(second, first), (second, first), (first, second)]:
        changes = rig.core.fleet.changes
        rig.poll(warm, offer=None if warm.offer.warm else offer(configs=WARM))
        rig.poll(cold, offer=offer(configs=COLD) if cold.offer.warm else None)
        assert rig.core.fleet.changes == changes
        job = rig.submit(NEED)
        assert where(job) == warm.id
        rig.finish(job)
    rig.silence(first)
    rig.advance(1000)
    assert rig.core.fleet.warm_bots == {}
