"""Names the things that a bot can keep warm. Bots and the server have to spell them alike.

The key of a persistent worker is not here, because the server alone makes it, and sends it with the lease.
"""

from .image_names import ImageName


def image_key(image: ImageName) -> str:
    return f"image {image}"
