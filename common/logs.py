"""Sets up logging, as text or as JSON. Callers pass ids as `extra={"job": …, "bot": …, "lease": …}`."""

import json
import logging
from datetime import UTC, datetime

from .text import printable

_FIELDS = ("job", "bot", "lease")


def _ids(record: logging.LogRecord) -> dict[str, object]:
    return {field: getattr(record, field) for field in _FIELDS if hasattr(record, field)}


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {field}={value}" for field, value in _ids(record).items())
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return printable(f"{when} {record.levelname.lower():7} {record.message}{ids}")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_ids(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(verbosity: int, *, as_json: bool = False) -> None:
    """Sends the log to stderr. Verbosity 0 shows warnings, 1 adds events, and 2 adds details."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("matchyard").setLevel(max(logging.DEBUG, logging.WARNING - 10 * verbosity))
