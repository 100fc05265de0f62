"""What the stages of a step return. Every tensor has a leading axis of tokens, except `SamplerOutput.runs`."""

from typing import Any, NamedTuple

from torch import Tensor

from finback.worker.sampler import GrammarBitmask


class BodyOutput(NamedTuple):
    """A prefill's output under decoder replay."""

    carried: Any  # what `Model.body` returns


class TokenInfo(NamedTuple):
    """What sampling needs of each token besides its logits."""

    positions: Tensor
    req_indices: Tensor | None = None  # under speculation, where a segment samples several tokens
    features: Tensor | None = None  # likewise: what the drafter keeps of a request's last accepted token

    def select(self, indices: Tensor) -> "TokenInfo":
        return TokenInfo._make(None if part is None else part.index_select(0, indices) for part in self)


class ModelOutput(NamedTuple):
    """A tail's output, or a prefill's if it runs the whole model."""

    hidden: Tensor
    tokens: TokenInfo


class SamplerOutput(NamedTuple):
    """A decode stage's output, or what is sampled after another stage."""

    tokens: TokenInfo
    logits: Tensor  # [T, V], raw
    token_ids: Tensor  # [T]
    masks: GrammarBitmask | None = None
    runs: Tensor | None = None  # under speculation, one for each sampling segment


# A draft leaves its results in the tables, and a pipeline stage before the last in its outlet.
StageOutput = BodyOutput | ModelOutput | SamplerOutput | None
