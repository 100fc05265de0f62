"""Checks a `/generate` request, to which every route reduces, and splits it into tokenized ones, a sequence each."""

import random
import uuid
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.structs import replace

from finback.config import Config
from finback.errors import ContextOverflowError, RequestError
from finback.messages.frontends import sequence_keys
from finback.messages.hashes import hash_pages, join_salts
from finback.messages.requests import Generate, Image, LogprobParams, Sampling
from finback.tokenizer import limits
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import THINK_END, THINK_START
from finback.tokenizer.extras import TOP_P_IDS, Asked, field_of, prompt_bytes, read_extras
from finback.tokenizer.field_table import Api, check_fields
from finback.tokenizer.fields import check_token_ids, in_batch, pack_token_ids, read_fields, read_value
from finback.tokenizer.grammars import GRAMMAR_FIELDS, Constraint, read_constraint
from finback.tokenizer.images.canvas import Canvas
from finback.tokenizer.images.sources import Source, sources_by_prompt
from finback.tokenizer.images.spans import cut_before_span, expand, salted
from finback.tokenizer.rooms import Host, Number, Port, assign_rooms
from finback.tokenizer.sampling import SamplingParams, read_sampling_params, to_sampling
from finback.tokenizer.sequence import TokenizedRequest
from finback.tokenizer.stops import Patterns, Stops, compile_stops

# Beyond this many logprobs at a position, a sequence's total is limited too, or one request could exhaust memory.
ALWAYS_ALLOWED_LOGPROBS = 64
MAX_LOGPROBS = 2**24
# Below these, a request is checked in less time than a thread takes to wake.
SMALL_PROMPT, SMALL_N = 2048, 16
SLOW_PARAMETERS = (*GRAMMAR_FIELDS, "stop_regex", "logit_bias", "stop_token_ids")

Rid = Annotated[str, Meta(max_length=1024)]  # each event repeats it
Salt = Annotated[str, Meta(max_length=16_384)]  # the prefix cache keeps it


class GenerateRequest(Struct, frozen=True, kw_only=True):
    """From `sampling_params` on, a field holds one value for all prompts or a list with one for each."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    add_special_tokens: bool = True
    stream: bool = False
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0
    return_indexer_topk: bool = False
    require_reasoning: bool = False  # the output begins as a thought
    max_thinking_tokens: Annotated[int, Meta(ge=-1)] = -1
    sampling_params: dict[Any, Any] | list[dict[Any, Any]] = {}
    rid: Rid | list[Rid] = ""
    return_logprob: bool | list[bool] = False
    return_sampling_mask: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[int | list[int] | None] = []
    cache_salt: Salt | list[Salt] = ""
    extra_key: Salt | list[Salt] = ""
    routed_dp_rank: int | list[int | None] | None = None
    data_parallel_rank: int | list[int | None] | None = None  # its older name
    bootstrap_host: Host | list[Host | None] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: Number | list[Number | None] | None = None
    priority: Any = None  # these two are checked only by a server that uses them
    external_trace_header: Any = None
    image_data: Any = None  # under `Engine` it need not be JSON

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or _is_nested(self.input_ids)

    def image_sources(self) -> list[list[Source]]:
        """Each prompt's."""
        if self.image_data is None or (isinstance(self.image_data, str | list) and not self.image_data):
            return []
        return sources_by_prompt(self.image_data, len(self.text or self.input_ids or ()) if self.is_batch else None)

    @property
    def is_small(self) -> bool:
        if self.is_batch or isinstance(params := self.sampling_params, list) or any(map(params.get, SLOW_PARAMETERS)):
            return False
        size = len(self.text or self.input_ids or ()) + len(self.token_ids_logprob)
        return size <= SMALL_PROMPT and params.get("n") in (None, *range(SMALL_N + 1))

    def of_prompt(self, field: str, value: Any, index: int, count: int) -> Any:
        if not (_is_nested(value) if field == "token_ids_logprob" else isinstance(value, list)):
            return value
        if len(value) != count:
            raise RequestError(field, f"has {len(value)} entries for {count} prompts")
        return value[index]


