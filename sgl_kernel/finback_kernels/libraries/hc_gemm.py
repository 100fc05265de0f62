"""The hyper-connections' projection of many rows, by DeepGEMM."""

import torch
from torch import Tensor
from triton import cdiv

from finback_kernels.gpu import cards
from finback_kernels.libraries import entries

_TILE = 64  # the library's, of tokens and of inputs
_LEAST_TOKENS = 257  # with fewer, the launches around it cost more than it can save
_MOST_OUTPUTS = 32
_SPLITS = (16, 4, 1)  # of K. Each is compiled apart, with nvcc


def fits(values: Tensor) -> bool:
    num_tokens, n, width = values.shape
    has_tiles = n * width % _TILE == n * (n + 2) % 8 == 0 and n * width >= _SPLITS[0] * _TILE
    return num_tokens >= _LEAST_TOKENS and n * (n + 2) <= _MOST_OUTPUTS and has_tiles


def project(x: Tensor, projection: Tensor) -> tuple[Tensor, Tensor]:
    """As `narrow_gemm` with squares, for the two terms [2, N, K] of a projection.

    The terms are added and multiplied as TF32, so the products with the second are zeros. The tensor cores would
    truncate the sum, which shrinks every logit, so it is rounded first.
    """
    num_tokens, num_outputs, num_sms = len(x), projection.shape[1], cards.card_of(x.device).num_sms
    num_splits = next((count for count in _SPLITS if count * cdiv(num_tokens, _TILE) <= 2 * num_sms), 1)
    weight = projection.sum(0, dtype=torch.float32)
    weight.view(torch.int32).add_(1 << 12).bitwise_and_(-1 << 13)
    products, squares = weight.new_empty(num_splits, num_tokens, num_outputs), weight.new_empty(num_splits, num_tokens)
    entries.load(entries.HC_GEMM).tf32_hc_prenorm_gemm(x, weight, products, squares, num_splits)
    return torch.nn.functional.pad(products.transpose(0, 1), (0, num_outputs)).contiguous(), squares.T.contiguous()
