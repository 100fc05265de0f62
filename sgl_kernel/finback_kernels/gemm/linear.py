"""Linear layers on quantised and plain weights. Products accumulate in float32."""

import torch
from torch import Tensor

from finback_kernels.formats import Format, Matrix, Rows
from finback_kernels.op import op


@op
def quantize_rows(x: Tensor, quantize: bool, num_groups: int = 1) -> Rows:
    """Applies Q8 to contiguous `x` [T, G * K]."""
    return Rows(Format.Q8.round(x, quantize), torch.ones(len(x), num_groups, device=x.device))


@op
def linear(x: Rows, weight: Matrix) -> Tensor:
    """Applies weight g to group g of each row: [T, G * K] to [T, G * N] in the activation dtype."""
    groups = x.dequantize().unbind(1)
    return torch.cat([group @ weight.dequantize(index).T for index, group in enumerate(groups)], -1).to(x.dtype)


@op
def quantized_linear(x: Tensor, weight: Matrix, quantize: bool) -> Tensor:
    """`linear` of `quantize_rows`, for an input that no other GEMM reads."""
    return linear.twin(quantize_rows.twin(x, quantize, x.shape[1] // weight.num_inputs), weight)


@op
def plain_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Applies an unquantised weight [N, K]; returns float32 [T, N]."""
    return x.float() @ weight.float().T
