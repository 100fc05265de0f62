"""The forms in which a request gives an image, and the reading of those that need no network."""

import base64
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from PIL import Image

from finback.config import Config
from finback.errors import RequestError
from finback.tokenizer.images.canvas import ImageError, ImageFile

FIELD = "image_data"
JPEG_IN_BASE64 = "/9j/"
MAX_FILE_BYTES = 2**28
MAX_NAME_CHARACTERS = 200

Source = str | ImageFile


def sources_by_prompt(given: Any, batch_size: int | None) -> list[list[Source]]:
    """From `image_data`. `batch_size` is None for a request that is no batch."""
    if batch_size is None or not isinstance(given, list | tuple):
        return [_sources(given)] * (batch_size or 1)
    if len(given) != batch_size:
        raise RequestError(FIELD, f"has {len(given)} entries for {batch_size} prompts")
    return [_sources(entry) for entry in given]


def _sources(entry: Any) -> list[Source]:
    return [_source(item) for item in (entry if isinstance(entry, list | tuple) else [entry]) if item is not None]


def _source(item: Any) -> Source:
    item = item.get("url") if isinstance(item, dict) else item
    if isinstance(item, os.PathLike):
        return Path(item).absolute().as_uri()
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    if not isinstance(item, Source):
        raise RequestError(FIELD, f"an image is a URL, a path or base64 text, not a {type(item).__name__}")
    return item


def is_remote(source: Source) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def label(source: Source) -> str:
    """For an error, which is logged too: so a URL loses its credentials and its query."""
    if isinstance(source, str) and is_remote(source):
        return f" ({re.sub(r'(?<=//)[^/]*@', '', source[:4096].partition('?')[0])[:MAX_NAME_CHARACTERS]})"
    return f" ({source[:MAX_NAME_CHARACTERS]})" if isinstance(source, str) and _is_path(source) else ""


def read_local(source: Source, config: Config, *, is_trusted: bool) -> ImageFile:
    """A caller that `is_trusted` may name any file."""
    if isinstance(source, bytes | Image.Image):
        return source
    if _is_path(source):
        path = source if source.startswith("/") else unquote(source[len("file://") :].removeprefix("localhost"))
        return _read_file(path, config, is_trusted=is_trusted)
    if source[:5].lower() != "data:":
        return _from_base64(source, "is not an http, https, data or file URL, an absolute path or base64 text")
    header, _, body = source.partition(",")
    if header.lower().endswith(";base64"):
        return _from_base64(unquote(body), "is a data URL whose base64 text is not valid")
    return unquote_to_bytes(body.encode(errors="replace"))


def _is_path(source: str) -> bool:
    return source[:7].lower() == "file://" or (source.startswith("/") and not source.startswith(JPEG_IN_BASE64))


def _from_base64(text: str, complaint: str) -> bytes:
    """In either alphabet, with or without line breaks and padding."""
    bare = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True)
    except ValueError:
        raise ImageError(complaint) from None


def _read_file(name: str, config: Config, *, is_trusted: bool) -> bytes:
    if not config.allow_local_media_files:
        raise ImageError("is a local file, and the server was started with --no-allow-local-media-files")
    try:
        path = Path(os.path.realpath(name))
        roots = (Path(root).expanduser().resolve() for root in config.allowed_local_media_paths or ())
        if not is_trusted and not any(path.is_relative_to(root) for root in roots):
            raise ImageError("is a local file outside --allowed-local-media-paths")
        if not path.is_file():  # nor a pipe or a device, which might never end
            raise ImageError("is not a file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ImageError(f"is larger than {MAX_FILE_BYTES} bytes")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ImageError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
