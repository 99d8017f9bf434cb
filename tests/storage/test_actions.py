"""Opening actions, pinning their inputs and checking their outputs."""

import asyncio
from unittest import mock

import pytest

from matchyard.common.errors import BadRequest
from matchyard.common.limits import TREE_DEPTH_MAX
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import BLAKE3, EMPTY, SHA256, Digest, MissingBlobs
from matchyard.storage.server import open_storage
from tests.storage.wiring import MIB, action_on, directory, noise

NOTHING = EMPTY[SHA256]


async def pin(cas, root):
    return await cas.storage.pin_inputs(await action_on(cas.storage, root))


async def test_a_dummy_needs_only_its_action(cas):
    action = re_pb.Action(command_digest=NOTHING.to_proto(), input_root_digest=NOTHING.to_proto())
    opened = await cas.storage.open_action(await cas.put(action.SerializeToString()))
    assert (opened.action, opened.action_bytes, opened.command) == (action, action.SerializeToString(), re_pb.Command())
    await cas.storage.pin_inputs(opened)
    assert cas.storage.usage().pinned_bytes == action.ByteSize()


@pytest.mark.parametrize("function", [SHA256, BLAKE3])
async def test_all_that_is_missing_is_named_at_once(cas, function):
    def of(data):
        return Digest.of(data, function)

    content, command = cas.storage, re_pb.Command(arguments=["cc"]).SerializeToString()
    lower = directory([("deep", of(b"deep"))])
    top = directory([("here", await cas.put(b"here", function)), ("gone", of(b"gone"))], [("d", of(lower))])
    action = re_pb.Action(command_digest=of(command).to_proto(), input_root_digest=of(top).to_proto())
    action = action.SerializeToString()
    for uploaded, expected in [
        ([], [action]),
        ([action, top], [command, b"gone", lower]),
        ([command], [b"gone", lower]),
        ([lower], [b"gone", b"deep"]),
    ]:
        await cas.put_batch(*uploaded, function=function)
        with pytest.raises(MissingBlobs) as caught:
            await content.pin_inputs(await content.open_action(of(action)))
        assert sorted(caught.value.digests) == sorted(map(of, expected))
        assert content.usage().pinned_bytes == 0
    await cas.put_batch(b"gone", b"deep", function=function)
    await content.pin_inputs(await content.open_action(of(action)))
    assert content.usage().pinned_bytes == content.usage().bytes


async def test_blobs_that_are_not_what_they_stand_for(embedded):
    content, junk = embedded.storage, await embedded.put(b"\xff\xff\xff")
    with pytest.raises(BadRequest, match="not an Action"):
        await content.open_action(junk)
    with pytest.raises(BadRequest, match="command_digest"):
        await content.open_action(NOTHING)
    with pytest.raises(BadRequest, match="not a Command"):
        await content.open_action(await embedded.put(re_pb.Action(command_digest=junk.to_proto()).SerializeToString()))
    with pytest.raises(BadRequest, match="not a Directory"):
        await pin(embedded, junk)
    with pytest.raises(BadRequest, match="over the limit"):
        await content.open_action(Digest("a" * 64, 2**31))


@pytest.mark.parametrize("name", ["", ".", "..", "a/b", "a\0", "twice"])
async def test_a_bad_name_is_refused_with_its_path(embedded, name):
    tree = await embedded.put(directory([("twice", NOTHING)], [(name, NOTHING)]))
    for parent in ("lib", "src"):
        tree = await embedded.put(directory(directories=[(parent, tree)]))
    with pytest.raises(BadRequest, match="'src/lib'"):
        await pin(embedded, tree)


async def test_unsorted_repeated_and_unicode_names_pass(embedded):
    file = await embedded.put(b"text")
    root = await embedded.put(directory([(name, file) for name in ("😀", "～", "部署.txt", "a", "a")]))
    assert (await pin(embedded, root)).root == root


async def test_depth_is_limited_also_through_pinned_and_shared_directories(embedded):
    chain = [NOTHING]
    for _ in range(TREE_DEPTH_MAX + 1):
        chain.append(await embedded.storage.write(directory(directories=[("d", chain[-1])]), SHA256))
    shortcuts = await embedded.put(directory(directories=[(f"d{n}", link) for n, link in enumerate(chain[:-1])]))
    for _ in range(2):
        for root in (chain[-1], shortcuts):
            with pytest.raises(BadRequest, match="deep"):
                await pin(embedded, root)
        await pin(embedded, chain[-2])


async def test_a_few_directories_that_expand_to_billions_are_refused(embedded):
    tree = NOTHING
    for _ in range(12):
        tree = await embedded.put(directory(directories=[(f"d{number}", tree) for number in range(10)]))
    with pytest.raises(BadRequest, match="2,000,000"):
        await pin(embedded, tree)
    assert embedded.storage.usage().pinned_bytes == 0


