"""Words each cause so that it completes "it ran because …", for one action or for hundreds."""

import re

from ....common.text import clip
from ....protos import jobs_pb2
from ....protos.causes_pb2 import Cause, Difference
from ..job_tables import StoredJob
from ..redaction import without_evident_secrets
from .differences import CONFIGURATION, ORDER

_RUNFILES = re.compile(r"\A.*?\.runfiles/(?:_main/|__main__/)?")
_VERBS = {Difference.CHANGED: "changed", Difference.ADDED: "was added", Difference.REMOVED: "was removed"}


def _code(text: str) -> str:
    return f"`{clip(without_evident_secrets(text[:1000]), 200)}`"


def of_input(found: Difference) -> Cause:
    path = _RUNFILES.sub("", found.name)
    return Cause(kind=Cause.INPUT, subject=path, text=f"{_code(path)} {_VERBS[found.change]}")


def of_variable(found: Difference) -> Cause:
    return Cause(kind=Cause.ENVIRONMENT, subject=found.name, text=f"{_code(found.name)} differs")


def of_property(found: Difference) -> Cause:
    return Cause(kind=Cause.PLATFORM, subject=found.name, text=f"the platform property {_code(found.name)} differs")


def of_setting(found: Difference) -> Cause:
    if found.name == CONFIGURATION:
        text = f"the configuration changed from {_code(found.before)} to {_code(found.after)}"
        return Cause(kind=Cause.CONFIGURATION, subject=found.after, text=text)
    return Cause(kind=Cause.SETTING, subject=found.name, text=f"the {found.name} changed")


def of_argument(found: Difference) -> Cause:
    word = found.after or found.before
    if found.name == ORDER or not word:
        text = "the order or the spacing of the arguments changed"
    elif found.change == Difference.CHANGED:
        text = f"the argument {_code(found.before)} became {_code(found.after)}"
    else:
        text = f"the argument {_code(word)} {_VERBS[found.change]}"
    return Cause(kind=Cause.ARGUMENTS, subject=without_evident_secrets(word[:200]), text=text)


def not_reproducible(maker: StoredJob) -> Cause:
    name = maker.origin.target or maker.origin.first_output
    text = f"{_code(name)} gave different output for the same inputs"
    return Cause(kind=Cause.NOT_REPRODUCIBLE, subject=name, text=text)


def unknown(lost: str) -> Cause:
    if lost:
        return Cause(kind=Cause.UNKNOWN, text=f"the {lost} changed, but the store no longer has enough to say how")
    return Cause(kind=Cause.UNKNOWN, text="something changed that is not shown, such as a password")


def first_run() -> Cause:
    return Cause(kind=Cause.FIRST_RUN, text="no earlier run is known")


def evident(job: StoredJob) -> Cause | None:
    """For a job that needs no comparison."""
    if job.progress.cached:
        return Cause(kind=Cause.CACHE_HIT, text="it was answered from the cache")
    # A test's own outputs start with a name that sorts earlier.
    if job.origin.mnemonic == "TestRunner" and job.origin.first_output.endswith("/test.xml"):
        return Cause(kind=Cause.TEST_REPORT, text="a test ran and wrote no `test.xml`, so Bazel made one")
    return None


def of_same_action(job: StoredJob, other: StoredJob) -> Cause:
    """For an action that is exactly what it was before."""
    origin, earlier = job.origin, other.progress
    if not origin.cacheable:
        return Cause(kind=Cause.NOT_CACHEABLE, text="caching is off for it")
    if (instance := other.origin.instance_name) != origin.instance_name:
        text = f"its last run was in another instance, {_code(instance) if instance else 'the default one'}"
        return Cause(kind=Cause.OTHER_INSTANCE, subject=instance, text=text)
    if not 0 < earlier.ended_at <= origin.submitted_at:
        return Cause(kind=Cause.NO_RESULT_YET, text="the other run had not ended yet")
    if earlier.state != jobs_pb2.COMPLETED:
        return Cause(kind=Cause.EARLIER_FAILURE, text="its last run did not succeed, and so was not cached")
    if origin.spec.skip_cache_lookup:
        return Cause(kind=Cause.CACHE_SKIPPED, text="the client asked for a fresh run")
    if origin.spec.after or origin.spec.after_any or origin.spec.follows:
        return Cause(kind=Cause.CACHE_SKIPPED, text="a job that waits for others is not looked up in the cache")
    return Cause(kind=Cause.EVICTED, text="its result was evicted or removed")
