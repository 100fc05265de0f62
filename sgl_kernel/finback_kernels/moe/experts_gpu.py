"""An expert is two GEMMs: gate and up with SwiGLU, and down."""

from torch import Tensor

from finback_kernels import providers
from finback_kernels.formats import Rows
from finback_kernels.gemm.linear_gpu import gemm
from finback_kernels.gemm.tilings import Lists
from finback_kernels.moe import narrow_experts
from finback_kernels.moe.experts import Experts
from finback_kernels.moe.router import Routing


def shared_expert(x: Rows, experts: Experts) -> Tensor:
    hidden = gemm(x, experts.gate_up, limit=experts.limit, aside=True)
    return gemm(hidden, experts.down, aside=True)


def routed_experts(x: Rows, routing: Routing, experts: Experts) -> Tensor:
    lists = Lists.of(routing, experts.num_shards)
    if providers.choose("routed_experts", x.values.device, x, lists, experts) == narrow_experts.SOURCE:
        return narrow_experts.launch(x, lists, experts).unflatten(0, routing.experts.shape)
    hidden = gemm(x, experts.gate_up, lists, experts.limit)
    return gemm(hidden, experts.down, lists._replace(settled=True)).unflatten(0, routing.experts.shape)
