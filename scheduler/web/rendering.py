"""Renders the HTML templates, and defines the filters with which they format values."""

import asyncio
import re
import shlex
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import TypeVar
from urllib.parse import quote

import jinja2
from google.protobuf.message import Message
from markupsafe import Markup, escape

from ...common.text import clip, count, printable
from ...common.units import format_duration, format_hours, format_size
from ...protos import fleet_pb2, jobs_pb2
from ...storage.digests import Digest, digest_function

T = TypeVar("T")

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_SIZES = re.compile("memory|disk")
# All pages take turns on one thread, which leaves the default pool to storage however many are open.
_THREAD = ThreadPoolExecutor(1, "render")


def _finalize(value: object) -> object:
    """Escapes the control characters in every printed string, so that none can reverse the text beside it."""
    return printable(value) if type(value) is str else value


def _lines(text: str) -> Markup:
    """Escapes text for a <pre> element, keeping its line ends and tabs."""
    lines = text.replace("\r\n", "\n").split("\n")
    return escape("\n".join("\t".join(map(printable, line.split("\t"))) for line in lines))


def terminal_line(line: str) -> str:
    """Removes a line's colours, and keeps only its last state if it was overwritten."""
    return _TERMINAL_CODES.sub("", line).rstrip("\r").rpartition("\r")[2]


def _terminal(text: str) -> Markup:
    return _lines("\n".join(map(terminal_line, text.split("\n"))))


def _shell(words: Iterable[str]) -> str:
    """Joins words as `shlex.join` does, but writes a quote within quotes in the shorter way."""
    return " ".join("'" + word.replace("'", r"'\''") + "'" if "'" in word else shlex.quote(word) for word in words)


def _brief(seconds: float) -> str:
    """Formats a duration that is still growing. It leaves out fractions of a second, which would only flicker."""
    return format_duration(round(seconds)) if seconds >= 1 else "0s"


def _amount(value: float, key: str) -> str:
    return format_size(value) if _SIZES.search(key) else f"{value:,.3f}".rstrip("0").removesuffix(".")


def _is_quarantined(held: fleet_pb2.Bot | fleet_pb2.AttachedDevice) -> bool:
    """Says whether it has a quarantine or a fault of its own, whatever its state is."""
    return held.hold == fleet_pb2.QUARANTINED or bool(held.fault)


def _device_state(device: fleet_pb2.AttachedDevice) -> str:
    if device.last_seen_at:
        return "missing"
    return "quarantined" if _is_quarantined(device) else fleet_pb2.Availability.Name(device.state).lower()


def _enum_name(message: Message, field: str) -> str:
    enum = message.DESCRIPTOR.fields_by_name[field].enum_type
    assert enum
    return str(enum.values_by_number[getattr(message, field)].name.lower())


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.tests.update(quarantined=_is_quarantined)
_templates.filters.update(
    amount=_amount,
    build_route=lambda build_id: f"/builds/{quote(build_id, safe='')}",
    enum_name=_enum_name,
    file_digest=lambda file: str(
        Digest(file.digest.hash, file.digest.size_bytes, digest_function(file.digest_function))
    ),
    status=lambda message: _enum_name(message, "status"),
    availability=lambda state: fleet_pb2.Availability.Name(state).lower(),
    brief=_brief,
    clip=clip,
    counted=count,
    device_state=_device_state,
    duration=format_duration,
    hours=format_hours,
    iso=lambda at: datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds"),
    lines=_lines,
    number="{:,.0f}".format,
    reason=jobs_pb2.JobReason.Name,
    sentence=lambda text: text[:1].upper() + text[1:],
    shell=_shell,
    size=format_size,
    state=lambda state: jobs_pb2.JobState.Name(state).lower(),
    terminal=_terminal,
    utc=lambda at: datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
)


async def in_render_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_THREAD.submit(work))


async def render(template: str, **values: object) -> str:
    """Renders on another thread, so `values` must not change until this returns."""
    return await in_render_thread(lambda: _templates.get_template(template).render(values, now=time.time()))
