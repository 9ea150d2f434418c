"""Define two classifiers: a support vector machine with a Gaussian kernel, and a Gaussian model of one class."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from earwitness.backend.projection import length_normalise
from earwitness.backend.scatter import whitener
from earwitness.runtime.arrays import Fitted, Flags, Floats
from earwitness.runtime.threads import even_slices

_PENALTY = 5
_WIDTH = 0.5  # γ, times the mean square length of a vector
_BLUR = 0.5  # of each feature's variance, added to the one class's covariance


@dataclass(frozen=True, eq=False)
class Svm(Fitted):
    """A support vector machine scores a vector x against its `supports` (K, D).

        score = Σₖ weights[k] · exp(−|(x − centre) · scales − supports[k]|²) + offset

    Higher scores mean the class that was flagged in training.
    """

    centre: Floats
    scales: Floats
    supports: Floats
    weights: Floats
    offset: Floats

    def __call__(self, vectors: Floats) -> Floats:
        """Return the scores (N,) of the vectors (N, D)."""
        scaled, scores = ((vectors - self.centre) * self.scales).astype(np.float32), np.empty(len(vectors))
        for part in even_slices(len(scaled), 256):
            block = scaled[part]
            kernels = np.exp(2 * block @ self.supports.T - self._lengths - np.vecdot(block, block)[:, None])
            scores[part] = kernels @ self.weights
        return scores + self.offset

    @cached_property
    def _lengths(self) -> Floats:
        return np.vecdot(self.supports, self.supports)


def train_svm(vectors: Floats, is_wanted: Flags) -> Svm:
    """Fit an SVM to standardised features, with the classes weighted equally. Higher scores mean the wanted class."""
    from sklearn.svm import SVC

    centre, scales = vectors.mean(axis=0, dtype=np.float64), np.sqrt(_WIDTH / vectors.shape[1]) / _deviations(vectors)
    fit = SVC(C=_PENALTY, gamma=1, class_weight="balanced").fit((vectors - centre) * scales, is_wanted)
    return Svm(centre, scales, fit.support_vectors_.astype(np.float32), fit.dual_coef_[0], fit.intercept_)


@dataclass(frozen=True, eq=False)
class OneClass(Fitted):
    """A one-class model scores a vector by −log(1 + d²), where d is its Mahalanobis distance from the class.

    `known` is the whitened unit vector toward the known other class. The part of d in that direction is left to an SVM,
    unless the call asks for every direction.
    """

    centre: Floats
    whitener: Floats
    known: Floats

    def __call__(self, vectors: Floats, all_directions: bool = False) -> Floats:
        white = (vectors - self.centre) @ self.whitener
        return -np.log1p(np.vecdot(white, white) - (0 if all_directions else np.maximum(white @ self.known, 0) ** 2))


def train_one_class(vectors: Floats, others: Floats) -> OneClass:
    """Fit a Gaussian to the `vectors` (N, D), and record the direction toward the mean of the `others`."""
    centre = vectors.mean(axis=0, dtype=np.float64)
    white = whitener(np.cov(vectors, rowvar=False, bias=True) + _BLUR * np.diag(_deviations(vectors) ** 2))
    return OneClass(centre, white, length_normalise((others.mean(axis=0) - centre) @ white))


def _deviations(vectors: Floats) -> Floats:
    """Return each feature's standard deviation, floored so that it can be divided by."""
    return np.maximum(vectors.std(axis=0, dtype=np.float64), 1e-6)