@pytest.mark.slow
async def test_80000_inputs(embedded):
    content, blobs = embedded.storage, {Digest.of(b"%d" % n): b"%d" % n for n in range(80_000)}
    await content.write_verified(blobs)
    root = await content.write(directory([(data.decode(), digest) for digest, data in blobs.items()]), SHA256)
    held = await pin(embedded, root)
    assert content.usage().pinned_bytes == content.usage().bytes
    content.release(held)
    # So large a tree lingers for a moment, in case the next action shares it.
    assert content.usage().pinned_bytes
    async with asyncio.timeout(30):
        while content.usage().pinned_bytes:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("comer", ["upload", "pin"])
async def test_a_lingering_tree_gives_way_to_whatever_needs_its_room(tmp_path, comer):
    async with open_storage(tmp_path, max_bytes=10 * MIB, fsync=False) as content:
        files = [await content.write(noise(size), SHA256) for size in (5 * MIB, 4 * MIB + MIB // 2)]
        roots = [await content.write(directory([(str(n), f) for n in range(1000)]), SHA256) for f in files]
        content.start_evicting()
        content.release(await content.pin_inputs(await action_on(content, roots[0])))
        if comer == "upload":
            await content.write(noise(7 * MIB), SHA256)
        else:
            await content.pin_inputs(await action_on(content, roots[1]))
        assert content.usage().pinned_bytes < 5 * MIB


async def test_shared_inputs_count_once_and_go_with_the_last_pin(cas):
    content, tool = cas.storage, await cas.put(noise(MIB))
    shared = await cas.put(directory([("cc", tool)]))
    roots = await cas.put_batch(*(directory([(f"f{n}", tool)], [("a", shared), ("b", shared)]) for n in range(5)))

    async def come_and_go(root):
        for _ in range(5):
            content.release(await pin(cas, root))
        return await pin(cas, root)

    pins = await asyncio.gather(*map(come_and_go, roots * 2))
    for held in pins:
        assert MIB < content.usage().pinned_bytes < MIB + 5000
        content.release(held)
        content.release(held)
    assert content.usage().pinned_bytes == 0


async def test_every_kind_of_output_is_checked(cas):
    blobs = {name: name.encode() for name in ("file", "stdout", "stderr", "in root", "in child", "in hierarchy")}

    def of(name):
        return Digest.of(blobs[name])

    blobs["lower"] = directory([("f", of("in hierarchy"))])
    blobs["upper"] = directory([("empty", NOTHING)], [("d", of("lower"))])
    root, child = (re_pb.Directory.FromString(directory([("f", of(name))])) for name in ("in root", "in child"))
    blobs["tree"] = re_pb.Tree(root=root, children=[child]).SerializeToString()
    result = re_pb.ActionResult(stdout_digest=of("stdout").to_proto(), stderr_digest=of("stderr").to_proto())
    result.output_files.add(path="f", digest=of("file").to_proto())
    result.output_files.add(path="e", digest=NOTHING.to_proto())
    result.output_directories.add(path="t", tree_digest=of("tree").to_proto())
    result.output_directories.add(path="h", root_directory_digest=of("upper").to_proto())
    for names in [
        ("file", "stdout", "stderr", "tree", "upper"),
        ("in root", "in child", "lower"),
        ("in hierarchy",),
        (),
    ]:
        assert sorted(await cas.storage.missing_outputs(result, SHA256)) == sorted(map(of, names))
        await cas.put_batch(*(blobs[name] for name in names))
    result.output_files.add(path="no digest")
    with pytest.raises(BadRequest):
        await cas.storage.missing_outputs(result, SHA256)


async def test_a_tree_that_many_outputs_name_is_read_once(embedded):
    absent = Digest.of(b"absent")
    tree = await embedded.put(
        re_pb.Tree(root={"files": [{"name": "f", "digest": absent.to_proto()}]}).SerializeToString()
    )
    result = re_pb.ActionResult(output_directories=[{"path": path, "tree_digest": tree.to_proto()} for path in "abc"])
    messages = embedded.storage._messages
    with mock.patch.object(messages, "tree_files", wraps=messages.tree_files) as read:
        assert await embedded.storage.missing_outputs(result, SHA256) == [absent]
    assert read.call_count == 1


async def test_only_what_is_asked_for_and_fits_is_inlined(cas):
    blobs = {"a": noise(2 * MIB), "b": noise(2 * MIB, 1), "c": b"small", "d": b"not asked for"}
    result = re_pb.ActionResult(stdout_digest=(await cas.put(b"out")).to_proto())
    result.stderr_digest.CopyFrom((await cas.put(b"err")).to_proto())
    for path, data in blobs.items():
        result.output_files.add(path=path, digest=(await cas.put(data)).to_proto())
    await cas.storage.inline(result, SHA256, stdout=True, stderr=False, files=["a", "b", "c", "unknown"])
    assert (result.stdout_raw, result.stderr_raw) == (b"out", b"")
    assert [file.contents for file in result.output_files] == [blobs["a"], b"", b"small", b""]
