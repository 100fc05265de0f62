"""Learns what a replica's steps take from those that it has run, so that no figure is tied to a card or a model."""

from typing import NamedTuple

import numpy as np

# A stage's time is piecewise linear in its tokens, with a bend at each of these. Up to some size it is bound by reading
# weights, and tokens are nearly free.
BENDS = 2.0 ** np.arange(15)
CONTEXT_UNIT = 2.0**30  # tokens times their positions: about a chunk of 8,192 after 131,072

NOISE_SHARE, NOISE_MILLISECONDS = 0.04, 0.2  # by which equal steps differ
MAX_SURPRISE = 3.0  # standard deviations; a stalled step counts for no more
FORGETTING = 1e-4  # a step; what has not been seen for minutes is in doubt again
MAX_UNFITTED = 16  # steps. They are fitted together, which is quicker, unless a prediction needs them sooner

# How large each term of `_terms` may be before any step is seen, as a standard deviation in milliseconds.
_BEND_SPREADS = 1.5 + 0.003 * BENDS[:-1]
_SPREADS = np.concatenate([[30, 50, 0.02, 0.04, 0.04, 0.02, 200, 100], _BEND_SPREADS, _BEND_SPREADS])


class Work(NamedTuple):
    """What the times of some steps depend on. Each field has an entry for each step, or one for all."""

    has_prompts: np.ndarray | bool
    num_decode_tokens: np.ndarray | float  # of the group with the most
    mean_tokens: np.ndarray | float  # over the groups, whose experts are shared
    body_tokens: np.ndarray | float  # padded to the bucket
    tail_tokens: np.ndarray | float  # likewise; 0 without decoder replay
    context: np.ndarray | float  # the sum of the prompt tokens' positions, which the indexer's time grows with
    tower_work: np.ndarray | float = 0.0  # of the group with the most, in images of the largest size


class StepCost:
    """A linear model of a step's time, fitted by a Kalman filter."""

    def __init__(self) -> None:
        self._prior = np.diag(_SPREADS**2)
        self._weights = np.zeros(len(_SPREADS))
        self._covariance = self._prior.copy()
        self._unfitted: list[tuple[Work, float]] = []

    def predict(self, work: Work) -> tuple[np.ndarray, np.ndarray]:
        """Each step's milliseconds, and their standard deviation."""
        self._fit()
        terms = _terms(work)
        return terms @ self._weights, np.sqrt(((terms @ self._covariance) * terms).sum(axis=1))

    @property
    def tower_milliseconds(self) -> float:
        """For an image of the largest size. While that is in doubt, it is thought slow."""
        self._fit()
        term = 1 + Work._fields.index("tower_work")
        return max(self._weights.item(term) + self._covariance.item(term, term) ** 0.5 / 2, NOISE_MILLISECONDS)

    def observe(self, work: Work, milliseconds: float) -> None:
        self._unfitted.append((work, milliseconds))
        if len(self._unfitted) == MAX_UNFITTED:
            self._fit()

    def _fit(self) -> None:
        if not self._unfitted:
            return
        works, times = zip(*self._unfitted, strict=True)
        self._unfitted.clear()
        for terms, milliseconds in zip(_terms(Work(*np.array(works, float).T)), times, strict=True):
            self._update(terms, milliseconds)

    def _update(self, terms: np.ndarray, milliseconds: float) -> None:
        self._covariance += FORGETTING * (self._prior - self._covariance)
        predicted, reach = terms @ self._weights, self._covariance @ terms
        noise = NOISE_MILLISECONDS + NOISE_SHARE * min(milliseconds, abs(predicted))
        variance = terms @ reach + noise**2
        limit = MAX_SURPRISE * variance**0.5
        self._weights += reach * (min(max(milliseconds - predicted, -limit), limit) / variance)
        self._covariance -= np.outer(reach, reach / variance)


def _terms(work: Work) -> np.ndarray:
    """A row for each step: a constant, the fields of `work`, and how far each stage reaches past each bend."""
    linear = np.empty((np.size(work.body_tokens), 1 + len(work)))
    for column, values in enumerate((1, *work._replace(context=work.context / CONTEXT_UNIT))):
        linear[:, column] = values
    stages = linear[:, 4:6, None]
    ramps = np.clip(stages / BENDS[:-1] - 1, 0, 1)
    return np.hstack([linear, ramps.reshape(len(linear), -1)])
