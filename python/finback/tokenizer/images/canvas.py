"""Decodes an image and fits it to its canvas, bit for bit as DeepSeek's preprocessing does."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import NamedTuple

from PIL import ExifTags, Image, UnidentifiedImageError

from finback.config.vision import Size, VisionConfig

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 178_956_970
MAX_SIDE = 2**17  # resizing takes memory by the side too
GREY = (127, 127, 127)
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the metadata, which fails for some cameras' files.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageFile = bytes | Image.Image  # `Engine`'s caller may have opened it already


class ImageError(Exception):
    """One image cannot be used. The message follows its name."""


class Canvas(NamedTuple):
    size: Size
    pixels: bytes  # RGB, row by row
    digest: bytes  # of both


def measure(file: ImageFile) -> Size:
    """From the header alone, so the sides may yet be swapped by the image's orientation."""
    with _explaining():
        size = Size(*_open(file).size)
    if size.width * size.height > MAX_PIXELS or max(size) > MAX_SIDE or not min(size):
        raise ImageError(
            f"has {size.width} x {size.height} pixels, and an image may have from 1 to {MAX_PIXELS}, with sides of at "
            f"most {MAX_SIDE}"
        )
    return size


def draw(file: ImageFile, vision: VisionConfig) -> Canvas:
    """`file` must have passed `measure`."""
    with _explaining():
        image = _upright(_open(file))
        if image.mode == "P":
            image = image.convert("RGBA")  # the same colours, without Pillow's warning of a palette's alpha
        if image.mode != "RGB":
            image = image.convert("RGB")
    size = vision.canvas_for(Size(*image.size))
    is_stretched = vision.max_wh_ratio is not None and image.width >= vision.max_wh_ratio * image.height
    fitted = image.resize(size if is_stretched else _fit(Size(*image.size), size), Image.Resampling.BICUBIC)
    canvas = Image.new("RGB", size, GREY)
    canvas.paste(fitted, (round((size.width - fitted.width) / 2), round((size.height - fitted.height) / 2)))
    pixels = canvas.tobytes()
    return Canvas(size, pixels, sha256(b"%d %d " % size + pixels).digest())


def _open(file: ImageFile) -> Image.Image:
    return Image.open(io.BytesIO(file), formats=FORMATS) if isinstance(file, bytes) else file


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    turn = None
    with suppress(Exception):  # malformed metadata is ignored, whatever it raises
        turn = UPRIGHT.get(image.getexif()[ExifTags.Base.Orientation])
    return image if turn is None else image.transpose(turn)


def _fit(image: Size, canvas: Size) -> Size:
    """As `ImageOps.pad`, which would shrink a thin image to nothing."""
    if image.width / image.height > canvas.width / canvas.height:
        return Size(canvas.width, max(1, round(image.height / image.width * canvas.width)))
    if image.width / image.height < canvas.width / canvas.height:
        return Size(max(1, round(image.width / image.height * canvas.height)), canvas.height)
    return canvas


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP or GIF image") from None
    except Image.DecompressionBombError as error:
        raise ImageError(f"has too many pixels: {error}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"cannot be decoded: {error}") from None
