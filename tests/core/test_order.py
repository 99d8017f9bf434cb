"""Which job goes first, and to which bot."""

from matchyard.scheduler.core.model import UserLimits
from tests.core.rig import Rig, where


def test_priority_then_age_across_shapes(rig):
    jobs = [rig.submit("a=1"), rig.submit("b=1", priority=5), rig.submit("b=1"), rig.submit(priority=-1), rig.submit()]
    rig.bot("b", "a=1 b=1")
    assert rig.run_in_turn(jobs) == [jobs[i] for i in (3, 0, 2, 4, 1)]


def test_age_holds_across_many_shapes_of_which_few_fit(rig):
    jobs = [rig.submit(f"k={i}") for i in range(200)]
    rig.bot("b", "k=199 k=5 k=31 k=32 k=90")
    assert rig.run_in_turn(jobs) == [jobs[i] for i in (5, 31, 32, 90, 199)]


def test_priority_outranks_fair_share(rig):
    rig.bot("b", slots=2)
    jobs = [rig.submit(user="ann", priority=-1) for _ in range(3)]
    other = rig.submit(user="bob")
    rig.finish(jobs[0])
    assert (where(jobs[2]), where(other)) == ("b", None)


def test_a_small_build_behind_a_large_one_gets_the_next_free_slots(rig):
    rig.bot("b", slots=32)
    large = rig.submit_all([rig.new(user="ann", group="nightly") for _ in range(10_000)])
    small = [rig.submit(user="bob", group="edit") for _ in range(10)]
    for job in large[:10]:
        rig.finish(job)
    assert all(job.lease for job in small)


def test_invocations_share_their_users_part(rig):
    groups = {name: [rig.submit(user=name[0], group=name) for _ in range(20)] for name in ("a1", "a2", "a3", "b1")}
    rig.bot("b", slots=12)
    assert {name: sum(bool(job.lease) for job in jobs) for name, jobs in groups.items()} == {
        "a1": 2,
        "a2": 2,
        "a3": 2,
        "b1": 6,
    }


def test_users_take_turns_on_a_single_slot(rig):
    jobs = [rig.submit(user=user) for user in "aaabbbccc"]
    rig.bot("b")
    assert "".join(job.user for job in rig.run_in_turn(jobs)) == "abcabcabc"


def test_the_longest_expected_goes_first(rig):
    rig.bot("b")
    for target, mnemonic, seconds in [("//a", "Compile", 1), ("//a", "Test", 20), ("//b", "Test", 5)]:
        job = rig.submit(target=target, mnemonic=mnemonic)
        rig.advance(seconds)
        rig.finish(job)
    blocker = rig.submit()
    kinds = [("//new", "Link"), ("//a", "Compile"), ("//b", "Test"), ("//a", "Test")]
    jobs = [rig.submit(target=target, mnemonic=mnemonic) for target, mnemonic in kinds]
    rig.finish(blocker)
    assert rig.run_in_turn(jobs) == jobs[::-1]


def test_a_job_that_fits_nowhere_blocks_nobody(rig):
    rig.submit("gpu=a100", priority=-9)
    plain = rig.submit()
    rig.bot("b")
    assert where(plain) == "b"


def test_plain_work_leaves_the_only_gpu_free_while_a_plain_bot_is_idle(rig):
    rig.bot("a-gpu", "os=linux gpu=a100")
    rig.bot("a-lab", "os=linux", devices={"p": "model=pixel"})
    for name in "xy":
        rig.bot(name, "os=linux")
    places = [where(rig.submit("os=linux")) for _ in range(4)]
    assert sorted(places[:2]) == ["x", "y"]
    assert sorted(places[2:]) == ["a-gpu", "a-lab"]


def test_a_target_returns_to_its_last_bot_unless_that_wastes_a_rare_one(rig):
    rig.bot("gpu", "gpu=a100")
    for name in "abc":
        rig.bot(name)
    rig.finish(rig.submit("id=b", target="//t"))
    for _ in range(3):
        job = rig.submit(target="//t")
        assert where(job) == "b"
        rig.finish(job)
    rig.finish(rig.submit("id=gpu", target="//t"))
    assert where(rig.submit(target="//t")) in "abc"


def test_work_spreads_over_idle_bots_first(rig):
    for name in "abc":
        rig.bot(name, slots=4)
    assert sorted(where(rig.submit()) for _ in range(3)) == ["a", "b", "c"]


def test_a_capped_user_waits_while_others_run():
    rig = Rig(users={"ann": UserLimits(running=1)})
    rig.bot("x", "k=x")
    rig.bot("y", "k=y", slots=2)
    first, second = rig.submit("k=x", user="ann"), rig.submit("k=y", user="ann")
    assert rig.why(second).startswith("ann is at the limit of 1 running job; otherwise 1 of 2 bots can start it")
    assert where(rig.submit("k=y", user="bob")) == "y"
    rig.finish(first)
    assert where(second) == "y"


def test_keys_that_no_shape_names_make_no_classes_and_unused_shapes_go(rig):
    for i in range(10):
        rig.bot(f"b{i}", f"os=linux host=h{i} resources:cpu={i + 1}")
    fleet = rig.core.fleet
    rig.finish(rig.submit("os=linux"))
    assert len(fleet.classes) == 1
    rig.finish(rig.submit("host=h3"))
    assert len(fleet.classes) == 10
    rig.advance(61)
    assert (len(fleet.classes), fleet.shapes) == (1, {})
    assert where(rig.submit("host=h7")) == "b7"


def test_fair_share_holds_when_resources_are_what_is_short(rig):
    rig.bot("b", "os=linux resources:cpu=4", slots=16)
    large = [rig.submit("resources:cpu=1", user="ann") for _ in range(20)]
    small = rig.submit("resources:cpu=1 os=linux", user="bob")
    rig.finish(large[0])
    assert where(small) == "b"


def test_a_job_looks_past_bots_without_room_in_every_class(rig):
    for kind, cpus in [("a", 1), ("b", 2), ("a", 3), ("b", 4)]:
        rig.bot(f"{kind}{cpus}", f"kind={kind} resources:cpu={cpus}")
    assert [where(rig.submit("kind=* resources:cpu=3")) for _ in range(3)] == ["a3", "b4", None]
