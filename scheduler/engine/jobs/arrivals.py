"""Checks an uploaded action and describes it as a job. Execute and SubmitJobs share these steps."""

from ....common.errors import BadRequest, Code
from ....common.limits import ACTION_TIMEOUT_MAX_SECONDS, MIB
from ....common.needs.language import Needs
from ....common.units import format_duration, format_size
from ....protos import records_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import MissingBlobs
from ....storage.server import OpenAction
from ...core.model import Outcome
from ..state.masking import mask
from ..state.restoring import platform_of
from ..state.state import EngineState

# This limits the Action message alone, without its Command or inputs.
# That message is kept with the job, and sent in each lease.
ACTION_BYTES_MAX = MIB
FIRST_OUTPUT_CHARS_MAX = 1024


def describe_action(state: EngineState, opened: OpenAction, origin: records_pb2.JobOrigin) -> Needs:
    """Checks the action, and fills in what `origin` takes from it."""
    action, command = opened.action, opened.command
    if opened.digest.size > ACTION_BYTES_MAX:
        raise BadRequest(f"the Action {opened.digest} is over the limit of {format_size(ACTION_BYTES_MAX)}")
    if action.HasField("timeout"):
        seconds = action.timeout.seconds + action.timeout.nanos / 1e9
        if not 0 <= seconds <= ACTION_TIMEOUT_MAX_SECONDS:
            limit = format_duration(ACTION_TIMEOUT_MAX_SECONDS)
            raise BadRequest(f"the action's timeout is {seconds:,.15g} seconds; it can be from 0 to {limit}")
    platform = platform_of(opened)
    needs = state.needs(platform)
    origin.needs.CopyFrom(platform)
    origin.action, origin.dummy = opened.action_bytes, not command.arguments
    if mask(origin.needs):
        stored = re_pb.Action.FromString(origin.action)
        mask(stored.platform)
        origin.action = stored.SerializeToString()
    if outputs := command.output_paths or command.output_files or command.output_directories:
        origin.first_output = outputs[0][:FIRST_OUTPUT_CHARS_MAX]
    origin.cacheable = not action.do_not_cache
    return needs


def cached(result: re_pb.ActionResult) -> Outcome:
    return Outcome(Code.OK, "", result.exit_code, result, cached=True)


def lacking(error: MissingBlobs) -> Outcome:
    return Outcome(error.code, str(error), status=error.to_status())
