"""Gives a step the vectors of its image positions, from the model's tower or from a cache of its results."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from finback.config import Config
from finback.config.vision import ImageCache, VisionConfig
from finback.messages.plans import Plan
from finback.messages.requests import Image
from finback.worker.layout import StageLayout
from finback.worker.sampler import upload


class Tower(Protocol):
    def passes(self, canvas: Tensor) -> Iterator[Tensor | None]:
        """Takes uint8 [H, W, 3], and yields after each layer: None, and after the last the span's vectors [T, D]."""


def empty_vectors(config: Config, device: torch.device, *, has_tower: bool) -> Tensor:
    """A row for each token of the largest step. Graphs read it, so text and images share them."""
    num_tokens = max((config.max_step_tokens, *config.cuda_graph_bs_prefill, *config.cuda_graph_bs_tail))
    dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
    return torch.zeros(num_tokens if has_tower else 0, config.model.settings["hidden_size"], dtype=dtype, device=device)


class ImageEncoder:
    """Each chunk brings its images' pixels, so the cache may drop anything at any time."""

    def __init__(self, vision: VisionConfig, tower: Tower, vectors: Tensor) -> None:
        """Steps read their images' positions from `vectors` [T, D]."""
        self._num_layers = vision.num_hidden_layers
        self._tower = tower
        self._vectors = vectors
        self._spans: ImageCache[Tensor] = ImageCache(vision)
        self._begun: bytes | None = None  # the digest of the image that is in the tower
        self._passes: Iterator[Tensor | None] = iter(())
        self._num_layers_done = 0
        self.num_encoded = 0

    def prepare(self, plan: Plan, stage: StageLayout) -> None:
        """Does a plan's work in the tower, and writes the rows of its images."""
        for layers in plan.tower_layers:
            self._advance(layers.image, layers.stop)
        for rows in plan.images:
            self._advance(rows.image, self._num_layers)
            first = int(stage.starts[rows.segment]) + rows.offset
            span = self._spans.use(rows.image.digest)
            self._vectors[first : first + rows.stop - rows.start] = span[rows.start : rows.stop]

    def forget(self) -> None:
        """For when the weights change."""
        self._spans.clear()
        self._begun, self._passes = None, iter(())

    def _advance(self, image: Image, stop: int) -> None:
        if image.digest in self._spans:
            return
        if image.digest != self._begun:
            canvas = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3).copy()
            self._passes = self._tower.passes(upload(canvas, self._vectors.device))
            self._begun, self._num_layers_done = image.digest, 0
        while self._num_layers_done < stop:
            self._num_layers_done += 1
            if (span := next(self._passes)) is not None:
                self._spans.add(image.digest, len(span), span)
                self._begun, self._passes = None, iter(())
                self.num_encoded += 1
