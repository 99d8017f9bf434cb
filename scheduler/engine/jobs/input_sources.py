"""Checks which jobs a submitted job takes its inputs from, and makes it wait for them."""

from collections.abc import Callable, Sequence

from ....common.errors import BadRequest
from ....common.limits import JOBS_PER_REQUEST_MAX
from ....protos import jobs_pb2
from ....storage.digests import digest_function
from ....storage.merging import split_path
from ..state.pacing import paced
from ..views import FarmView

INPUT_FROMS_MAX = 64
FOLDER_CHARS_MAX = 1024


def sources_of(spec: jobs_pb2.JobSpec) -> list[int]:
    return [other for given in spec.input_from for other in given.jobs]


def wait_for_sources(spec: jobs_pb2.JobSpec) -> None:
    """The second job of a pair waits through the first."""
    if len(spec.input_from) > INPUT_FROMS_MAX:
        raise BadRequest(f"a job takes inputs from at most {INPUT_FROMS_MAX} lists of jobs, not {len(spec.input_from)}")
    for given in spec.input_from:
        if len(given.folder) > FOLDER_CHARS_MAX:
            raise BadRequest(f"the folder for other jobs' outputs is over the limit of {FOLDER_CHARS_MAX:,} characters")
        if not 0 < len(given.jobs) <= JOBS_PER_REQUEST_MAX:
            raise BadRequest(f"a list of jobs to take inputs from has from 1 to {JOBS_PER_REQUEST_MAX:,} of them")
        split_path(given.folder)
    if not spec.follows:
        spec.after[:] = dict.fromkeys([*spec.after, *sources_of(spec)])


async def check_sources(
    specs: Sequence[tuple[str, jobs_pb2.JobSpec]], view: FarmView, clock: Callable[[], float]
) -> None:
    """Outputs stay within their instance, and a tree has one digest function."""
    takers = [(instance, spec) for instance, spec in specs if spec.input_from and not spec.follows]
    earlier = {other async for _, spec in paced(takers, clock) for other in sources_of(spec) if other > 0}
    if len(earlier) > JOBS_PER_REQUEST_MAX:
        raise BadRequest(f"one request takes inputs from at most {JOBS_PER_REQUEST_MAX:,} earlier jobs")
    jobs = await view.get_jobs(sorted(earlier), with_results=False)
    kinds = {job.id: (job.instance, job.request.action.function) for job in jobs}
    async for instance, spec in paced(takers, clock):
        for other in sources_of(spec):
            if other not in kinds:
                kinds[other] = specs[-other - 1][0], digest_function(specs[-other - 1][1].digest_function)
            if kinds[other] != (instance, digest_function(spec.digest_function)):
                name = f"job {other}" if other > 0 else f"job {-other} of the request"
                differs = "is in another instance" if kinds[other][0] != instance else "uses another digest function"
                raise BadRequest(f"the outputs of {name} cannot be taken as inputs, because it {differs}")
