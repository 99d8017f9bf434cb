"""Platforms that were written for other servers, aliases as bots read them, passwords and units."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchyard.common.errors import BadRequest
from matchyard.common.needs.language import parse_needs
from matchyard.common.needs.masking import is_sensitive
from matchyard.common.needs.run_settings import RunSettings, read_run_settings
from matchyard.common.needs.vocabulary import Vocabulary
from matchyard.common.text import printable
from matchyard.scheduler.core.matching.fleet_dependent_needs import check_new
from matchyard.scheduler.core.model import Availability, Hold, Reservation, State
from tests.core.rig import VOCABULARY, Rig, offer, pairs, where

CURRENT = "matchyard-revision=2 sandbox=bwrap"
UNSANDBOXED = "matchyard-revision=2 sandbox=none"
GIB = 2**30


def needs_of(text, vocabulary=VOCABULARY):
    return parse_needs(pairs(text), vocabulary)


def settings_of(text):
    return read_run_settings((one.key, one.value) for one in needs_of(text).settings)


def accept(rig, text):
    return check_new(rig.core.fleet, needs_of(text, rig.vocabulary))


@pytest.mark.parametrize(
    ("text", "cpu", "memory", "is_estimate"),
    [
        ("EstimatedCPU=2", 2, 0, True),
        ("EstimatedCPU=0.5", 0.5, 0, True),
        ("estimatedcpu=4000m", 4, 0, True),
        ("EstimatedMemory=4GB", 0, 4 * GIB, True),
        ("EstimatedMemory=1.5g", 0, 1.5 * GIB, True),
        ("EstimatedMemory=512m", 0, GIB / 2, True),
        ("EstimatedMemory=2e9", 0, 2e9, True),
        ("EstimatedComputeUnits=2", 2, 5e9, True),
        ("EstimatedComputeUnits=2 EstimatedCPU=3", 3, 5e9, True),
        ("EstimatedComputeUnits=2 EstimatedMemory=1GB", 2, GIB, True),
        ("EstimatedCPU=8 resources:cpu=2", 2, 0, False),
        ("EstimatedCPU=0", 0, 0, False),
        ("min-cores=4 max-cores=8", 4, 0, False),
        ("cores=3 min-cores=2", 3, 0, False),
        ("min-mem=1073741824", 0, GIB, False),
        ("cpu_count=4 memory_kb=1048576", 4, GIB, False),
    ],
)
def test_sizes_become_resources_and_never_a_cap(text, cpu, memory, is_estimate):
    needs = needs_of(text)
    amounts = {"resources:cpu": cpu * 1000, "resources:memory": memory * 1000}
    assert dict(needs.resources) == {key: amount for key, amount in amounts.items() if amount}
    assert (bool(needs.estimated), needs.host) == (is_estimate, ())
    assert settings_of(text).memory_bytes == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dockerUser=nobody", {"user": "nobody"}),
        ("dockerUser=1000:1000 dockerRunAsRoot=False", {"user": "1000:1000"}),
        ("dockerUser=zed dockerRunAsRoot=True", {"user": "root"}),
        ("block-network=true dockerNetwork=standard", {"must_block_network": True}),
        ("block-network=false", {"network": True}),
        ("termination-grace-period=1m30s", {"grace_seconds": 90}),
        ("InputRootAbsolutePath=/b/f/w/", {"root_path": "/b/f/w"}),
        ("container-image=none", {}),
        ("Container-Image=none", {}),
        ("dockerPrivileged=true label:action=compile cache-silo-key=a|>b workload-isolation-type=firecracker", {}),
    ],
)
def test_keys_that_say_how_to_run(text, expected):
    assert settings_of(text) == RunSettings(**expected)
    assert needs_of(text).host == ()
    assert len(needs_of(text).notes) == len([key for key, _ in pairs(text) if key != "dockerNetwork"])


@pytest.mark.parametrize(
    "text",
    [
        "EstimatedMemory=lots",
        "EstimatedCPU=-1",
        "memory_kb=4GB",
        "block-network=maybe",
        "dockerUser=a/b",
        "InputRootAbsolutePath=relative",
        "termination-grace-period=2h",
    ],
)
def test_a_value_that_cannot_be_translated_is_refused_unless_the_farm_routes_on_it(rig, text):
    with pytest.raises(BadRequest, match=f"malformed need {text}: "):
        accept(rig, text)
    rig.bot("b", text)
    assert accept(rig, text).host
    assert where(rig.submit(text)) == "b"


@given(st.sampled_from(["EstimatedCPU", "EstimatedMemory", "min-mem", "dockerUser", "Pool", "label:x"]), st.text())
def test_any_value_is_read_or_refused(key, value):
    try:
        needs = parse_needs([(key, value)], VOCABULARY)
    except BadRequest as error:
        assert printable(str(error)) == str(error)
    else:
        assert all(printable(note) == note for note in needs.notes)


def test_estimates_pack_jobs(rig):
    rig.bot("b", "resources:cpu=4", slots=8)
    jobs = [rig.submit("EstimatedCPU=2 EstimatedMemory=1GB") for _ in range(3)]
    assert [where(job) for job in jobs] == ["b", "b", None]


def test_an_estimate_asks_nothing_of_a_bot_that_does_not_count_it_but_a_minimum_does(rig):
    rig.bot("b", slots=3)
    assert [where(rig.submit(text)) for text in ("EstimatedCPU=64", "EstimatedCPU=64", "min-cores=1")] == [
        "b",
        "b",
        None,
    ]


def test_an_estimate_above_every_bot_takes_a_whole_bot(rig):
    large = rig.submit("EstimatedCPU=64")
    rig.bot("small", "resources:cpu=4", slots=8)
    assert (where(large), where(plain := rig.submit())) == ("small", None)
    assert "takes a whole bot" in large.demand.needs.notes[-1]
    rig.finish(large)
    assert where(plain) == "small"


def test_an_estimate_follows_the_largest_bot_that_fits(rig):
    rig.bot("other", "os=macos resources:cpu=128")
    rig.bot("small", "os=linux resources:cpu=4")
    first, second = rig.submit("os=linux EstimatedCPU=64"), rig.submit("os=linux EstimatedCPU=64")
    assert (where(first), where(second)) == ("small", None)
    large = rig.bot("large", "os=linux resources:cpu=96", slots=4)
    plain = rig.submit("os=linux")
    assert (where(second), where(plain)) == ("large", "large")
    rig.finish(plain)
    third = rig.submit("os=linux EstimatedCPU=64")
    rig.finish(first)
    assert where(third) is None
    rig.cancel(second)
    rig.silence(large)
    rig.advance(1000)
    assert where(third) == "small"


@pytest.mark.parametrize(
    ("needs", "has"), [("Pool=gpu", "pool=gpu"), ("Pool=GPU", "pool=gpu"), ("Pool=GPU", "pool=GPU")]
)
def test_pool(rig, needs, has):
    rig.bot("plain")
    job = rig.submit(needs)
    rig.bot("pooled", has)
    assert where(job) == "pooled"


def test_the_default_pool_is_any_bot_unless_one_is_in_it(rig):
    rig.bot("plain", slots=2)
    assert where(rig.submit("Pool=default")) == "plain"
    rig.bot("named", "pool=default")
    assert [where(rig.submit("Pool=default")) for _ in range(2)] == ["named", None]


@pytest.mark.parametrize("text", ["cpu_count=4", "Pool=gpu", "dockerUser=root", "label:size=large"])
def test_a_key_that_some_bot_reports_is_matched_as_it_stands_on_all_bots(text):
    rig = Rig(on_demand={"cloud": text})
    rig.bot("plain", "resources:cpu=8 pool=gpu", configs=CURRENT)
    job = rig.submit(text)
    assert where(job) is None
    rig.bot("routed", text)
    assert (where(job), job.demand.needs.resources, job.demand.needs.settings) == ("routed", (), ())


def test_a_queued_job_follows_the_keys_that_the_fleet_reports(rig):
    plain = rig.bot("plain")
    running, job = rig.submit(), rig.execute("cache-silo-key=a")
    routed = rig.bot("routed", "cache-silo-key=b")
    rig.finish(running)
    assert where(job) is None
    rig.silence(routed)
    rig.advance(950)
    assert (routed.id in rig.core.fleet.bots, where(job)) == (False, None), "it has strayed from its route"
    assert where(rig.submit("cache-silo-key=a")) == plain.id


def test_the_configuration_comes_first_and_can_turn_it_all_off():
    assert needs_of("EstimatedCPU=2", Vocabulary(["EstimatedCPU"])) == needs_of("")
    assert needs_of("cores=2", Vocabulary([], {"cores": "size"})).host[0].key == "size"
    off = needs_of("EstimatedCPU=2 Pool=a label:x=y container-image=none", Vocabulary(reads_foreign_keys=False))
    assert ([clause.key for clause in off.host], off.notes) == (
        ["EstimatedCPU", "Pool", "container-image", "label:x"],
        (),
    )


@pytest.mark.parametrize("key", ["container-image", "pool", "resources:cpu", "Pool", "secret", "unixUID", "OSFamily"])
def test_an_empty_value_asks_for_nothing(rig, key):
    rig.bot("b", configs=CURRENT)
    assert where(rig.submit([(key, "")])) == "b"


@pytest.mark.parametrize("key", ["id", "device:phone:model"])
def test_an_empty_id_or_device_is_refused(key):
    with pytest.raises(BadRequest, match=f"{key}=: give it a value"):
        needs_of([(key, "")])


@pytest.mark.parametrize(
    "text", ["dockerUser=nobody", "block-network=true", "InputRootAbsolutePath=/w", "dockerRunAsRoot=1"]
)
def test_what_takes_a_sandbox_goes_only_to_a_current_bot_that_has_one(rig, text):
    rig.bot("released")
    rig.bot("bare", configs=UNSANDBOXED)
    job = rig.submit(text)
    assert "1 lacks the sandbox that" in rig.why(job) and f"1 would misread {text}" in rig.why(job)
    rig.bot("sandboxed", configs=CURRENT)
    assert where(job) == "sandboxed"


ALIASES = Vocabulary(
    [],
    {"image": "container-image", "net": "network", "key": "secret"},
    {"container-image": {"builder": "docker://builder:7"}, "secret": {"deploy": "deploy-key"}},
)


@pytest.mark.parametrize(
    ("needs", "has", "is_read_rightly"),
    [
        ("container-image=builder", "container-image=docker://builder:7", False),
        ("container-image=docker://builder:7", "container-image=builder", False),
        ("container-image=builder", "container-image=*", False),
        ("image=docker://builder:7", "container-image=docker://builder:7", False),
        ("secret=deploy", "secret=deploy-key", False),
        ("key=deploy-key", "secret=deploy-key", False),
        ("net=on", "", False),
        ("termination-grace-period=5s", "", False),
        ("unixUID=", "", False),
        ("container-image=builder", "container-image=builder", True),
        ("container-image=docker://builder:7", "container-image=docker://builder:7", True),
        ("container-image=docker://builder:7", "container-image=*", True),
        ("container-image=builder", "image=builder", True),
        ("secret=deploy", "secret=deploy", True),
        ("network=on unixUID=7 EstimatedCPU=1 dockerPrivileged=true dockerRunAsRoot=false", "", True),
    ],
)
def test_a_bot_that_reads_the_platform_itself_gets_nothing_that_it_would_misread(needs, has, is_read_rightly):
    rig = Rig(ALIASES)
    rig.bot("released", has)
    job = rig.submit(needs)
    assert bool(job.lease) == is_read_rightly
    rig.bot("current", has, configs=CURRENT)
    assert job.lease


def test_a_refusal_names_all_that_no_bot_has_with_the_cures(rig):
    rig.bot("b", "os=linux gpu=t4")
    job = rig.execute("os=linux alpha=1 bravo=2 container-image=docker://x device:p:kind=y resources:seat=1 gpu=h100")
    rig.advance(60)
    assert job.state == State.FAILED
    message = job.outcome.message
    assert "No bot has gpu=h100. No bot has the keys 'alpha', 'bravo', 'container-image', " in message
    assert "'device:p:kind' or 'resources:seat': " in message
    assert all(
        cure in message for cure in ("-w KEY VALUE", "pass-through", "--image", "--device", "resources:seat AMOUNT")
    )


@pytest.mark.parametrize(
    ("key", "is_masked"),
    [
        *((key, True) for key in ("container-registry-password", "dockerRegistryPassword", "NPM_TOKEN", "apiKey")),
        *((key, True) for key in ("secret-env-overrides", "env-overrides-base64", "device:db:credentials")),
        *((key, False) for key in ("secret", "tokenizer", "cache-silo-key", "resources:token", "include-secrets")),
    ],
)
def test_which_keys_are_masked(key, is_masked):
    assert is_sensitive(key) == is_masked


@pytest.mark.parametrize("value", ["hunter2", "!hunter2x", ">hunter2", "hunter2|", "hunter2x&hunter2y"])
@pytest.mark.parametrize("key", ["container-registry-password", "vault-token", "device:db:password"])
def test_no_explanation_or_error_shows_a_password(rig, key, value):
    said = []
    for has in ("", "container-registry-password=hunter2x vault-token=hunter2x"):
        rig.bot("b", has, devices={"d": "password=hunter2x"})
        try:
            explanation = rig.explain([(key, value), ("absent", "1")]), rig.explain([(key, value)])
        except BadRequest as error:
            explanation = str(error)
        said.append(repr(explanation))
    assert key.rpartition(":")[2] in "".join(said) and "hunter2" not in "".join(said)


@pytest.mark.parametrize(
    ("amount", "meant"), [("4", "4GiB"), ("0.5", "0.5GiB"), ("4096", "4096MiB"), ("4194304", "4194304KiB")]
)
def test_a_forgotten_unit_is_refused_with_the_likely_spelling(rig, amount, meant):
    early = rig.submit(f"resources:memory={amount}")
    rig.bot("b", "resources:memory=17179869184")
    with pytest.raises(BadRequest, match=f"did you mean resources:memory={meant}\\?"):
        accept(rig, f"resources:memory={amount}")
    assert f"need {meant} and not {amount}" in rig.why(early)
    assert accept(rig, "resources:memory=1073741824").resources


def test_a_farm_that_counts_in_bare_numbers_keeps_working_without_a_cap(rig):
    rig.bot("bytes", "resources:memory=16GiB")
    rig.bot("bare", "resources:memory=32", slots=4)
    assert accept(rig, "resources:memory=16").resources
    assert [where(rig.submit("resources:memory=16")) for _ in range(3)] == ["bare", "bare", None]
    assert (settings_of("resources:memory=16").memory_bytes, settings_of("resources:memory=1MB").memory_bytes) == (
        0,
        10**6,
    )


@pytest.mark.parametrize("obstacle", ["quarantined", "reserved", "dead"])
def test_an_estimate_does_not_wait_for_a_large_bot_that_takes_no_work(rig, obstacle):
    large = rig.bot("large", "resources:cpu=64")
    rig.submit("resources:cpu=64")
    rig.bot("small", "resources:cpu=2")
    job = rig.submit("EstimatedCPU=8")
    rig.advance(10)
    assert where(job) is None
    if obstacle == "quarantined":
        rig.hold(large, Hold(Availability.QUARANTINED, "broken"))
    elif obstacle == "reserved":
        rig.core.holds.reserve(Reservation("r", rig.now + 999), [large.id], "olga", rig.now)
    else:
        rig.silence(large)
    rig.advance(40)
    assert where(job) == "small"


@pytest.mark.parametrize(
    ("claimed", "served", "told"),
    [
        ("*", "builder", "builder"),
        ("builder", "docker://builder:7", "docker://builder:7"),
        ("docker://builder:7", "builder", "builder"),
        ("builder", "*", "docker://builder:7"),
        ("builder", "other", "builder"),
    ],
)
def test_a_bot_is_told_the_name_under_which_it_serves_an_image_before_one_that_it_claims(claimed, served, told):
    runtime = offer(f"container-image={claimed}", configs=f"served-image={served}", vocabulary=ALIASES).runtime
    assert runtime.spelling("container-image", "docker://builder:7") == ("container-image", told)


def test_an_image_that_a_bot_only_claims_gives_it_no_sandbox(rig):
    rig.bot("claims", "container-image=*", configs=UNSANDBOXED)
    job = rig.submit("container-image=x dockerUser=nobody")
    assert "lacks the sandbox that dockerUser needs" in rig.why(job)
    rig.bot("serves", "container-image=x", configs=UNSANDBOXED + " served-image=x")
    assert where(job) == "serves"


def test_a_refusal_names_sizes_as_the_job_spelled_them(rig):
    rig.bot("b", "resources:cpu=4")
    assert rig.explain("gpu_count=1").hints == (
        "No bot has the key 'gpu_count': start a bot with -w resources:gpu AMOUNT",
    )
    assert "No bot has min-cores=999. No bot has the key 'foo'" in rig.explain("foo=1 min-cores=999").summary


def test_a_question_changes_nothing_in_the_matcher(rig):
    for number in range(3):
        rig.bot(f"b{number}", f"hostname=h{number} resources:cpu=2")
    fleet = rig.core.fleet
    before = dict(fleet.classes), dict(fleet.shapes)
    assert rig.explain("hostname=h1 EstimatedCPU=9").summary.startswith("1 of 3 bots can start it: 2 lack hostname=h1")
    assert (fleet.classes, fleet.shapes) == before
