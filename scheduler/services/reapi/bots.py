"""The Bots API: sessions, and the long poll that carries leases both ways."""

import asyncio
from collections.abc import Sequence

from ....common.errors import BadRequest, Code, Denied, Unavailable, Unimplemented, error_for
from ....common.limits import MIB, NAME_CHARS_MAX, SLOTS_MAX
from ....common.text import clip
from ....protos import bots_pb2, dialect
from ....protos import remote_execution_pb2 as re_pb
from ....storage.resources import check_instance_name
from ...core.jobs import RETRIED_CODES
from ...core.model import Bot, BotStatus, Lease, LeaseState, Report
from ...core.offers import Offer
from ...core.twins import Claim
from ...engine.bots.leases import add_lease, read_completion, read_progress, set_time
from ...engine.bots.stopped_output import complete_live_log, keep_late_result
from ...engine.engine import Engine, new_id
from ...engine.jobs.operations import stage_metadata
from ...engine.state.encoding import read_offer
from ...transport.call import Call

HELD_SHARE = 0.8  # Of the call's deadline or the bot timeout, whichever is less.
HELD_SECONDS_MAX = 45.0  # Proxies commonly give up on a call that is quiet for 60 s.
LEASES_PER_UPDATE_MAX = 4 * SLOTS_MAX
# Clients cap trailers at 8 KiB.
TRAILERS_MAX = 36
# New leases past this wait for the next update, so that a reply fits a default client's 4 MiB.
NEW_LEASE_BYTES_MAX = 2 * MIB
CLAIM_CHECKED_EVERY_SECONDS = 0.1
_STATUSES = {int(status): status for status in BotStatus}


def _may_speak_for(bot: Bot, call: Call) -> bool:
    is_in_reach = call.sees(bot.instance) if bot.instance else call.instances is None
    return is_in_reach and (not bot.owner or call.may_act_for(bot.owner))


def find_session(engine: Engine, name: str, call: Call) -> Bot:
    bot = engine.core.sessions.find(name)
    if not _may_speak_for(bot, call):
        raise Denied(f"the session '{clip(name)}' belongs to another identity")
    return bot


