"""Compiles grammars with llguidance, and follows a request's output through one."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from finback.config import Config
from finback_kernels.sampling.masking import WORD_BITS

logger = logging.getLogger(__name__)

NUM_CACHED = 1024
NUM_COMPILING_THREADS, NUM_MASKING_THREADS = 4, 8
MAX_PROBLEM_CHARACTERS = 300
DSML = "｜DSML｜"
# The library allows a slice of the vocabulary whole if the grammar takes all that its pattern matches, and tries the
# other tokens byte by byte. Its own slices leave nearly all to try once a string is within 10 of its `maxLength`.
STRING_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{STRING_CHARACTER}{{1,{length}}}" for length in (*range(1, 13), 16, 30)),
    f"{STRING_CHARACTER}+",
]


class GrammarMatcher:
    """One request's place in its grammar."""

    def __init__(self, inner: Any, stop_token_ids: Sequence[int]) -> None:
        self.inner = inner
        self.stop_token_ids = frozenset(stop_token_ids)
        self.has_ended = False  # steps still in flight then need no mask

    def advance(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            self.has_ended |= token_id < 0 or token_id in self.stop_token_ids
            if not self.has_ended:
                self.inner.consume_token(token_id)


class GrammarBackend:
    """The library, with the vocabulary and the latest compiled grammars."""

    def __init__(self, config: Config) -> None:
        """Holds the GIL for as long as the vocabulary takes to index, so a server does this before it is ready."""
        import llguidance
        import llguidance.numpy

        self._library = llguidance
        vocab_size = config.model.vocab_size
        eos_token_id = next((token_id for token_id in config.model.eos_token_ids if token_id < vocab_size), None)
        source = _with_markup_special(Path(config.tokenizer_folder, "tokenizer.json"))
        self._tokenizer = llguidance.LLTokenizer(source, n_vocab=vocab_size, eos_token=eos_token_id, slices=SLICES)
        self._limits = llguidance.LLParserLimits(verbose_errors=False)
        self._num_words = -(-vocab_size // WORD_BITS)
        self._masking = llguidance.LLExecutor(NUM_MASKING_THREADS)
        self._compiling = ThreadPoolExecutor(NUM_COMPILING_THREADS, "grammar")
        self._compiled: OrderedDict[str, Any] = OrderedDict()
        self._lock = threading.Lock()

    def prepare(self, grammar: str, answer: Callable[[str], None]) -> None:
        """Compiles on another thread, without the GIL. `answer` gets what is wrong with the grammar, or ""."""
        if (known := self._look_up(grammar)) is not None:
            answer(_problem(known))
        else:
            self._compiling.submit(lambda: answer(_problem(self._compile(grammar))))

    def start(self, grammar: str, stop_token_ids: Sequence[int], output_ids: Sequence[int]) -> GrammarMatcher:
        matcher = GrammarMatcher((self._look_up(grammar) or self._compile(grammar)).deep_copy(), stop_token_ids)
        matcher.advance(output_ids)
        return matcher

    def masks(
        self, walks: Sequence[tuple[GrammarMatcher, int, Sequence[int]]], num_tokens: int
    ) -> tuple[np.ndarray, ...]:
        """Takes each matcher's first token in the step and its drafts, and returns `mask_logits`' masks and indices.

        A mask follows the drafts before it. Drafts after a forbidden one or a stop token cannot reach the output, so
        they get no mask. The matchers are left where they were.
        """
        masks = np.zeros((sum(len(drafts) + 1 for _, _, drafts in walks), self._num_words), np.int32)
        mask_indices, num_masks, depth = np.full(num_tokens, -1, np.int32), 0, 0
        while walks:
            targets = [(matcher.inner, index) for index, (matcher, _, _) in enumerate(walks, num_masks)]
            self._library.numpy.fill_next_token_bitmask_par(self._masking, targets, masks)
            deeper = []
            for index, (matcher, first, drafts) in enumerate(walks, num_masks):
                mask, mask_indices[first + depth] = masks[index].view(np.uint8), index
                self._settle_ending(matcher, mask)
                if depth < len(drafts) and _allows(mask, drafts[depth]) and drafts[depth] not in matcher.stop_token_ids:
                    matcher.inner.consume_token(drafts[depth])
                    deeper.append((matcher, first, drafts))
                elif depth:
                    matcher.inner.rollback(depth)
            walks, num_masks, depth = deeper, num_masks + len(walks), depth + 1
        return masks[:num_masks], mask_indices

    def _settle_ending(self, matcher: GrammarMatcher, mask: np.ndarray) -> None:
        """The library allows its one EOS where the grammar may end, and also once it has failed."""
        eos = self._tokenizer.eos_token
        if matcher.inner.is_error():
            logger.warning("A request's grammar failed: %s", _problem(matcher.inner))
            mask[:] = 0
        elif _allows(mask, eos):
            mask[eos // 8] ^= 1 << eos % 8
            for token_id in matcher.stop_token_ids:
                if token_id < len(mask) * 8:
                    mask[token_id // 8] |= 1 << token_id % 8

    def _look_up(self, grammar: str) -> Any:
        with self._lock:
            if grammar in self._compiled:
                self._compiled.move_to_end(grammar)
            return self._compiled.get(grammar)

    def _compile(self, grammar: str) -> Any:
        compiled = self._library.LLMatcher(self._tokenizer, grammar, log_level=0, limits=self._limits)
        compiled.compute_bitmask()  # which finds a grammar that allows nothing
        with self._lock:
            self._compiled[grammar] = compiled
            if len(self._compiled) > NUM_CACHED:
                self._compiled.popitem(last=False)
        return compiled


def _with_markup_special(path: Path) -> str:
    """A grammar can name a token by its id only if it is special. The library takes those in <> to be."""
    tokenizer = orjson.loads(path.read_text(encoding="utf-8-sig"))
    for token in tokenizer.get("added_tokens", ()):
        token["special"] |= token["content"] == DSML
    return orjson.dumps(tokenizer).decode()


def _allows(mask: np.ndarray, token_id: int) -> bool:
    return bool(mask.item(token_id // 8) >> token_id % 8 & 1)


def _problem(compiled: Any) -> str:
    """A warning counts, since it means that a part of the grammar is not enforced."""
    problem = compiled.get_error() or "; ".join(compiled.get_grammar_warnings())
    return " ".join(problem.split())[:MAX_PROBLEM_CHARACTERS]
