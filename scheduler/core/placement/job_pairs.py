"""Two jobs that run back to back on the same bot and devices, as the two sides of a benchmark do."""

from ....common.needs.clauses import first_unmet
from ..matching.refusals import bot_refusal, class_refusal, room_refusal
from ..model import Availability, BotStatus, Demand, Lease


def can_follow(demand: Demand, first: Lease) -> bool:
    """Whether the second job can have what the first has just released.

    A pair is one piece of work, so a drain or a new reservation lets it finish. A quarantine or a changed bot does not.
    """
    bot, needs = first.bot, demand.needs
    holds = [bot.holds.bot, *map(bot.holds.devices.get, first.devices.values())]
    devices = [bot.offer.devices.get(first.devices.get(label, "")) for label, _ in needs.devices]
    return (
        bool(bot.session)
        and bot.status == BotStatus.OK
        and not any(hold and hold.kind == Availability.QUARANTINED for hold in holds)
        and not class_refusal(demand, bot.bot_class, bot.offer.host)
        and not (bot_refusal(demand, bot) or room_refusal(demand, bot))
        and all(
            device and not device.fault and not first_unmet(clauses, device.properties)
            for device, (_, clauses) in zip(devices, needs.devices, strict=True)
        )
    )
