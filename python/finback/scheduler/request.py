"""A request as the scheduler sees it."""

import time
from array import array

from finback.config import Config
from finback.messages.hashes import PageHashes
from finback.messages.plans import FORBIDDEN_ID
from finback.messages.requests import Finish, Generate, Logprobs, Output

NOT_FINITE = Finish("abort", "the model produced logits that are not finite", 500)
DEAD_END = Finish("abort", "the grammar allows no further token, or became too complex to follow; simplify it", 400)
FAILED_SAMPLES = {-1: NOT_FINITE, FORBIDDEN_ID: DEAD_END}  # by the id that stands for the token
FIRST_RANK, LAST_RANK = -(2**64), 2**64  # beyond those of all priorities


def _rank(priority: int | None, config: Config) -> int:
    if priority is None:
        return LAST_RANK
    return priority if config.schedule_low_priority_values_first else -priority


class Request:
    """What outlives a retraction: the tokens, the images, the floor and the logprobs."""

    def __init__(self, message: Generate, config: Config) -> None:
        self.key = message.key
        self.sampling = message.sampling
        self.logprob_params = message.logprob_params
        self.routing_key = message.routing_key
        self.cache_salt = message.cache_salt
        self.images = message.images
        self.tokens = array("i", message.input_ids)  # the prompt, then the confirmed output
        self.hashes = PageHashes(config, self.tokens, message.cache_salt, message.extra_keys, message.page_hashes)
        self.page_hash = self.hashes.of_page
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + self.sampling.max_new_tokens
        self.stop_ids = frozenset(self.sampling.stop_token_ids)
        self.cached_tokens: int | None = None  # the hit of its first admission
        self.num_retractions = 0
        self.dp_rank = 0
        self.ended = False
        self.has_asked_store = False
        self.arrived = time.monotonic()
        self.queue_seconds: float | None = None  # until its first admission
        self.rank = _rank(message.priority, config)  # the lowest is the most urgent
        self.num_overtaken = 0
        # One half of a hand-over. The first ends when its pages are taken, and the second runs once they have come.
        self.sends_pages = message.room is not None and config.disaggregation_mode == "prefill"
        self.awaits_pages = message.room is not None and config.disaggregation_mode == "decode"

        prompt_from = self.logprob_params.prompt_from if self.logprob_params else None
        self.prompt_logprobs: list[Logprobs] | None = None if prompt_from is None else []  # None once they are sent
        # The logits of position p give the logprob of the token at p + 1.
        self.logprobs_due = range(0) if prompt_from is None else range(prompt_from - 1, self.prompt_length - 1)
        self._replayed = config.enable_decoder_swa_bounded_replay
        self._rebuilds_window = config.enable_encoder_swa_bounded_replay
        self.floor = max(0, self.prompt_length - config.model.window) if self._replayed and not self.logprobs_due else 0

    @property
    def hit_limit(self) -> int:
        """The most tokens that the prefix cache may supply."""
        # Above the floor, a cached page may lack the late layers' choices: its prompt may have been longer.
        if self.awaits_pages and not (self._replayed and self._reads_choices):
            return self.prompt_length - 1
        limit = self.floor if self._replayed else self.logprobs_due.start if self.logprobs_due else len(self.tokens) - 1
        if self._rebuilds_window and self.cached_tokens is not None:
            # Under encoder replay the output depends on the hit, so a retracted request takes no longer one.
            return min(limit, self.cached_tokens)
        return limit

    @property
    def _reads_choices(self) -> bool:
        extras = self.logprob_params.extras if self.logprob_params else None
        return extras is not None and (extras.experts_from is not None or extras.entries)

    def add_prompt_logprobs(self, logprobs: list[Logprobs]) -> None:
        assert self.prompt_logprobs is not None
        self.prompt_logprobs += logprobs
        self.logprobs_due = self.logprobs_due[len(logprobs) :]

    def emit(self, token_ids: list[int], logprobs: list[Logprobs] | None, *, verified: bool) -> Output:
        """Appends a step's tokens, as far as one that ends the request. If `verified`, all but the last were drafts."""
        before, finish = len(self.tokens), None
        for token_id in token_ids:
            if finish := FAILED_SAMPLES.get(token_id) or self._append(token_id):
                break
        count = len(self.tokens) - before
        num_accepted = min(count, len(token_ids) - 1) if verified else None
        return self._output(token_ids[:count], logprobs and logprobs[:count], finish, num_accepted)

    def end(self, finish: Finish) -> Output:
        """Ends the request without another token."""
        if self.logprobs_due:
            self.prompt_logprobs = None
        return self._output([], None if self.logprob_params is None else [], finish)

    def _append(self, token_id: int) -> Finish | None:
        self.tokens.append(token_id)
        if token_id in self.stop_ids:
            return Finish("stop")
        return Finish("length") if len(self.tokens) >= self.max_length else None

    def _output(
        self,
        token_ids: list[int],
        logprobs: list[Logprobs] | None,
        finish: Finish | None,
        num_accepted: int | None = None,
    ) -> Output:
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        self.ended = finish is not None
        counts = self.cached_tokens or 0, self.num_retractions
        return Output(
            self.key,
            token_ids,
            *counts,
            logprobs,
            prompt_logprobs,
            finish,
            self.dp_rank,
            num_accepted,
            self.queue_seconds,
        )
