"""Plays one replica's part in the election. It follows the leader, takes over when it can, and leads until deposed."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from ...common.errors import Exhausted, SetupError, Unavailable
from ..database.connections import Database
from ..database.journal import Deposed
from ..database.postgres import Postgres
from ..engine import Resources
from ..transport.addresses import Address, parse_listen
from ..transport.grpcio_server import GrpcioTransport
from ..transport.interface import Tuning
from ..transport.routes import routes_of
from .election import Election, ElectionState, ReplicaContact, own_host
from .gateway import Gateway, LocalTarget, Target
from .leadership import SERVICES, Leadership, open_leadership
from .migration import MIGRATING
from .peers import PEER_HEADER_BYTES_MAX, Peer, new_credentials, peer_guard

log = logging.getLogger(__name__)

LEASE_SECONDS = 4.0
RENEW_EVERY_SECONDS = 0.5
LOOK_EVERY_SECONDS = 0.25
# Part of restoring a queue keeps the event loop too busy to renew.
RESTORE_SECONDS_PER_JOB = 100e-6
# How long callers are held: through a takeover, and through a database's restart.
TAKEOVER_PATIENCE_SECONDS = 15.0
OUTAGE_PATIENCE_SECONDS = 5.0
# Longer than a dead scheduler keeps its leadership, so that a takeover fails no health check.
UNREACHED_SECONDS_MAX = LEASE_SECONDS + 2
# A leader that can renew its lease, but for this long cannot commit, makes way for another replica.
UNCOMMITTED_SECONDS_MAX = 5.0


class Replica:
    def __init__(self, resources: Resources, database: Postgres, election: Election) -> None:
        self._resources, self._database, self._election = resources, database, election
        self._local: LocalTarget | None = None
        self._peer: Peer | None = None
        self._followed = 0
        self._unreached_since: float | None = None
        self._trouble = ""
        self._trusted_until = 0.0
        self._failing_since: float | None = None
        self._stands_aside_until = 0.0  # It is 0 unless this replica's last turn as the leader failed.
        self.has_looked = asyncio.Event()
        self.services: dict[str, Any] = {
            kind.DESCRIPTOR.name: Gateway(kind.DESCRIPTOR, self._target, self._patience) for kind in SERVICES
        }
        self.task: asyncio.Future[Any] = asyncio.create_task(self._run())

    def trouble(self) -> str:
        return self._trouble

    def local_target(self) -> Target:
        if self._local is None:
            raise Unavailable(self._trouble or "no replica is scheduling just now: try again")
        return self._local

    def _target(self) -> Target:
        if self._peer and self._trouble and not self._peer.is_connected():
            raise Unavailable(self._trouble)
        return self._peer or self.local_target()

    def _patience(self) -> float:
        return 0 if self.task.done() else OUTAGE_PATIENCE_SECONDS if self._trouble else TAKEOVER_PATIENCE_SECONDS

    def _set_trouble(self, trouble: str) -> None:
        if bool(trouble) != bool(self._trouble):
            log.warning("%s", trouble or "this replica can serve again")
        self._trouble = trouble

    async def _run(self) -> None:
        try:
            while True:
                try:
                    await self._step(await self._election.look())
                except Deposed:
                    log.warning("another replica has taken over")
                except (Unavailable, Exhausted) as error:
                    self._set_trouble(str(error))
                self.has_looked.set()
                await asyncio.sleep(LOOK_EVERY_SECONDS)
        finally:
            self.has_looked.set()
            await self._follow(None)

    async def _step(self, state: ElectionState) -> None:
        if state.holder.address == MIGRATING:
            raise Unavailable("a migration to this database is unfinished: run `matchyard migrate` to its end")
        if not state.is_free:
            if state.fence != self._followed:
                self._check_blobs(state.holder)
                await self._follow(state)
                log.info("forwarding to the replica at %s", state.holder.address)
            self._stands_aside_until = 0.0
            self._set_trouble(self._link_trouble(state.holder))
            return
        if not self._stands_aside_until:
            self._set_trouble("")
        elif time.monotonic() < self._stands_aside_until:
            return
        seconds = LEASE_SECONDS + RESTORE_SECONDS_PER_JOB * await self._election.count_unfinished_jobs()
        self._trusted_until = time.monotonic() + seconds
        if await self._election.claim(state, seconds):
            await self._follow(None)
            self._followed = state.fence + 1
            await self._lead(state.fence + 1, seconds)

    def _link_trouble(self, holder: ReplicaContact) -> str:
        if self._peer is None or self._peer.is_connected():
            self._unreached_since = None
            return ""
        self._unreached_since = self._unreached_since or time.monotonic()
        if time.monotonic() - self._unreached_since < UNREACHED_SECONDS_MAX:
            return ""
        return (
            f"the replica that schedules cannot be reached at {holder.address}: "
            "check its --peer-listen and --advertise, and any firewall between the two"
        )

    def _check_blobs(self, holder: ReplicaContact) -> None:
        """Replicas have to share their blobs, or an upload to one is missing at the other. Only a newcomer gives up."""
        if holder.blobs != (own := self._election.contact.blobs):
            fault = (
                f"the server that schedules on this database keeps its blobs in {holder.blobs}, and this one in {own}: "
                "give every replica the same --blobs s3://…"
            )
            if not self._followed:
                raise SetupError(fault)
            log.error("%s", fault)

    async def _follow(self, state: ElectionState | None) -> None:
        old, self._peer = self._peer, Peer(state.holder) if state else None
        self._followed, self._unreached_since = state.fence if state else self._followed, None
        if old:
            await old.close()

    async def _lead(self, fence: int, seconds: float) -> None:
        database = self._database.another(fence)
        try:
            async with contextlib.AsyncExitStack() as stack:
                keeping = asyncio.create_task(self._keep_leadership(fence, seconds))
                try:
                    leadership = await stack.enter_async_context(open_leadership(self._resources, database))
                finally:
                    keeping.cancel()
                leadership.engine.trust_until(self._trusted_until)
                self._stands_aside_until, self._failing_since = 0.0, None
                self._local = LocalTarget(leadership)
                self.has_looked.set()
                log.info("this replica now schedules")
                while await self._renew(fence, leadership):
                    if (await asyncio.wait([leadership.task], timeout=RENEW_EVERY_SECONDS))[0]:
                        leadership.task.result()
                leadership.engine.depose()
                raise Deposed
        except Unavailable as error:
            if not isinstance(error, Deposed):
                self._set_trouble(str(error))
                self._stands_aside_until = time.monotonic() + LEASE_SECONDS
            raise
        finally:
            self._local = None
            with contextlib.suppress(Unavailable, Exhausted, TimeoutError):
                await asyncio.wait_for(self._election.resign(fence), 1)
            await database.close()

    async def _keep_leadership(self, fence: int, seconds: float) -> None:
        """Renews while the engine restores. If a restore outlasted the lease, replicas would depose each other."""
        while True:
            await asyncio.sleep(RENEW_EVERY_SECONDS)
            with contextlib.suppress(Unavailable, Exhausted):
                asked_at = time.monotonic()
                if await self._election.renew(fence, seconds):
                    self._trusted_until = asked_at + seconds

    async def _renew(self, fence: int, leadership: Leadership) -> bool:
        """Returns false once deposed. While the database is away, this replica leads on but can promise nothing."""
        asked_at = time.monotonic()
        try:
            if not await self._election.renew(fence, LEASE_SECONDS):
                return False
        except (Unavailable, Exhausted) as error:
            self._set_trouble(str(error))
            self._failing_since = None
        else:
            leadership.engine.trust_until(asked_at + LEASE_SECONDS)
            self._set_trouble(leadership.trouble())
            self._make_way_if_failing(leadership)
        return True

    def _make_way_if_failing(self, leadership: Leadership) -> None:
        if not leadership.engine.is_cut_off():
            self._failing_since = None
            return
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since > UNCOMMITTED_SECONDS_MAX:
            log.warning("this replica cannot commit, so it stops scheduling")
            trouble = leadership.trouble()
            leadership.engine.depose()
            raise Unavailable(trouble)


async def _advertised(given: str, bound: Address, database: Postgres) -> Address:
    if not given:
        return bound._replace(host=await own_host(database)) if bound.is_wildcard else bound
    has_port = ":" in given.rpartition("]")[2]
    return parse_listen(given if has_port else f"{given}:{bound.port}", "--advertise")


@contextlib.asynccontextmanager
async def open_replica(
    resources: Resources, database: Database, address: Address, *, peer_listen: str, advertise: str, blobs: str
) -> AsyncIterator[Replica]:
    """`blobs` says where this replica keeps its blobs. All replicas have to say the same."""
    assert isinstance(database, Postgres)
    default = Address("127.0.0.1" if address.port is None else address.host, 0, "--peer-listen")
    credentials = new_credentials()
    wanted = parse_listen(peer_listen, "--peer-listen") if peer_listen else default
    wanted.check_allows_tls()
    server = GrpcioTransport(Tuning(), PEER_HEADER_BYTES_MAX)
    bound = server.listen(wanted, credentials)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(server.stop)
        advertised = await _advertised(advertise, bound, database)
        contact = ReplicaContact(str(advertised), credentials.chain, secrets.token_hex(32), blobs)
        # Its own connection, so that no query can make a renewal late.
        own = database.another(readers=1)
        stack.push_async_callback(own.close)
        replica = Replica(resources, database, Election(own, contact))
        try:
            gateways = [Gateway(kind.DESCRIPTOR, replica.local_target, lambda: 0) for kind in SERVICES]
            await server.start(routes_of(gateways, guard=peer_guard(contact.secret), budget=resources.budget))
            await replica.has_looked.wait()
            if replica.task.done():
                replica.task.result()
            yield replica
        finally:
            replica.task.cancel()
            await asyncio.wait([replica.task])
