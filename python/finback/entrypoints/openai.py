"""What OpenAI's two generation routes share: their sampling fields, the reply's envelope and the usage."""

import time
import uuid
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from finback.entrypoints.extras import ExtraFields
from finback.entrypoints.replies import Json
from finback.errors import RequestError
from finback.tokenizer.conversation import ParserConfig
from finback.tokenizer.fields import read_fields, read_value
from finback.tokenizer.manager import TokenizerManager
from finback.tokenizer.sampling import SamplingParams
from finback.tokenizer.sequence import RequestOutput, TokenizedRequest

# Sampling parameter -> its name on these routes, where that differs.
RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
SHARED_WITH_GENERATE = (
    "stream",
    "rid",
    "cache_salt",
    "extra_key",
    "priority",
    "routed_dp_rank",
    "data_parallel_rank",
    "max_thinking_tokens",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "return_routed_experts",
    "routed_experts_start_len",
)


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CommonFields(Struct, frozen=True, kw_only=True):
    model: Annotated[str, Meta(max_length=4096)] = ""  # echoed; as in SGLang, any name reaches the one model
    n: int = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


def read_common(body: Json) -> CommonFields:
    return read_fields(body, CommonFields)


def generate_fields(body: Json, defaults: Json) -> Json:
    """The fields of a `/generate` request that do not depend on the route. `defaults` are sampling parameters."""
    given = {name: body.get(RENAMED.get(name, name)) for name in SamplingParams.__struct_fields__}
    params = defaults | {name: value for name, value in given.items() if value is not None}
    return {name: body.get(name) for name in SHARED_WITH_GENERATE} | {"sampling_params": params}


def thinking_budget(body: Json, parser_config: ParserConfig | None) -> Json:
    """A chat's, as the fields of `/generate`. Anthropic's `budget_tokens` is only a target, so it is never refused."""
    start, budget = parser_config.start if parser_config else "answer", body.get("max_thinking_tokens")
    if start == "either" and budget not in (None, -1):
        raise RequestError("max_thinking_tokens", "needs a chat template that opens the thought")
    if budget is None and isinstance(thinking := body.get("thinking"), dict):
        budget = read_value("thinking", thinking.get("budget_tokens"), Annotated[int, Meta(ge=-1)] | None)
    applies = budget is not None and start not in ("answer", "either")
    return {"max_thinking_tokens": budget if applies else None, "require_reasoning": applies}


def named(body: Json, prefix: str) -> Json:
    """A reply's id is its request's `rid`, so that `/abort_request` takes it."""
    return body | {"rid": prefix + uuid.uuid4().hex} if body.get("rid") in (None, "") else body


class Choices(Protocol):
    """How one route words its choices."""

    reply_object: str
    chunk_object: str

    def choice(self, update: RequestOutput) -> Json:
        """Without streaming."""

    def deltas(self, update: RequestOutput) -> list[Json]:
        """With streaming. The last one gets the finish reason."""


class OpenAiRenderer:
    def __init__(
        self, manager: TokenizerManager, common: CommonFields, reqs: list[TokenizedRequest], wording: Choices
    ) -> None:
        self._reports_cache = manager.config.enable_cache_report
        self._common = common
        self._reqs = reqs
        self._wording = wording
        self._finals: list[RequestOutput] = []
        self._extras = ExtraFields(manager.config, reqs)
        self._streamed_version = ""  # the last that a chunk has named
        self._head = {
            "id": (*reqs[0].parent_rids, reqs[0].rid)[0],
            "object": wording.chunk_object,
            "created": int(time.time()),
            "model": common.model or manager.config.served_model_name,
        }

    def reply(self, finals: list[RequestOutput]) -> Json:
        choices = [_choice(update, self._wording.choice(update), is_last=True) for update in finals]
        rest = {"usage": self._total(finals), "metadata": {"weight_version": finals[0].weight_version}}
        return self._head | {"object": self._wording.reply_object, "choices": choices, **rest} | self._sglext(finals[0])

    def events(self, update: RequestOutput) -> list[Json]:
        if update.finish_reason:
            self._finals.append(update)
        usage = self._usage([update], [update]) if self._common.stream_options.continuous_usage_stats else None
        deltas, events = self._wording.deltas(update), []
        for delta in deltas:
            choice = _choice(update, delta, is_last=delta is deltas[-1])
            events.append(self._head | {"choices": [choice], "usage": usage})
        if events and (update.finish_reason or update.weight_version != self._streamed_version):
            self._streamed_version = update.weight_version
            events[-1]["metadata"] = {"weight_version": update.weight_version}
        if sglext := self._sglext(update):
            events.append(self._head | {"choices": []} | sglext)
        return events

    def _sglext(self, update: RequestOutput) -> Json:
        """As in SGLang, it has the first choice's experts alone."""
        if update.index or (asked := self._reqs[0].asked) is None or not asked.routed_experts:
            return {}
        self._extras.add(update)
        experts = self._extras.fields(update).get("routed_experts")
        return {} if experts is None else {"sglext": {"routed_experts": experts}}

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def closing_events(self) -> list[Json]:
        if not self._common.stream_options.include_usage:
            return []
        return [self._head | {"choices": [], "usage": self._total(self._finals)}]

    def _total(self, finals: list[RequestOutput]) -> Json:
        """A prompt counts once, however many samples it has."""
        return self._usage([update for update in finals if update.index % self._common.n == 0], finals)

    def _usage(self, prompts: list[RequestOutput], outputs: list[RequestOutput]) -> Json:
        num_prompt = sum(self._reqs[update.index].message.num_prompt_tokens for update in prompts)
        num_output = sum(update.num_output_tokens for update in outputs)
        reasoning = {"reasoning_tokens": sum(update.num_reasoning_tokens for update in outputs)}
        details = {"cached_tokens": sum(update.cached_tokens for update in prompts)} if self._reports_cache else {}
        if num_image_tokens := sum(self._reqs[update.index].message.num_image_tokens for update in prompts):
            details["image_tokens"] = num_image_tokens
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_output,
            "total_tokens": num_prompt + num_output,
            "prompt_tokens_details": details or None,
            "completion_tokens_details": reasoning,
            **reasoning,
        }


def _choice(update: RequestOutput, content: Json, *, is_last: bool) -> Json:
    finish_reason = update.finish_reason if is_last else None
    return {
        "index": update.index,
        "logprobs": None,
        **content,
        "finish_reason": finish_reason
        and ("tool_calls" if finish_reason.kind == "stop" and finish_reason.has_calls else finish_reason.kind),
        "matched_stop": finish_reason and finish_reason.matched,
    }
