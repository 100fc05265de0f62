"""Predicts which drafts will be accepted, from their confidences and from how the latest drafts have fared."""

import numpy as np

from finback.messages.plans import MAX_CONFIDENCE, Calibration

# Outcomes are counted by the nearest of these confidences.
LEVEL_STEP = 0.25
LEVELS = np.arange(-MAX_CONFIDENCE, MAX_CONFIDENCE + LEVEL_STEP, LEVEL_STEP)
# Before any evidence the head is believed. The precisions say how firmly, for each field of a `Calibration`.
PRIOR, PRIOR_PRECISION = np.array(Calibration()), np.diag([1.0, 0.1, 8.0])
MAX_NEWTON_STEPS, TOLERANCE = 6, 0.05
MAX_EVIDENCE = 1000  # drafts, which fix a chance to within 2%; more would only slow the response to a change
RECENT_REQUESTS = 32  # a small batch's confidences are pooled over steps, up to this many


class AcceptanceModel:
    """A logistic regression of acceptance on a draft's confidence and depth, given that those before it were accepted.

    The head's own figure can be far off: it knows nothing of a request's temperature or grammar. A drafter without a
    head has confidences of 0, which leaves the depth.
    """

    def __init__(self, num_drafts: int) -> None:
        self.calibration = Calibration()
        self._depths = np.arange(num_drafts)
        self._features = np.array([(level, 1, depth) for depth in self._depths for level in LEVELS], float)
        self._num_tried, self._num_accepted = np.zeros((2, len(self._features)))
        self._recent = np.empty((0, num_drafts))  # confidences, newest first

    def observe(
        self, confidences: np.ndarray, num_verified: np.ndarray, num_accepted: np.ndarray, decay: float
    ) -> None:
        """Takes a row for each request of a step. The older evidence keeps at most the share `decay` of its weight."""
        confidences = np.fmin(np.fmax(confidences, -MAX_CONFIDENCE), MAX_CONFIDENCE)  # NaN counts as the lowest
        self._recent = np.concatenate([confidences, self._recent])[: max(len(confidences), RECENT_REQUESTS)]
        cells = self._depths * len(LEVELS) + np.rint((confidences - LEVELS[0]) / LEVEL_STEP).astype(int)
        num_tried = np.minimum(num_verified, num_accepted + 1)  # nothing is known of the drafts after a rejected one
        decay = min(decay, MAX_EVIDENCE / (MAX_EVIDENCE + num_tried.sum()))
        for totals, counts in ((self._num_tried, num_tried), (self._num_accepted, num_accepted)):
            totals *= decay
            totals += np.bincount(cells[self._depths < counts[:, None]], minlength=len(totals))
        self._fit()

    def expected(self, num_requests: int, num_verified: np.ndarray) -> np.ndarray:
        """The accepted drafts per request, if a batch verifies its likeliest drafts: `num_verified` per request.

        Until a step has drafted, all count as accepted.
        """
        if not len(self._recent):
            return num_verified
        size = min(num_requests, len(self._recent))
        confidences = self._recent[: len(self._recent) // size * size]
        slope, intercept, trend = self.calibration
        survivals = _sigmoid(slope * confidences + (intercept + trend * self._depths)).cumprod(axis=1)
        ranked = np.sort(survivals.reshape(-1, size * len(self._depths))).mean(axis=0)[::-1]
        totals = np.concatenate([[0], ranked.cumsum()])
        return np.interp(num_verified * size, np.arange(len(totals)), totals) / size

    def _fit(self) -> None:
        """Newton's method from the last fit, in steps short enough that it cannot diverge."""
        weights, features = np.array(self.calibration), self._features
        for _ in range(MAX_NEWTON_STEPS):
            chances = _sigmoid(features @ weights)
            gradient = (self._num_accepted - self._num_tried * chances) @ features + PRIOR_PRECISION @ (PRIOR - weights)
            hessian = (features.T * (self._num_tried * chances * (1 - chances))) @ features + PRIOR_PRECISION
            step = np.linalg.solve(hessian, gradient)
            largest_change = np.abs(features @ step).max()  # of any logit
            weights += step / max(largest_change / 2, 1)
            if largest_change < TOLERANCE:
                break
        self.calibration = Calibration(*weights.tolist())


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)  # which cannot overflow
