"""SGLang's `sampling_params`: checked, and split between the scheduler and the text side."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from finback.errors import RequestError
from finback.messages.requests import Sampling
from finback.tokenizer.field_table import ROWS, Api, check_fields
from finback.tokenizer.fields import check_token_ids, read_fields, refuse_unknown

DEFAULT_MAX_NEW_TOKENS = 128
GREEDY_BELOW = 1e-6
# The sampler works in float32, where a smaller positive value would be zero and a larger one infinite.
TINY, HUGE = 1e-20, 1e20

Length = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopText = Annotated[str, Meta(max_length=1024)]
StopTexts = StopText | Annotated[list[StopText], Meta(max_length=32)]


class SamplingParams(Struct, frozen=True, kw_only=True):
    max_new_tokens: Length | None = None
    min_new_tokens: Length = 0
    temperature: Annotated[float, Meta(ge=0, le=HUGE)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: int = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    logit_bias: dict[Any, Annotated[float, Meta(ge=-HUGE, le=HUGE)]] = {}
    stop: StopTexts = ""
    stop_regex: StopTexts = ""
    stop_token_ids: list[int | None] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    n: Annotated[int, Meta(ge=1, le=4096)] = 1
    sampling_seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stream_interval: Annotated[int, Meta(ge=1)] | None = None
    json_schema: Any = None  # `read_constraint` checks these three
    regex: Any = None
    ebnf: Any = None
    custom_params: Any = None  # the field table lets through only slime's request for the kept tokens


def read_sampling_params(given: dict[str, Any]) -> tuple[SamplingParams, int | None]:
    """Also returns how many tokens to generate if `max_new_tokens` is unset: `None`, given as such, means all."""
    refuse_unknown(given, ROWS[Api.SAMPLING], "sampling parameter")
    params = read_fields(check_fields(given, Api.SAMPLING), SamplingParams)
    if params.top_k != -1 and params.top_k < 1:
        raise RequestError("top_k", f"must be -1, for all tokens, or at least 1, not {params.top_k}")
    return params, None if "max_new_tokens" in given else DEFAULT_MAX_NEW_TOKENS


def to_sampling(params: SamplingParams, vocab_size: int, eos_token_ids: tuple[int, ...], grammar: str = "") -> Sampling:
    """All but the length and the seed, which differ from sequence to sequence."""
    # Clients list the stops of several models. One beyond the vocabulary is never drawn, so it changes nothing.
    stop_token_ids = {token_id for token_id in params.stop_token_ids if token_id is not None and token_id < vocab_size}
    check_token_ids("stop_token_ids", stop_token_ids, vocab_size)
    stop_token_ids.update(() if params.ignore_eos else eos_token_ids)
    if params.min_new_tokens and len(stop_token_ids) == vocab_size:
        raise RequestError("stop_token_ids", "leave no token with which to reach min_new_tokens")
    if grammar and params.min_new_tokens:
        raise RequestError(
            "min_new_tokens", "cannot be combined with a grammar, which decides where the output may end"
        )
    if grammar and not stop_token_ids:
        raise RequestError("ignore_eos", "a grammar needs a token to end with: an EOS, or one of stop_token_ids")
    return Sampling(
        grammar=grammar,
        min_new_tokens=params.min_new_tokens,
        temperature=0.0 if params.temperature < GREEDY_BELOW else params.temperature,
        top_p=max(params.top_p, TINY),
        top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
        min_p=params.min_p,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=params.repetition_penalty,
        logit_bias=_logit_bias(params.logit_bias, vocab_size),
        stop_token_ids=tuple(sorted(stop_token_ids)),
    )


def _logit_bias(given: dict[Any, float], vocab_size: int) -> tuple[tuple[int, float], ...]:
    try:
        biases = {int(str(key)): bias for key, bias in given.items()}
    except ValueError:
        raise RequestError("logit_bias", "its keys must be token ids") from None
    check_token_ids("logit_bias", biases, vocab_size)
    return tuple(biases.items())
