"""The steps that the sample model runs: real requests, at every size at which a launcher may choose another kernel."""

from collections.abc import Iterator

import numpy as np
import torch

from finback.config import Config
from finback.config.vision import Size
from finback.config.window import pages_for
from finback.messages.plans import Capacity, Plan
from finback.messages.requests import Image, LogprobParams, Sampling
from finback.scheduler.manual import GREEDY, ManualBatch, ManualRequest
from finback.worker.runner import ModelRunner
from finback.worker.sampler import GrammarBitmask
from finback.worker.self_test.sample import selective_context
from finback.worker.warm_up import ladder
from finback_kernels.sampling.masking import WORD_BITS

SAMPLINGS = (
    GREEDY,
    Sampling(seed=1),
    Sampling(seed=2, temperature=0.7, top_p=0.9),
    Sampling(seed=3, top_k=20, min_p=0.01),
    Sampling(seed=4, frequency_penalty=0.5, presence_penalty=0.5, repetition_penalty=1.2, logit_bias=((5, 4.0),)),
)


class Steps:
    """One long request is prefilled in chunks of every size. Short ones join it, and ever fewer of them decode."""

    def __init__(self, config: Config) -> None:
        self._config, chunk = config, config.chunked_prefill_size
        self._prefix = [chunk] * -(-selective_context(config.model.settings) // chunk)
        self._long = sum(self._prefix) + sum(_sizes(chunk))
        num_short = config.max_running_requests - 1
        self._short = [1 + index % (2 * (chunk // max(num_short, 1)) - 1) for index in range(num_short)]

    @property
    def capacity(self) -> Capacity:
        config = self._config
        num_decoded = 1 + (len(_sizes(config.max_running_requests)) + 1) * config.verify_width
        num_pages = sum(pages_for(length + num_decoded, config.page_size) for length in (self._long, *self._short))
        return Capacity(config.max_running_requests, num_pages, num_pages if config.model.window else 0)

    def plans(self) -> Iterator[tuple[str | None, Plan]]:
        """Each with its kind, or with None if it only builds the context."""
        config, random = self._config, np.random.default_rng(0)
        batch, chunk = ManualBatch(config, self.capacity), config.chunked_prefill_size

        def start(index: int, length: int) -> ManualRequest:
            prompt = random.integers(config.model.vocab_size // config.attn_tp_size, size=length)  # this rank's ids
            images = _images(config, random) if index == 0 else ()
            sampling = SAMPLINGS[index % len(SAMPLINGS)]
            return batch.add(prompt.tolist(), LogprobParams(), sampling, exact=True, images=images)

        requests = [start(index, length) for index, length in enumerate((self._long, *self._short))]
        for index, size in enumerate(self._prefix):
            yield None if index else "a first chunk", batch.plan([(requests[0], size)], bucketed=False)
        for size in _sizes(chunk):
            yield "a prefill", batch.plan([(requests[0], size)], bucketed=False)
        waiting = list(zip(requests[1:], self._short, strict=True))
        while waiting:
            count = int(np.searchsorted(np.cumsum([length for _, length in waiting]), chunk, "right")) or 1
            yield "a prefill of short prompts", batch.plan(waiting[:count], bucketed=False)
            del waiting[:count]
        for count in _sizes(len(requests)):
            segments = [(request, config.verify_width) for request in requests[:count]]
            yield "a decode step", batch.plan(segments, bucketed=False)
        yield "a decode step", batch.plan([(requests[0], 1)], bucketed=False)
        if config.speculation:
            segments = [(request, config.verify_width) for request in requests]
            num_cut = -(-len(requests) * (config.verify_width - 1) // 2)
            yield "a step that drops drafts", batch.plan(segments, bucketed=False, num_cut_drafts=num_cut)


def _images(config: Config, random: np.random.Generator) -> tuple[Image, ...]:
    """One of the smallest, at the start of the prompt."""
    if (vision := config.vision) is None:
        return ()
    canvas = vision.canvas_for(Size(1, 1))
    return (Image(0, vision.num_tokens(canvas), b"", *canvas, random.bytes(3 * canvas.width * canvas.height)),)


def _sizes(largest: int) -> list[int]:
    """Warm-up's, then three in each octave, and seven from 256 up: a dense tile may serve a range of only a tenth."""
    eighths = (eighth for eighth in range(8 * largest.bit_length(), 32, -1) if eighth % 8)
    between = (round(2 ** (eighth / 8)) for eighth in eighths if eighth > 64 or eighth % 2 == 0)
    return [*ladder(largest), *(size for size in between if size < largest)]


def sample_under_masks(runner: ModelRunner) -> None:
    """As a grammar would, but with random masks."""
    stages, vocab_size = runner.stages, runner.stages.config.model.vocab_size
    generator, req_indices = torch.Generator().manual_seed(0), stages.tables.buffer.new_ones(1)
    words = torch.randint(-(2**31), 2**31, (1, -(-vocab_size // WORD_BITS)), dtype=torch.int32, generator=generator)
    logits = torch.randn(1, vocab_size, generator=generator)
    masks = GrammarBitmask(words.to(runner.device), torch.zeros_like(req_indices))
    stages.sampler.sample(logits.to(runner.device), req_indices, req_indices, masks=masks)
