"""The steps that go through the model's own weights: a prefill, a decode step, and one of a single request."""

from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from finback.config import Config
from finback.config.window import pages_for
from finback.messages.plans import Capacity, Plan
from finback.messages.requests import LogprobParams
from finback.scheduler.manual import ManualBatch
from finback.tokenizer.codec import Codec

LENGTHS = (272, *[4] * 15)  # enough tokens for the kernels of a prefill


def with_room_for_prompts(config: Config) -> Config:
    return replace(
        config,
        context_length=max(config.context_length, 2 * max(LENGTHS)),
        max_running_requests=len(LENGTHS),
        chunked_prefill_size=sum(LENGTHS),
        cuda_graph_bs_decode=(),
        cuda_graph_bs_prefill=(),
        cuda_graph_bs_tail=(),
    )


class Prompts:
    """Pieces of one text. Each attention group takes other pieces, so that tokens which reach the wrong one show."""

    def __init__(self, config: Config, text: str, group: int) -> None:
        self._config = config
        first, ids = _encode(config, text)
        source = islice(cycle(ids), 7 * group, None)
        self._prompts = [[*first, *islice(source, length - len(first))] for length in LENGTHS]

    @property
    def capacity(self) -> Capacity:
        config = self._config
        num_pages = sum(pages_for(length + 2 * config.verify_width, config.page_size) for length in LENGTHS)
        return Capacity(len(LENGTHS), num_pages, num_pages if config.model.window else 0)

    def plans(self) -> Iterator[Plan]:
        batch, width = ManualBatch(self._config, self.capacity), self._config.verify_width
        requests = [batch.add(prompt, LogprobParams(), exact=True) for prompt in self._prompts]
        yield batch.plan(list(zip(requests, LENGTHS, strict=True)), bucketed=False)
        yield batch.plan([(request, width) for request in requests], bucketed=False)
        yield batch.plan([(requests[0], width)], bucketed=False)


def _encode(config: Config, text: str) -> tuple[list[int], list[int]]:
    """What a sequence begins with, and the text's ids. They are random if the model has no tokenizer."""
    folder, vocab_size = Path(config.tokenizer_folder), config.model.vocab_size
    if config.skip_tokenizer_init or not (folder / "tokenizer.json").is_file():
        return [], np.random.default_rng(0).integers(vocab_size, size=sum(LENGTHS)).tolist()
    codec = Codec(folder)
    first, ids = codec.encode([codec.named_tokens().get("bos_token", ""), text], add_special_tokens=False)
    return first[:1], [token_id % vocab_size for token_id in ids] or [0]
