"""A farm in which all that belongs to one instance has a name that is easy to spot, and another instance beside it."""

import asyncio
import re
import time
from types import SimpleNamespace

from matchyard.protos import bots_pb2, dialect, fleet_pb2, jobs_pb2, records_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.database.connections import insert
from matchyard.scheduler.database.opening import open_database
from tests.access.secured import new_token
from tests.builds import events
from tests.harness import wait_until
from tests.server.wire import Wire, completed, response

OURS, THEIRS = "ours", "planted-instance"
PLANTED = re.compile(r"planted-[a-z]+(?:-[a-z]+)*")
# Ids go on from here, so that none can be mistaken for another number.
LAST_JOB_ID = 7_700_000
JOB_ID = re.compile(r"(?<![0-9a-f.])77000[0-9]{2}(?![0-9a-f])")
CONFIG = f"""
[presets.for-all]
os = "linux"
[presets.planted-preset]
pool = "planted-preset-pool"
[preset-instances]
planted-preset = ["{THEIRS}"]
[on-demand.planted-on-demand]
instance = "{THEIRS}"
properties = {{ cloud = "planted-cloud" }}
[scheduling]
quarantine-after = 1
"""
# Each is a slip of the pen away from something planted.
NEAR_MISSES = [
    {"plonted-key": "x"},
    {"gpu": "plonted-value"},
    {"cloud": "plonted-cloud"},
    {"id": "plonted-bot"},
    {"device:phone:model": "plonted-model"},
    {"device:phone:id": "plonted-device"},
    {"resources:plonted-resource": "1"},
]
Hold = fleet_pb2.SetHoldRequest


class TokenWire(Wire):
    def __init__(self, address, instance, token):
        super().__init__(address, instance)
        self.token, self.headers = token, [("authorization", f"Bearer {token.read_text()}")]

    def rpc(self, name):
        call = super().rpc(name)
        return lambda request, metadata, **options: call(request, metadata=[*metadata, *self.headers], **options)

    def submit(self, needs=(), command=None, **spec):
        return self.SubmitJobs(jobs=[{"action_digest": self.action(needs, command), **spec}]).ids[0]

    def fail_unmatched(self, needs):
        """Returns the name of the operation."""
        stream, name = self.start(self.action(needs))
        assert response(stream).status.code
        return name

    def offer(self, bot, devices, configs=(), status=bots_pb2.OK):
        for handle, properties in devices.items():
            bot.worker.devices.add(handle=handle, properties=[{"key": k, "value": v} for k, v in properties.items()])
        bot.worker.configs.extend(bots_pb2.Worker(configs=[{"key": k, "value": v} for k, v in configs]).configs)
        bot.update(worker=bot.worker, status=status)


def _set_last_job_id(farm, store):
    async def write():
        row = (records_pb2.JournalEntry.Fact.LAST_JOB_ID, b"", b"%d" % LAST_JOB_ID)
        async with open_database(farm.folder / "server", store) as database:
            await database.write(lambda session: insert(session, "facts", [row]))

    asyncio.run(write())


def plant(farm, stack, flags=(), env=None, store=""):
    """Starts a server with --auth, fills it, and returns what tests need to name."""
    _set_last_job_id(farm, store)
    (config := farm.folder / "config.toml").write_text(CONFIG)
    flags = [*flags, "--config", config, "--unmatched-timeout", "0.1", "--bot-timeout", "1h"]
    server = farm.start_server(*flags, http=True, env=env)
    ours, theirs = (
        stack.enter_context(TokenWire(server.address, instance, new_token(farm, user, "operator", store=store)))
        for instance, user in [(OURS, "root"), (THEIRS, "planted-user")]
    )
    made = SimpleNamespace(flags=[*flags, "--auth"])
    made.their_bot = theirs.bot(
        {"planted-key": "1", "gpu": "planted-value", "resources:planted-resource": "2"}, bot_id="planted-bot"
    )
    theirs.offer(made.their_bot, {"planted-device": {"model": "planted-model"}})
    made.older_failure = ours.fail_unmatched(NEAR_MISSES[1])
    server.stop()
    server.arguments.append("--auth")
    server.start()
    _plant_jobs(made, theirs)
    _plant_builds(made, theirs, ours)
    _plant_shared_bots(made, theirs)
    _plant_ours(made, ours, theirs)
    made.their_ids = {job.id for job in theirs.ListJobs(filter={"instance_names": [THEIRS]}).jobs}
    made.our_ids = sorted(job.id for job in ours.ListJobs(filter={"instance_names": [OURS]}).jobs)
    return made


