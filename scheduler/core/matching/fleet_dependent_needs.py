"""The part of reading a platform that depends on the fleet: routing keys, oversized estimates and units."""

from collections.abc import Callable
from functools import partial

from ....common.errors import BadRequest
from ....common.needs.language import Foreign, Needs, Route
from ....common.needs.run_settings import with_likely_unit
from ....common.needs.vocabulary import MEMORY
from ..model import Demand, Shape
from .fleet import Fleet
from .refusals import is_available


def _routes(fleet: Fleet, foreign: Foreign) -> frozenset[Route]:
    """A job keeps the routes that it has had. It must not stray to another bot because its own are away for long."""
    return foreign.routed.union(
        (key, value)
        for key, value in foreign.routes
        if (key in fleet.bots_by_key if value is None else (key, value) in fleet.trait_counts)
    )


def routed(fleet: Fleet, needs: Needs) -> Needs:
    """Another server's key is matched as it stands, on all bots, if any known or on-demand bot reports it."""
    if not needs.foreign:
        return needs
    routes = _routes(fleet, needs.foreign)
    return needs.routed_by(routes) if routes != needs.foreign.routed or needs.is_oversized else needs


def may_be_stale(fleet: Fleet, shape: Shape) -> bool:
    """A quick test of whether a change in the fleet calls for interpreting the shape's demand again."""
    needs = shape.demand.needs
    if needs.is_oversized or (needs.estimated and not shape.witness):
        return True
    return needs.foreign is not None and _routes(fleet, needs.foreign) != needs.foreign.routed


def check_new(fleet: Fleet, needs: Needs) -> Needs:
    """The needs of a job that is about to be accepted, or BadRequest."""
    needs = routed(fleet, needs)
    if needs.foreign and needs.foreign.fault:
        raise BadRequest(needs.foreign.fault)
    # With no bot to go by, the job is let in. It then fits only bots that count as it does.
    if needs.bare_memory and _counts_memory_only_in_bytes(fleet):
        raise BadRequest(
            f"{MEMORY}={needs.bare_memory} means {needs.bare_memory} bytes, so the command would be killed at once: "
            f"did you mean {MEMORY}={with_likely_unit(needs.bare_memory)}?"
        )
    return needs


def _counts_memory_only_in_bytes(fleet: Fleet) -> bool:
    in_bytes = sum(len(kind.bots) for kind in fleet.classes.values() if kind.runtime.counts_memory_in_bytes)
    return 0 < in_bytes == fleet.trait_counts[MEMORY, ""]


def interpret(fleet: Fleet, demand: Demand, now: float) -> Demand:
    """What a job's demand means in today's fleet. It may be one that was interpreted before."""
    return _interpret(fleet, demand, partial(fleet.shape, now=now)) if demand.needs.foreign else demand


def preview(fleet: Fleet, demand: Demand) -> Shape:
    """The shape that a new job with this demand would get. This changes nothing."""
    return fleet.preview(_interpret(fleet, demand, fleet.preview) if demand.needs.foreign else demand)


def _interpret(fleet: Fleet, demand: Demand, shape_of: Callable[[Demand], Shape]) -> Demand:
    try:
        needs = routed(fleet, demand.needs)
    except BadRequest:
        return demand  # A new bot reports a key whose value here is malformed as a need.
    demand = demand._replace(needs=needs, exclusive=demand.exclusive and not demand.needs.is_oversized)
    if not needs.estimated or _has_available_bot(fleet, estimated := shape_of(demand)):
        return demand
    whole = demand._replace(needs=needs.without_estimates()._replace(is_oversized=not demand.exclusive), exclusive=True)
    shape = shape_of(whole)
    # If no bot is available either way, the job waits for a large enough one, as long as there is one.
    return whole if _has_available_bot(fleet, shape) or (shape.witness and not estimated.witness) else demand


def _has_available_bot(fleet: Fleet, shape: Shape) -> bool:
    bots = fleet.bots_for(shape) if shape.witness else ()
    return any(bot.on_demand or is_available(shape.demand, bot) for bot in bots)
