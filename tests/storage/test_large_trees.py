"""Work on a large tree is done in steps. Here the steps are tiny, so that every pause is reached."""

import asyncio
import random

import pytest

from matchyard.common.errors import BadRequest
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import EMPTY, SHA256, Digest, MissingBlobs
from matchyard.storage.server import pace, pins, tree_parsing
from tests.storage.wiring import action_on, directory, eventually


@pytest.fixture
async def storage(embedded, monkeypatch):
    for module in (pace, pins):
        monkeypatch.setattr(module, "STEP_ENTRIES", 7)
    monkeypatch.setattr(pace, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(tree_parsing, "_PIECE_BYTES", 200)
    return embedded.storage


async def random_trees(storage, chance):
    """Returns directories that share files and subdirectories, each with all the blobs from it down."""
    files, below = [await storage.write(b"file %d" % number, SHA256) for number in range(60)], {}
    for _ in range(25):
        own, children = chance.sample(files, chance.randrange(25)), chance.sample(list(below), min(len(below), 3))
        listing = directory(
            [(f"f{n}" * chance.choice([1, 50]), file) for n, file in enumerate(own)],
            [(f"d{n}", child) for n, child in enumerate(children)],
        )
        digest = await storage.write(listing, SHA256)
        below[digest] = {digest, *own}.union(*map(below.get, children))
    return below


@pytest.mark.parametrize("seed", range(4))
async def test_pins_are_exact_however_they_overlap_or_are_cancelled(storage, seed, monkeypatch):
    monkeypatch.setattr(pins, "LINGER_SECONDS", 0)
    chance = random.Random(seed)
    below = await random_trees(storage, chance)
    actions = {root: await action_on(storage, root) for root in list(below)[:14]}

    async def come_and_go():
        for _ in range(15):
            root = chance.choice(list(actions))
            pinning = asyncio.create_task(storage.pin_inputs(actions[root]))
            for _ in range(chance.choice([3, 30, 300])):
                await asyncio.sleep(0)
            if chance.random() < 0.5 and pinning.cancel():
                continue
            pin = await pinning
            for _ in range(20):
                assert all(blob in storage._pins for blob in below[root])
                await asyncio.sleep(0)
            storage.release(pin)

    await asyncio.gather(*(come_and_go() for _ in range(5)))
    await eventually(lambda: not storage.usage().pinned_bytes, 10)
    root, opened = actions.popitem()
    await storage.pin_inputs(opened)
    expected = sum(blob.size for blob in below[root]) + opened.digest.size + opened.action.command_digest.size_bytes
    assert storage.usage().pinned_bytes == expected


async def test_other_calls_run_while_one_folder_is_pinned_and_released(storage):
    files = {Digest.of(data := b"%d" % number): data for number in range(700)}
    await storage.write_verified(files)
    opened = await action_on(storage, await storage.write(directory((d.hash, d) for d in files), SHA256))
    pinning, sizes = asyncio.create_task(storage.pin_inputs(opened)), set()
    while not pinning.done():
        sizes.add(storage.usage().pinned_bytes)
        await asyncio.sleep(0)
    assert len(sizes) > 50
    storage.release(pinning.result())
    sizes.clear()
    while size := storage.usage().pinned_bytes:
        sizes.add(size)
        await asyncio.sleep(0)
    assert len(sizes) > 50


async def test_entries_are_compared_across_pieces(storage):
    nothing = EMPTY[SHA256]
    files = [(f"f{number}", nothing) for number in range(20)]

    async def pin(data):
        return await storage.pin_inputs(await action_on(storage, await storage.write(data, SHA256)))

    await pin(directory([*files, files[0]]))
    for clashing in (directory([*files, ("f0", Digest.of(b"other"))]), directory(files, [files[0]])):
        with pytest.raises(BadRequest, match="two different entries named 'f0'"):
            await pin(clashing)
    for cut in (1, 30, 74):
        with pytest.raises(BadRequest, match="not a Directory"):
            await pin(directory(files)[:-cut])
    unknown_fields = b"\x78\x81\x01" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + b"\x82\x01\x01x"
    with pytest.raises(MissingBlobs) as caught:
        await pin(unknown_fields * 20 + directory([*files, ("last", Digest.of(b"absent"))]))
    assert caught.value.digests == [Digest.of(b"absent")]


async def test_every_file_of_a_tree_is_checked_whichever_piece_names_it(storage):
    absent = [Digest.of(b"%d" % number) for number in range(90)]
    root, *children = (
        re_pb.Directory.FromString(directory((d.hash * (1 + n % 2), d) for n, d in enumerate(absent[at : at + 30])))
        for at in (0, 30, 60)
    )
    tree = re_pb.Tree(root=root, children=children).SerializeToString()

    async def missing(data):
        named = {"path": "out", "tree_digest": (await storage.write(data, SHA256)).to_proto()}
        return await storage.missing_outputs(re_pb.ActionResult(output_directories=[named]), SHA256)

    assert sorted(await missing(tree)) == sorted(absent)
    with pytest.raises(BadRequest, match="not a Tree"):
        await missing(tree[:-1])


async def test_an_upload_waits_for_the_release_of_a_tree_whose_room_it_needs(storage, monkeypatch):
    files = {Digest.of(data := b"%1000d" % number): data for number in range(1000)}
    await storage.write_verified(files)
    opened = await action_on(storage, await storage.write(directory((d.hash, d) for d in files), SHA256))
    storage.release(await storage.pin_inputs(opened))
    monkeypatch.setattr(pace, "_PAUSE_SECONDS", 0.002)
    storage._evictor.max_bytes = 2_000_000
    await storage.write(bytes(1_900_000), SHA256)
    assert storage.usage().pinned_bytes == 0
