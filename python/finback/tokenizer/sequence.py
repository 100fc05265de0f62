"""One prompt's generation, as the tokenizer process follows it."""

import time
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from finback.errors import RequestError, ServingError, batch_place
from finback.messages.requests import Generate, Logprobs, Output
from finback.tokenizer import extras
from finback.tokenizer.codec import Codec, Detokenizer
from finback.tokenizer.conversation import DSML, THINK_END, THINK_START, ParserConfig, Part, join_parts
from finback.tokenizer.fields import in_batch
from finback.tokenizer.output_parser import OutputParser
from finback.tokenizer.stops import StopMatcher, Stops


class TokenizedRequest(Struct, frozen=True, kw_only=True):
    """A checked request for one sequence."""

    message: Generate
    rid: str
    parent_rids: tuple[str, ...]  # the ids of the batch and the prompt that it is part of; each aborts it too
    stops: Stops | None
    keep_stop: bool
    skip_special_tokens: bool
    stream_interval: int | None  # `None` gives one update, at the end
    logprob_start: int | None  # the first prompt position to report
    wants_logprob_text: bool
    returns_prompt: bool = False
    asked: extras.Asked | None = None  # what a trainer reads
    grammar_field: str = ""  # where `Sampling.grammar` came from
    batch_index: int | None = None  # of its prompt, if the request is a batch
    thought_end_id: int | None = None  # if the request says that its output begins as a thought
    parser_config: ParserConfig | None = None  # for a chat whose output is more than an answer


class FinishReason(Struct, frozen=True):
    kind: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    message: str = ""
    has_calls: bool = False


class RequestOutput(Struct, frozen=True, kw_only=True, gc=False):
    """What is new for one sequence since its last update."""

    index: int  # among the sequences of its request
    token_ids: list[int]
    text: str  # of a chat, only the answer
    parts: list[Part]  # if the request has a `parser_config`: `text`, among the reasoning and the calls
    output_logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs]  # all of them, in the first update
    num_output_tokens: int  # these included
    num_reasoning_tokens: int  # of those
    cached_tokens: int
    num_retractions: int
    dp_rank: int
    weight_version: str  # the server's when this update came
    accept_histogram: list[int]  # its verify steps so far, by the number of their drafts that are in the output
    finish_reason: FinishReason | None
    seconds: float  # since the request arrived

    def reply_parts(self) -> list[Part]:
        return self.parts or ([Part("text", self.text)] if self.text else [])


