"""MegaMoE as an exchange's transport: DeepGEMM's or ours, for the layers whose experts their kernels can run."""

import logging
from collections import Counter
from dataclasses import dataclass

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor

from finback.parallel.links import Link, LinkError
from finback.parallel.symmetric import MegaMoe, map_mega_buffer
from finback.parallel.votes import first_problem
from finback_kernels.exchange.choices import regroup
from finback_kernels.formats import Layout, Rows
from finback_kernels.libraries import mega_layout
from finback_kernels.libraries.mega_moe import Geometry, MegaBuffer, mega_moe
from finback_kernels.moe.experts import Experts
from finback_kernels.moe.router import Routing

logger = logging.getLogger(__name__)

UNFIT_SCALES = "the experts' scales are not powers of two"
_SWEEP_STEPS = 64  # each size that DeepGEMM is warmed up for is one part in so many above the last


@dataclass(frozen=True)
class SymmetricTransport:
    megamoe: MegaMoe
    experts: Experts

    def __call__(self, inputs: tuple[Tensor, ...], routing: Routing, counts: tuple[int, ...]) -> Tensor:
        return self.megamoe(Rows(*inputs), routing, self.experts, max(counts))


@dataclass(frozen=True)
class DeepGemmTransport:
    buffer: MegaBuffer
    experts: Experts

    def __call__(self, inputs: tuple[Tensor, ...], routing: Routing, counts: tuple[int, ...]) -> Tensor:
        return mega_moe(Rows(*inputs), routing, self.experts, self.buffer, sum(counts), True)[:, None]

    def warm_up(self) -> None:
        """The library compiles a kernel for each tile, with nvcc, and some tiles serve only a narrow range of sizes.

        It chooses by the number of tokens that it is told of, so one row without experts reaches them all.
        """
        geometry, device = self.buffer.geometry, self.buffer.memory.device
        codes = torch.zeros(1, geometry.hidden_size, dtype=torch.float8_e4m3fn, device=device)
        x = Rows(codes, torch.ones(1, 1, device=device))
        weights = torch.zeros(1, geometry.num_chosen, device=device)
        routing = regroup(torch.full_like(weights, -1, dtype=torch.int32), weights, 0, geometry.num_experts)
        all_tokens = self.buffer.peers.num_ranks * geometry.max_tokens
        while all_tokens:
            mega_moe(x, routing, self.experts, self.buffer, all_tokens, True)
            all_tokens -= max(all_tokens // _SWEEP_STEPS, 1)


class MegaMoePool:
    """A replica's symmetric buffers: one for all the layers of a geometry. Every rank must make each call."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        max_tokens: int,
        timeout_seconds: float,
        deep_gemm: Link | None = None,
        trials: tuple[object, ...] = (),
    ) -> None:
        """`group` is for host tensors. `deep_gemm` is that library's check at start-up, if it passed one."""
        self._group = group
        self._device = device
        self._max_tokens = max_tokens
        self._timeout_seconds = timeout_seconds
        self._deep_gemm = deep_gemm
        self._trials = trials  # the start-up checks' buffers, which peers still map
        self._made: dict[Geometry, MegaMoe] = {}
        self._reserved: dict[Geometry, MegaBuffer] = {}
        self._compiled_apart: dict[tuple[Geometry, float], DeepGemmTransport] = {}  # a layer of each, by its limit
        self._failure = ""  # of a rendezvous, after which none is tried
        self._refusals: list[str] = []  # for each layer, why MegaMoE does not serve it, or ""

    @property
    def in_use(self) -> bool:
        return bool(self._made or self._reserved)

    def reserve_deep_gemm(self, num_held: int, num_chosen: int, hidden_size: int, width: int) -> bool:
        """Whether DeepGEMM will serve a layer of such FP4 experts, which must then be in `Layout.MEGA`."""
        if self._deep_gemm is None or not mega_layout.fits(hidden_size, width, num_held, self._group.size()):
            return False
        geometry = self._geometry(num_held, num_chosen, hidden_size, width)
        if geometry not in self._reserved and not self._failure:
            try:
                self._reserved[geometry] = map_mega_buffer(self._group, self._device, self._timeout_seconds, geometry)
            except LinkError as error:
                self._failure = str(error)
        return geometry in self._reserved

    def transport(self, experts: Experts, num_chosen: int) -> SymmetricTransport | DeepGemmTransport | None:
        """None if MegaMoE cannot serve the layer, which is logged once."""
        down = experts.down
        geometry = self._geometry(len(down.data), num_chosen, down.num_outputs, down.num_inputs)
        if down.layout is Layout.MEGA:
            self._refusals.append("")
            served = DeepGemmTransport(self._reserved[geometry], experts)
            self._compiled_apart[geometry, experts.limit] = served
            return served
        unfit = first_problem("" if _has_kernels(experts) else UNFIT_SCALES, self._group)
        if geometry not in self._made and not (unfit or self._failure):
            try:
                made = MegaMoe.create(self._group, experts, num_chosen, self._max_tokens, self._timeout_seconds)
                self._made[geometry] = made
            except LinkError as error:
                self._failure = str(error)
        refusal = unfit or ("" if geometry in self._made else self._failure)
        if refusal and refusal not in self._refusals and self._group.rank() == 0:
            logger.warning("Not using MegaMoE in some layers: %s; NCCL serves instead", refusal)
        self._refusals.append(refusal)
        return None if refusal else SymmetricTransport(self._made[geometry], experts)

    def warm_up(self) -> None:
        for transport in self._compiled_apart.values():
            transport.warm_up()

    def amend(self, checked: Link) -> Link:
        """The verdict of our exchange's check, with the layers that it does not serve."""
        counts = Counter(filter(None, self._refusals))
        if not (counts or self._reserved):
            return checked
        reasons = [f"in {count} of {len(self._refusals)} layers {refusal}" for refusal, count in counts.items()]
        layers = {"DeepGEMM": self._reserved, "finback": self._made, "NCCL": counts}
        served_by = " and ".join(name for name, served in layers.items() if served)
        checked = self._deep_gemm if self._deep_gemm and self._reserved else checked
        return replace(checked, served_by=served_by, reason="; ".join(reasons), failed=bool(self._failure))

    def _geometry(self, num_held: int, num_chosen: int, hidden_size: int, width: int) -> Geometry:
        return Geometry(num_held * self._group.size(), self._max_tokens, num_chosen, hidden_size, width)


def _has_kernels(experts: Experts) -> bool:
    """Both matrices are in tiles, or both in blocks that `scaled_gemm.py` takes."""
    from finback_kernels.gemm import scaled_gemm  # imports Triton

    matrices = experts.gate_up, experts.down
    in_blocks = all(each.layout is Layout.BLOCKS and scaled_gemm.fits(each) for each in matrices)
    return in_blocks or all(each.layout is Layout.TILES for each in matrices)
