"""What all the layers of a DeepSeek model have in common."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.side_stream import SideStream

HfConfig = TypeVar("HfConfig")


@dataclass(frozen=True)
class Common(Generic[HfConfig]):
    hf_config: HfConfig
    side: SideStream
    second_side: SideStream  # forked from the first
    expert_usage: Tensor  # what the routers count in
    quantize: bool

    def for_drafter(self) -> "Common[HfConfig]":
        """Its routers count apart, so that the counters describe the target alone."""
        return replace(self, expert_usage=torch.zeros_like(self.expert_usage))

    def counters(self) -> dict[str, int]:
        return dict(zip(("experts_hit", "expert_calls"), self.expert_usage.tolist(), strict=True))


def make_common(hf_config: HfConfig, root: Allocator) -> Common[HfConfig]:
    usage = torch.zeros(2, dtype=torch.int64, device=root.device)
    return Common(hf_config, SideStream(root.device), SideStream(root.device), usage, root.quantize)
