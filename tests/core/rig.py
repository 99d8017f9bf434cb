"""The real core with a clock that the test advances, and bots that do as they are told."""

from itertools import count

from matchyard.common.errors import Code
from matchyard.common.needs.language import parse_needs
from matchyard.common.needs.vocabulary import Vocabulary
from matchyard.scheduler.core.effects import AnswerBot, RunBotCommand
from matchyard.scheduler.core.explain import explain
from matchyard.scheduler.core.model import Bot, Caller, Demand, Job, LeaseState, Outcome, Policy, Report, Request
from matchyard.scheduler.core.offers import parse_offer
from matchyard.scheduler.core.scaling.entries import OnDemand
from matchyard.scheduler.core.scheduler import Scheduler
from matchyard.scheduler.engine.state.changes import Changes
from matchyard.storage.digests import Digest

REQUEST = Request(Digest.of(b""), True, b"")
VOCABULARY = Vocabulary()


def pairs(text):
    """'os=linux gpu=a100' as keys and values."""
    return [tuple(word.split("=", 1)) for word in text.split()] if isinstance(text, str) else list(text)


def offer(properties="", devices=None, slots=1, configs="", vocabulary=VOCABULARY):
    attached = [(handle, pairs(text)) for handle, text in (devices or {}).items()]
    return parse_offer(pairs(properties), vocabulary, attached, [("capacity", str(slots)), *pairs(configs)])


class Effects(Changes):
    """One `settle`'s effects: what would be stored, and which bots would be answered."""

    def __init__(self, effects):
        super().__init__()
        self.woken = {effect.bot_id: None for effect in effects if isinstance(effect, AnswerBot)}
        self.commands = [effect for effect in effects if isinstance(effect, RunBotCommand)]
        for effect in effects:
            self.add(effect)


class Rig:
    """Every bot has an update open at all times, and accepts each lease at once."""

    def __init__(self, vocabulary=VOCABULARY, on_demand=None, **policy):
        self.now = 1000.0
        self.vocabulary = vocabulary
        self.silent = set()
        self.events = []
        self.commands = []
        self._ids, self._names = count(1), count(1)
        given = (on_demand or {}).items()
        declared = {name: OnDemand("", offer(one)) if isinstance(one, str) else one for name, one in given}
        self.core = Scheduler(Policy(**policy), lambda: f"lease-{next(self._names)}", declared)

    def settle(self):
        effects = self.core.settle(self.now)
        while self.core.jobs.backlog:
            self.core.work_off(self.now)
            effects += self.core.settle(self.now)
        self.effects = Effects(effects)
        self.events += self.effects.events
        self.commands += self.effects.commands

    def advance(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min(self.now + 1, end)
            for bot in self.core.fleet.bots.values():
                if bot.session and bot.id not in self.silent:
                    self.poll(bot)
            while self.core.tick(self.now):
                self.settle()
            self.settle()

    # Bots

    def bot(self, name, properties="", *, instance="", **details):
        new = Bot(name, instance, offer(properties, vocabulary=self.vocabulary, **details), f"s{next(self._names)}")
        bot = self.core.sessions.register(new, self.now)
        self.silent.discard(name)
        self.poll(bot)
        return bot

    def poll(self, bot, *reports, status=None, offer=None):
        """Answers the open update and sends the next, with every lease not among `reports` as ACTIVE."""
        reported = {report.lease_id for report in reports}
        leases = self.core.sessions.answer(bot, self.now)
        active = [Report(lease.id, LeaseState.ACTIVE) for lease in leases if lease.id not in reported]
        self.update(bot, *reports, *active, status=status, offer=offer)

    def update(self, bot, *reports, status=None, offer=None):
        changed = self.core.sessions.update(bot, status, offer, reports, self.now)
        self.settle()
        return changed

    def silence(self, bot):
        self.silent.add(bot.id)
        self.core.sessions.answer(bot, self.now)

    def finish(self, job, exit_code=0, *, code=Code.OK, message="", handed_back=False, status=None):
        outcome = Outcome(code, message, exit_code if code == Code.OK else None)
        self.poll(job.lease.bot, Report(job.lease.id, LeaseState.COMPLETED, outcome, handed_back), status=status)

    def fail_launch(self, job):
        self.finish(job, code=Code.INTERNAL, message="disk on fire")

    def hold(self, bot, hold, device=""):
        self.core.holds.set(bot.id, device, hold, "olga", self.now)
        self.settle()

    # Jobs

    def demand(self, needs="", bots=(), **fields):
        parsed = parse_needs(pairs(needs), self.vocabulary)
        return Demand(parsed.on_bots(bots) if bots else parsed, **fields)

    def new(self, needs="", bots=(), **fields):
        """A job that has not been submitted yet."""
        of_demand = {name: fields.pop(name) for name in Demand._fields if name in fields}
        return Job(
            next(self._ids), self.demand(needs, bots, **of_demand), **{"submitted": True, "request": REQUEST, **fields}
        )

    def submit_all(self, jobs, ended=None):
        self.core.jobs.submit(jobs, self.now, ended)
        self.settle()
        return jobs

    def submit(self, needs="", **fields):
        return self.submit_all([self.new(needs, **fields)])[0]

    def execute(self, needs="", **fields):
        """A build tool's action, with one caller who watches it."""
        return self.submit(needs, submitted=False, callers=(Caller("first", watchers=1),), **fields)

    def cancel(self, job):
        self.core.jobs.cancel(job, "by the test", self.now)
        self.settle()

    def why(self, job):
        return self.core.jobs.waits.explain(job).summary

    def explain(self, needs="", **fields):
        return explain(self.core.placement, self.demand(needs, **fields))

    def run_in_turn(self, jobs):
        """Finishes whichever of `jobs` runs until none does. Returns them in that order."""
        order = []
        while job := next((job for job in jobs if job.lease), None):
            order.append(job)
            self.finish(job)
        return order


def where(job):
    return job.lease.bot.id if job.lease else None
