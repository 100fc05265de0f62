"""What all the layers of a DeepSeek model have in common."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from finback.models.side_stream import SideStream
from finback.models.weight_loader import WeightLoader

HfConfig = TypeVar("HfConfig")


@dataclass(frozen=True)
class Common(Generic[HfConfig]):
    hf_config: HfConfig
    side: SideStream
    expert_usage: Tensor  # what the routers count in
    quantize: bool

    def for_drafter(self) -> "Common[HfConfig]":
        """Its routers count apart, so that the counters describe the target alone."""
        return replace(self, expert_usage=torch.zeros_like(self.expert_usage))

    def counters(self) -> dict[str, int]:
        return dict(zip(("experts_hit", "expert_calls"), self.expert_usage.tolist(), strict=True))


def make_common(hf_config: HfConfig, root: WeightLoader, quantize: bool = False) -> Common[HfConfig]:
    """The run-time quantisers are on in bfloat16; `quantize` turns them on in float32 too."""
    usage = torch.zeros(2, dtype=torch.int64, device=root.device)
    return Common(hf_config, SideStream(root.device), usage, quantize or root.dtype != torch.float32)
