"""The ways in which an action is given back, to run without a worker."""


class NeedsPlainRun(Exception):
    """The action has to run without a worker. The message says why."""


class WorkerFailed(NeedsPlainRun):
    """The cause lies with the worker, and not with the action."""


class WorkerDied(WorkerFailed):
    """The worker's process ended before it had answered."""
