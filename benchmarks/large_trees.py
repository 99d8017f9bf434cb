"""The longest that a small call waits while the server works on a large tree.

A thread of this process makes one small call after another, and the figure is the time of the slowest.
"""

import contextlib
import gc
import threading
import time
from functools import partial

import grpc

from benchmarks import servers
from benchmarks.calls import BLOBS_PER_BATCH, METHODS, digest_of
from benchmarks.rows import Bound, interleaved
from matchyard.client import Client
from matchyard.client.blobs import Blobs
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import Digest
from matchyard.storage.server.pins import LINGER_SECONDS

INPUT_FILES, OUTPUT_FILES = 200_000, 30_000
FILES_PER_FOLDER = {"folders of 100": 100, "folders of 4": 4, "one folder": INPUT_FILES}
STALL_MS_MAX = 100


def connect(address):
    """Returns the RPCs by name. They give their replies as bytes, because parsing would hold up the small calls."""
    options = {"grpc.enable_http_proxy": 0, "grpc.use_local_subchannel_pool": 1, "grpc.max_receive_message_length": -1}
    channel = grpc.insecure_channel(address, list(options.items()))
    return {m.name: getattr(channel, m.kind)(m.path, m.request.SerializeToString) for m in METHODS}


@contextlib.contextmanager
def longest_stall(address, figures, name):
    call, seconds, has_ended = connect(address)["GetCapabilities"], [], threading.Event()

    def probe():
        while not has_ended.wait(0.002):
            started = time.perf_counter()
            call(re_pb.GetCapabilitiesRequest())
            seconds.append(time.perf_counter() - started)

    call(re_pb.GetCapabilitiesRequest())
    gc.freeze()
    (thread := threading.Thread(target=probe)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        gc.unfreeze()
    figures[name] = max(seconds) * 1000


def upload(address, blobs):
    with Client(address) as client:
        for start in range(0, len(blobs), 40 * BLOBS_PER_BATCH):
            Blobs(client.connection).upload({Digest.of(b): b for b in blobs[start : start + 40 * BLOBS_PER_BATCH]})


def folders_of(files, files_per_folder):
    """Returns the root, and the folders in it."""
    nodes = [{"name": f"file{number:06}.h", "digest": digest_of(data)} for number, data in enumerate(files)]
    folders = [
        re_pb.Directory(files=nodes[at : at + files_per_folder]) for at in range(0, len(nodes), files_per_folder)
    ]
    listed = [{"name": f"{n:06}", "digest": digest_of(each.SerializeToString())} for n, each in enumerate(folders)]
    return re_pb.Directory(directories=listed), folders


def stalls(files_per_folder):
    figures, files = {}, [b"%d" % number for number in range(INPUT_FILES)]
    root, folders = folders_of(files, files_per_folder)
    top, children = folders_of(files[:OUTPUT_FILES], files_per_folder)
    root, tree = root.SerializeToString(), re_pb.Tree(root=top, children=children).SerializeToString()
    command = re_pb.Command(arguments=["true"]).SerializeToString()
    action = re_pb.Action(command_digest=digest_of(command), input_root_digest=digest_of(root)).SerializeToString()
    execute = re_pb.ExecuteRequest(action_digest=digest_of(action), skip_cache_lookup=True)
    result = re_pb.ActionResult(output_directories=[{"path": "out", "tree_digest": digest_of(tree)}])

    with servers.farm() as farm:
        server = farm.start_server()
        measuring, calls = partial(longest_stall, farm.address, figures), connect(farm.address)
        upload(farm.address, [root, command, action, tree, *(folder.SerializeToString() for folder in folders)])
        with measuring("refusing"):
            assert b"MISSING" in list(calls["Execute"](execute))[-1]
        upload(farm.address, files)
        calls["UpdateActionResult"](
            re_pb.UpdateActionResultRequest(action_digest=digest_of(action), action_result=result)
        )
        server.restart()  # So that nothing is in memory.
        calls = connect(farm.address)
        with measuring("cache hit"):
            assert calls["GetActionResult"](re_pb.GetActionResultRequest(action_digest=digest_of(action)))
        with measuring("pinning"):
            next(operations := calls["Execute"](execute))
        with Client(farm.address) as client:
            [job] = client.jobs.list(state="PENDING")
            with measuring("unpinning"):
                client.jobs.cancel(job.id)
                time.sleep(LINGER_SECONDS + 1)
        operations.cancel()
        with measuring("GetTree"):
            assert sum(map(len, calls["GetTree"](re_pb.GetTreeRequest(root_digest=digest_of(root))))) > 70 * INPUT_FILES
    return figures


def rows(options):
    values = interleaved(options.rounds, {shape: partial(stalls, each) for shape, each in FILES_PER_FOLDER.items()})
    works = {
        "refusing": f"refusing an action that lacks {INPUT_FILES:,} files",
        "pinning": f"opening, checking and pinning {INPUT_FILES:,} files",
        "unpinning": "unpinning them",
        "GetTree": "GetTree on them",
        "cache hit": f"a cache hit on a Tree of {OUTPUT_FILES:,} files",
    }
    return [
        Bound(
            f"Longest stall, {work}, ms",
            list(map(max, zip(*(values[shape, figure] for shape in FILES_PER_FOLDER), strict=True))),
            STALL_MS_MAX,
        )
        for figure, work in works.items()
    ]
