"""Checks what a trainer asks for beside logprobs."""

from typing import Any, NamedTuple

from finback.config import Config
from finback.config.choices import ChoiceShape
from finback.errors import RequestError
from finback.messages.requests import ID_BYTES, Extras, Sampling

TOP_P_IDS = "return_top_p_token_ids"  # slime's, in `custom_params`
MAX_BYTES = 2**31  # of one sequence's extras


class Asked(NamedTuple):
    """The fields that a sequence's reply gains."""

    routed_experts: bool = False
    routed_experts_start_len: int = 0
    indexer_topk: bool = False
    sampling_mask: bool = False
    top_p_token_ids: bool = False


def only_asks_for_top_p_ids(body: dict[str, Any]) -> bool:
    return isinstance(params := body["custom_params"], dict) and params.keys() == {TOP_P_IDS}


def read_extras(asked: Asked, sampling: Sampling, num_prompt_tokens: int, config: Config) -> Extras | None:
    """What the worker has to send for it."""
    if not (asked.routed_experts or asked.indexer_topk or asked.sampling_mask or asked.top_p_token_ids):
        return None
    for field, is_asked, is_recorded in (
        ("return_routed_experts", asked.routed_experts, config.enable_return_routed_experts),
        ("return_indexer_topk", asked.indexer_topk, config.enable_return_indexer_topk),
    ):
        if is_asked and not is_recorded:
            raise RequestError(field, f"needs a server that was started with --enable-{field.replace('_', '-')}")
        if is_asked and not sampling.max_new_tokens:
            raise RequestError(field, "comes with the output's tokens, so ask for at least one")
    start = asked.routed_experts_start_len
    if asked.routed_experts and not -1 <= start <= num_prompt_tokens:
        raise RequestError("routed_experts_start_len", f"must be from -1 to the prompt's {num_prompt_tokens} tokens")
    has_top_k = 0 < sampling.top_k < config.model.vocab_size
    is_filtered = has_top_k or sampling.top_p < 1 or sampling.min_p > 0 or sampling.temperature == 0
    if asked.sampling_mask and not is_filtered:
        raise RequestError("return_sampling_mask", "would list the whole vocabulary; set top_p, top_k or min_p")
    extras = Extras(
        experts_from=(num_prompt_tokens - 1 if start < 0 else start) if asked.routed_experts else None,
        entries=asked.indexer_topk,
        kept_ids=is_filtered and (asked.sampling_mask or asked.top_p_token_ids),
        renormalizes=asked.top_p_token_ids and not config.return_original_logprob,
    )
    if (num_bytes := prompt_bytes(extras, num_prompt_tokens, config)) > MAX_BYTES:
        raise RequestError(
            field_of(extras), f"would be {num_bytes} bytes for this prompt, and the limit is {MAX_BYTES}"
        )
    return extras


def prompt_bytes(extras: Extras, num_prompt_tokens: int, config: Config) -> int:
    if (shape := ChoiceShape.of(config)) is None:
        return 0
    num_routed = 0 if extras.experts_from is None else num_prompt_tokens - extras.experts_from
    num_entries = num_prompt_tokens * len(shape.indexed_layers) * shape.index_topk if extras.entries else 0
    return ID_BYTES * (num_routed * shape.num_layers * shape.num_chosen + num_entries)


def field_of(extras: Extras) -> str:
    """The one that asks for the most."""
    return "return_indexer_topk" if extras.entries else "top_p" if extras.kept_ids else "return_routed_experts"
