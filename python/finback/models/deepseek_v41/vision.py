"""The image tower and its aligner, from a canvas to the vectors of its span. Every rank holds all of it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from finback.config.vision import VisionConfig
from finback.errors import StartupError
from finback.models.allocator import Allocator
from finback_kernels.elementwise.norm import rms_norm

EPS = 1e-6
# Both are fused. cuDNN's is left out, since it builds a kernel for each new size of image while the streams wait.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    @classmethod
    def allocate(cls, allocator: Allocator, name: str, num_outputs: int, num_inputs: int) -> "Affine":
        weight = allocator.values(f"{name}.weight", num_outputs, num_inputs)
        return cls(weight, allocator.values(f"{name}.bias", num_outputs))

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def _allocate_qkv(allocator: Allocator, vision: VisionConfig) -> Affine:
    """RoPE pairs a head's channels i and i + d/2. Here they become neighbours, which changes no score."""
    width = vision.hidden_size

    def paired(stored: Tensor) -> Tensor:
        halves = stored[: 2 * width].unflatten(0, (2 * vision.num_attention_heads, 2, -1))
        return torch.cat([halves.transpose(1, 2).flatten(0, 2), stored[2 * width :]])

    def allocate(name: str, *shape: int) -> Tensor:
        return allocator.place(allocator.empty(*shape), allocator.part(name, *shape), convert=paired)

    return Affine(allocate("attn.wqkv.weight", 3 * width, width), allocate("attn.wqkv.bias", 3 * width))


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
            qkv=_allocate_qkv(allocator, vision),
            output=Affine.allocate(allocator, "attn.wo", width, width),
            mlp_norm=allocator.gain("norm2.weight", width),
            gate_up=allocator.values("mlp.w1.weight", 2 * inner, width),
            down=allocator.values("mlp.w2.weight", width, inner),
            num_heads=vision.num_attention_heads,
        )

    def __call__(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.output(self._attend(rms_norm(x, self.attention_norm, EPS), turns))
        normed = rms_norm(x, self.mlp_norm, EPS)
        gate, up = (functional.linear(normed, weight) for weight in self.gate_up.chunk(2))
        return x + functional.linear(functional.silu(gate, inplace=True).mul_(up), self.down)

    def _attend(self, x: Tensor, turns: Tensor) -> Tensor:
        qkv = self.qkv(x).view(len(x), 3, self.num_heads, -1)
        pairs = torch.view_as_complex(qkv[:, :2].float().unflatten(-1, (-1, 2)))
        qkv[:, :2] = torch.view_as_real(pairs * turns[:, None, None]).flatten(-2)
        q, k, v = qkv.permute(1, 2, 0, 3)[:, None]
        return functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)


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
        patches = _tiles(self.levels[canvas.int()], self.vision.patch_size)
        num_rows, num_columns, _ = patches.shape
        x, turns = self.patch_projection(patches.flatten(0, 1)), self._turns(num_rows, num_columns)
        with sdpa_kernel(ATTENTION_BACKENDS):
            for block in self.blocks:
                x = block(x, turns)
        grid, ratio = rms_norm(x, self.norm, EPS).view(num_rows, num_columns, -1), self.vision.downsample_ratio
        cells = _tiles(functional.pad(grid, (0, 0, 0, -num_columns % ratio, 0, -num_rows % ratio)), ratio)
        first, second = self.aligner
        rows = torch.cat([second(functional.gelu(first(cells))), self.newline.expand(len(cells), 1, -1)], 1)
        return torch.cat([self.start[None], rows.flatten(0, 1), self.end[None]])

    def _turns(self, num_rows: int, num_columns: int) -> Tensor:
        """Complex [patches, d/2]: half of a head's pairs turn with the patch's row, and half with its column."""
        count, device = self.vision.hidden_size // self.vision.num_attention_heads // 4, self.levels.device
        frequencies = self.vision.rope_theta ** -(torch.arange(count, device=device) / count)
        patches = torch.arange(num_rows * num_columns, device=device)[:, None]
        angles = torch.cat([patches // num_columns * frequencies, patches % num_columns * frequencies], 1)
        return torch.complex(angles.cos(), angles.sin())


def _tiles(grid: Tensor, side: int) -> Tensor:
    """Cuts [H, W, C] into squares [H / side, W / side, C * side * side], each flattened as (channel, y, x)."""
    return grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).permute(0, 2, 4, 1, 3).flatten(2)
