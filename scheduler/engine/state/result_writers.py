"""Tells the uploads that bring a finished command's result from those of ordinary clients."""

from ....common.errors import MatchyardError
from ....common.lru import LruCache
from ....storage.server import Purpose
from ...core.model import Bot
from ...core.sessions import BOTS_MAX, Sessions
from ...identity import Requester, Role


class ResultWriters:
    """It outlasts the engines. Only the replica that schedules knows any leases, but no other one evicts."""

    def __init__(self) -> None:
        self.sessions: Sessions | None = None
        self._sessions_by_connection: LruCache[str, str] = LruCache(BOTS_MAX)

    def note_update(self, bot: Bot, requester: Requester) -> None:
        """A bot that does not name its lease when it uploads is known by the connection of its updates."""
        if not bot.offer.keeps_results and (connection := requester.connection):
            self._sessions_by_connection.put(connection, bot.session, 1)

    def purpose(self, requester: Requester, named: str) -> Purpose:
        """`named` is a session and a lease, if the upload names them. Only its bot knows a session's name."""
        role = requester.identity.role if requester.identity else None
        if role not in (None, Role.BOT, Role.OPERATOR):
            return Purpose.ORDINARY
        session, _, lease_id = named.rpartition(" ")
        bot = self._find(session or self._sessions_by_connection.get(requester.connection) or "")
        if bot and (lease := bot.leases.get(lease_id)):
            return Purpose.RESENT_RESULT if lease.resends else Purpose.RESULT
        return Purpose.RESULT if role == Role.BOT or (bot and bot.leases and not named) else Purpose.ORDINARY

    def _find(self, session: str) -> Bot | None:
        try:
            return self.sessions.find(session) if self.sessions else None
        except MatchyardError:
            return None
