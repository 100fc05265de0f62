"""Widens a prompt's placeholders to the spans of its images."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from finback.config.vision import VisionConfig
from finback.errors import RequestError
from finback.messages.requests import Image
from finback.tokenizer.images.canvas import Canvas
from finback.tokenizer.images.sources import FIELD


def expand(prompt: "array[int]", canvases: Sequence[Canvas], vision: VisionConfig) -> tuple["array[int]", list[Image]]:
    token_id = vision.image_token_id
    if (count := prompt.count(token_id)) != len(canvases):
        problem = f"has {len(canvases)} images, and the prompt needs one placeholder (token {token_id}) for each"
        raise RequestError(FIELD, f"{problem}, but has {count}")
    expanded, images, done = array(prompt.typecode), [], 0
    for canvas in canvases:
        place = prompt.index(token_id, done)
        expanded += prompt[done:place]
        start, done = len(expanded), place + 1
        expanded += array(prompt.typecode, [token_id]) * vision.num_tokens(canvas.size)
        images.append(Image(start, len(expanded), canvas.digest, *canvas.size, canvas.pixels))
    return expanded + prompt[done:], images


def cut_before_span(images: Sequence[Image], limit: int) -> int:
    """The greatest length, up to `limit`, that leaves no image in part."""
    return next((image.start for image in images if image.start < limit < image.stop), limit)


def salted(digest: bytes, salt: str) -> bytes:
    """Requests with different cache salts share no encoded image either."""
    return sha256(digest + salt.encode()).digest()
