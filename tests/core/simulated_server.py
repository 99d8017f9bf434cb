"""The real core and the real store's tables, with the order of commits and replies that the server keeps."""

import sqlite3
from itertools import count

from matchyard.common.errors import Aborted, BadRequest
from matchyard.common.needs.language import parse_needs
from matchyard.scheduler.core.model import Bot
from matchyard.scheduler.core.scheduler import Scheduler
from matchyard.scheduler.database import entries, schema
from matchyard.scheduler.engine.state import encoding as records
from tests.core.rig import VOCABULARY
from tests.core.simulated_bot import offer_of


def read_needs(platform):
    return parse_needs([(need.name, need.value) for need in platform.properties], VOCABULARY)


class Tables:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")
        key = "INTEGER PRIMARY KEY"
        schema.upgrade(self, 0, {"key": key, "serial": key, "bytes": "BLOB", "clustered": "WITHOUT ROWID"})

    def execute(self, sql, parameters=()):
        return self.connection.execute(sql, parameters).fetchall()


class SimulatedServer:
    """The store learns only what the core's effects name."""

    def __init__(self, policy, on_settled, on_committed):
        self.now = 1000.0
        self.tables = Tables()
        self.polls = {}  # The open updates: who waits for the reply, if anyone does.
        self.woken = {}
        self._policy, self._on_settled, self._on_committed = policy, on_settled, on_committed
        self._uncommitted, self._journal = [], []
        self._numbers = count()
        self.core = Scheduler(policy, self._new_id)

    def _new_id(self):
        return f"id-{next(self._numbers)}"

    def settle(self):
        effects = self.core.settle(self.now)
        self.woken |= {bot_id: None for bot_id in effects.woken if bot_id in self.polls}
        ended = [job for job in effects.jobs.values() if job.outcome]
        [entry] = entries.encode(effects)
        self._uncommitted.append((entry.SerializeToString(), ended))
        self._on_settled()

    def commit(self):
        for entry, ended in self._uncommitted:
            self._journal.append(entry)
            self._on_committed(ended)
        self._uncommitted.clear()

    def pass_time(self, seconds):
        self.now += seconds
        while self.core.tick(self.now):
            self.settle()
        self.settle()

    def fold(self):
        entries.fold(self.tables, self._journal, 0)
        self._journal.clear()

    def restart(self):
        """As after a kill: what was not committed is gone. Follow with `settle`."""
        self._uncommitted.clear()
        self.polls.clear()
        self.woken.clear()
        self.fold()
        self.core = Scheduler(self._policy, self._new_id)
        self.core.restore(entries.load(self.tables, VOCABULARY, read_needs).snapshot, self.now)

    def new_job(self, job_id, origin):
        origin.submitted_at = self.now
        return records.new_job(job_id, origin, read_needs(origin.needs))

    def claim(self, bot, asked_at):
        claim = self.core.sessions.claim(Bot(bot.id, "", offer_of(bot.hardware)), asked_at, self.now)
        self.settle()
        return claim

    def register(self, bot, listener):
        new = Bot(bot.id, "", offer_of(bot.hardware), self._new_id(), bot.status)
        self.core.sessions.update(self.core.sessions.register(new, self.now), None, None, (), self.now)
        if listener:
            listener.session = new.session
        self.polls[bot.id] = listener
        self.settle()
        self.answer(bot.id)

    def update(self, update, listener):
        """Returns whether the session is known."""
        sessions, offer = self.core.sessions, offer_of(update.hardware)
        try:
            bot = sessions.find(update.session)
        except (Aborted, BadRequest):
            self.commit()
            return False
        self.polls[bot.id] = listener
        changed = None if offer.source == bot.offer.source else offer
        is_owed = sessions.update(bot, update.status, changed, update.reports, self.now)
        self.settle()
        if is_owed or not sessions.may_hold(bot):
            self.answer(bot.id)
        return True

    def answer(self, bot_id):
        self.woken.pop(bot_id, None)
        listener, bot = self.polls.pop(bot_id), self.core.fleet.bots.get(bot_id)
        self.commit()
        if bot and bot.session:
            leases = self.core.sessions.answer(bot, self.now)
            if listener:
                listener.hear(leases)

    def hang_up(self, bot_id):
        self.woken.pop(bot_id, None)
        self.polls.pop(bot_id, None)
        if bot := self.core.fleet.bots.get(bot_id):
            self.core.sessions.hang_up(bot)
