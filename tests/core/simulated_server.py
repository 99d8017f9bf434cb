"""The real engine on the real tables. The simulation decides when time passes and when a commit completes."""

import asyncio
import sqlite3
from contextlib import aclosing
from itertools import count, cycle
from types import SimpleNamespace

from matchyard.common.errors import Aborted, BadRequest, Code, MatchyardError
from matchyard.protos import bots_pb2, dialect, jobs_pb2, records_pb2, reports_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.core.duplicate_bot_ids import Claim
from matchyard.scheduler.core.effects import JobAccepted, JobEnded
from matchyard.scheduler.core.model import LeaseState, State
from matchyard.scheduler.database import schema
from matchyard.scheduler.database.journal import RIDE_SECONDS
from matchyard.scheduler.engine import Counters, Engine, Resources
from matchyard.scheduler.engine.bots.sessions import CLAIM_CHECKED_EVERY_SECONDS
from matchyard.scheduler.engine.jobs.handovers import Handovers
from matchyard.scheduler.engine.state.restoring import restore
from matchyard.scheduler.identity import Identity, Requester, Role
from matchyard.storage.digests import Digest
from matchyard.storage.server import CachedResults, OpenAction
from tests.core.rig import VOCABULARY
from tests.core.simulated_bot import offer_of

ANYONE = Requester()
_REFUSALS = {Code.ALREADY_EXISTS: Claim.REFUSED, Code.UNAVAILABLE: Claim.POSTPONED}


def acting_as(user):
    return Requester(Identity(user, Role.OPERATOR))


