"""Words what trainers read beside logprobs, as SGLang and slime do: little-endian int32 arrays in base64."""

import base64
from array import array
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from finback.config import Config
from finback.config.choices import ChoiceShape
from finback.messages.requests import ID_BYTES, Logprobs, pack_ids
from finback.tokenizer.sequence import RequestOutput, TokenizedRequest


def _encoded(parts: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(parts)).decode()


class ExtraFields:
    """For the sequences of one request."""

    def __init__(self, config: Config, reqs: list[TokenizedRequest]) -> None:
        self._config, self._reqs = config, reqs
        self._so_far: dict[int, list[Logprobs]] = {}  # of the open sequences that ask for any

    def add(self, update: RequestOutput) -> None:
        if self._reqs[update.index].asked is not None:
            self._so_far.setdefault(update.index, []).extend(update.output_logprobs)

    def fields(self, update: RequestOutput, *, is_cumulative: bool = False) -> dict[str, Any]:
        """Follows `add`. The kept tokens go with an event's tokens, and the model's choices with the last event."""
        if (asked := self._reqs[update.index].asked) is None:
            return {}
        so_far = self._so_far.pop(update.index) if update.finish_reason else self._so_far[update.index]
        shown = so_far if is_cumulative else update.output_logprobs
        fields: dict[str, Any] = {}
        if asked.top_p_token_ids:
            offsets = accumulate((len(entry.kept_ids) // ID_BYTES for entry in shown), initial=0)
            fields["top_p_token_ids"] = _encoded(entry.kept_ids for entry in shown)
            fields["top_p_token_offsets"] = _encoded([pack_ids(offsets)])
        if asked.sampling_mask:
            fields["output_token_sampling_mask"] = [array("i", entry.kept_ids).tolist() for entry in shown]
            fields["output_token_sampling_logprobs"] = [entry.kept_logprob for entry in shown]
            fields["output_token_sampling_mask_length"] = len(so_far)
        if update.finish_reason and so_far:
            if asked.routed_experts:
                fields["routed_experts"] = _encoded(entry.experts for entry in so_far)
            if asked.routed_experts and (start := asked.routed_experts_start_len):
                last = self._reqs[update.index].message.num_prompt_tokens - 1
                fields["routed_experts_start_len"] = last if start < 0 else start
            if asked.indexer_topk and (shape := ChoiceShape.of(self._config)):
                fields["indexer_topk"] = _encoded(entry.entries for entry in so_far)
                fields["indexer_topk_num_layers"] = len(shape.indexed_layers)
        return fields
