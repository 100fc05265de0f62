"""What the worker asks of a model that speculates.

With `Config.speculation` set, a family's `allocate` returns a `Target`. The drafter's weights are in the model's tree,
and its pools in the model's cache, on the same pages and slots as the target's.

A step drafts for its decoding requests, runs the target over each one's newest token (the *anchor*) and its drafts, and
lets the drafter absorb those. Rollback only lowers the request's length. So all cache state must be addressed by
position: a request may go on after any of its newest `num_drafts + 1` tokens, whatever the later ones wrote.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from finback.models.kv_cache import ModelCache
from finback.models.model import Model
from finback.models.step import Step


class Drafting(Protocol):
    """The S requests of one draft, padding last. The anchor is at position L, and the target has run all below it."""

    @property
    def depth(self) -> int:
        """How many tokens to draft for each, from 1. A drafter that makes a block at once is always asked for all."""

    @property
    def anchor_ids(self) -> Tensor:
        """int32 [S]."""

    @property
    def features(self) -> Tensor:
        """[S, `Drafter.kept_width`]: the target's features at L - 1."""

    def step(self, offset: int, width: int) -> Step:
        """S segments of `width` tokens at the positions from L + `offset`, which is -1 or more. It has no history.

        The tokens up to L have their true ids, and later ones stale ids. The drafter may write to all their slots.
        Near the context limit a token stays at the last position that has a page, with slots of -1.
        """

    def choose(self, index: int, logits: Tensor) -> Tensor:
        """Draws the token at L + 1 + `index` from float32 [S, V], as the target would. Returns valid int32 ids [S].

        Indices come in order from 0.
        """


class Drafts(NamedTuple):
    token_ids: Tensor  # int32 [S, depth]
    confidences: Tensor | None  # float32 [S, depth]: the logit of being accepted if the earlier drafts are


class Drafter(Protocol):
    """All the ranks of a replica call both methods together. Either may be captured."""

    @property
    def kept_width(self) -> int:
        """The features' width if a draft starts from those of the last kept token, else 0."""

    def absorb(self, step: Step, cache: ModelCache, features: Tensor, next_ids: Tensor) -> None:
        """Writes the drafter's KV cache for all tokens of the target's final stage, before any is accepted.

        `next_ids` [T] is the id after each token. It is only a guess for the token that will be a request's last kept
        one, so a drafter that reads it must write that token's KV again when it drafts. A step that drafts
        nothing absorbs that token again instead, if `SpeculativeConfig.lookahead` says so.
        """

    def draft(self, drafting: Drafting, cache: ModelCache) -> Drafts: ...


class Target(Model, Protocol):
    @property
    def drafter(self) -> Drafter | None:
        """None only without `Config.speculation`."""

    def tail_with_features(self, step: Step, cache: ModelCache, carried: Any) -> tuple[Tensor, Tensor]:
        """`tail`'s result, and what the drafter reads of each token: [T, width] in the model's dtype."""
