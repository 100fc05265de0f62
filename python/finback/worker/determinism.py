"""Holds deterministic inference to its promise at start-up, with this launch's weights, cards, graphs and links."""

import logging
import time
from collections.abc import Iterator

import numpy as np
import torch

from finback.config.window import pages_for
from finback.errors import StartupError
from finback.messages.plans import StepResult
from finback.messages.requests import LogprobParams, Logprobs
from finback.scheduler.manual import ManualBatch, ManualRequest, Segment
from finback.worker.graphs.replay_check import CONTEXT_PER_TOP_K
from finback.worker.layout import int32s
from finback.worker.runner import ModelRunner
from finback.worker.warm_up import ladder
from finback_kernels.gpu import cards

logger = logging.getLogger(__name__)

_FLAG = "--enable-deterministic-inference"
_PROBE_TOKENS = 16  # the most that the probe has in a step of each size
_NUM_TOP = 4


def require_hopper(device: torch.device) -> None:
    if cards.Feature.WGMMA not in cards.features(device):
        name = torch.cuda.get_device_name(device)
        raise StartupError(f"{_FLAG} needs the kernels of a Hopper GPU, such as an H100 or H200, not {name}")


def require_tiles(slow_matrices: list[str]) -> None:
    if slow_matrices:
        raise StartupError(f"{_FLAG} needs the tiled GEMM, which does not serve {'; '.join(slow_matrices)}")


class DeterminismCheck:
    """One request, the probe, is prefilled and decoded beside others in steps of every size, and then scored alone.

    Every rank plans the same steps, whatever their results. The probe runs the late layers throughout.
    """

    def __init__(self, runner: ModelRunner) -> None:
        config, capacity = runner.stages.config, runner.capacity
        self._runner, self._random = runner, np.random.default_rng(0)
        num_pages = capacity.num_pages // 2  # for the probe, and as many for the others
        if config.model.window:
            num_spare = capacity.num_window_pages - pages_for(config.model.window, config.page_size) - 2
            num_other_pages = min(num_pages, num_spare)
        else:
            num_other_pages = num_pages
        room = min(runner.context_limit, num_pages * config.page_size)
        self._longest_step = min(config.chunked_prefill_size, num_other_pages * config.page_size, room)
        self._has_company = capacity.max_num_reqs > 1
        self._prefills = ladder(self._longest_step)
        self._decodes = ladder(min(capacity.max_num_reqs, num_other_pages // 2, self._longest_step))
        num_checked = sum(min(size, _PROBE_TOKENS) for size in self._prefills) + len(self._decodes) + 1
        self._context = min(CONTEXT_PER_TOP_K * config.model.settings["index_topk"], room - num_checked)
        if self._context < 0 or num_other_pages < 2:
            raise StartupError(f"{_FLAG} has no room for its check; raise --context-length or --max-total-tokens")

    def run(self) -> None:
        began = time.perf_counter()
        measured = self.measure()
        for place, first, second in measured:
            if first != second:
                raise StartupError(
                    f"{_FLAG} failed its check on {self._runner.device}: a token's logprobs are {_listed(first)} in "
                    f"{place}, and {_listed(second)} alone; run `finback doctor` with the same flags, and send us "
                    "its report with this message"
                )
        seconds = time.perf_counter() - began
        logger.info("Determinism check passed: %d tokens kept their bits, in %.1f s", len(measured), seconds)

    def measure(self) -> list[tuple[str, Logprobs, Logprobs]]:
        """For each token after the context: its step among the others, its logprobs there, and those alone."""
        ids = self._random_ids(self._context + sum(min(size, _PROBE_TOKENS) for size in self._prefills))
        among_others = list(self._generate(ids))
        self._runner.reset()
        alone = self._score(ids)
        self._runner.reset()
        return [(*first, second) for first, second in zip(among_others, alone, strict=True)]

    def _generate(self, ids: list[int]) -> Iterator[tuple[str, Logprobs]]:
        """Yields the logprobs of the tokens after the context, and appends the generated ones to `ids`."""
        batch, probe = self._start(ids)
        while count := min(self._context - probe.length, max(self._longest_step - 1, 1)):
            self._step(batch, [(probe, count)])
        for size in self._prefills:
            count = min(size, _PROBE_TOKENS)
            others = (
                [batch.add(self._random_ids(size - count), exact=True)] if size > count and self._has_company else []
            )
            result = self._step(batch, [*((other, size - count) for other in others), (probe, count)])
            for other in others:
                batch.release(other)
            place = f"a prefill of {size} tokens"
            yield from ((place, entry) for entries in result.prompt_logprobs for entry in entries)
        ids.append(int(int32s(result.token_ids)[-1]))
        yield place, result.output_logprobs[len(others)]

        others = [batch.add(self._random_ids(1)) for _ in range(self._decodes[0] - 1)]
        if others:
            self._step(batch, [(other, 1) for other in others])
        for size in self._decodes:
            result = self._step(batch, [(request, 1) for request in (*others[: size - 1], probe)])
            token_id, entry = _last_sample(result, size)
            ids.append(token_id)
            yield f"a decode step of {size} requests", entry

    def _score(self, ids: list[int]) -> list[Logprobs]:
        (batch, probe), entries = self._start(ids), []
        while count := min(probe.num_unplanned_tokens, self._longest_step):
            entries += [entry for part in self._step(batch, [(probe, count)]).prompt_logprobs for entry in part]
        return entries

    def _start(self, ids: list[int]) -> tuple[ManualBatch, ManualRequest]:
        batch = ManualBatch(self._runner.stages.config, self._runner.capacity)
        return batch, batch.add(ids, LogprobParams(prompt_from=self._context + 1, num_top=_NUM_TOP), exact=True)

    def _step(self, batch: ManualBatch, segments: list[Segment]) -> StepResult:
        return self._runner.launch(batch.plan(segments)).result()

    def _random_ids(self, count: int) -> list[int]:
        return self._random.integers(self._runner.stages.config.model.vocab_size, size=count).tolist()


def _last_sample(result: StepResult, num_segments: int) -> tuple[int, Logprobs]:
    """Of a decode step without drafts."""
    if (runs := result.runs) is None:
        return int(int32s(result.token_ids)[-1]), result.output_logprobs[num_segments - 1]
    return int(int32s(runs.token_ids).reshape(num_segments, -1)[-1, 0]), runs.output_logprobs[num_segments - 1][0]


def _listed(entry: Logprobs) -> list[float]:
    return [entry.logprob, *entry.top_logprobs]
