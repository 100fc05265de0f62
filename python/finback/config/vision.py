"""V4.1's image tower as `config.json` describes it, and the sizes that follow for an image."""

import math
from collections import OrderedDict
from typing import Annotated, Generic, NamedTuple, TypeVar

from msgspec import Meta, Struct

from finback.config.flags import Count, Index

Value = TypeVar("Value")

MIN_SPAN = 4  # tokens: one cell and the three delimiters
CACHED_IMAGES = 16  # a rank keeps the vectors of this many images of the largest size, or of more that are smaller


class Size(NamedTuple):
    width: int
    height: int


class VisionConfig(Struct, frozen=True, kw_only=True):
    """The keys of `vision_config`, and `image_token_id` from the top level."""

    image_token_id: Index
    num_hidden_layers: Count
    hidden_size: Count
    num_attention_heads: Count
    intermediate_size: Count
    rope_theta: Annotated[float, Meta(gt=0)]
    patch_size: Count
    downsample_ratio: Annotated[int, Meta(ge=2)]
    min_pixels: Index
    max_image_tokens: Annotated[int, Meta(ge=MIN_SPAN)]
    max_wh_ratio: Annotated[float, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("The width of the tower's heads must be a multiple of 4")

    @property
    def cell_size(self) -> int:
        """The side, in pixels, of what becomes one token."""
        return self.patch_size * self.downsample_ratio

    @property
    def largest_canvas(self) -> Size:
        """One with the most patches."""
        return Size((self.max_image_tokens - 3) * self.cell_size, self.cell_size)

    def num_tokens(self, canvas: Size) -> int:
        """Of its span: each row of cells ends in a newline, between a start and an end."""
        return math.ceil(canvas.height / self.cell_size) * (math.ceil(canvas.width / self.cell_size) + 1) + 2

    def layer_flop(self, canvas: Size) -> int:
        """Of one layer of the tower: its linear maps, and attention among all patches."""
        num_patches = canvas.width * canvas.height // self.patch_size**2
        width = self.hidden_size
        return 2 * num_patches * width * (4 * width + 3 * self.intermediate_size + 2 * num_patches)

    def canvas_for(self, size: Size) -> Size:
        """The floors fall on rounding edges, so the order of operations is DeepSeek's."""
        patch, cell, limit = self.patch_size, self.cell_size, self.max_image_tokens
        width: float = size.width if self.max_wh_ratio is None else min(size.width, self.max_wh_ratio * size.height)
        height = size.height
        if width * height < self.min_pixels:
            factor = (self.min_pixels / (width * height)) ** 0.5
            width, height = int(width * factor), int(height * factor)
        canvas = Size(math.ceil(width / patch) * patch, math.ceil(height / patch) * patch)
        if self.num_tokens(canvas) <= limit:
            return canvas
        aspect = height / width
        columns = math.sqrt((limit - 2) / aspect + 0.25) - 0.5
        rows = columns * aspect
        if columns < 1:
            return Size(cell, (limit - 2) // 2 * cell)
        if rows < 1:
            return self.largest_canvas
        factor = min(math.floor(columns) * cell / width, math.floor(rows) * cell / height)
        return Size(math.floor(width * factor / patch) * patch, math.floor(height * factor / patch) * patch)


class ImageCache(Generic[Value]):
    """The encoded images of a rank, by digest. The scheduler keeps one without values, to know which they are."""

    def __init__(self, vision: VisionConfig) -> None:
        self._max_tokens = CACHED_IMAGES * vision.max_image_tokens
        self._entries: OrderedDict[bytes, tuple[int, Value]] = OrderedDict()  # the least recently used first

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entries

    def add(self, digest: bytes, num_tokens: int, value: Value) -> None:
        self._entries[digest] = num_tokens, value
        while sum(size for size, _ in self._entries.values()) > self._max_tokens:
            self._entries.popitem(last=False)

    def use(self, digest: bytes) -> Value:
        self._entries.move_to_end(digest)
        return self._entries[digest][1]

    def clear(self) -> None:
        self._entries.clear()
