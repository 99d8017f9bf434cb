"""Defines `Pipeline`, which gathers jobs that depend on each other, and queues all of them or none."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Unpack

from ..common.errors import BadRequest
from .command import Command
from .connection import Connection
from .dependencies import Step
from .fleet import Fleet
from .needs import several
from .submission import JobOptions, Submission, check_job_count, check_keywords, job_spec
from .sweeps import EachEnv, OnWarning, points


class Pipeline:
    """`client.jobs.pipeline` makes one. Its jobs form one group, unless a step names another."""

    def __init__(self, connection: Connection, fleet: Fleet, options: JobOptions, prefix: str = "pipeline") -> None:
        check_keywords(options, JobOptions.__annotations__)
        self._fleet = fleet
        self._submission = Submission(connection, options.get("request_id", ""))
        self._options = options
        self.group = options.get("group") or self._submission.group_name(prefix)
        self._steps: list[Step] = []
        self._size = 0

    def add(
        self,
        commands: Command | Sequence[Command],
        *,
        each: str | Iterable[str] = "",
        each_env: EachEnv | None = None,
        back_to_back: bool = False,
        on_warning: OnWarning = warnings.warn,
        **options: Unpack[JobOptions],
    ) -> Step:
        """Takes what `submit_group` does. Later steps can name this one in `after`, `after_any` and `input_from`."""
        submission, commands = self._submission, [commands] if isinstance(commands, Command) else commands
        if any(step.ids for step in self._steps):
            raise BadRequest("the pipeline has been submitted, so it takes no more steps")
        if options.get("request_id"):
            raise BadRequest("a request id covers a whole pipeline, and not one step")
        if not commands:
            raise BadRequest("a step needs at least one command")
        spec = job_spec(self._options | options, submission)
        spec.group, keys = spec.group or self.group, list(filter(None, several(each or ())))
        sweep = points(self._fleet, commands[0], keys, each_env or {}, spec, on_warning)
        check_job_count(self._size + len(sweep) * len(commands))
        # All that can fail comes first, so that a refused step leaves no job behind.
        runs = [[submission.template(point.applied_to(command), spec) for command in commands] for point in sweep]
        numbers: list[int] = []
        for point, jobs in zip(sweep, runs, strict=True):
            for job in jobs:
                job.sweep.extend(point.shown())
                if back_to_back and job is not jobs[0]:
                    # Its turn comes from the job that it follows, and from nothing else.
                    job.follows, job.start_within_seconds = numbers[-1], 0
                    del job.after[:], job.after_any[:]
                numbers.append(submission.add(job))
        self._size += len(numbers)
        self._steps.append(step := Step(submission, numbers, is_sweep=bool(keys or each_env)))
        return step

    def submit(self) -> list[int]:
        """Queues every step, fills in their `ids`, and returns all of those. Calling it again queues nothing more."""
        ids = self._submission.send() if self._steps else []
        for step in self._steps:
            step.ids = tuple(ids[-number - 1] for number in step._numbers if -number <= len(ids))
        return ids
