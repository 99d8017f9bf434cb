"""Slots, resources and devices: held for a lease, and saved up for a large job."""

from matchyard.scheduler.core.model import Availability, Hold, Reason
from tests.core.rig import offer, where


def running(jobs):
    return [job for job in jobs if job.lease]


def test_one_update_fills_every_slot(rig):
    jobs = [rig.submit() for _ in range(5)]
    rig.bot("b", slots=3)
    assert running(jobs) == jobs[:3]


def test_a_bot_is_packed_and_never_oversubscribed(rig):
    rig.bot("b", "resources:cpu=8 resources:memory=8GiB", slots=16)
    first = rig.submit("resources:cpu=4 resources:memory=6GiB")
    second = rig.submit("resources:cpu=4 resources:memory=2GiB")
    third = rig.submit("resources:memory=3GiB")
    assert running([first, second, third]) == [first, second]
    rig.finish(second)
    assert rig.why(third) == "0 of 1 bot can start it: 1 fits and is busy: too little resources:memory is free"
    rig.finish(first)
    assert where(third) == "b"


def test_fractions_do_not_drift(rig):
    rig.bot("b", "resources:cpu=0.3", slots=8)
    jobs = [rig.submit("resources:cpu=0.1") for _ in range(40)]
    for job in jobs[:-3]:
        assert len(running(jobs)) == 3
        rig.finish(job)


def test_a_stream_of_small_jobs_does_not_starve_a_large_one(rig):
    rig.bot("b", "resources:cpu=4", slots=8)
    small = [rig.submit("resources:cpu=1") for _ in range(3)]
    large = rig.submit("resources:cpu=4")
    later = []
    for job in small:
        later.append(rig.submit("resources:cpu=1"))
        assert "being kept for a larger job" in rig.why(later[-1])
        rig.finish(job)
    assert running([large, *later]) == [large]
    rig.finish(large)
    assert running(later) == later


def test_only_one_bot_is_kept_for_one_large_job_until_it_has_waited_long(rig):
    for name in "ab":
        rig.bot(name, "resources:cpu=2", slots=4)
    small = [rig.submit("resources:cpu=1") for _ in range(4)]
    large = rig.submit("resources:cpu=2")
    small += [rig.submit("resources:cpu=1") for _ in range(20)]
    kept = next(iter(large.shape.savers))

    def on_the_other():
        return [job for job in running(small) if where(job) != kept.id]

    rig.finish(on_the_other()[0])
    assert len(on_the_other()) == 2
    rig.advance(61)
    for job in on_the_other():
        rig.finish(job)
    assert where(large) not in (None, kept.id)


def test_a_kept_bot_still_takes_urgent_and_unrelated_work(rig):
    rig.bot("b", "resources:cpu=4 resources:licence=1", slots=8)
    rig.submit("resources:cpu=1")
    rig.submit("resources:cpu=4")
    assert where(rig.submit("resources:cpu=1")) is None
    assert where(rig.submit("resources:licence=1")) == "b"
    assert where(rig.submit("resources:cpu=1", priority=-1)) == "b"


def test_cancelling_the_large_job_frees_the_kept_bot(rig):
    rig.bot("b", "resources:cpu=4", slots=8)
    rig.submit("resources:cpu=1")
    large, small = rig.submit("resources:cpu=4"), rig.submit("resources:cpu=1")
    assert where(small) is None
    rig.cancel(large)
    assert where(small) == "b"


def test_a_job_too_large_for_any_bot_keeps_none(rig):
    rig.bot("b", "resources:cpu=4", slots=8)
    huge = rig.submit("resources:cpu=5")
    assert where(rig.submit("resources:cpu=1")) == "b"
    assert huge.reason == Reason.NoMatchingBot
    assert rig.why(huge) == "0 of 1 bot can start it: 1 has resources:cpu=4, need 5"


def test_an_exclusive_job_drains_a_bot_and_has_it_alone(rig):
    rig.bot("b", slots=4)
    before, exclusive, after = rig.submit(), rig.submit(exclusive=True), rig.submit()
    assert "needs a whole bot" in rig.why(exclusive)
    assert running([before, exclusive, after]) == [before]
    rig.finish(before)
    urgent = rig.submit(priority=-5)
    assert running([exclusive, after, urgent]) == [exclusive]
    rig.finish(exclusive)
    assert running([after, urgent]) == [after, urgent]


PHONES = {"p1": "model=pixel-8 api=34", "p2": "model=pixel-8 api=33", "g1": "model=galaxy api=35"}


