"""MegaMoE as an exchange's transport, for the layers whose experts its kernels can run."""

import logging
from collections import Counter
from dataclasses import dataclass

import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor

from finback.parallel.links import Link, LinkError
from finback.parallel.symmetric import MegaMoe
from finback.parallel.votes import first_problem
from finback_kernels.formats import Layout, Rows
from finback_kernels.moe.experts import Experts
from finback_kernels.moe.router import Routing

logger = logging.getLogger(__name__)

NOT_IN_TILES = "the experts are not in tiles, because their scales do not allow it or the tiled GEMM is withdrawn"


@dataclass(frozen=True)
class SymmetricTransport:
    megamoe: MegaMoe
    experts: Experts

    def __call__(self, inputs: tuple[Tensor, ...], routing: Routing, counts: tuple[int, ...]) -> Tensor:
        return self.megamoe(Rows(*inputs), routing, self.experts, max(counts))


class MegaMoePool:
    """A replica's symmetric buffers: one for all the layers of a geometry. `group` is for host tensors."""

    def __init__(self, group: dist.ProcessGroup, max_tokens: int, timeout_seconds: float, trial: MegaMoe) -> None:
        self._group = group
        self._max_tokens = max_tokens
        self._timeout_seconds = timeout_seconds
        self._trial = trial  # the start-up check's, which peers still map
        self._made: dict[tuple[int, ...], MegaMoe] = {}
        self._failure = ""  # of a rendezvous, after which none is tried
        self._refusals: list[str] = []  # for each layer, why MegaMoE does not serve it, or ""

    @property
    def in_use(self) -> bool:
        return bool(self._made)

    def transport(self, experts: Experts, num_chosen: int) -> SymmetricTransport | None:
        """Every rank must call this for each layer. None if MegaMoE cannot serve it, which is logged once."""
        tiled = experts.gate_up.layout is experts.down.layout is Layout.TILES
        untiled = first_problem("" if tiled else NOT_IN_TILES, self._group)
        key = (len(experts.down.data), experts.down.num_outputs, num_chosen)
        if key not in self._made and not (untiled or self._failure):
            try:
                made = MegaMoe.create(self._group, experts, num_chosen, self._max_tokens, self._timeout_seconds)
                self._made[key] = made
            except LinkError as error:
                self._failure = str(error)
        refusal = untiled or ("" if key in self._made else self._failure)
        if refusal and refusal not in self._refusals and self._group.rank() == 0:
            logger.warning("Not using MegaMoE in some layers: %s; NCCL serves instead", refusal)
        self._refusals.append(refusal)
        return None if refusal else SymmetricTransport(self._made[key], experts)

    def amend(self, checked: Link) -> Link:
        """The start-up check's verdict, with the layers that MegaMoE does not serve."""
        counts = Counter(filter(None, self._refusals))
        if not counts:
            return checked
        reasons = [f"in {count} of {len(self._refusals)} layers {refusal}" for refusal, count in counts.items()]
        served_by = "finback and NCCL" if self.in_use else "NCCL"
        return replace(checked, served_by=served_by, reason="; ".join(reasons), failed=bool(self._failure))