def _plant_jobs(made, theirs):
    labels = {name: f"planted-{name}" for name in ("name", "group", "account")}
    command = re_pb.Command(arguments=["planted-command"])
    made.their_ended = theirs.submit(command=command, tags=["planted-tag"], **labels)
    made.their_bot.run(exit_code=1, stdout_raw=b"planted-output")
    made.their_queued = theirs.submit({"pool": "planted-need"}, **labels)
    made.their_operation = theirs.fail_unmatched({"pool": "planted-need"})


def _plant_builds(made, theirs, ours):
    """Our build has the id of a group of their jobs."""
    output = theirs.upload(b"planted-stderr")
    made.their_file = f"{output.hash}/{output.size_bytes}"
    stderr = {"uri": f"bytestream://host/{THEIRS}/blobs/{made.their_file}"}
    theirs.UpdateActionResult(action_digest=output)
    events.Stream(theirs, "planted-build", headers=theirs.headers).end(
        events.metadata(GIT_BRANCH="planted-branch"),
        events.printed("planted-console"),
        events.file_set("0", ["planted-file"]),
        events.completed("planted-target", "0"),
        *events.tested("planted-test", "FAILED", "PASSED"),
        {"action": {"stderr": stderr}},
    )
    events.Stream(ours, "their-group", headers=ours.headers).end(events.finished(1))
    theirs.submit({"pool": "planted-need"}, name="planted-name", group="their-group")


def _plant_shared_bots(made, theirs):
    """One runs a job of theirs on a device, and each of the others has words of theirs in its state."""

    def shared(bot_id):
        return theirs.bot({"role": bot_id}, bot_id=bot_id, parent="")

    busy, sick, flaky = map(shared, ["busy", "sick", "flaky"])
    theirs.offer(busy, {"phone": {"os": "any"}, "held": {}, "broken": {dialect.OUT_OF_SERVICE: "planted-fault"}})
    theirs.SetHold(bot="busy", device="held", hold=Hold.DRAIN, reason="planted-device-hold")
    theirs.offer(sick, {}, [(dialect.UNHEALTHY_REASON, "planted-illness")], bots_pb2.UNHEALTHY)
    theirs.submit(bots=["flaky", "planted-bot"], name="planted-name")
    flaky.update([completed(flaky.take(), 13, "planted-cause")])
    made.their_bot.run()
    made.their_running = theirs.submit({"device:phone:os": "any"}, name="planted-name")
    busy.take()
    shared("drained"), shared("reserved")
    theirs.ReserveDevice(name="planted-loan", bot="busy", device="held", until=time.time() + 3600)
    theirs.SetHold(bot="drained", hold=Hold.DRAIN, reason="planted-hold")
    theirs.Reserve(name="planted-reservation", bots=["reserved"], until=time.time() + 3600)
    theirs.Reserve(name="same-name", bots=["planted-bot"], until=time.time() + 3600)


def _plant_ours(made, ours, theirs):
    """Our own jobs and bots, each of which has to do with something of theirs."""
    theirs.offer(theirs.bot(bot_id="moved"), {"planted-old-device": {}})
    theirs.SetHold(bot="moved", hold=Hold.QUARANTINE, reason="planted-old-hold")
    theirs.Reserve(name="planted-old-reservation", bots=["moved"], until=time.time() + 3600)
    ours.bot(bot_id="moved")
    made.our_bot = ours.bot({"gpu": "our-value"}, bot_id="own")
    made.our_ended = ours.submit(bots=["own"], group="our-group")
    made.our_bot.run(stdout_raw=b"our-output")
    ours.SetHold(bot="own", hold=Hold.DRAIN, reason="our-hold")
    made.our_queued = ours.submit(group="our-group")
    made.our_blocked = ours.submit(after=[made.their_running, made.our_queued], after_any=[made.their_queued])
    ours.submit(after=[made.their_ended])
    late = [ours.submit(start_within_seconds=0.01, **spec) for spec in ({}, {"after": [made.their_running]})]
    for needs in NEAR_MISSES:
        ours.submit(needs)
    made.failure = ours.fail_unmatched(NEAR_MISSES[1])
    wait_until(lambda: all(job.state == jobs_pb2.FAILED for job in ours.GetJobs(ids=late).jobs), "the deadlines")
