"""The Bots API, through which bots register, report and collect their leases."""

from ....common.errors import BadRequest, Denied, Unimplemented
from ....common.limits import NAME_CHARS_MAX, SLOTS_MAX
from ....common.text import clip
from ....protos import bots_pb2
from ....storage.resource_names import check_instance_name
from ...engine import BotReply, Engine
from ...transport.call import Call

LEASES_PER_UPDATE_MAX = 4 * SLOTS_MAX
# Clients cap trailers at 8 KiB.
TRAILERS_MAX = 36


class BotsService:
    DESCRIPTOR = bots_pb2.DESCRIPTOR.services_by_name["Bots"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def CreateBotSession(self, request: bots_pb2.CreateBotSessionRequest, call: Call) -> bots_pb2.BotSession:
        session, instance = request.bot_session, request.parent
        if not 0 < len(session.bot_id) <= NAME_CHARS_MAX:
            raise BadRequest(f"a bot id has 1 to {NAME_CHARS_MAX} characters, unlike '{clip(session.bot_id)}'")
        check_instance_name(instance)
        if call.instances is not None and not instance:
            raise Denied(f"{clip(call.user)} is limited to some instances: name the one to serve with --parent")
        call.check_instance(instance)
        return _send(await self._engine.bots.create(instance, session, call), call)

    async def UpdateBotSession(self, request: bots_pb2.UpdateBotSessionRequest, call: Call) -> bots_pb2.BotSession:
        session = request.bot_session
        if len(session.leases) > LEASES_PER_UPDATE_MAX:
            raise BadRequest(f"the update lists {len(session.leases):,} leases; the limit is {LEASES_PER_UPDATE_MAX:,}")
        return _send(
            await self._engine.bots.update(request.name or session.name, session, call, call.seconds_left), call
        )

    async def PostBotEventTemp(self, request: bots_pb2.PostBotEventTempRequest, call: Call) -> None:
        raise Unimplemented("PostBotEventTemp is not supported")


def _send(reply: BotReply, call: Call) -> bots_pb2.BotSession:
    if reply.operation_metadata:
        call.set_trailers(("executeoperationmetadata-bin", one) for one in reply.operation_metadata[:TRAILERS_MAX])
    return reply.session
