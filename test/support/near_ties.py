"""Draws prompts whose float32 output cannot depend on the order of a sum, since none of its choices is nearly a tie."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from finback.messages.requests import LogprobParams
from finback_kernels.indexer import entries as indexer
from finback_kernels.moe import router
from support.runner import Driver, tiny_config

LEAST_MARGIN = 3e-5  # as for the goldens' prompts
LEAST_TOKEN_MARGIN = 1e-3  # between the two best logprobs, which may each be off by 1e-4


def least_margin(scores, count):
    """The least gap between a row's last chosen score and its next, over the row's largest magnitude."""
    if scores.shape[1] <= count:
        return torch.inf
    ranked = scores.topk(count + 1).values
    gaps = (ranked[:, -2] - ranked[:, -1]) / scores.nan_to_num(posinf=0, neginf=0).abs().amax(1).clamp(min=1e-30)
    return gaps.nan_to_num(nan=torch.inf).min().item()


@contextmanager
def noting_margins(margins):
    """Appends those of the indexer's entries and blocks, and of the router's experts."""
    best, route = indexer._best, router.route.twin

    def noting_best(scores, count):
        margins.append(least_margin(scores, count))
        return best(scores, count)

    def noting_route(x, gate, *rest):
        scores = torch.nn.functional.softplus(x @ gate.weight.T).sqrt()
        margins.append(least_margin(scores + gate.bias, gate.num_chosen))
        return route(x, gate, *rest)

    with patch.object(indexer, "_best", noting_best), patch.object(router.route, "twin", noting_route):
        yield


class SoloRuns:
    """The tiny V4.1 on one eager rank, a request at a time, with no prefix cache and no drafter."""

    def __init__(self):
        self._driver = Driver(tiny_config())

    def run(self, prompt, num_tokens):
        """The greedy ids and their logprobs, or None if some choice was nearly a tie."""
        driver, margins = self._driver, []
        driver.reset()
        sequence = driver.start(prompt, LogprobParams(num_top=2))
        with noting_margins(margins):
            driver.prefill([sequence])
            while min(margins) >= LEAST_MARGIN and len(sequence.token_ids) < num_tokens:
                driver.decode([sequence], 1)
        leads = [entry.top_logprobs[0] - entry.top_logprobs[1] for entry in sequence.output_logprobs]
        is_clear = min(margins) >= LEAST_MARGIN and min(leads) >= LEAST_TOKEN_MARGIN
        return (sequence.token_ids, sequence.logprobs) if is_clear else None