class VirtualLoop(asyncio.BaseEventLoop):
    """`run_forever` returns as soon as nothing can run without time passing."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.failures = []
        self._selector = SimpleNamespace(select=lambda timeout: timeout == 0 or self.stop())
        self.set_exception_handler(lambda _, context: self.failures.append(context))

    def time(self):
        return self.now

    def _process_events(self, _):
        pass

    def _write_to_self(self):
        pass


class Tables:
    """A database in memory. A journal entry is lost in a kill until `commit` has been called."""

    def __init__(self, loop):
        self.connection = sqlite3.connect(":memory:")
        self.appending = []
        self._loop = loop
        key = "INTEGER PRIMARY KEY"
        schema.upgrade(self, 0, {"key": key, "serial": key, "bytes": "BLOB", "clustered": "WITHOUT ROWID"})

    def execute(self, sql, parameters=()):
        return self.connection.execute(sql, parameters).fetchall()

    async def read(self, work):
        return work(self)

    write = read

    def append(self, number, entry):
        self.appending.append((number, entry, done := self._loop.create_future()))
        return done

    def commit(self):
        """Returns the entries that are now safe."""
        appending, self.appending = self.appending, []
        for number, entry, done in appending:
            self.execute("INSERT INTO journal VALUES (?, ?)", [number, entry])
            done.set_result(None)
        return [records_pb2.JournalEntry.FromString(entry) for _, entry, _ in appending]


class Actions:
    """Stands for the storage: every action and output is there, and pins are only counted."""

    def __init__(self):
        self.opened, self.pins, self._at_hand = {}, set(), cycle([False, True])
        self.trees = SimpleNamespace(outputs=self._tree, merge=self._tree)

    async def _tree(self, *parts):
        return Digest.of(repr(parts).encode())

    async def write(self, data, function):
        return self.add(re_pb.Action.FromString(data))

    def add(self, action):
        digest = Digest.of(data := action.SerializeToString())
        command = re_pb.Command(arguments=["true"])
        self.opened[digest] = OpenAction(digest, action, data, command, Digest.of(command.SerializeToString()))
        return digest

    async def open_action(self, digest):
        return self.opened[digest]

    async def pin_inputs(self, opened):
        self.pins.add(pin := object())
        return pin

    pin_tree = pin_inputs

    def release(self, pin):
        self.pins.remove(pin)

    def has_outputs_at_hand(self, result, function):
        """It says no and yes in turn, so that results take both ways."""
        return next(self._at_hand)

    async def missing_outputs(self, result, function):
        return []

    def start_evicting(self):
        pass


class SimulatedServer:
    def __init__(self, policy, rules, on_settled, on_demand=None, command_runner=None):
        self.now = 1000.0
        self.loop = VirtualLoop()
        self.tables = Tables(self.loop)
        self.actions = Actions()
        self._policy, self._rules, self._on_settled = policy, rules, on_settled
        self._on_demand, self._command_runner = on_demand or {}, command_runner
        self._numbers = count()
        self._tasks = {}
        self._start()

    def _start(self):
        self._calls = {}  # Each bot's latest call.
        self._claims = {}  # The registrations that are under way, by bot id and when they began.
        self._streams = {}  # By the caller's token.
        self._ending = {}  # Jobs whose ending is not committed yet.
        resources = Resources(
            vocabulary=VOCABULARY,
            presets={},
            on_demand=self._on_demand,
            command_runner=self._command_runner,
            policy=self._policy,
            retention_seconds=1e9,
            storage=self.actions,
            cache=SimpleNamespace(results=CachedResults(None)),
            live_logs=SimpleNamespace(size=lambda *_: 0, discard=lambda _: None),
            counters=Counters(),
        )
        self.engine = Engine(resources, self.tables, lambda: self.now, lambda: f"id-{next(self._numbers)}")
        self.state = self.engine._state
        self.core, self.polls = self.state.core, self.state.polls
        settle = self.core.settle
        self.core.settle = lambda now: self._check(self._settle_fully(settle, now))
        self._is_restoring = True
        self.spawn(restore(self.state)).result()
        self.spawn(self.state.run_commits())
        self.spawn(Handovers(self.state).run())
        self.spawn(self.engine._bot_commands.run(self.state))

    def _settle_fully(self, settle, now):
        """The rules hold only once the backlog is empty."""
        effects = settle(now)
        while self.core.jobs.backlog:
            self.core.work_off(now)
            effects += settle(now)
        return effects

    def _check(self, effects):
        if self._is_restoring:
            self._is_restoring = False
            self._rules.note_jobs(self.core.jobs.live.values())
        self._rules.note_jobs(effect.job for effect in effects if isinstance(effect, JobAccepted))
        for job in (effect.job for effect in effects if isinstance(effect, JobEnded)):
            assert job.id not in self._ending, f"job {job.id} ended twice"
            self._ending[job.id] = job
        self._on_settled(self)
        return effects

    # Time and commits

    def spawn(self, work):
        task = self.loop.create_task(work)
        self._tasks[task] = None
        self.run()
        return task

    def run(self, seconds=0.0):
        """Lets everything run that can. A broken rule in any task fails the test."""
        self.loop.now += seconds
        self.loop.run_forever()
        assert not self.loop.failures
        for task in [task for task in self._tasks if task.done()]:
            del self._tasks[task]
            if not task.cancelled() and (error := task.exception()) and not isinstance(error, MatchyardError):
                raise error

    def commit(self):
        """Completes commits until nothing is left to store."""
        self.run(RIDE_SECONDS)
        while entries := self.tables.commit():
            for row in (row for entry in entries for row in entry.jobs):
                if records_pb2.JobProgress.FromString(row.progress).state not in (State.PENDING, State.RUNNING):
                    self._rules.note_endings(filter(None, [self._ending.pop(row.id, None)]))
            self.run()
            self.run(RIDE_SECONDS)

    def call(self, work, may_change_nothing=False):
        """Makes a call that changes something, and returns its reply."""
        task = self.spawn(work)
        assert may_change_nothing or not task.done() or task.exception(), "the engine answered before the commit"
        self.commit()
        return task.result()

    def pass_time(self, seconds):
        self.now += seconds
        self.spawn(self.state.tick()).result()
        self.run(seconds)

    def fold(self):
        folding = self.spawn(self.engine.drain())
        self.commit()
        folding.result()

    def restart(self):
        """As after a kill: what was not committed is gone."""
        self._stop()
        self._rules.restarted_at = self.now
        self._start()

    def _stop(self):
        self.tables.appending.clear()
        self.actions.pins.clear()
        self.engine._bot_commands.close()
        for task in self._tasks:
            task.cancel()
        self.loop.run_forever()
        self._tasks.clear()

    def close(self):
        self._stop()
        self.loop.close()
        self.tables.connection.close()

    # Clients

    def submit(self, specs, user):
        return self.call(self.engine.submissions.submit(jobs_pb2.SubmitJobsRequest(jobs=specs), acting_as(user)))

    def execute(self, origin):
        digest = Digest(origin.spec.action_digest.hash, origin.spec.action_digest.size_bytes)
        origin.spec.skip_cache_lookup = True
        self._watch(self.engine.executions.execute(origin, digest, ANYONE))

    def toggle_watching(self, job, caller):
        if stream := self._streams.pop(caller.token, None):
            stream.cancel()
            self.run()
        else:
            self._watch(self.engine.operations.follow(operation_name(job, caller), ANYONE))

    def _watch(self, operations):
        async def read():
            async with aclosing(operations):
                async for operation in operations:
                    self._streams[operation.name.rpartition("-")[2]] = asyncio.current_task()

        self.spawn(read())
        self.commit()

    # Bots

    def claim(self, bot, asked_at, listener=None):
        """Asks to register, or looks again at the registration that began at `asked_at`."""
        key = (bot.id, asked_at)
        if key in self._claims:
            self.run(CLAIM_CHECKED_EVERY_SECONDS)
        else:
            session = bots_pb2.BotSession(bot_id=bot.id, status=bot.status, worker=_worker(bot.hardware))
            self._claims[key] = self.spawn(_deliver(self.engine.bots.create("", session, ANYONE), lambda: listener))
        self.commit()
        if not self._claims[key].done():
            return Claim.UNDECIDED
        error = self._claims.pop(key).exception()
        return _REFUSALS[error.code] if error else Claim.GRANTED

    def update(self, bot_id, update, listener):
        """Returns whether the session is known. Without a listener, nobody waits for the reply."""
        session = bots_pb2.BotSession(
            status=update.status, worker=_worker(update.hardware), leases=map(_lease, update.reports)
        )
        # A bot that has called again no longer listens to its earlier call.
        reply = self.engine.bots.update(update.session, session, ANYONE)
        task = self.loop.create_task(_deliver(reply, lambda: self._calls.get(bot_id) is task and listener))
        self._tasks[task], self._calls[bot_id] = None, task
        self.run()
        if not task.done():
            self.commit()
        return not (task.done() and isinstance(task.exception(), Aborted | BadRequest))

    def hang_up(self, bot_id):
        """The bot's process is gone, and with it its connection."""
        tasks = [self._claims.pop(key) for key in list(self._claims) if key[0] == bot_id]
        tasks += [self._calls.pop(bot_id)] if bot_id in self._calls else []
        for task in tasks:
            task.cancel()
        self.run()


