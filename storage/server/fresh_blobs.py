"""Keeps the small blobs that were just uploaded, so that they can travel in the lease of the action that needs them.

An action of a build usually differs from the one before in a source file, and in the Directory messages above that
file. No bot has those yet, and fetching them takes it one call for each level of the tree and one for the file.
"""

from collections.abc import Mapping

from ...common.limits import CARRIED_BLOBS_MAX, CARRIED_BYTES_MAX, MIB
from ...common.lru import LruCache
from ..digests import Digest
from .messages import MessageReader

_BYTES_MAX = 8 * MIB


class FreshBlobs:
    def __init__(self, messages: MessageReader) -> None:
        self._messages = messages
        self._blobs: LruCache[Digest, bytes] = LruCache(_BYTES_MAX)

    def remember(self, blobs: Mapping[Digest, bytes]) -> None:
        """A large batch is passed over, because most of it could not be carried anyway."""
        if len(blobs) <= CARRIED_BLOBS_MAX:
            for digest, data in blobs.items():
                if digest.size < CARRIED_BYTES_MAX:
                    self._blobs.put(digest, data, digest.size + 300)

    def take_for(self, command: Digest, root: Digest) -> list[bytes]:
        """Returns the Command and the root Directory if they are at hand, and the fresh inputs for which there is room.

        An input is handed out once, since the next action that needs it may well go to a bot that has it by then.
        """
        taken = {digest: data for digest in (command, root) if (data := self._messages.at_hand(digest))}
        room = CARRIED_BYTES_MAX - sum(map(len, taken.values()))

        def take(digest: Digest) -> bool:
            nonlocal room
            if digest.size > room or len(taken) >= CARRIED_BLOBS_MAX or not (data := self._blobs.peek(digest)):
                return False
            self._blobs.discard(digest)
            taken[digest] = data
            room -= digest.size
            return True

        # Only a Directory that is carried is looked into, which bounds the work. They come first, as each saves a call.
        directories, files = [root] if root in taken else [], list[Digest]()
        for digest in directories:
            if directory := self._messages.parsed_directory(digest):
                directories += [child for child in directory.children if take(child)]
                files += directory.files
        for digest in files:
            take(digest)
        return list(taken.values())
