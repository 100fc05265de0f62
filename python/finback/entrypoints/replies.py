"""The replies of `/generate`, which `Engine` gives too."""

from collections import defaultdict
from typing import Any, Protocol

import orjson

from finback.entrypoints.extras import ExtraFields
from finback.messages.requests import Generate, Logprobs
from finback.tokenizer.manager import TokenizerManager
from finback.tokenizer.sequence import RequestOutput, TokenizedRequest

Json = dict[str, Any]

# A cumulative event repeats at most this many values for each new token. Otherwise a stream's cost would be quadratic.
MAX_REPEATED_VALUES = 8192
TYPICAL_KEPT_TOKENS = 64


class Renderer(Protocol):
    """Gives one request's updates a route's shape."""

    def reply(self, finals: list[RequestOutput]) -> Json | list[Json]:
        """Without streaming: from each sequence's only update, in order."""

    def events(self, update: RequestOutput) -> list[Json]: ...

    def heartbeat(self) -> list[Json] | bytes:
        """The events, or else the bytes, that break a stream's silence and tell the client nothing new."""

    def closing_events(self) -> list[Json]: ...


class Transcript:
    """All that one sequence of a cumulative stream has given."""

    def __init__(self, values_per_token: int) -> None:
        self._values_per_token = values_per_token
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: defaultdict[str, list[Any]] = defaultdict(list)
        self._num_prompt_positions = self._num_sent = 0

    def event(self, update: RequestOutput, meta: Json) -> Json | None:
        """Adds the update, and returns all so far if that is due."""
        self._add(update)
        if self._values_per_token > 1:
            for name in (name for name in meta if name.endswith("_logprobs")):
                self._logprobs[name] += meta[name]
            self._num_prompt_positions = len(self._logprobs["input_token_logprobs"])
        num_repeated = (self._num_sent + self._num_prompt_positions) * self._values_per_token
        num_new = update.num_output_tokens - self._num_sent
        if self._num_sent and not update.finish_reason and num_repeated > num_new * MAX_REPEATED_VALUES:
            return None
        self._num_sent = update.num_output_tokens
        for name, value in self._logprobs.items():
            meta[name] = value[:]
        return self._whole(meta)

    def _add(self, update: RequestOutput) -> None:
        self._pieces.append(update.text)
        self._token_ids += update.token_ids

    def _whole(self, meta: Json) -> Json:
        """With a new list, as an `Engine` caller may keep or change the earlier events."""
        self._pieces = ["".join(self._pieces)]
        return {"text": self._pieces[0], "output_ids": self._token_ids[:], "meta_info": meta}


class EncodedTranscript(Transcript):
    """Keeps the text and the ids as JSON, so that an event only copies them."""

    def __init__(self, values_per_token: int) -> None:
        super().__init__(values_per_token)
        self._text_json, self._ids_json = bytearray(), bytearray()

    def _add(self, update: RequestOutput) -> None:
        self._text_json += orjson.dumps(update.text)[1:-1]
        for token_id in update.token_ids:
            self._ids_json += b",%d" % token_id if self._ids_json else b"%d" % token_id

    def _whole(self, meta: Json) -> Json:
        text, token_ids = b'"' + self._text_json + b'"', b"[" + self._ids_json + b"]"
        return {"text": orjson.Fragment(text), "output_ids": orjson.Fragment(token_ids), "meta_info": meta}