def operation_name(job, caller):
    return f"operations/{job.id}-{caller.token}"


async def _deliver(call, listener):
    """`listener` says, once the reply is there, which bot hears it."""
    session = (await call).session
    if bot := listener():
        bot.session = session.name
        bot.hear(session.leases)


def _worker(hardware):
    return bots_pb2.Worker.FromString(offer_of(hardware).source)


def _lease(report):
    lease, outcome = bots_pb2.Lease(id=report.lease_id, state=report.state), report.outcome
    keys = (dialect.CPU_SECONDS, dialect.PEAK_MEMORY_BYTES, dialect.MEMORY_KILL)
    for key, value in zip(keys, report.usage, strict=True):
        if value:
            lease.requirements.configs.add(key=key, value=str(value))
    if report.state == LeaseState.ACTIVE:
        running = reports_pb2.Running(seconds=report.running_seconds, grace_seconds=report.grace_seconds)
        lease.inline_assignment.Pack(running)
    elif report.handed_back:
        lease.status.code, lease.status.message = Code.ABORTED, outcome.message
        lease.status.details.add().Pack(reports_pb2.HandBack())
    elif outcome.code:
        lease.status.code, lease.status.message = outcome.code, outcome.message
    elif report.state == LeaseState.COMPLETED:
        lease.result.Pack(re_pb.ActionResult(exit_code=outcome.exit_code))
    return lease
