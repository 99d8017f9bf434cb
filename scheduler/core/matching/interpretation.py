"""The part of reading a platform that depends on the fleet: routing keys, oversized estimates and units."""

from collections.abc import Callable
from functools import partial

from ....common.errors import BadRequest
from ....common.needs.language import Needs
from ....common.needs.run_settings import with_likely_unit
from ....common.needs.vocabulary import MEMORY
from ..model import Demand, Shape
from .fleet import Fleet


def routed(fleet: Fleet, needs: Needs) -> Needs:
    """Another server's key is matched as it stands, on all bots, if any known or on-demand bot reports it."""
    if not needs.foreign:
        return needs
    return needs.routed_by(
        frozenset(
            (key, value)
            for key, value in needs.foreign.routes
            if (key in fleet.bots_by_key if value is None else (key, value) in fleet.trait_counts)
        )
    )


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
    if not needs.estimated or shape_of(demand).witness:
        return demand
    whole = demand._replace(needs=needs.without_estimates()._replace(is_oversized=not demand.exclusive), exclusive=True)
    return whole if shape_of(whole).witness else demand
