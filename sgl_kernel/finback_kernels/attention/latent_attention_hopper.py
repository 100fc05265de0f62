"""Launches the Hopper kernel of latent attention."""

from typing import NamedTuple

from torch import Tensor

from finback_kernels.attention import wide
from finback_kernels.attention.latent_attention import LatentCache

SOURCE = "latent_attention.cu"
LATENT, ROTATED = 512, 64
CHUNK = 8  # BF16 values in one load


class Arguments(NamedTuple):
    """`Arguments` in `latent_attention.cu`."""

    latents: Tensor
    q: Tensor
    rope: Tensor
    codes: Tensor
    scales: Tensor
    rotary: Tensor
    slots: Tensor
    q_stride: int
    num_items: int
    scale: float


def fits(q: Tensor, cache: LatentCache, slots: Tensor) -> bool:
    is_aligned = all(count % CHUNK == 0 for count in (q.storage_offset(), q.stride(0), q.stride(1)))
    widths = cache.latents.codes.shape[1], cache.rotary.shape[1]
    return is_aligned and widths == (LATENT, ROTATED) and wide.fits(q, slots.shape[1], idle_limit=2 / 3)


def attend(latents: Tensor, q: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor, scale: float) -> None:
    """Replaces the absorbed queries `latents` [T, H, C] by their results. `scale` takes logits to base 2."""
    arguments = Arguments(
        latents=latents,
        q=q,
        rope=rope,
        codes=cache.latents.codes,
        scales=cache.latents.scales,
        rotary=cache.rotary,
        slots=slots,
        q_stride=q.stride(0) // CHUNK,
        num_items=wide.num_items(q),
        scale=scale,
    )
    constants = {"ALL_HEADS": q.shape[1], "PLAIN": q.shape[2] - ROTATED, "TOP_K": slots.shape[1]}
    wide.launch(SOURCE, constants, latents, latents, arguments, extra_slabs=1)