def _is_nested(values: list[Any] | None) -> bool:
    return values is not None and len(values) > 0 and not isinstance(values[0], int)


def read_request(given: dict[str, Any]) -> GenerateRequest:
    fields = check_fields(given, Api.GENERATE)
    read_apart = {"image_data": given.get("image_data")}
    with suppress(ValidationError, UnicodeError):  # plain ids, which may be very many, need no search for bad text
        read_apart["input_ids"] = convert(fields.get("input_ids"), list[int])
    request = replace(read_fields(fields | dict.fromkeys(read_apart), GenerateRequest), **read_apart)
    if (request.text is None) == (request.input_ids is None):
        raise RequestError("text", "give either text or input_ids")
    return request


class Settings(NamedTuple):
    """One `sampling_params`, checked once however many prompts share it."""

    params: SamplingParams
    default_length: int | None
    sampling: Sampling
    stops: Stops | None
    grammar_field: str
    thought_end_id: int | None


class InputProcessor:
    """Holds what the checks need to know of the server. It may be called from any thread."""

    def __init__(self, config: Config, codec: Codec | None, max_request_tokens: int, index: int = 0) -> None:
        """`index` is the tokenizer process's. Each has its own keys and seeds."""
        self._config = config
        self._codec = codec
        self._max_request_tokens = max_request_tokens
        self._seeds = random.Random(f"{config.request_seed} {index}" if index else config.request_seed)
        self._keys = sequence_keys(index)
        tokenizer_eos = codec.eos_token_id() if codec else None
        self.eos_token_ids = config.model.eos_token_ids
        if tokenizer_eos is not None and tokenizer_eos < config.model.vocab_size:
            self.eos_token_ids += (tokenizer_eos,)

    def need_codec(self, field: str) -> Codec:
        if self._codec is None:
            raise RequestError(field, "needs the tokenizer, and the server was started with --skip-tokenizer-init")
        return self._codec

    def process(
        self,
        request: GenerateRequest,
        constraint: Constraint | None = None,
        quota: limits.Quota | None = None,
        canvases: Sequence[Sequence[Canvas]] = (),
        *,
        is_cumulative: bool = False,
    ) -> list[TokenizedRequest]:
        """Prompt by prompt, with a prompt's `n` samples side by side.

        `constraint` outranks the request's own, and must itself leave room for a thought. The events of a stream
        that `is_cumulative` repeat all of the output. `canvases` are those of each prompt's images, if any has one.
        """
        field, quota = "input_ids" if request.text is None else "text", quota or limits.Quota(is_limited=False)
        count = len(request.text or request.input_ids or ()) if request.is_batch else 1
        if not count:
            raise RequestError(field, "is an empty batch")
        quota.check(limits.SEQUENCES, field, count)
        if request.return_text_in_logprobs:
            self.need_codec("return_text_in_logprobs")
        given, read = request.sampling_params, partial(self._settings, constraint, Patterns())
        shared = None if isinstance(given, list) else cache(partial(read, given))
        reqs: list[TokenizedRequest] = []
        grammars: set[str] = set()
        if shared:
            shared(None)  # so that no prompt is blamed for what all share
        for index, prompt in enumerate(self._prompts(request, quota)):
            with in_batch(index if request.is_batch else None):
                prompt = pack_token_ids(field, prompt, self._config.model.vocab_size)
                end_id = self._thought_end(request, prompt)
                own = (shared or partial(read, request.of_prompt("sampling_params", given, index, count)))(end_id)
                images: list[Image] = []
                if self._config.vision and canvases and canvases[index]:
                    prompt, images = expand(prompt, canvases[index], self._config.vision)
                req = self._tokenized(request, self._fit(field, prompt, images, own.params), images, own, index, count)
            if own.sampling.grammar:
                grammars.add(own.sampling.grammar)
                quota.check(limits.GRAMMARS, own.grammar_field, len(grammars))
            _charge(quota, req, own.params.n, field)
            if extras := req.message.logprob_params and req.message.logprob_params.extras:
                num_bytes = prompt_bytes(extras, req.message.num_prompt_tokens, self._config)
                quota.charge(limits.EXTRAS, field_of(extras), own.params.n * num_bytes)
            _charge_reply(quota, req.message, own.params.n, is_whole=is_cumulative or not request.stream)
            reqs += self._samples(req, own.params)
        return assign_rooms(self._config, reqs, request.bootstrap_host, request.bootstrap_port, request.bootstrap_room)

    def _prompts(self, request: GenerateRequest, quota: limits.Quota) -> list[Any]:
        if request.text is not None:
            codec, texts = self.need_codec("text"), _as_list(request.text)
            quota.check_texts("text", texts, codec)
            return codec.encode(texts, add_special_tokens=request.add_special_tokens)
        return request.input_ids if request.input_ids and request.is_batch else [request.input_ids]

    def _thought_end(self, request: GenerateRequest, prompt: "array[int]") -> int | None:
        """The token that will end the output's thought. A budget implies one, unless the prompt has closed it."""
        if not request.require_reasoning and request.max_thinking_tokens < 0:
            return None
        field = "require_reasoning" if request.max_thinking_tokens < 0 else "max_thinking_tokens"
        start_id, end_id = map(self.need_codec(field).tokenizer.token_to_id, (THINK_START, THINK_END))
        if end_id is None or end_id >= self._config.model.vocab_size:
            raise RequestError(field, f"needs a model with a {THINK_END} token")
        last_mark = next((token_id for token_id in reversed(prompt) if token_id in (start_id, end_id)), None)
        return end_id if request.require_reasoning or last_mark != end_id else None

    def _settings(
        self, constraint: Constraint | None, patterns: Patterns, given: dict[str, Any], thought_end_id: int | None
    ) -> Settings:
        params, default_length = read_sampling_params(given)
        stops = compile_stops(_as_list(params.stop), _as_list(params.stop_regex), patterns)
        if stops:
            self.need_codec("stop" if params.stop else "stop_regex")
        if constraint is None and (constraint := read_constraint(given)) and thought_end_id is not None:
            constraint = constraint.after_thought(thought_end_id)
        field, grammar = (constraint.field, constraint.encode()) if constraint else ("", "")
        sampling = to_sampling(params, self._config.model.vocab_size, self.eos_token_ids, grammar)
        return Settings(params, default_length, sampling, stops, field, thought_end_id)

    def _fit(self, field: str, prompt: "array[int]", images: list[Image], params: SamplingParams) -> "array[int]":
        if not prompt:
            raise RequestError(field, "a prompt needs at least one token")
        limit = self._max_request_tokens - (params.max_new_tokens != 0)
        kept = cut_before_span(images, limit)
        if len(prompt) > limit and not (self._config.allow_auto_truncate and kept):
            error = ContextOverflowError(field, len(prompt), 0, limit)
            if self._max_request_tokens < self._config.context_length:
                error.problem += " The cache size sets that limit."
            raise error
        return prompt[:kept]

    def _length(self, num_prompt_tokens: int, settings: Settings) -> int:
        """A length that only the cache cannot hold is cut down, not refused: the model may well stop sooner."""
        asked, context_length = settings.params.max_new_tokens, self._config.context_length
        if asked and num_prompt_tokens + asked > context_length and not self._config.allow_auto_truncate:
            raise ContextOverflowError("max_new_tokens", num_prompt_tokens, asked, context_length)
        minimum = settings.params.min_new_tokens
        if asked is None:
            asked = max(settings.default_length or context_length, minimum)
        length = min(asked, self._max_request_tokens - num_prompt_tokens)
        if minimum > length:
            raise RequestError("min_new_tokens", f"is {minimum}, but at most {length} tokens can be generated")
        return length

    def _tokenized(
        self,
        request: GenerateRequest,
        prompt: "array[int]",
        images: list[Image],
        settings: Settings,
        index: int,
        count: int,
    ) -> TokenizedRequest:
        def own(field: str, value: Any) -> Any:
            return request.of_prompt(field, value, index, count)

        params, length = settings.params, self._length(len(prompt), settings)
        start = own("logprob_start_len", request.logprob_start_len)
        wants_logprobs = own("return_logprob", request.return_logprob)
        logprob_params = self._logprob_params(
            start,
            own("top_logprobs_num", request.top_logprobs_num),
            own("token_ids_logprob", request.token_ids_logprob) if wants_logprobs or not index else (),
            len(prompt),
            length,
        )
        salt = join_salts(own("cache_salt", request.cache_salt), own("extra_key", request.extra_key))
        kept = tuple(replace(each, digest=salted(each.digest, salt)) for each in images if each.stop <= len(prompt))
        keys = tuple(image.key for image in kept)
        rid = own("rid", request.rid)
        is_shared_rid = request.is_batch and rid and isinstance(request.rid, str)
        sampling = replace(settings.sampling, max_new_tokens=length)
        if settings.thought_end_id is not None and 0 <= (budget := request.max_thinking_tokens) < length:
            sampling = replace(sampling, thought_end_id=settings.thought_end_id, max_thinking_tokens=budget)
        custom = params.custom_params if isinstance(params.custom_params, dict) else {}
        asked = Asked(
            request.return_routed_experts,
            request.routed_experts_start_len,
            request.return_indexer_topk,
            own("return_sampling_mask", request.return_sampling_mask),
            read_value("custom_params", custom.get(TOP_P_IDS) or False, bool),
        )
        if extras := read_extras(asked, sampling, len(prompt), self._config):
            reported = logprob_params if wants_logprobs else LogprobParams(is_reported=False)
            logprob_params = replace(reported, extras=extras)
        return TokenizedRequest(
            message=Generate(
                key=0,
                input_ids=prompt.tobytes(),
                page_hashes=b"" if self._config.disable_radix_cache else hash_pages(self._config, prompt, salt, keys),
                extra_keys=keys,
                images=kept,
                sampling=sampling,
                logprob_params=logprob_params if wants_logprobs or extras else None,
                cache_salt=salt,
                dp_rank=self._dp_rank(request, index, count),
            ),
            rid=f"{rid}_{index}" if is_shared_rid else rid or uuid.uuid4().hex,
            parent_rids=(rid,) if is_shared_rid else (),
            stops=settings.stops,
            grammar_field=settings.grammar_field,
            batch_index=index if request.is_batch else None,
            thought_end_id=settings.thought_end_id,
            keep_stop=params.no_stop_trim,
            skip_special_tokens=params.skip_special_tokens,
            stream_interval=(params.stream_interval or self._config.stream_interval) if request.stream else None,
            logprob_start=start if wants_logprobs and 0 <= start < len(prompt) else None,
            returns_prompt=request.return_prompt_token_ids,
            asked=asked if extras else None,
            wants_logprob_text=request.return_text_in_logprobs,
        )

    def _dp_rank(self, request: GenerateRequest, index: int, count: int) -> int | None:
        pins = {"routed_dp_rank": request.routed_dp_rank, "data_parallel_rank": request.data_parallel_rank}
        for field, given in pins.items():
            if (dp_rank := request.of_prompt(field, given, index, count)) is None:
                continue
            if not 0 <= dp_rank < self._config.num_groups:
                raise RequestError(field, f"must be from 0 to {self._config.num_groups - 1}, the last attention group")
            return dp_rank
        return None

    def _logprob_params(
        self, start: int, num_top: int, token_ids: Any, num_prompt_tokens: int, length: int
    ) -> LogprobParams:
        vocab_size = self._config.model.vocab_size
        if not -1 <= start <= num_prompt_tokens:
            raise RequestError("logprob_start_len", f"must be from -1 to the prompt's {num_prompt_tokens} tokens")
        if not 0 <= num_top <= vocab_size:
            raise RequestError("top_logprobs_num", f"must be from 0 to the vocabulary size, {vocab_size}")
        token_ids = read_value("token_ids_logprob", token_ids or (), tuple[int, ...])
        check_token_ids("token_ids_logprob", token_ids, vocab_size)
        prompt_from = start + 1 if 0 <= start < num_prompt_tokens - 1 else None
        width, num_positions = num_top + len(token_ids), length + num_prompt_tokens - (prompt_from or num_prompt_tokens)
        if width > ALWAYS_ALLOWED_LOGPROBS and width * num_positions > MAX_LOGPROBS:
            raise RequestError(
                "top_logprobs_num" if num_top >= len(token_ids) else "token_ids_logprob",
                f"{width} logprobs at each of {num_positions} positions exceed the limit of {MAX_LOGPROBS}",
            )
        return LogprobParams(prompt_from=prompt_from, num_top=num_top, token_ids=token_ids)

    def _samples(self, req: TokenizedRequest, params: SamplingParams) -> list[TokenizedRequest]:
        samples = []
        for number in range(params.n):
            # Samples of one seeded request must differ from each other and from those of the next seed.
            if params.sampling_seed is None:
                seed = self._seeds.getrandbits(63)
            else:
                seed = (params.sampling_seed + number * 0x9E3779B97F4A7C15 + 2**63) % 2**64 - 2**63
            message = replace(req.message, key=next(self._keys), sampling=replace(req.message.sampling, seed=seed))
            sample = replace(req, message=message)
            if params.n > 1:
                sample = replace(sample, rid=f"{req.rid}_{number}", parent_rids=(*req.parent_rids, req.rid))
            samples.append(sample)
        return samples


