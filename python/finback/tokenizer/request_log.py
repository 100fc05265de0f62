"""`--log-requests`: a line when each sequence begins, and one when it ends."""

import json
import logging
import time
from datetime import UTC, datetime
from typing import Any

import msgspec

from finback.config import Config
from finback.messages.log import BARE_LOGGER
from finback.tokenizer.codec import Codec
from finback.tokenizer.sequence import RequestOutput, TokenizedRequest

SAMPLING_LEVEL, TEXT_LEVEL, WHOLE_LEVEL = 1, 2, 3
END_TOKENS = 256  # shown at each end of a text, below `WHOLE_LEVEL`
HEADS = {"request.received": "Receive", "request.finished": "Finish"}


class RequestLog:
    """For the sequences of one request. Making it decodes their prompts, which may take a while."""

    def __init__(
        self, config: Config, codec: Codec | None, reqs: list[TokenizedRequest], request_id: str | None
    ) -> None:
        self._level = config.log_requests_level
        self._is_json = config.log_requests_format == "json"
        self._logger = logging.getLogger(BARE_LOGGER if self._is_json else __name__)
        if self._logger.level != logging.INFO:
            self._logger.setLevel(logging.INFO)  # they were asked for, whatever --log-level says
        self._codec = codec
        self._ids = [{"rid": req.rid, "request_id": request_id} for req in reqs]
        self._openings = list(map(self._describe, reqs))
        self._outputs: dict[int, list[int]] = {}  # of the open sequences, by index
        self._started = time.monotonic()

    def begin(self) -> None:
        for index, fields in enumerate(self._openings):
            self._outputs[index] = []
            self._write("request.received", index, fields)
        self._openings.clear()

    def observe(self, update: RequestOutput) -> None:
        self._outputs[update.index] += update.token_ids
        if update.finish_reason:
            fields = {
                "finish_reason": update.finish_reason.kind,
                "cached_tokens": update.cached_tokens,
                "dp_rank": update.dp_rank,
                "completion_tokens": update.num_output_tokens,
            }
            self._end(update.index, fields)

    def fail(self, error: Exception) -> None:
        for index in list(self._outputs):
            self._end(index, {"finish_reason": "abort", "error": str(error)})

    def _describe(self, req: TokenizedRequest) -> dict[str, Any]:
        prompt, sampling = req.message.prompt_ids(), req.message.sampling
        fields: dict[str, Any] = {"prompt_tokens": len(prompt)}
        if self._level >= SAMPLING_LEVEL:
            settings = msgspec.structs.asdict(sampling)
            if self._level < WHOLE_LEVEL:  # a schema is part of the text
                settings["grammar"] = bool(sampling.grammar)
            fields["sampling_params"] = settings
        return fields | self._text("prompt", prompt)

    def _end(self, index: int, fields: dict[str, Any]) -> None:
        seconds = {"e2e_latency": round(time.monotonic() - self._started, 4)}
        self._write("request.finished", index, fields | seconds | self._text("output", self._outputs.pop(index)))

    def _text(self, name: str, token_ids: list[int]) -> dict[str, str]:
        if self._level < TEXT_LEVEL:
            return {}
        is_whole = self._level == WHOLE_LEVEL or len(token_ids) <= 2 * END_TOKENS
        pieces = [token_ids] if is_whole else [token_ids[:END_TOKENS], token_ids[-END_TOKENS:]]
        return {name: " ... ".join(map(self._codec.decode if self._codec else str, pieces))}

    def _write(self, event: str, index: int, fields: dict[str, Any]) -> None:
        fields = self._ids[index] | fields
        if self._is_json:
            line = json.dumps({"timestamp": datetime.now(UTC).isoformat(), "event": event, **fields})
        else:
            line = f"{HEADS[event]}: " + " ".join(f"{name}={value!r}" for name, value in fields.items())
        self._logger.info("%s", line)
