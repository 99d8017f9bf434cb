"""For how long work on 20,000 jobs keeps a small call waiting. Other processes make such calls in a loop.

One call needs only the event loop. The other submits a job, so it also needs a commit.
"""

import contextlib
import multiprocessing
import time
import uuid

from benchmarks import servers
from benchmarks.calls import digest_of
from benchmarks.rows import Bound, interleaved
from matchyard.common.limits import JOBS_PER_REQUEST_MAX as JOBS
from matchyard.protos import jobs_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from tests.server.wire import Wire, platform

STALL_MS_MAX = 100


def _probe(address, pipe, commits):
    """Answers each message with the longest call since the last one."""
    with Wire(address) as wire:
        longest, job = 0.0, {"action_digest": wire.action(do_not_cache=True)}
        while True:
            started = time.perf_counter()
            wire.SubmitJobs(jobs=[job]) if commits else wire.GetCapabilities()
            longest = max(longest, time.perf_counter() - started)
            if pipe.poll(0.02 if commits else 0.002):
                pipe.recv()
                pipe.send(longest)
                longest = 0.0


def _distinct_actions(wire, number):
    command, root = wire.upload(re_pb.Command(arguments=["true"])), wire.upload(b"")
    for start in range(0, number, 500):
        needs = [platform({"device:phone:model": f"m{i}"}) for i in range(start, min(start + 500, number))]
        actions = [re_pb.Action(command_digest=command, input_root_digest=root, platform=one) for one in needs]
        blobs = [{"digest": digest_of(data := action.SerializeToString()), "data": data} for action in actions]
        wire.BatchUpdateBlobs(requests=blobs)
        yield from (blob["digest"] for blob in blobs)


def _work(wire, jobs):
    """Does each piece of work, and then yields its name."""
    action = wire.action(do_not_cache=True)

    def submit(count=jobs, **fields):
        specs = [{"action_digest": action, "name": f"job-{i}", "group": "g", **fields} for i in range(count)]
        return wire.SubmitJobs(jobs=specs, request_id=uuid.uuid4().hex).ids

    def follow(ids, has_arrived):
        waiting = set(ids)
        for reply in wire.WatchJobs(ids=ids):
            waiting -= {job.id for job in reply.jobs if has_arrived(job)}
            if not waiting:
                return
        raise AssertionError(f"{len(waiting)} jobs ended in another way")

    ids = submit()
    yield "Submitting them"
    assert len(wire.CancelJobs(filter={"groups": ["g"]}).ids) == jobs
    yield "Cancelling them"
    follow(ids, lambda job: job.state == jobs_pb2.CANCELLED)
    wire.GetJobs(ids=ids[:1000])
    yield "Waiting for them, once ended"
    wire.RetryJobs(ids=ids)
    yield "Retrying them"
    [first] = submit(1)
    ids = submit(after_any=[first])
    yield "Submitting them with a dependency"
    wire.CancelJobs(filter={"ids": [first]})
    follow(ids, lambda job: job.reason == jobs_pb2.NoMatchingBot)
    yield "Releasing them all at once, and watching them"
    [first] = submit(1)
    ids = submit(after=[first])
    wire.CancelJobs(filter={"ids": [first]})
    follow(ids, lambda job: job.reason == jobs_pb2.DependencyNeverSatisfied)
    yield "Failing them all at once, and watching them"
    follow(submit(start_within_seconds=0.1), lambda job: job.reason == jobs_pb2.Deadline)
    yield "All passing their deadline"
    assert wire.PruneJobs().pruned == 3 * jobs + 2
    yield "Pruning three times as many"
    wire.SubmitJobs(jobs=[{"action_digest": digest} for digest in _distinct_actions(wire, jobs)])
    yield "Uploading and submitting them, each with needs of its own"
    for _ in range(5):
        submit()
    yield "Submitting five times as many, while the garbage collector runs"


@contextlib.contextmanager
def _probing(address, commits):
    """Gives a function that returns the longest call since it was last called, in milliseconds."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    probe = context.Process(target=_probe, args=(address, theirs, commits), daemon=True)

    def longest_ms():
        ours.send(None)
        return ours.recv() * 1000

    probe.start()
    theirs.close()
    try:
        longest_ms()
        yield longest_ms
    finally:
        probe.kill()
        probe.join()


def longest_stalls(jobs=JOBS):
    """In milliseconds, by the name of the work and the call."""
    with (
        servers.farm() as farm,
        Wire(address := farm.start_server().address) as wire,
        _probing(address, commits=True) as longest_commit,
        _probing(address, commits=False) as longest_call,
    ):
        stalls = {}
        longest_commit()
        for name in _work(wire, jobs):
            wire.ListJobs(page_size=1)  # This waits until the work is indexed.
            stalls[f"{name}: longest small call, ms"] = longest_call()
            stalls[f"{name}: longest call that commits, ms"] = longest_commit()
        return stalls


def rows(options):
    values = interleaved(options.rounds, {"ours": longest_stalls})
    return [Bound(name, ms, STALL_MS_MAX if "small call" in name else None) for (_, name), ms in values.items()]
