"""A support vector machine with a Gaussian kernel, and a Gaussian model of one class."""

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
    """Σₖ weights[k] · exp(−|(x − centre) · scales − supports[k]|²) + offset, with ``supports`` (K, D)."""

    centre: Floats
    scales: Floats
    supports: Floats
    weights: Floats
    offset: Floats

    def __call__(self, vectors: Floats) -> Floats:
        scaled, scores = ((vectors - self.centre) * self.scales).astype(np.float32), np.empty(len(vectors))
        for part in even_slices(len(scaled), 256):
            own = scaled[part]
            scores[part] = (
                np.exp(2 * own @ self.supports.T - self._lengths - np.vecdot(own, own)[:, None]) @ self.weights
            )
        return scores + self.offset

    @cached_property
    def _lengths(self) -> Floats:
        return np.vecdot(self.supports, self.supports)


def train_svm(vectors: Floats, is_wanted: Flags) -> Svm:
    """On standardised features, with the two classes weighted equally. Higher scores mean the wanted class."""
    from sklearn.svm import SVC

    centre, scales = vectors.mean(axis=0, dtype=np.float64), np.sqrt(_WIDTH / vectors.shape[1]) / _deviations(vectors)
    fit = SVC(C=_PENALTY, gamma=1, class_weight="balanced").fit((vectors - centre) * scales, is_wanted)
    return Svm(centre, scales, fit.support_vectors_.astype(np.float32), fit.dual_coef_[0], fit.intercept_)


@dataclass(frozen=True, eq=False)
class OneClass(Fitted):
    """−log(1 + d²), with d the Mahalanobis distance from the one class.

    The part of d that leads toward the ``known`` other class, a unit vector once whitened, is left to an SVM.
    """

    centre: Floats
    whitener: Floats
    known: Floats

    def __call__(self, vectors: Floats, every_way: bool = False) -> Floats:
        white = (vectors - self.centre) @ self.whitener
        return -np.log1p(np.vecdot(white, white) - (0 if every_way else np.maximum(white @ self.known, 0) ** 2))


def train_one_class(vectors: Floats, others: Floats) -> OneClass:
    centre = vectors.mean(axis=0, dtype=np.float64)
    white = whitener(np.cov(vectors, rowvar=False, bias=True) + _BLUR * np.diag(_deviations(vectors) ** 2))
    return OneClass(centre, white, length_normalise((others.mean(axis=0) - centre) @ white))


def _deviations(vectors: Floats) -> Floats:
    return np.maximum(vectors.std(axis=0, dtype=np.float64), 1e-6)
