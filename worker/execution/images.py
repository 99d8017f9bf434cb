"""Where container images come from.

A provider says which images it serves, and supplies an executor that runs commands inside one of them. To add a source
of images, implement `ImageProvider` and list it in `selection.py`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from ...common.needs.vocabulary import IMAGE
from ..settings import Pairs
from .executor import Executor

ANY_IMAGE = "*"


class Waiter(Protocol):
    """Whoever waits for an image. A lease implements it."""

    holdup: str

    def check(self) -> None:
        """Raises once there is no point in waiting."""

    def set_holdup(self, holdup: str) -> None:
        """Says what is being waited for, in words for `job why`."""


class ImageProvider(Protocol):
    def serves(self, image: str, image_key: str) -> bool:
        """`image_key` is the key under which the bot reported the image. The server may have an alias for it."""

    def open(self, image: str, waiter: Waiter) -> AbstractContextManager[Executor]:
        """Makes the image ready, and keeps it so until the context ends.

        A provider that takes long calls `waiter.check` often. If it raises `Unavailable`, it is asked again.
        """


class ConfiguredImage:
    """An image that the operator set up with `--image` or `--image-wrapper`. The name `*` stands for every image."""

    def __init__(self, name: str, executor: Executor) -> None:
        self._name = name
        self._executor = executor

    def serves(self, image: str, image_key: str) -> bool:
        return self._name in (image, ANY_IMAGE)

    def open(self, image: str, waiter: Waiter) -> AbstractContextManager[Executor]:
        return nullcontext(self._executor)


class ClaimedImages:
    """The images that the operator claims with `-w`. That is a promise that the host's own tools will do instead."""

    def __init__(self, properties: Pairs, host_executor: Executor) -> None:
        self._properties = properties
        self._host_executor = host_executor

    def serves(self, image: str, image_key: str) -> bool:
        return any(key in (IMAGE, image_key) and value in (image, ANY_IMAGE) for key, value in self._properties)

    def open(self, image: str, waiter: Waiter) -> AbstractContextManager[Executor]:
        return nullcontext(self._host_executor)