class Sequence:
    """Turns the scheduler's outputs into updates. Ids, logprobs and counts end with the token that ends a stop."""

    def __init__(self, req: TokenizedRequest, index: int, codec: Codec | None) -> None:
        self.req = req
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._started = time.monotonic()
        markup = (THINK_START, THINK_END, DSML) if req.parser_config else ()
        self._detokenizer = codec and Detokenizer(codec, skip_special_tokens=req.skip_special_tokens, kept=markup)
        self._parser = OutputParser(req.parser_config, codec) if req.parser_config and codec else None
        self._parts: list[Part] = []
        self._has_calls = False
        self._matcher = StopMatcher(req.stops, keep_stop=req.keep_stop)
        self._num_tokens = 0
        self._token_ids: list[int] = []
        self._pieces: list[str] = []
        self._output_logprobs: list[Logprobs] = []
        self._prompt_logprobs: list[Logprobs] = []
        self._num_extra_bytes = 0
        self._accept_histogram: list[int] = []
        self._last = Output(req.message.key, [], 0, 0)

    def plain_output(self, token_ids: list[int], num_accepted: int | None) -> Output:
        """The output that a key of `Decoded` stands for."""
        last = self._last
        return Output(
            last.key, token_ids, last.cached_tokens, last.num_retractions, None, None, None, last.dp_rank, num_accepted
        )

    def absorb(self, output: Output, weight_version: str = "default") -> RequestOutput | None:
        """Returns an update if one is due. Raises if the sequence has failed."""
        self._last, finish = output, output.finish
        if finish and finish.status_code:
            raise ServingError(finish.message + batch_place(self.req.batch_index), finish.status_code)
        if self.req.asked is not None:
            self._count_extras(output.output_logprobs or [])
        self._prompt_logprobs += output.prompt_logprobs or ()
        num_before = self._num_tokens
        try:
            self._add_tokens(output)
            if finish and not self.finish_reason:
                self._end(
                    FinishReason(finish.kind, self._token_ids[-1] if finish.kind == "stop" else None, finish.message)
                )
        except TimeoutError:
            with in_batch(self.req.batch_index):
                raise RequestError("stop_regex", "a pattern took too long to match; simplify it") from None
        if output.num_accepted is not None:
            self._count_step(min(output.num_accepted, self._num_tokens - num_before))
        interval = self.req.stream_interval
        return (
            self._take(output, weight_version)
            if self.finish_reason or (interval and len(self._token_ids) >= interval)
            else None
        )

    def _add_tokens(self, output: Output) -> None:
        token_ids, num_before = output.token_ids, self._num_tokens
        is_trimmed = output.finish is not None and output.finish.kind == "stop" and not self.req.keep_stop
        last_shown = num_before + len(token_ids) - is_trimmed
        for token_id in token_ids:
            self._num_tokens += 1
            self._token_ids.append(token_id)
            if self._detokenizer and self._num_tokens <= last_shown:
                piece = self._detokenizer.add(token_id)
                if self._parser:
                    self._add_parts(self._parser.add(token_id, piece))
                else:
                    self._add_text(piece)
            if self.finish_reason:
                break
        if output.output_logprobs:
            self._output_logprobs += output.output_logprobs[: self._num_tokens - num_before]

    def _count_extras(self, entries: list[Logprobs]) -> None:
        """They are all held until the sequence ends."""
        self._num_extra_bytes += sum(len(entry.experts) + len(entry.entries) + len(entry.kept_ids) for entry in entries)
        if self._num_extra_bytes > extras.MAX_BYTES:
            problem = f"the experts, entries and kept tokens that were asked for exceed {extras.MAX_BYTES} bytes"
            with in_batch(self.req.batch_index):
                raise RequestError("max_new_tokens", f"{problem}; ask for fewer tokens")

    def _count_step(self, num_accepted: int) -> None:
        self._accept_histogram += [0] * (num_accepted + 1 - len(self._accept_histogram))
        self._accept_histogram[num_accepted] += 1

    def _add_parts(self, parts: list[Part]) -> None:
        """Stops apply to the answer alone: one in the reasoning or in a call's arguments would lose the reply."""
        assert self.req.parser_config
        for part in parts:
            if self.finish_reason:
                return
            if part.kind == "text":
                self._add_text(part.text)
                continue
            if self.req.stops:
                self._release(self._matcher.flush())
            if part.kind == "call" and self._has_calls and self.req.parser_config.single_call:
                self.finish_reason = FinishReason("stop")
                return
            self._has_calls |= part.kind == "call"
            self._parts.append(part)

    def _add_text(self, piece: str) -> None:
        if not self.req.stops:
            self._release(piece)
            return
        if self._num_tokens <= self.req.message.sampling.min_new_tokens:
            self._release(self._matcher.let_through(piece))
            return
        self._release(self._matcher.add(piece))
        if self._matcher.matched is not None:
            self.finish_reason = FinishReason("stop", self._matcher.matched)

    def _release(self, text: str) -> None:
        self._pieces.append(text)
        if self._parser and text:
            self._parts.append(Part("text", text))

    def _end(self, finish_reason: FinishReason) -> None:
        rest = self._detokenizer.flush() if self._detokenizer else ""
        if self._parser:
            self._add_parts(self._parser.finish(rest, is_cut=finish_reason.kind != "stop"))
        else:
            self._add_text(rest)
        self._release(self._matcher.flush())
        self.finish_reason = self.finish_reason or finish_reason

    def _take(self, output: Output, weight_version: str) -> RequestOutput:
        update = RequestOutput(
            index=self._index,
            token_ids=self._token_ids,
            text="".join(self._pieces),
            parts=join_parts(self._parts) if len(self._parts) > 1 else self._parts,
            output_logprobs=self._output_logprobs,
            prompt_logprobs=self._prompt_logprobs,
            num_output_tokens=self._num_tokens,
            num_reasoning_tokens=self._parser.num_reasoning_tokens if self._parser else 0,
            cached_tokens=output.cached_tokens,
            num_retractions=output.num_retractions,
            dp_rank=output.dp_rank,
            weight_version=weight_version,
            accept_histogram=self._accept_histogram.copy(),
            finish_reason=self.finish_reason and replace(self.finish_reason, has_calls=self._has_calls),
            seconds=time.monotonic() - self._started,
        )
        self._token_ids, self._pieces, self._output_logprobs, self._prompt_logprobs, self._parts = [], [], [], [], []
        return update
