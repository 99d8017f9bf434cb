"""The sizes that decide how the server handles a blob."""

from ....common.limits import KIB, MIB

# A blob up to this size is small. It is handled whole in memory, and on disk it is packed into the catalog's database.
# A larger one is streamed, and has a file of its own. This number is part of the stored format.
SMALL_BYTES_MAX = 128 * KIB
# A large blob is read and written in pieces of this size.
CHUNK_BYTES = MIB
# A download holds this many: the next piece, the present one, its message, and the transport's copy.
CHUNK_COPIES = 4
