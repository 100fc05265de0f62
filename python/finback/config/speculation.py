"""How a server speculates."""

from typing import Literal

import msgspec


class SpeculativeConfig(msgspec.Struct, frozen=True, kw_only=True):
    drafter: Literal["dspark", "mtp"]
    num_drafts: int  # for each request and step
    graphed: bool = True  # drafting replays graphs, if decoding does
    # A step with more verify tokens than this runs only the likeliest drafts. None if all are always verified.
    full_verify_rows: int | None = None

    @property
    def lookahead(self) -> int:
        """How many tokens after its own a position's KV depends on."""
        return int(self.drafter == "mtp")