def _charge(quota: limits.Quota, req: TokenizedRequest, n: int, field: str) -> None:
    """Narrow logprobs of the output are free: the length is often the whole context, and they come one by one."""
    message, sampling, logprob_params = req.message, req.message.sampling, req.message.logprob_params
    num_ids = message.num_prompt_tokens + len(sampling.logit_bias) + len(sampling.stop_token_ids)
    quota.charge(limits.SEQUENCES, "n" if n > 1 else field, n)
    quota.charge(limits.TOKEN_IDS, "n" if n > 1 else field, n * num_ids)
    quota.charge(limits.PIXEL_BYTES, "n" if n > 1 else "image_data", n * message.num_pixel_bytes)
    num_characters = len(sampling.grammar) + len(message.cache_salt)
    quota.charge(limits.CHARACTERS, req.grammar_field or "cache_salt", n * num_characters)
    if logprob_params:
        quota.charge(limits.TOKEN_IDS, "token_ids_logprob", n * len(logprob_params.token_ids))
        width = logprob_params.num_top + len(logprob_params.token_ids)
        num_positions = message.num_prompt_tokens - logprob_params.prompt_from if logprob_params.prompt_from else 0
        num_positions += sampling.max_new_tokens if width > ALWAYS_ALLOWED_LOGPROBS else 0
        quota.charge(limits.LOGPROBS, "top_logprobs_num", n * (width + 1) * num_positions)


def _charge_reply(quota: limits.Quota, message: Generate, n: int, *, is_whole: bool) -> None:
    num_positions = message.sampling.max_new_tokens if is_whole else 1
    quota.charge(limits.REPLY_TOKENS, "n", n * num_positions)
    if logprob_params := message.logprob_params:
        num_positions += message.num_prompt_tokens - (logprob_params.prompt_from or message.num_prompt_tokens)
        width = 1 + logprob_params.num_top + len(logprob_params.token_ids)
        quota.charge(limits.REPLY_LOGPROBS, "top_logprobs_num", n * width * num_positions)


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