class BotsService:
    DESCRIPTOR = bots_pb2.DESCRIPTOR.services_by_name["Bots"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sessions = engine.core.sessions

    async def CreateBotSession(self, request: bots_pb2.CreateBotSessionRequest, call: Call) -> bots_pb2.BotSession:
        engine, session, instance = self._engine, request.bot_session, request.parent
        if not 0 < len(session.bot_id) <= NAME_CHARS_MAX:
            raise BadRequest(f"a bot id has 1 to {NAME_CHARS_MAX} characters, unlike '{clip(session.bot_id)}'")
        check_instance_name(instance)
        if call.instances is not None and not instance:
            raise Denied(f"{clip(call.user)} is limited to some instances: name the one to serve with --parent")
        call.check_instance(instance)
        offer = read_offer(session.worker, engine.parts.config.vocabulary)
        new = Bot(
            session.bot_id,
            instance,
            offer,
            session=f"{instance}{'/' if instance else ''}botSessions/{new_id()}",
            status=_status(session) or BotStatus.OK,
            version=offer.configs.get(dialect.VERSION, session.version)[:NAME_CHARS_MAX],
            owner=call.identity.name if call.identity else "",
        )
        await self._claim_id(new, call)
        bot = self._sessions.register(new, now := engine.begin())
        self._end_poll(bot)
        self._sessions.update(bot, None, None, (), now)
        engine.settle(now)
        reply = self._reply(bot, self._sessions.answer(bot, now), call, now)
        await engine.journal.committed()
        return reply

    async def UpdateBotSession(self, request: bots_pb2.UpdateBotSessionRequest, call: Call) -> bots_pb2.BotSession:
        engine, session = self._engine, request.bot_session
        name = request.name or session.name
        engine.journal.check()
        bot = find_session(engine, name, call)
        if session.bot_id not in ("", bot.id):
            raise BadRequest(f"the session '{clip(name)}' is not that of the bot '{clip(session.bot_id)}'")
        status, reports = _status(session), await self._reports(session.leases, bot)
        self._sessions.find(name)  # It may have been closed while the results were checked.
        offer, now = self._new_offer(session, bot), engine.begin()
        self._end_poll(bot)
        is_owed = self._sessions.update(bot, status, offer, reports, now)
        engine.settle(now)
        if not is_owed and self._sessions.may_hold(bot):
            is_latest = await self._hold(bot, call)
            now = engine.begin()
            self._sessions.find(name)
            if not is_latest:
                reply = self._reply(bot, [lease for lease in bot.leases.values() if lease.told], call, now)
                await engine.journal.committed()
                return reply
        leases = self._sessions.answer(bot, now)
        reply = self._reply(bot, leases, call, now)
        # A reply that only repeats what the bot has said has nothing to wait for.
        if is_owed or len(leases) != len(reports) or any(lease.state != LeaseState.ACTIVE for lease in leases):
            await engine.journal.committed()
        return reply

    async def PostBotEventTemp(self, request: bots_pb2.PostBotEventTempRequest, call: Call) -> None:
        raise Unimplemented("PostBotEventTemp is not supported")

    async def _claim_id(self, new: Bot, call: Call) -> None:
        """Returns once `new` may have its id, which it has to take without awaiting anything more."""
        engine = self._engine
        now = asked_at = engine.begin()
        while True:
            old = engine.core.fleet.bots.get(new.id)
            if old and old.session and not _may_speak_for(old, call):
                raise Denied(f"the bot id '{clip(new.id)}' is in use by another identity: give each bot its own id")
            claim = self._sessions.claim(new, asked_at, now)
            if claim == Claim.GRANTED:
                return
            engine.settle(now)
            if claim == Claim.REFUSED:
                cause = f"another bot has the id '{clip(new.id)}', and it still answers"
                raise error_for(Code.ALREADY_EXISTS, f"{cause}: give each its own --id")
            if claim == Claim.POSTPONED:
                raise Unavailable(f"the bot that has the id '{clip(new.id)}' is finishing its jobs before it stops")
            await asyncio.sleep(CLAIM_CHECKED_EVERY_SECONDS)
            now = engine.begin()

    async def _reports(self, leases: Sequence[bots_pb2.Lease], bot: Bot) -> list[Report]:
        if len(leases) > LEASES_PER_UPDATE_MAX:
            raise BadRequest(f"the update lists {len(leases):,} leases; the limit is {LEASES_PER_UPDATE_MAX:,}")
        engine, reports = self._engine, []
        for reported in leases:
            lease = bot.leases.get(reported.id)
            if reported.state not in (bots_pb2.COMPLETED, bots_pb2.CANCELLED):
                reports.append(read_progress(reported))
                continue
            # The bot is alive, even if its result cannot be checked while S3 is away.
            now = bot.silent_since = engine.clock()
            if lease is None or lease.job.lease is not lease:
                await keep_late_result(engine, reported, bot)
                reports.append(Report(reported.id, reported.state))
            elif reported.state == bots_pb2.COMPLETED:
                reports.append(report := await read_completion(reported, lease, engine.parts.storage, now))
                if report.outcome.code in RETRIED_CODES and report.outcome.result is not None:
                    await complete_live_log(engine, lease, report.outcome.result)
            else:
                reports.append(Report(reported.id, reported.state))
        return reports

    def _new_offer(self, session: bots_pb2.BotSession, bot: Bot) -> Offer | None:
        sent = session.worker.SerializeToString() if session.HasField("worker") else b""
        if sent in (b"", bot.offer.source):
            return None
        return read_offer(session.worker, self._engine.parts.config.vocabulary)

    def _end_poll(self, bot: Bot) -> None:
        """A newer call takes the place of one that is held open."""
        self._engine.wake_bot(bot.id)
        self._engine.polls.pop(bot.id, None)

    async def _hold(self, bot: Bot, call: Call) -> bool:
        """Waits for news. Returns whether this is still the bot's latest call."""
        loop, polls, timeout = asyncio.get_running_loop(), self._engine.polls, self._engine.parts.policy.bot_timeout
        seconds_left = call.seconds_left
        seconds = HELD_SHARE * (timeout if seconds_left is None else min(seconds_left, timeout))
        poll = polls[bot.id] = loop.create_future()
        timer = loop.call_later(min(seconds, HELD_SECONDS_MAX), self._engine.wake_bot, bot.id)
        try:
            await poll
            return polls.get(bot.id) is poll
        finally:
            timer.cancel()
            if polls.get(bot.id) is poll:
                del polls[bot.id]
                self._sessions.hang_up(bot)

    def _reply(self, bot: Bot, leases: Sequence[Lease], call: Call, now: float) -> bots_pb2.BotSession:
        reply = bots_pb2.BotSession(name=bot.session, bot_id=bot.id, status=bot.status)  # type: ignore[arg-type]
        set_time(reply.expire_time, now + self._engine.parts.policy.bot_timeout)
        if not bot.offer.holds_while_busy:
            # Another project's bot may send this reply back as its next update.
            reply.worker.ParseFromString(bot.offer.source)
            reply.version = bot.version
        new, room = [], NEW_LEASE_BYTES_MAX
        for lease in leases:
            if lease.state == LeaseState.PENDING:
                if room < 0:
                    continue
                new.append(lease)
            room -= add_lease(reply, lease, self._engine.parts.storage)
        # BuildGrid's bots learn each action's digest from here. Ours read the lease's requirements.
        if new and not bot.offer.holds_while_busy:
            call.set_trailers(
                ("executeoperationmetadata-bin", stage_metadata(re_pb.ExecutionStage.EXECUTING, one.job.payload.digest))
                for one in new[:TRAILERS_MAX]
            )
        return reply


def _status(session: bots_pb2.BotSession) -> BotStatus | None:
    if session.status and session.status not in _STATUSES:
        raise BadRequest(f"{session.status} is not a bot status")
    return _STATUSES.get(session.status)
