"""What the worker asks of a model family.

`family.py` says how one is made. Models and caches are trees of frozen dataclasses and tuples, so
`finback_kernels.op.tensors_in` finds every tensor they hold.

A model that is served with `Config.vision` also has a `tower`, the protocol of `worker/images.py`.

All the ranks of a replica run `body` and `tail` together, and those of an attention group `logits`. Results are the
same on every rank of the group.

In a pipeline a model is one stage's part: its layers, with their caches. It starts from `Step.received` unless it is
the first. Unless it is the last it ends with `Step.hand_on`, and its `tail` runs only if the next cut has a tail part.
"""

from typing import Any, Protocol

from torch import Tensor

from finback.models.crossing import Crossing
from finback.models.kv_cache import ModelCache, Pools
from finback.models.step import Step


class Model(Protocol):
    def declare_cache(self, pools: Pools) -> ModelCache:
        """Takes every tensor of the KV cache, the drafter's too, from `pools`."""

    def declare_crossing(self, cut: int) -> Crossing:
        """What a pipeline stage that starts at layer `cut` needs of the one before it."""

    def body(self, step: Step, cache: ModelCache) -> Any:
        """Runs every token up to the last write to the main pool. Returns a tree of tensors [T, ...] for `tail`."""

    def tail(self, step: Step, cache: ModelCache, carried: Any) -> Tensor:
        """Runs the rest on this step's part of the body's results; returns final hidden states [T, D]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, D] to float32 [N, V]."""

    def counters(self) -> dict[str, int]:
        """Running totals for `/server_info`. Reading them waits for the device."""
