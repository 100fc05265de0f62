"""The one table that says whose kernel serves an op, from the device's features and the call's shape.

An op that is not listed has one kernel, which serves every GPU. This module needs Triton and CUDA's bindings.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from finback_kernels.attention import latent_attention_hopper as latent
from finback_kernels.attention import sparse_attention_hopper as attention
from finback_kernels.exchange import all_reduce_gpu, dispatch
from finback_kernels.gemm import few_gemm, few_plain, nvfp4_experts, nvfp4_wide, ordered_gemm, scaled_gemm, tiled_gemm
from finback_kernels.gpu import cards
from finback_kernels.gpu.cards import Feature
from finback_kernels.gpu.common import TRUSTS_TCGEN05
from finback_kernels.indexer import indexer_hopper as indexer
from finback_kernels.indexer import scaled_scores
from finback_kernels.indexer.indexer_pass import IndexerConfig
from finback_kernels.libraries import entries, flash_mla, hc_gemm, mxfp8
from finback_kernels.mhc import advance_streams, wide_boundary
from finback_kernels.moe import narrow_experts, route_few
from finback_kernels.vision import patch_attention_hopper as patches

TRITON, NCCL, CUBLAS, PYTORCH, BY_LAYOUT = "Triton", "NCCL", "cuBLAS", "PyTorch", "the weight's layout"
_CUDA, _WGMMA, _TCGEN05 = Feature.CUDA_CPP, Feature.CUDA_CPP | Feature.WGMMA, Feature.CUDA_CPP | Feature.TCGEN05
_SCALED_DOT = _TCGEN05 | Feature.SCALED_DOT


class Provider(NamedTuple):
    name: str  # a CUDA C++ file, a Triton kernel or a library's entry, under which the self-test withdraws it
    needs: Feature = Feature.NONE
    fits: Callable[..., bool] = lambda *shape: True  # takes what the op passes to `choose`
    partners: tuple[str, ...] = ()  # the other files that it launches


def _fits_indexer(config: IndexerConfig, decoding: bool) -> bool:
    return indexer.fits(config)


def _fits_prefill(config: IndexerConfig, decoding: bool) -> bool:
    return indexer.fits(config) and not decoding


def _fits_decoding(config: IndexerConfig, decoding: bool) -> bool:
    return indexer.fits(config) and decoding


# Fastest first. The last of each op serves every device and shape.
PROVIDERS = {
    "linear": (  # and the experts. It is asked when a weight is packed, whose layout then decides
        Provider(tiled_gemm.SOURCE, _WGMMA),
        Provider(TRITON),
    ),
    "linear_in_blocks": (  # of a weight that is not in tiles
        Provider(entries.MXFP8, _TCGEN05, mxfp8.fits),
        Provider(scaled_gemm.NAME, fits=lambda weight, *call: scaled_gemm.fits(weight)),
        Provider(TRITON),
    ),
    "gemm": (  # each call of those
        Provider(few_gemm.DOWN_SOURCE, _WGMMA, few_gemm.fits_down),
        Provider(few_gemm.SOURCE, _WGMMA, few_gemm.fits),
        Provider(nvfp4_wide.SOURCE, _WGMMA, nvfp4_wide.fits),
        Provider(nvfp4_experts.SOURCE, _CUDA, nvfp4_experts.fits),
        Provider(BY_LAYOUT),
    ),
    "routed_experts": (
        Provider(narrow_experts.SOURCE, _WGMMA, narrow_experts.fits),
        Provider(BY_LAYOUT),  # as two calls of the above
    ),
    "plain_linear": (
        Provider(few_plain.SOURCE, _CUDA, few_plain.fits),
        Provider(CUBLAS),
        Provider(ordered_gemm.NAME),
    ),
    "route": (
        Provider(route_few.SOURCE, _CUDA, route_few.fits),
        Provider(TRITON),
    ),
    "advance_streams": (
        Provider(wide_boundary.SOURCE, _WGMMA, partial(wide_boundary.fits, computes_pre=False)),
        Provider(advance_streams.SOURCE, _CUDA, advance_streams.fits),
        Provider(TRITON),
    ),
    "mix_coefficients": (
        Provider(advance_streams.SOURCE, _CUDA, advance_streams.projects),
        Provider(entries.HC_GEMM, _TCGEN05, hc_gemm.fits),
        Provider(TRITON),
    ),
    "hc_post_pre": (
        Provider(advance_streams.SOURCE, _CUDA, advance_streams.fits_own_read),
        Provider(wide_boundary.SOURCE, _WGMMA, partial(wide_boundary.fits, computes_pre=True)),
        Provider(TRITON),
    ),
    "sparse_attention": (
        Provider(attention.FEW_SOURCE, _CUDA, attention.fits_few),
        Provider(attention.WIDE_SOURCE, _WGMMA, attention.fits_wide),
        Provider(attention.SOURCE, _WGMMA, attention.fits),
        Provider(entries.FLASH_MLA, _TCGEN05, flash_mla.fits),
        Provider(TRITON),
    ),
    "latent_attention": (
        Provider(latent.SOURCE, _WGMMA, latent.fits),
        Provider(entries.FLASH_MLA, _TCGEN05, flash_mla.fits_latents),
        Provider(TRITON),
    ),
    "patch_attention": (
        Provider(patches.SOURCE, _WGMMA, patches.fits),
        Provider(PYTORCH),
    ),
    "select_entries": (
        Provider(indexer.SCORES, _WGMMA, _fits_indexer, partners=(indexer.SELECT,)),
        Provider(entries.MQA_LOGITS, _SCALED_DOT, _fits_prefill, partners=(scaled_scores.NAME, indexer.SELECT)),
        Provider(scaled_scores.NAME, _SCALED_DOT, _fits_decoding, partners=(indexer.SELECT,)),
        Provider(indexer.SELECT, _CUDA, _fits_indexer),  # after Triton's scores
        Provider(TRITON),
    ),
    # These are asked at start-up, before their links are checked.
    "custom_all_reduce": (
        Provider(all_reduce_gpu.SOURCE, _CUDA),
        Provider(NCCL),
    ),
    "exchange_experts": (
        Provider(tiled_gemm.SOURCE, _WGMMA),
        Provider(dispatch.SOURCE, _CUDA, partners=(scaled_gemm.NAME,)),
        Provider(NCCL),
    ),
    "mega_moe": (  # of FP4 experts; their layout then decides
        Provider(entries.MEGA_MOE, _TCGEN05),
        Provider(BY_LAYOUT),
    ),
}

# All that deterministic inference may use. Each serves every number of rows then, with one order of summation.
DETERMINISTIC = {
    tiled_gemm.SOURCE,
    ordered_gemm.NAME,
    wide_boundary.SOURCE,
    attention.WIDE_SOURCE,
    attention.SOURCE,
    latent.SOURCE,
    patches.SOURCE,
    indexer.SCORES,
    indexer.SELECT,
    all_reduce_gpu.SOURCE,
    TRITON,
    PYTORCH,  # the image tower sees one image at a time
    NCCL,  # which then only moves rows
    BY_LAYOUT,
}


def _untrusted_features(device: torch.device) -> Feature:
    """Triton lowers a product of two scaled operands to `tcgen05`, whatever `DISABLE_MMA_V5` says."""
    return Feature.SCALED_DOT if not TRUSTS_TCGEN05 and cards.capability(device)[0] == 10 else Feature.NONE


def _is_usable(provider: Provider, device: torch.device) -> bool:
    name, needs, _, partners = provider
    return (
        cards.can_run((name, *partners), needs, device)
        and not needs & _untrusted_features(device)
        and (name not in entries.ENTRIES or entries.is_installed(name))
        and (name in DETERMINISTIC or not cards.is_deterministic(device))
    )


def usable(device: torch.device) -> set[str]:
    """The names of the providers that the device can run and that are installed."""
    return {row.name for rows in PROVIDERS.values() for row in rows if _is_usable(row, device)}


def choose(op: str, device: torch.device, *shape: Any) -> str:
    """The name of the op's first usable provider that fits."""
    return next(row.name for row in PROVIDERS[op] if _is_usable(row, device) and row.fits(*shape))
