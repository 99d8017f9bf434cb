"""Names the things that a bot can keep warm. Bots and the server have to spell them alike."""

from .image_names import ImageName


def image_key(image: ImageName) -> str:
    return f"image {image}"
