"""Bots' sessions, and the long poll that carries results to the server and leases to the bot."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ....common.errors import BadRequest, Code, Denied, NotFound, Unavailable, error_for
from ....common.limits import MIB, NAME_CHARS_MAX
from ....common.text import clip
from ....common.timers import Timers
from ....protos import bots_pb2, dialect, reports_pb2
from ....protos import remote_execution_pb2 as re_pb
from ...core.duplicate_bot_ids import Claim
from ...core.model import Bot, BotStatus, Lease, LeaseState
from ...core.offers import Offer
from ...identity import Requester
from ..jobs.operations import stage_metadata
from ..state.encoding import read_offer
from ..state.state import EngineState
from .leases import add_lease, set_time
from .result_checks import Checked, ResultChecks

# New leases past this wait for the next update, so that a reply fits a default client's 4 MiB.
NEW_LEASE_BYTES_MAX = 2 * MIB
REPEATED_RESULT_BYTES_MAX = MIB
CLAIM_CHECKED_EVERY_SECONDS = 0.1
_STATUSES = {int(status): status for status in BotStatus}


class BotReply(NamedTuple):
    session: bots_pb2.BotSession
    # An ExecuteOperationMetadata for each new lease. BuildGrid's bots learn an action's digest from it. Ours do not.
    operation_metadata: list[bytes]


class BotSessions:
    def __init__(self, state: EngineState) -> None:
        self._state = state
        self._sessions = state.core.sessions
        self._checks = ResultChecks(state)
        self._timers = Timers()
        state.resources.result_writers.sessions = self._sessions

    async def create(self, instance: str, session: bots_pb2.BotSession, requester: Requester) -> BotReply:
        """Waits while it is undecided whether another bot with this id still answers."""
        state = self._state
        offer = read_offer(session.worker, state.resources.vocabulary)
        new = Bot(
            session.bot_id,
            instance,
            offer,
            session=f"{instance}{'/' if instance else ''}botSessions/{state.new_id()}",
            status=_status(session) or BotStatus.OK,
            version=offer.configs.get(dialect.VERSION, session.version)[:NAME_CHARS_MAX],
            owner=requester.identity.name if requester.identity else "",
        )
        claim, asked_at = state.apply(partial(self._register, new, requester, None))
        while claim == Claim.UNDECIDED:
            await asyncio.sleep(CLAIM_CHECKED_EVERY_SECONDS)
            claim, _ = state.apply(partial(self._register, new, requester, asked_at))
        if claim == Claim.REFUSED:
            cause = f"another bot has the id '{clip(new.id)}', and it still answers"
            raise error_for(Code.ALREADY_EXISTS, f"{cause}: give each its own --id")
        if claim == Claim.POSTPONED:
            raise Unavailable(f"the bot that has the id '{clip(new.id)}' is finishing its jobs before it stops")
        bot = self._sessions.find(new.session)
        state.resources.result_writers.note_update(bot, requester)
        return await state.confirmed(self._reply(bot, state.touch(self._sessions.answer, bot)))

    def _register(self, new: Bot, requester: Requester, asked_at: float | None, now: float) -> tuple[Claim, float]:
        """Registers the bot if it may have its id. Returns the verdict, and when the bot first asked."""
        self._state.suspects.check_bot(new.id)
        holder, asked_at = self._state.core.fleet.bots.get(new.id), asked_at or now
        if holder and holder.session and not _may_speak_for(holder, requester):
            raise Denied(f"the bot id '{clip(new.id)}' is in use by another identity: give each bot its own id")
        claim = self._sessions.claim(new, asked_at, now)
        if claim == Claim.GRANTED:
            bot = self._sessions.register(new, now)
            self._state.polls.supersede(bot.id)
            self._sessions.update(bot, None, None, (), now)
        return claim, asked_at

    async def update(
        self, name: str, session: bots_pb2.BotSession, requester: Requester, deadline_seconds: float | None = None
    ) -> BotReply:
        """Takes in what the bot reports, and answers when the core says so."""
        state, sessions = self._state, self._sessions
        started = time.monotonic()
        bot = self._find(name, requester)
        state.resources.result_writers.note_update(bot, requester)
        if session.bot_id not in ("", bot.id):
            raise BadRequest(f"the session '{clip(name)}' is not that of the bot '{clip(session.bot_id)}'")
        status, checked = _status(session), await self._checks.read(session.leases, bot, deadline_seconds)
        sessions.find(name)  # It may have been closed while the results were checked.
        offer, reports = self._new_offer(session, bot), checked.reports
        if checked.put_off:
            return await self._put_off(bot, status, offer, checked)
        poll, has_changed = state.apply(
            lambda now: (state.polls.open(bot.id), sessions.update(bot, status, offer, reports, now))
        )
        if poll.done():
            state.polls.close(bot.id, poll)
        else:
            if deadline_seconds is not None:
                deadline_seconds -= time.monotonic() - started
            is_latest = await self._hold(bot, poll, sessions.hold_seconds(deadline_seconds, has_changed=has_changed))
            self._find(name, requester)
            if not is_latest:
                # Nobody may be waiting for this reply, so it must not count as telling the bot anything new.
                return await state.confirmed(self._reply(bot, [lease for lease in bot.leases.values() if lease.told]))
        leases = state.touch(sessions.answer, bot)
        reply = self._reply(bot, leases)
        if has_changed or len(leases) != len(reports) or any(lease.state != LeaseState.ACTIVE for lease in leases):
            return await state.confirmed(reply)
        return reply  # It only repeats what the bot has said, so there is no commit to wait for.

    async def append_log(
        self, request: reports_pb2.AppendLogRequest, requester: Requester
    ) -> reports_pb2.AppendLogResponse:
        live_logs = self._state.resources.live_logs
        lease = self._find(request.session_name, requester).leases.get(request.lease_id)
        if lease is None:
            raise NotFound("the lease has ended")
        has_room = await live_logs.append(lease.id, request.stream, request.offset, request.data)
        self._state.signals.notify(("log", lease.job.id), lease.job)
        return reports_pb2.AppendLogResponse(size=live_logs.size(lease.id, request.stream), full=not has_room)

    def _find(self, name: str, requester: Requester) -> Bot:
        self._state.check()  # A replica that no longer schedules must not say that a session is unknown.
        bot = self._sessions.find(name)
        if not _may_speak_for(bot, requester):
            raise Denied(f"the session '{clip(name)}' belongs to another identity")
        return bot

    async def _put_off(self, bot: Bot, status: BotStatus | None, offer: Offer | None, checked: Checked) -> BotReply:
        """Takes in the rest of an update whose results have to wait. The bot gets no new work meanwhile."""
        state, sessions = self._state, self._sessions

        def take_in(now: float) -> None:
            state.polls.supersede(bot.id)
            sessions.update(bot, status, offer, checked.reports, now)
            sessions.hang_up(bot, now)

        state.apply(take_in)
        if bot.offer.holds_while_busy:
            # Our bots forget a result once its update is answered, and repeat a refused update for as long as it takes.
            raise Unavailable(f"a result has to wait: {checked.cause}")
        # Other projects' bots exit after a few refusals. They take a reply as their state, and so report again.
        waiting, room = {lease.id for lease in checked.put_off}, REPEATED_RESULT_BYTES_MAX
        reply = self._reply(bot, [lease for lease in state.touch(sessions.answer, bot) if lease.id not in waiting])
        for reported in checked.put_off:
            if (room := room - reported.ByteSize()) >= 0:
                reply.session.leases.append(reported)
        return await state.confirmed(reply)

    def _new_offer(self, session: bots_pb2.BotSession, bot: Bot) -> Offer | None:
        sent = session.worker.SerializeToString() if session.HasField("worker") else b""
        return None if sent in (b"", bot.offer.source) else read_offer(session.worker, self._state.resources.vocabulary)

    async def _hold(self, bot: Bot, poll: "asyncio.Future[None]", seconds: float) -> bool:
        """Waits for news. Returns whether this is still the bot's latest update."""
        polls = self._state.polls
        timer = self._timers.call_later(seconds, partial(polls.answer, bot.id))
        try:
            await poll
        finally:
            timer.cancel()
            if is_latest := polls.close(bot.id, poll):
                self._state.touch(self._sessions.hang_up, bot)
        return is_latest

    def _reply(self, bot: Bot, leases: Sequence[Lease]) -> BotReply:
        state, is_ours = self._state, bot.offer.holds_while_busy
        session = bots_pb2.BotSession(name=bot.session, bot_id=bot.id, status=bot.status)  # type: ignore[arg-type]
        set_time(session.expire_time, state.clock() + state.resources.policy.bot_timeout)
        if not is_ours:
            # Another project's bot may send this reply back as its next update.
            session.worker.ParseFromString(bot.offer.source)
            session.version = bot.version
        metadata, room = [], NEW_LEASE_BYTES_MAX
        for lease in leases:
            if lease.state == LeaseState.PENDING:
                if room < 0:
                    continue
                if not is_ours:
                    metadata.append(stage_metadata(re_pb.ExecutionStage.EXECUTING, lease.job.request.action))
            room -= add_lease(session, lease, state.storage)
        return BotReply(session, metadata)


def _may_speak_for(bot: Bot, requester: Requester) -> bool:
    is_in_reach = requester.sees(bot.instance) if bot.instance else requester.instances is None
    return is_in_reach and (not bot.owner or requester.may_act_for(bot.owner))


def _status(session: bots_pb2.BotSession) -> BotStatus | None:
    if session.status and session.status not in _STATUSES:
        raise BadRequest(f"{session.status} is not a bot status")
    return _STATUSES.get(session.status)
