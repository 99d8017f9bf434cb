"""Defines `client.fleet`, which lists and manages bots and their devices, and runs a command on each bot."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from datetime import datetime, timedelta
from typing import Any, Unpack

from google.protobuf import empty_pb2

from ..common.errors import BadRequest, NotFound, NotReady
from ..common.needs.masking import MASK, is_sensitive
from ..common.text import checked_text, clip, natural_key
from ..protos import fleet_pb2, jobs_pb2
from . import decode
from .command import Command, check_seconds
from .connection import Connection
from .draining import wait_drained
from .durations import Duration, to_timestamp
from .features import require
from .needs import Needs, Pairs, exactly, offered, pairs, platform, several, without
from .skipped_values import lends_device, obstacles
from .submission import COUNT_MAX, JobOptions, Submission, check_job_count, check_range, job_ids, job_spec
from .values import Bot, Device, Explanation, History, OnDemandEntry, Properties, Rollout

PAGE_SIZE = 500

_FLEET = fleet_pb2.DESCRIPTOR.services_by_name["Fleet"]
_Hold = fleet_pb2.SetHoldRequest.Hold


class Fleet:
    """This is the type of `client.fleet`."""

    def __init__(self, connection: Connection, *, all_instances: bool) -> None:
        self._connection, self._all_instances = connection, all_instances

    def presets(self) -> dict[str, Properties]:
        """Returns the named sets of needs in the server's configuration."""
        presets = self._call("GetPresets", empty_pb2.Empty()).presets
        return {name: decode.needs(presets[name]) for name in sorted(presets, key=natural_key)}

    def expand(self, presets: str | Iterable[str], needs: Needs = ()) -> Pairs:
        """Returns the presets' needs merged with `needs`. Where two of them name the same key, the later one wins."""
        names = several(presets)
        known = self.presets() if names else {}
        if unknown := [name for name in names if name not in known]:
            listed = (
                f"the presets are {clip(', '.join(known), 1000)}" if known else "the server's configuration has none"
            )
            raise NotFound(f"there is no preset '{clip(unknown[0])}': {listed}")
        merged: Pairs = []
        for layer in [*(pairs(known[name]) for name in names), pairs(needs)]:
            merged = without(merged, [key for key, _ in layer]) + layer
        return merged

    def explain(self, needs: Needs = (), *, reservation: str = "", exclusive: bool = False) -> Explanation:
        """Says which bots could start such a job now, and why the others could not. Nothing is run."""
        request = fleet_pb2.ExplainRequest(
            instance_name=self._connection.instance_name,
            needs=platform(needs),
            reservation=checked_text(reservation),
            exclusive=exclusive,
        )
        return decode.explanation(self._call("Explain", request))

    def on_demand(self) -> list[OnDemandEntry]:
        """Returns the entries that serve the client's instance, in the order of the configuration."""
        entries = self._call("GetOverview", fleet_pb2.GetOverviewRequest(without_explanations=True)).on_demand
        return [
            OnDemandEntry(**{field.name: getattr(entry, field.name) for field in fields(OnDemandEntry)})
            for entry in entries
            if self._all_instances or entry.instance_name in ("", self._connection.instance_name)
        ]

    def get(self, bot_id: str) -> Bot:
        return self.get_many([bot_id])[0]

    def get_many(self, bot_ids: Iterable[str]) -> list[Bot]:
        """Returns the bots in natural order. Raises `NotFound` if any is unknown."""
        ids = several(bot_ids)
        return self._bots(fleet_pb2.ListBotsRequest(all_instances=True, ids=ids)) if ids else []

    def devices(self, needs: Needs = (), *, missing: bool = False) -> list[Device]:
        """Returns the attached devices of the bots that fit `needs`. `missing` adds those that they have lost."""
        return [
            device
            for bot in self.list(needs)
            for device in sorted(
                bot.devices + (bot.missing_devices if missing else ()), key=lambda device: natural_key(device.handle)
            )
        ]

    def values_of(
        self,
        key: str,
        needs: Needs = (),
        *,
        bots: Iterable[str] = (),
        reservation: str = "",
        on_skipped: Callable[[str, str], object] | None = None,
    ) -> list[str]:
        """Returns each value of `key` that some working bot could give to a job that also has `needs`.

        `on_skipped` gets each value that is left out because what has it is not working, and the cause.
        Raises `NotReady` if the server masks the key's values, as it does for passwords and tokens.
        """
        others, ids = pairs(needs), several(bots)

        def working(wanted: Pairs) -> list[Bot]:
            return _available(self._matching(wanted, ids, working_for=reservation), reservation, [key, *dict(wanted)])

        values = sorted({value for bot in working(others) for value in offered(bot, key)}, key=natural_key)
        if MASK in values and is_sensitive(key):
            raise NotReady(
                f"the server hides the values of '{clip(key)}', because they may be secrets: give the values as needs"
            )
        if key.startswith("device:"):
            # Only the server can tell whether the device with this value also meets its label's other needs.
            values = [value for value in values if working([*others, (key, exactly(key, value))])]
        if on_skipped:
            causes = dict(obstacles(lambda wanted: self._matching(wanted, ids), key, others, reservation, set(values)))
            for value in sorted(causes.keys() - values, key=natural_key):
                on_skipped(value, causes[value])
        return values

    def history(self, bot_id: str, *, between: tuple[int, int] | None = None, limit: int = 0) -> History:
        """Returns a bot's newest `limit` jobs and events. `between` runs from one job's start to another's end."""
        request = fleet_pb2.GetHistoryRequest(
            bot=checked_text(bot_id), limit=check_range(limit, 0, COUNT_MAX, "a limit")
        )
        if between:
            request.first_job_id, request.last_job_id = (job_ids(job_id)[0] for job_id in between)
        return decode.history(self._call("GetHistory", request))

    def drain(
        self, bot_id: str, *, device: str = "", reason: str = "", wait: bool = False, timeout: Duration | None = None
    ) -> Bot:
        """Lets a bot, or one of its devices, finish what it has and gives it no more. `wait` adds `wait_drained`."""
        if timeout is not None and not wait:
            raise BadRequest("a drain takes a timeout only if it waits")
        bot = self._set_hold(_Hold.DRAIN, bot_id, device, reason)
        return self.wait_drained(bot_id, timeout, device=device)[0] if wait and bot.job_ids else bot

    def wait_drained(
        self,
        bots: str | Iterable[str],
        timeout: Duration | None = None,
        *,
        device: str = "",
        on_progress: Callable[[str], object] = lambda line: None,
    ) -> list[Bot]:
        """Returns the drained bots once they, or that device of each, have no job left.

        Raises `NotReady` if one is in service, and `TimedOut` after `timeout`.
        """
        ids = several(bots)
        return wait_drained(lambda: self.get_many(ids), device, timeout, on_progress)

    def quarantine(self, bot_id: str, reason: str, *, device: str = "") -> Bot:
        """Marks a bot, or one of its devices, as broken."""
        return self._set_hold(_Hold.QUARANTINE, bot_id, device, reason)

    def resume(self, bot_id: str, *, device: str = "") -> Bot:
        """Ends a drain or a quarantine."""
        return self._set_hold(_Hold.RESUME, bot_id, device, "")

    def forget(self, bot_id: str, *, device: str = "") -> list[int]:
        """Retires a dead bot, or a missing device, with its holds. Returns the jobs that fail, being pinned to it."""
        require(self._connection, "forget", "fleet forget")
        return [
            *self._call("Forget", fleet_pb2.ForgetRequest(bot=checked_text(bot_id), device=checked_text(device))).ids
        ]

    def reserve(
        self, name: str, bots: str | Iterable[str], until: datetime | timedelta, *, device: str = ""
    ) -> list[Bot]:
        """Keeps bots for jobs that name the reservation. Returns all the bots that it now holds, whole or in part.

        With `device`, it keeps only that device of one bot, and returns that bot.
        """
        end = to_timestamp(until, ahead=True)
        if end <= 0:
            raise BadRequest("a reservation has to end in the future")
        return self._reserve(name, bots, device, end)

    def release(self, name: str, bots: str | Iterable[str] = (), *, device: str = "") -> list[Bot]:
        """Frees these bots of a reservation, or all of them. Returns those that it still holds.

        With `device`, it frees only that device of one bot, and returns that bot.
        """
        return self._reserve(name, bots, device, 0)

    def run(
        self,
        command: Command,
        *,
        batch_size: int | None = None,
        repeat: int = 1,
        stop_after_failures: int | None = None,
        await_restart: Duration | None = None,
        **options: Unpack[JobOptions],
    ) -> Rollout:
        """Submits the command once for every working bot that fits its needs, as one group.

        `batch_size` bots run at a time, each batch after the last has ended. `bots` narrows the choice.
        Once `stop_after_failures` jobs have failed, those that have not started are cancelled.
        With `await_restart`, a job succeeds only if its bot starts again and is healthy within that time.
        """
        spec = job_spec(options)
        if await_restart is not None:
            spec.await_restart_seconds = check_seconds(await_restart, "the wait for a restart")
        for what, number in (("a batch", batch_size), ("a repeat", repeat), ("a failure limit", stop_after_failures)):
            if number is not None:
                check_range(number, 1, COUNT_MAX, what)
        needs = pairs(command.needs)
        matching = equipped = self._matching(needs, spec.bots)
        if any(key.startswith("device:") for key, _ in needs):
            equipped = self._matching(needs, spec.bots, working_for=spec.reservation)
        bots = _available(equipped, spec.reservation, dict(needs))
        chosen = {bot.id for bot in bots}
        skipped = [bot for bot in matching if bot.id not in chosen]
        check_job_count(len(bots) * repeat)
        if not bots:
            return Rollout("", (), (), tuple(skipped))
        submission = Submission(self._connection, options.get("request_id", ""))
        del spec.bots[:]
        spec.group, spec.stop_after_failures = spec.group or submission.group_name("run"), stop_after_failures or 0
        # A cached answer would mean that it ran on one bot only.
        template = submission.template(replace(command, cache=False), spec)
        _add_rollout_jobs(submission, template, [bot.id for bot in bots], batch_size, repeat)
        return Rollout(spec.group, tuple(submission.send()), tuple(bots), tuple(skipped))

    def _call(self, name: str, request: Any) -> Any:
        return self._connection.call(_FLEET, name, request)

    def _bots(self, request: fleet_pb2.ListBotsRequest) -> list[Bot]:
        request.instance_name, request.page_size = self._connection.instance_name, PAGE_SIZE
        bots: list[Bot] = []
        while True:
            reply = self._call("ListBots", request)
            bots += map(decode.bot, reply.bots)
            if not reply.next_page_token:
                return bots
            request.page_token = reply.next_page_token

    def _matching(self, needs: Pairs, ids: Sequence[str], *, working_for: str | None = None) -> list[Bot]:
        """Returns the bots that could run a job in our instance, even if listings show every instance.

        With `working_for`, which is a reservation or "" for none, only the devices that its jobs could lease count.
        """
        request = fleet_pb2.ListBotsRequest(
            needs=platform(needs), ids=ids, working_devices=working_for is not None, reservation=working_for or ""
        )
        return self._bots(request)

    def _set_hold(self, hold: "_Hold.ValueType", bot_id: str, device: str, reason: str) -> Bot:
        request = fleet_pb2.SetHoldRequest(
            hold=hold, bot=checked_text(bot_id), device=checked_text(device), reason=checked_text(reason)
        )
        return decode.bot(self._call("SetHold", request))

    def _reserve(self, name: str, bots: str | Iterable[str], device: str, until: float) -> list[Bot]:
        if device:
            if len(ids := several(bots)) != 1:
                raise BadRequest("name the one bot that has the device")
            require(self._connection, "device-reservations", "a reservation of one device")
            fields = {"name": checked_text(name), "bot": ids[0], "device": checked_text(device)}
            return [decode.bot(self._call("ReserveDevice", fleet_pb2.ReserveDeviceRequest(**fields, until=until)))]
        request = fleet_pb2.ReserveRequest(name=checked_text(name), bots=several(bots), until=until)
        return [decode.bot(bot) for bot in self._call("Reserve", request).bots]

    # This method comes last, because it hides the built-in `list` from the rest of the class's body.
    def list(self, needs: Needs = (), *, free: bool = False) -> list[Bot]:
        """Returns the bots that fit `needs`, in natural order. `free` keeps those that could start such a job now."""
        request = fleet_pb2.ListBotsRequest(all_instances=self._all_instances, needs=platform(needs), free=free)
        return self._bots(request)


def _available(bots: Iterable[Bot], reservation: str, keys: Iterable[str]) -> list[Bot]:
    """Returns the bots that will take a job with needs of these keys, without help from an operator."""
    has_devices = any(key.startswith("device:") for key in keys)
    return [
        bot
        for bot in bots
        if bot.state.takes_work and (bot.reservation == reservation or (has_devices and lends_device(bot, reservation)))
    ]


def _add_rollout_jobs(
    submission: Submission, template: jobs_pb2.JobSpec, bots: list[str], batch_size: int | None, repeat: int
) -> None:
    """Adds the jobs round by round. Without batches, a bot waits only for its own previous round."""
    latest: dict[str, list[int]] = {}
    last_batch: list[int] = []
    step = batch_size or len(bots)
    for _ in range(repeat):
        for start in range(0, len(bots), step):
            batch = []
            for number, bot in enumerate(bots[start : start + step], 1):
                line, after_any = (1, last_batch) if batch_size else (number, latest.get(bot, []))
                latest[bot] = [submission.add(template, jobs_pb2.JobSpec(bots=[bot], after_any=after_any, line=line))]
                batch += latest[bot]
            last_batch = batch
