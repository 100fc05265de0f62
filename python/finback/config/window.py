"""The KV cache's pools, and how a sliding window falls on pages: the worker sizes the window pool by that."""

from dataclasses import dataclass
from enum import IntEnum

from finback.config.server import Config

STEPS_IN_FLIGHT = 2  # of one decoding request. In a pipeline it has one, and the draft for the next


class Pool(IntEnum):
    """Each has its own pages and page table."""

    MAIN = 0  # state that grows with the context
    WINDOW = 1  # state that only the next few tokens read


def pages_for(num_tokens: int, page_size: int) -> int:
    return -(-num_tokens // page_size)


@dataclass(frozen=True)
class WindowShape:
    page_size: int
    reach_pages: int  # the window pages below a page boundary that resuming there needs
    cached: bool  # whether the prefix cache keeps window pages
    lag: int  # tokens by which a prefix hit stops short of a prompt's end, which cached tails have to allow for
    unsettled: int  # the most tokens of a decoding request whose KV may yet change

    @classmethod
    def of(cls, config: Config) -> "WindowShape":
        window = config.model.window
        cached = window > 0 and not (config.disable_radix_cache or config.enable_encoder_swa_bounded_replay)
        lag = window if cached and config.enable_decoder_swa_bounded_replay else 0
        unsettled = STEPS_IN_FLIGHT * config.verify_width + (config.speculation.lookahead if config.speculation else 0)
        return cls(config.page_size, pages_for(window, config.page_size), cached, lag, unsettled)

    @property
    def pages_per_request(self) -> int:
        """What a running request is entitled to, and so the least pool that serves every request."""
        return self.reach_pages + pages_for(self.page_size - 1 + self.lag + self.unsettled, self.page_size)

    def first_needed(self, length: int) -> int:
        """The index of the lowest page that a sequence of this length, or a prompt that extends it, resumes from."""
        return max(0, (length - self.lag) // self.page_size - self.reach_pages)
