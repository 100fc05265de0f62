"""A drafter whose acceptance pattern a test chooses, around any model. It is safe to capture."""

from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from finback.config.speculation import SpeculativeConfig
from finback.models.drafter import Drafts
from finback.worker.worker import load_model
from support.runner import Driver


def with_drafter(config, num_drafts, drafter="dspark", **settings):
    return msgspec.structs.replace(
        config, speculation=SpeculativeConfig(drafter=drafter, num_drafts=num_drafts, **settings)
    )


@dataclass(frozen=True)
class ScriptedTarget:
    """The tables are indexed by request row and position."""

    model: object
    right_ids: Tensor
    num_right: Tensor  # how many drafts after an anchor at this position are right
    confidences: Tensor  # [rows, drafts]
    wrong_by: Tensor  # [1] what a wrong draft adds to the right id
    vocab_size: int
    kept_width = 0

    def __getattr__(self, name):
        return getattr(self.model, name)

    @property
    def drafter(self):
        return self

    def tail_with_features(self, step, cache, carried):
        return (self.model.tail(step, cache, carried),) * 2

    def absorb(self, step, cache, features, next_ids):
        pass

    def draft(self, drafting, cache):
        """Only the first wrong draft is wrong, so the ones after it must be rejected though they match."""
        anchors = drafting.step(0, 1)
        req_indices, positions = anchors.req_indices[:, None], anchors.positions[:, None]
        depths = torch.arange(self.confidences.shape[1], device=req_indices.device)
        errors = (depths == self.num_right[req_indices, positions]) * self.wrong_by
        token_ids = self.right_ids[req_indices, positions + 1 + depths] + errors
        return Drafts(token_ids % self.vocab_size, self.confidences[anchors.req_indices])


class ScriptedDriver(Driver):
    def __init__(self, config):
        shape, device = (config.max_running_requests + 1, config.context_length + config.verify_width), config.device
        right_ids, num_right = torch.zeros(2, *shape, dtype=torch.int32, device=device)
        confidences = torch.zeros(shape[0], config.speculation.num_drafts, device=device)
        tables = (right_ids, num_right, confidences, right_ids.new_ones(1))
        self.target = ScriptedTarget(load_model(config), *tables, config.model.vocab_size)
        super().__init__(config, self.target)

    def start_scripted(self, prompt, output, num_right, logprob_params=None, confidences=0.0, **options):
        """`num_right` is one count for all anchors, or a list with one for each token of `output`."""
        sequence = self.start(prompt, logprob_params, **options)
        req_index, span = sequence.running.req_index, slice(len(prompt), len(prompt) + len(output))
        self.target.right_ids[req_index, span] = torch.tensor(output)
        self.target.num_right[req_index, span] = torch.tensor(num_right)
        self.target.confidences[req_index] = torch.tensor(confidences)
        return sequence
