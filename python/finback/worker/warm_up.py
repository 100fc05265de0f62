"""Reaches every kernel variant before the first request, so that nothing compiles while serving.

Variants depend on shapes and on the context bound, never on values. So most passes here hold only padding: they need
no pages, write to none, and still allocate what a real step of their size would.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm import tqdm

from finback.messages.requests import Image, LogprobParams
from finback.scheduler.manual import ManualBatch
from finback.worker.layout import Stage, StageShape
from finback.worker.op_watch import OpWatch
from finback.worker.outputs import BodyOutput, ModelOutput
from finback.worker.runner import ModelRunner
from finback.worker.sampler import GrammarBitmask
from finback_kernels.sampling.masking import WORD_BITS

MAX_LOGPROB_TOKENS = 256  # prompt logprobs make their logits in blocks of at most this many tokens


@dataclass(frozen=True)
class _SweepingHost:
    """Only a model's eager calls depend on the context, so one pass can stand for a pass at each of several."""

    contexts: tuple[int, ...]

    @property
    def max_context(self) -> int:
        return max(self.contexts)

    def eagerly(self, function: Callable[..., None], *args: Any) -> None:
        for context in self.contexts:
            function(context, *args)

    def between_segments(self, function: Callable[..., None], *args: Any) -> None:
        function(*args)


def warm_up(runner: ModelRunner, *, quiet: bool) -> dict[str, list[str]]:
    """Returns the kernels that each op has launched."""
    watch = OpWatch(runner.device)
    if runner.stages.config.dtype != "float32":  # whose forward pass has no kernels of ours
        for shape, contexts in tqdm(sweeps(runner), desc="Warming up kernels", unit="pass", disable=quiet):
            # Watching costs time, and the other passes only reach more variants of the same kernels.
            with watch.watching() if shape.num_tokens.bit_count() == 1 else nullcontext():
                run_padding(runner, shape, *contexts)
    with watch.watching():
        _serve_one_request(runner)
        if runner.stages.samples:
            sample_under_a_mask(runner)
    _see_an_image(runner)
    runner.reset()
    return {op: sorted(kernels) or ["PyTorch"] for op, kernels in sorted(watch.kernels.items())}


def passes(runner: ModelRunner) -> list[tuple[StageShape, int]]:
    """Each size at a short and at the longest context, and the extreme sizes at the contexts between.

    The largest come first, so that the others fit in the memory that those have made the allocator reserve.
    """
    config, max_num_reqs, limit = runner.stages.config, runner.capacity.max_num_reqs, runner.context_limit
    longest_step = min(config.max_step_tokens, max_num_reqs * limit)
    contexts = [context for power in range(8, 32, 2) if (context := 2**power + 1) < limit]
    found = []
    sizes = {Stage.PREFILL: longest_step, Stage.DECODE: max_num_reqs * config.verify_width}
    for stage, largest in (sizes | ({Stage.DRAFT: max_num_reqs} if runner.stages.speculator else {})).items():
        for size in ladder(largest):
            between = contexts if size in (1, largest) else []
            shape = StageShape.of_bucket(stage, size, config, max_num_reqs)
            found += [(shape, context) for context in (limit, *between, 1)]
    return found


def sweeps(runner: ModelRunner) -> list[tuple[StageShape, list[int]]]:
    """The passes, with those of one shape joined."""
    contexts: dict[StageShape, list[int]] = {}
    for shape, context in passes(runner):
        contexts.setdefault(shape, []).append(context)
    return list(contexts.items())


def ladder(largest: int) -> list[int]:
    """Each power of two and the odd size above it: thresholds lie at the former, and kernels may favour them."""
    sizes = {min(2**power + extra, largest) for power in range(largest.bit_length() + 1) for extra in (0, 1)}
    return sorted(sizes, reverse=True)


def run_padding(runner: ModelRunner, shape: StageShape, *contexts: int) -> None:
    stages, host = runner.stages, _SweepingHost(contexts)
    output = stages.run(shape, host)
    if isinstance(output, BodyOutput):
        output = stages.run(replace(shape, stage=Stage.TAIL), host, output.carried)
    if isinstance(output, ModelOutput) and shape.num_tokens <= MAX_LOGPROB_TOKENS:
        stages.model.logits(output.hidden)


def sample_under_a_mask(runner: ModelRunner) -> None:
    stages, vocab_size = runner.stages, runner.stages.config.model.vocab_size
    padding = stages.tables.buffer.new_zeros(1)
    masks = GrammarBitmask(padding.new_zeros(1, -(-vocab_size // WORD_BITS)), padding)
    sampler = stages.speculator or stages.sampler
    sampler.sample(padding.new_zeros(1, vocab_size, dtype=torch.float32), padding, padding, masks=masks)


def _see_an_image(runner: ModelRunner) -> None:
    """The first position of the largest, for which the tower runs whole and so takes its memory now."""
    if (vision := runner.stages.config.vision) is None:
        return
    canvas = vision.largest_canvas
    image = Image(0, vision.num_tokens(canvas), b"", *canvas, bytes(3 * canvas.width * canvas.height))
    batch = ManualBatch(runner.stages.config, runner.capacity)
    runner.launch(batch.plan([(batch.add([vision.image_token_id], images=(image,)), 1)])).result()


def _serve_one_request(runner: ModelRunner) -> None:
    """Covers what lies around the stages: uploads, sampling after a prefill, logprobs, and cutting drafts."""
    batch = ManualBatch(runner.stages.config, runner.capacity)
    request = batch.add([0] * min(2, runner.context_limit), LogprobParams(prompt_from=1, num_top=2, token_ids=(0,)))
    for _ in range(min(3, runner.context_limit)):
        runner.launch(batch.plan([(request, 1)], bucketed=False)).result()
    if runner.stages.speculator and not runner.stages.pipe and runner.context_limit > 4:  # a pipeline's host cuts
        runner.launch(batch.plan([(request, 2)], bucketed=False, num_cut_drafts=1)).result()
