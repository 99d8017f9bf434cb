"""The parts of a lease that tell a bot what to run, and how."""

from ....common.needs.comparisons import AMOUNT_SCALE
from ....common.needs.run_settings import STATED_PREFIX
from ....common.needs.vocabulary import IMAGE
from ....common.text import clip
from ....protos import bots_pb2, dialect, records_pb2
from ....protos import remote_execution_pb2 as re_pb
from ...core.model import Lease
from ..state.encoding import origin_of
from ..state.masking import is_masked
from ..state.worker_keys import worker_protocol

_ACTION_URL = f"type.googleapis.com/{re_pb.Action.DESCRIPTOR.full_name}"


def set_payload(message: bots_pb2.Lease, origin: records_pb2.JobOrigin) -> None:
    """The Action, or its digest if the job's own copy has had a password masked."""
    if is_masked(origin.needs):
        message.payload.Pack(origin.spec.action_digest)
    else:
        payload = message.payload
        payload.type_url, payload.value = _ACTION_URL, origin.action


def add_needs(message: bots_pb2.Lease, lease: Lease) -> None:
    """The server's reading of the platform, with images and secrets under the names that this bot gave them."""
    if not (runtime := lease.bot.offer.runtime).is_current:
        return
    requirements = message.requirements
    requirements.configs.add(key=dialect.NEEDS_RESOLVED, value="true")
    if lease.job.worker_key:
        requirements.configs.add(key=dialect.WORKER_KEY, value=lease.job.worker_key)
        requirements.configs.add(key=dialect.WORKER_PROTOCOL, value=clip(worker_protocol(origin_of(lease.job))))
    needs = lease.job.demand.needs
    for key, amount in needs.resources:
        if key not in needs.estimated:
            whole, thousandths = divmod(amount, AMOUNT_SCALE)
            requirements.properties.add(key=STATED_PREFIX + key, value=f"{whole}.{thousandths:03}")
    for setting in needs.settings:
        key, value = runtime.spelling(setting.key, setting.value)
        if value:
            requirements.properties.add(key=setting.key, value=value)
        if setting.key == IMAGE != key:
            requirements.configs.add(key=dialect.IMAGE_KEY, value=key)
