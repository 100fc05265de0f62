"""The image tower and its aligner, from a canvas to the vectors of its span. Every rank holds all of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from finback.config.vision import VisionConfig
from finback.errors import StartupError
from finback.models.allocator import Allocator
from finback_kernels.elementwise.gqa_layer import add_rms_norm, swiglu
from finback_kernels.vision.patch_attention import patch_attention

EPS = 1e-6


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    @classmethod
    def allocate(cls, allocator: Allocator, name: str, num_outputs: int, num_inputs: int) -> "Affine":
        weight = allocator.values(f"{name}.weight", num_outputs, num_inputs)
        return cls(weight, allocator.values(f"{name}.bias", num_outputs))

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Block:
    attention_norm: Tensor
    qkv: Affine
    output: Affine
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    num_heads: int

    @classmethod
    def allocate(cls, allocator: Allocator, vision: VisionConfig) -> "Block":
        width, inner = vision.hidden_size, vision.intermediate_size
        return cls(
            attention_norm=allocator.gain("norm1.weight", width),
            qkv=Affine.allocate(allocator, "attn.wqkv", 3 * width, width),
            output=Affine.allocate(allocator, "attn.wo", width, width),
            mlp_norm=allocator.gain("norm2.weight", width),
            gate_up=allocator.values("mlp.w1.weight", 2 * inner, width),
            down=allocator.values("mlp.w2.weight", width, inner),
            num_heads=vision.num_attention_heads,
        )

    def __call__(self, x: Tensor, update: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns the stream with an update that is still to be added, so that the next norm adds it."""
        x, normed = add_rms_norm(x, update[:, None], 1.0, self.attention_norm, EPS)
        update = self.output(patch_attention(self.qkv(normed).view(len(x), 3, self.num_heads, -1), rotations))
        x, normed = add_rms_norm(x, update[:, None], 1.0, self.mlp_norm, EPS)
        return x, functional.linear(swiglu(functional.linear(normed, self.gate_up)), self.down)


@dataclass(frozen=True)
class Tower:
    vision: VisionConfig
    levels: Tensor  # [256]: what each byte becomes
    patch_projection: Affine
    blocks: tuple[Block, ...]
    norm: Tensor
    aligner: tuple[Affine, Affine]
    start: Tensor
    newline: Tensor
    end: Tensor

    @classmethod
    def allocate(cls, root: Allocator, vision: VisionConfig, hidden_size: int) -> "Tower":
        if not root.holds("vision.norm.weight"):
            raise StartupError(
                "config.json describes an image tower, whose tensors the checkpoint lacks; pass --language-model-only"
            )
        own, width = root.below("vision"), vision.hidden_size
        levels = ((torch.arange(256) / 255 - 0.5) / 0.5).bfloat16()  # rounded so in float32 too
        return cls(
            vision=vision,
            levels=levels.to(root.device, root.dtype),
            patch_projection=Affine.allocate(own, "patch_embed.proj", width, 3 * vision.patch_size**2),
            blocks=tuple(Block.allocate(own.below(f"blocks.{n}"), vision) for n in range(vision.num_hidden_layers)),
            norm=own.gain("norm.weight", width),
            aligner=(
                Affine.allocate(root, "aligner.w1", hidden_size, width * vision.downsample_ratio**2),
                Affine.allocate(root, "aligner.w2", hidden_size, hidden_size),
            ),
            start=root.values("image_start", hidden_size),
            newline=root.values("image_newline", hidden_size),
            end=root.values("image_end", hidden_size),
        )

    def encode(self, canvas: Tensor) -> Tensor:
        """uint8 [H, W, 3] to the span's vectors [T, D]."""
        return next(span for span in self.passes(canvas) if span is not None)

    def passes(self, canvas: Tensor) -> Iterator[Tensor | None]:
        """`encode`, a layer at a time. The last yields the result."""
        patches = _tiles(self.levels[canvas.int()], self.vision.patch_size)
        num_rows, num_columns, _ = patches.shape
        update = self.patch_projection(patches.flatten(0, 1))
        rotations = self._rotations(num_rows, num_columns)
        x, ratio = torch.zeros_like(update), self.vision.downsample_ratio
        for block in self.blocks:
            x, update = block(x, update, rotations)
            if block is not self.blocks[-1]:
                yield None
        grid = add_rms_norm(x, update[:, None], 1.0, self.norm, EPS)[1].view(num_rows, num_columns, -1)
        cells = _tiles(functional.pad(grid, (0, 0, 0, -num_columns % ratio, 0, -num_rows % ratio)), ratio)
        first, second = self.aligner
        rows = torch.cat([second(functional.gelu(first(cells))), self.newline.expand(len(cells), 1, -1)], 1)
        yield torch.cat([self.start[None], rows.flatten(0, 1), self.end[None]])

    def _rotations(self, num_rows: int, num_columns: int) -> Tensor:
        """Cosines and sines [patches, 2, d/2]. Half of the pairs turn with the patch's row, half with its column."""
        count, device = self.vision.hidden_size // self.vision.num_attention_heads // 4, self.levels.device
        frequencies = self.vision.rope_theta ** -(torch.arange(count, device=device) / count)
        patches = torch.arange(num_rows * num_columns, device=device)[:, None]
        angles = torch.cat([patches // num_columns * frequencies, patches % num_columns * frequencies], 1)
        return torch.stack([angles.cos(), angles.sin()], 1)


def _tiles(grid: Tensor, side: int) -> Tensor:
    """Cuts [H, W, C] into squares [H / side, W / side, C * side * side], each flattened as (channel, y, x)."""
    return grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).permute(0, 2, 4, 1, 3).flatten(2)
