"""Parses what users type into the filter forms, and turns it into requests for the services."""

import shlex
from datetime import UTC
from typing import TypeVar

from ....common.errors import BadRequest
from ....common.moments import parse_moment
from ....common.text import clip
from ....protos import jobs_pb2
from ....protos import remote_execution_pb2 as re_pb
from ..request_context import RequestContext, whole_number

T = TypeVar("T")

NEEDS_CHARS_MAX = 8192
JOB_STATES = {name.lower(): state for name, state in jobs_pb2.JobState.items() if state}
# Maps each query parameter, which is named as the flag of `job list` is, to its field in `JobFilter`.
_JOB_FIELDS = {
    "name": "names",
    "user": "users",
    "account": "accounts",
    "group": "groups",
    "tag": "tags",
    "pool": "pools",
    "reservation": "reservations",
    "bot": "bots",
    "instance": "instance_names",
}


def choose(choices: dict[str, T], name: str, what: str) -> T:
    if name.lower() not in choices:
        raise BadRequest(f"'{clip(name)}' is not {what}: choose from {', '.join(choices)}")
    return choices[name.lower()]


def parse_needs(text: str) -> re_pb.Platform:
    """Parses needs such as `os=linux xcode=>=15.2 "cpu-model=Apple M2"`. Words are split and quoted as in a shell."""
    if len(text) > NEEDS_CHARS_MAX:
        raise BadRequest(f"the needs are over {NEEDS_CHARS_MAX:,} characters")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadRequest(f"cannot split '{clip(text)}' into needs: {str(error).lower()}") from None
    platform = re_pb.Platform()
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise BadRequest(f"'{clip(word)}' is not a need: write KEY=VALUE, such as os=linux or id={clip(word)}")
        if key.endswith(("<", ">", "!")):
            meant = f"{key[:-1]}={key[-1]}{'' if key[-1] == '!' else '='}{value}"
            raise BadRequest(f"'{clip(word)}' is not a need: the sign belongs to the value, as in {clip(meant)}")
        platform.properties.add(name=key, value=value)
    return platform


def timestamp(text: str) -> float:
    return parse_moment(text.strip(), zone=UTC).timestamp() if text.strip() else 0.0


def spellings(values: list[str]) -> list[str]:
    """Spaces around a value were most likely pasted with it, but a link may give a name that really has them."""
    return list(dict.fromkeys([*values, *map(str.strip, values)]))


def job_filter(context: RequestContext) -> jobs_pb2.JobFilter:
    ids = " ".join(context.queries("id")).replace(",", " ").split()
    chosen = jobs_pb2.JobFilter(
        ids=[whole_number(word.removeprefix("#"), "a job id") for word in ids],
        states=[choose(JOB_STATES, name, "a job's state") for name in context.queries("state")],
        since=timestamp(context.query("since")),
        until=timestamp(context.query("until")),
    )
    for name, field in _JOB_FIELDS.items():
        values = [value for value in context.queries(name) if value.strip()]
        # A job has to have all of the tags, but only one of any other field's values.
        getattr(chosen, field).extend(map(str.strip, values) if name == "tag" else spellings(values))
    return chosen
