"""Lets any part of the server fail the health check, in gRPC's health service and at /healthz.

The faults belong to the process, as its log does. Anyone may read /healthz, so a fault names no job, bot or secret.
"""

import logging

log = logging.getLogger(__name__)

_faults: dict["Fault", str] = {}


class Fault:
    """One thing that can go wrong. Its owner clears it when it is mended, and on closing. Any thread may use it."""

    def set(self, cause: str, cure: str) -> str:
        """Fails the health check, and logs that once. Returns the message, for the error that refuses a caller."""
        was_set, _faults[self] = self in _faults, (message := f"{cause}: {cure}")
        if not was_set:
            log.error("%s", message)
        return message

    def clear(self) -> None:
        if message := _faults.pop(self, ""):
            log.warning("no longer so: %s", message)

    @property
    def message(self) -> str:
        """The cause and the cure, or nothing while all is well."""
        return _faults.get(self, "")


def trouble(*others: str) -> str:
    """Joins the messages of all faults with `others`. It is empty if all is well."""
    return "; ".join(dict.fromkeys(filter(None, [*_faults.copy().values(), *others])))