class GenerateRenderer:
    def __init__(
        self, manager: TokenizerManager, reqs: list[TokenizedRequest], *, is_batch: bool, is_for_http: bool = False
    ) -> None:
        """Events that are for HTTP are good for nothing but `orjson.dumps`."""
        self._manager = manager
        self._reqs = reqs
        self._is_list = is_batch or len(reqs) > 1
        self._shows_rank = manager.config.num_groups > 1
        self._new_transcript = EncodedTranscript if is_for_http else Transcript
        self._transcripts: dict[int, Transcript] = {}  # of the open sequences
        self._ignored_stops: dict[int, int] = {}  # the position of each sequence's first EOS
        self._thought_lengths: dict[int, int] = {}  # of the thoughts that have ended
        self._begun: set[int] = set()
        self._extras = ExtraFields(manager.config, reqs)

    def reply(self, finals: list[RequestOutput]) -> Json | list[Json]:
        replies = [self._render(update) | self._prompt(update) for update in finals]
        return replies if self._is_list else replies[0]

    def events(self, update: RequestOutput) -> list[Json]:
        is_incremental = self._manager.config.incremental_streaming_output
        if not (event := self._render(update) if is_incremental else self._cumulative(update)):
            return []
        if update.finish_reason:
            event |= self._prompt(update)
        if self._is_list:
            event["index"] = update.index
        return [event]

    def _cumulative(self, update: RequestOutput) -> Json | None:
        if update.index not in self._transcripts:
            self._transcripts[update.index] = self._new_transcript(values_per_token(self._reqs[update.index].message))
        transcript = self._transcripts.pop(update.index) if update.finish_reason else self._transcripts[update.index]
        self._extras.add(update)
        if event := transcript.event(update, self._meta_info(update)):
            event["meta_info"] |= self._extras.fields(update, is_cumulative=True)
        return event

    def heartbeat(self) -> bytes:
        return b"\n\n"  # not a comment, since SGLang's clients parse every line that is not blank

    def closing_events(self) -> list[Json]:
        return []

    def _render(self, update: RequestOutput) -> Json:
        return {"text": update.text, "output_ids": update.token_ids, "meta_info": self.meta_info(update)}

    def meta_info(self, update: RequestOutput) -> Json:
        self._extras.add(update)
        return self._meta_info(update) | self._extras.fields(update)

    def _meta_info(self, update: RequestOutput) -> Json:
        req = self._reqs[update.index]
        meta: Json = {
            "id": req.rid,
            "finish_reason": self._finish_reason(update),
            "prompt_tokens": req.message.num_prompt_tokens,
            "completion_tokens": update.num_output_tokens,
            "reasoning_tokens": update.num_reasoning_tokens or self._thought_length(req, update),
            "cached_tokens": update.cached_tokens,
            "num_retractions": update.num_retractions,
            "weight_version": update.weight_version,
        }
        if self._shows_rank:
            meta["dp_rank"] = update.dp_rank
        if update.accept_histogram:
            meta |= self._speculation(update)
        if req.message.logprob_params and req.message.logprob_params.is_reported:
            meta |= self._logprobs(req, update)
        if update.finish_reason:
            meta["e2e_latency"] = update.seconds
        return meta

    def _prompt(self, update: RequestOutput) -> Json:
        """Only in a sequence's last event, or a stream's cost would be quadratic."""
        req = self._reqs[update.index]
        return {"prompt_token_ids": req.message.prompt_ids()} if req.returns_prompt and update.finish_reason else {}

    def _thought_length(self, req: TokenizedRequest, update: RequestOutput) -> int:
        """The token that ends it counts too."""
        if (end_id := req.thought_end_id) is None:
            return 0
        if end_id in update.token_ids:
            length = update.num_output_tokens - len(update.token_ids) + update.token_ids.index(end_id) + 1
            self._thought_lengths.setdefault(update.index, length)
        return self._thought_lengths.get(update.index, update.num_output_tokens)

    def _finish_reason(self, update: RequestOutput) -> Json | None:
        for token_id in self._manager.processor.eos_token_ids:
            if token_id in update.token_ids:
                position = update.num_output_tokens - len(update.token_ids) + update.token_ids.index(token_id)
                self._ignored_stops[update.index] = min(position, self._ignored_stops.get(update.index, position))
        if (finish_reason := update.finish_reason) is None:
            return None
        if finish_reason.kind == "stop":
            return {"type": "stop", "matched": finish_reason.matched}
        if finish_reason.kind == "length":
            ignored = {"position": self._ignored_stops[update.index]} if update.index in self._ignored_stops else None
            return {"type": "length", "length": update.num_output_tokens, "ignored_stop": ignored}
        return {"type": "abort", "message": finish_reason.message, "status_code": None, "err_type": None}

    def _speculation(self, update: RequestOutput) -> Json:
        speculation, histogram = self._manager.config.speculation, update.accept_histogram
        assert speculation
        num_steps, num_correct = sum(histogram), sum(accepted * count for accepted, count in enumerate(histogram))
        return {
            "spec_verify_ct": num_steps,
            "spec_accept_length": update.num_output_tokens / num_steps,
            "spec_num_proposed_drafts": num_steps * speculation.num_drafts,
            "spec_num_correct_drafts": num_correct,
            "spec_accept_rate": num_correct / (num_steps * speculation.num_drafts),
            "spec_correct_drafts_histogram": histogram,
            # The names that slime and Miles read.
            "spec_draft_token_num": num_steps * speculation.num_drafts,
            "spec_accept_token_num": num_correct,
        }

    def _logprobs(self, req: TokenizedRequest, update: RequestOutput) -> Json:
        prompt_ids, prompt_logprobs = prompt_part(req, update) if update.index not in self._begun else ([], [])
        self._begun.add(update.index)
        return {
            **self._logprob_fields("input", req, prompt_ids, prompt_logprobs),
            **self._logprob_fields("output", req, update.token_ids, [*update.output_logprobs]),
            "output_token_logprobs_length": update.num_output_tokens,
        }

    def _logprob_fields(
        self, side: str, req: TokenizedRequest, token_ids: list[int], entries: list[Logprobs | None]
    ) -> Json:
        logprob_params, codec = req.message.logprob_params, self._manager.codec if req.wants_logprob_text else None
        assert logprob_params

        def triples(logprobs: list[Any], ids: list[int] | tuple[int, ...]) -> list[list[Any]]:
            return [[value, id_, codec and codec.token_text(id_)] for value, id_ in zip(logprobs, ids, strict=True)]

        fields: Json = {f"{side}_token_logprobs": triples([entry and entry.logprob for entry in entries], token_ids)}
        if logprob_params.num_top:
            fields[f"{side}_top_logprobs"] = [entry and triples(entry.top_logprobs, entry.top_ids) for entry in entries]
        if logprob_params.token_ids:
            chosen = [entry and triples(entry.token_ids_logprobs, logprob_params.token_ids) for entry in entries]
            fields[f"{side}_token_ids_logprobs"] = chosen
        return fields


def values_per_token(message: Generate) -> int:
    """Its id, a triple for each of its logprobs, and a guess at its kept tokens."""
    if (params := message.logprob_params) is None:
        return 1
    num_kept = TYPICAL_KEPT_TOKENS if params.extras and params.extras.kept_ids else 0
    return 1 + 3 * (1 + params.num_top + len(params.token_ids)) + num_kept


def prompt_part(req: TokenizedRequest, first: RequestOutput) -> tuple[list[int], list[Logprobs | None]]:
    """The prompt's reported tokens and their logprobs. The first has none; an early abort leaves only that one."""
    if req.logprob_start is None:
        return [], []
    entries = [None, *first.prompt_logprobs]
    return req.message.prompt_ids()[req.logprob_start : req.logprob_start + len(entries)], entries
