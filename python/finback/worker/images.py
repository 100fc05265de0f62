"""Gives a step the vectors of its image positions, from the model's tower or from a cache of its results."""

from collections import OrderedDict
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from finback.config import Config
from finback.config.vision import CACHED_IMAGES
from finback.messages.plans import ImageRows
from finback.messages.requests import Image
from finback.worker.layout import StageLayout
from finback.worker.sampler import upload


class Tower(Protocol):
    def encode(self, canvas: Tensor) -> Tensor:
        """uint8 [H, W, 3] to the span's vectors [T, D]."""


class ImageEncoder:
    """Each chunk brings its images' pixels, so the cache may drop anything at any time."""

    def __init__(self, config: Config, tower: Tower, device: torch.device) -> None:
        assert config.vision is not None
        self._tower = tower
        self._device = device
        self._width = config.model.settings["hidden_size"]
        self._dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
        self._max_tokens = CACHED_IMAGES * config.vision.max_image_tokens
        self._spans: OrderedDict[bytes, Tensor] = OrderedDict()  # by digest, the least recently used first
        self.num_encoded = 0

    def vectors(self, images: tuple[ImageRows, ...], stage: StageLayout) -> Tensor:
        """[T, D], with zeros for text."""
        vectors = torch.zeros(stage.shape.num_tokens, self._width, dtype=self._dtype, device=self._device)
        for rows in images:
            first = int(stage.starts[rows.segment]) + rows.offset
            vectors[first : first + rows.stop - rows.start] = self._span(rows.image)[rows.start : rows.stop]
        return vectors

    def forget(self) -> None:
        """For when the weights change."""
        self._spans.clear()

    def _span(self, image: Image) -> Tensor:
        if image.digest not in self._spans:
            canvas = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3).copy()
            self._spans[image.digest] = self._tower.encode(upload(canvas, self._device))
            self.num_encoded += 1
            while sum(map(len, self._spans.values())) > self._max_tokens:
                self._spans.popitem(last=False)
        self._spans.move_to_end(image.digest)
        return self._spans[image.digest]
