"""How a server speculates."""

from typing import Literal

import msgspec


class SpeculativeConfig(msgspec.Struct, frozen=True, kw_only=True):
    drafter: Literal["dspark", "mtp"]
    num_drafts: int  # for each request and step
    graphed: bool = True  # drafting replays graphs, if decoding does
    # A step of more tokens than this, with all its drafts, runs only those that pay. None if all are always verified.
    full_verify_rows: int | None = None

    @property
    def lookahead(self) -> int:
        """How many tokens after its own a position's KV depends on."""
        return int(self.drafter == "mtp")

    @property
    def has_confidences(self) -> bool:
        return self.drafter == "dspark"

    def may_shorten(self, num_requests: int) -> bool:
        """Whether a step of this many decoding requests may verify fewer than all their drafts."""
        return self.full_verify_rows is not None and num_requests * (self.num_drafts + 1) > self.full_verify_rows

    def depths(self, num_requests: int) -> tuple[int, ...]:
        """Those at which the drafter may run for this many requests. At 0 it only mends the last kept token's KV."""
        is_serial = self.drafter == "mtp"
        return tuple(range(self.num_drafts + 1)) if is_serial and self.may_shorten(num_requests) else (self.num_drafts,)