def test_one_device_meets_all_of_a_labels_needs(rig):
    rig.bot("lab", "api=40", devices=PHONES, slots=4)
    assert rig.submit("device:phone:model=pixel-8 device:phone:api=>=34").lease.devices == {"phone": "p1"}
    assert rig.submit("device:phone:id=g1").lease.devices == {"phone": "g1"}
    split = rig.submit("device:phone:model=pixel-8 device:phone:api=>=35")
    assert split.reason == Reason.NoMatchingBot


def test_a_device_has_one_holder(rig):
    rig.bot("lab", devices=PHONES, slots=4)
    jobs = [rig.submit("device:d:model=pixel-8") for _ in range(3)]
    assert [job.lease.devices["d"] for job in running(jobs)] == ["p1", "p2"]
    assert "the devices are in use" in rig.why(jobs[2])
    rig.finish(jobs[1])
    assert jobs[2].lease.devices == {"d": "p2"}


def test_assignment_succeeds_where_greedy_fails(rig):
    rig.bot("lab", devices={"x": "a=1 b=1 c=1", "y": "a=1 b=1", "z": "a=1"})
    job = rig.submit("device:l1:a=1 device:l2:b=1 device:l3:c=1")
    assert job.lease.devices == {"l1": "z", "l2": "y", "l3": "x"}


def test_devices_are_all_of_one_bot_or_none(rig):
    bots = [rig.bot(name, devices={"p": "model=pixel"}, slots=2) for name in "ab"]
    job = rig.submit("device:one:model=pixel device:two:model=pixel")
    assert rig.why(job) == "0 of 2 bots can start it: 2 lack 2 separate devices for device:one, device:two"
    assert not any(bot.busy_devices for bot in bots)


def test_a_job_for_two_devices_is_not_starved_by_jobs_for_one(rig):
    rig.bot("lab", devices=PHONES, slots=4)
    first = rig.submit("device:d:model=pixel-8")
    both = rig.submit("device:a:model=pixel-8 device:b:model=pixel-8")
    single, galaxy = rig.submit("device:d:model=pixel-8"), rig.submit("device:d:model=galaxy")
    assert running([both, single, galaxy]) == [galaxy]
    rig.finish(first)
    assert running([both, single]) == [both]


def test_an_undemanding_job_spares_the_rare_device(rig):
    rig.bot("lab", devices={"rare": "model=fold", "p1": "model=pixel", "p2": "model=pixel"})
    assert rig.submit("device:d:model=*").lease.devices == {"d": "p1"}


def test_devices_come_go_and_fall_out_of_service(rig):
    bot = rig.bot("lab")
    job = rig.submit("device:d:model=pixel")
    assert job.reason == Reason.NoMatchingBot
    rig.poll(bot, offer=offer(devices={"p": "model=pixel out-of-service=reset-failed"}))
    assert job.reason == Reason.WaitingForScheduling
    assert "out of service" in rig.why(job)
    rig.poll(bot, offer=offer(devices={"p": "model=pixel"}))
    assert where(job) == "lab"
    rig.poll(bot, offer=offer())
    rig.bot("other", devices={"q": "model=pixel"})
    rig.fail_launch(job)
    assert job.lease.devices == {"d": "q"}
    assert [event.detail for event in rig.events if event.kind == "devices"] == [
        "p came; p is out of service: reset-failed",
        "p is back",
        "p went",
    ]


def test_one_device_can_be_drained(rig):
    bot = rig.bot("lab", devices=PHONES, slots=4)
    rig.hold(bot, Hold(Availability.DRAINING), "p1")
    first, second = rig.submit("device:d:model=pixel-8"), rig.submit("device:d:model=pixel-8")
    assert (first.lease.devices, second.lease) == ({"d": "p2"}, None)
    rig.hold(bot, None, "p1")
    assert second.lease.devices == {"d": "p1"}


def test_room_once_saved_is_not_given_to_a_newcomer(rig):
    rig.bot("b", "resources:cpu=3", slots=8)
    rig.bot("elsewhere", "k=1")
    rig.submit("k=1", user="ann")
    small = [rig.submit("resources:cpu=1") for _ in range(3)]
    large = rig.submit("resources:cpu=3", user="ann")
    rig.finish(small[0])
    newcomer = rig.submit("resources:cpu=1", user="bob")
    rig.advance(5)
    for job in small[1:]:
        rig.finish(job)
    assert running([large, newcomer]) == [large]
