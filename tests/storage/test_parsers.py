"""Resource names, digests and the hand-written protobuf encoding."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchyard.common.errors import BadRequest
from matchyard.protos import bytestream_pb2 as bs_pb
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos.field_encoding import encode_field
from matchyard.storage import resource_names
from matchyard.storage.digests import BLAKE3, SHA256, Digest, digests_from_protos
from matchyard.storage.resource_names import RESERVED_SEGMENTS, Resource
from matchyard.storage.server.catalog.keys import pack_keys, unpack_key

hashes = st.binary(min_size=32, max_size=32).map(bytes.hex)
digests = st.builds(Digest, hashes, st.integers(0, 10**18 - 1), st.sampled_from([SHA256, BLAKE3]))
words = st.text(st.characters(exclude_characters="/"), min_size=1, max_size=8)
instances = st.lists(words.filter(lambda word: word not in RESERVED_SEGMENTS), max_size=4).map("/".join)
segments = st.sampled_from([*sorted(RESERVED_SEGMENTS), "zstd", "blake3", "", "5", "-5", "٥"]) | hashes | words


@given(instances, digests, st.booleans(), words, st.lists(segments, max_size=5))
def test_names_read_back_as_written(instance, digest, compressed, upload_id, metadata):
    name = resource_names.read_name(instance, digest, compressed)
    assert resource_names.parse_read_name(name) == Resource(instance, digest, compressed)
    name = "/".join([resource_names.write_name(instance, digest, upload_id, compressed), *metadata])
    assert resource_names.parse_write_name(name) == Resource(instance, digest, compressed, upload_id)


@given(st.lists(segments, max_size=9).map("/".join))
def test_any_name_is_parsed_or_refused(name):
    for parse in (resource_names.parse_read_name, resource_names.parse_write_name):
        with contextlib.suppress(BadRequest):
            digest = parse(name).digest
            assert Digest.parse(str(digest)) == digest and digest.hash in name


@given(digests)
def test_digests_read_back_from_text_and_keys(digest):
    assert Digest.parse(str(digest)) == unpack_key(pack_keys([digest])) == digest


@given(st.lists(st.tuples(hashes | st.text("af09 Aé\n", min_size=63, max_size=65), st.integers(-1, 5)), max_size=3))
def test_checking_digests_in_bulk_agrees_with_checking_each(pairs):
    messages = [re_pb.Digest(hash=hash_, size_bytes=size) for hash_, size in pairs]
    try:
        expected = [Digest.from_proto(message, BLAKE3) for message in messages]
    except BadRequest:
        with pytest.raises(BadRequest):
            digests_from_protos(messages, BLAKE3)
    else:
        assert digests_from_protos(messages, BLAKE3) == expected


@pytest.mark.parametrize("size", [1, 127, 128, 16383, 16384, 2**21])
def test_fields_are_encoded_as_protobuf_does(size):
    assert encode_field(10, bytes(size)) == bs_pb.ReadResponse(data=bytes(size)).SerializeToString()
