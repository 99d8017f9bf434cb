"""Names the jobs that another job waits for or takes its inputs from: by their ids, or as steps of a pipeline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from ..common.errors import BadRequest
from ..common.text import checked_text, clip
from ..protos import jobs_pb2
from ..storage.merging import split_path

JOB_ID_MAX = 2**63 - 1


class Step:
    """The jobs that one `Pipeline.add` made. `ids` is empty until the pipeline has been submitted."""

    ids: tuple[int, ...] = ()

    def __init__(self, owner: object, numbers: Sequence[int], is_sweep: bool) -> None:
        self._owner, self._numbers, self._is_sweep = owner, numbers, is_sweep


Dependencies: TypeAlias = int | Step | Iterable[int | Step]


@dataclass(frozen=True, slots=True)
class InputFrom:
    """The outputs of these jobs are laid into a job's inputs, under `folder`."""

    jobs: Dependencies
    folder: str = ""
    # Each job's outputs go into FOLDER/ID. They always do for several jobs, and for a step that is a sweep.
    by_id: bool = False


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def dependency_ids(given: object, submission: object) -> list[int]:
    """A job of the same `submission` has no id yet, and is named by a negative number."""
    ids: list[int] = []
    for one in _listed(given):
        if isinstance(one, Step):
            if not one.ids and one._owner is not submission:
                raise BadRequest("that step is of another pipeline, which has not been submitted yet")
            ids += one.ids or one._numbers
        elif not isinstance(one, Integral):
            raise BadRequest(f"{clip(repr(one))} is neither a job id nor a step of a pipeline")
        elif 1 <= int(one) <= JOB_ID_MAX:
            ids.append(int(one))
        else:
            raise BadRequest(f"a job id is from 1 to {JOB_ID_MAX:,}, not {one}")
    return list(dict.fromkeys(ids))


def input_lists(given: Dependencies | InputFrom | Iterable[InputFrom], submission: object) -> list[jobs_pb2.InputFrom]:
    """Jobs that are given bare make one list, for the root."""
    listed, lists = _listed(given), []
    bare = [one for one in listed if not isinstance(one, InputFrom)]
    for one in [one for one in listed if isinstance(one, InputFrom)] + [InputFrom(bare)] * bool(bare):
        jobs = _listed(one.jobs)
        if not jobs:
            raise BadRequest("say which jobs to take inputs from: the list is empty")
        by_id = one.by_id or any(isinstance(job, Step) and job._is_sweep for job in jobs)
        folder = "/".join(split_path(checked_text(one.folder)))
        lists.append(jobs_pb2.InputFrom(jobs=dependency_ids(jobs, submission), folder=folder, by_id=by_id))
    return lists
