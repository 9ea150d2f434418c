"""Adapting a back end to another domain, from its unlabelled embeddings or from a few of its speakers.

Both keep the covariances' overall size, so that the scores keep their scale and the calibration still serves.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from earwitness.backend.back_end import Backend, UncertainEmbeddings
from earwitness.backend.plda import Plda, of_rank
from earwitness.backend.projection import Projection, length_normalise
from earwitness.backend.scatter import Scatter, diagonalise
from earwitness.runtime.arrays import Floats, Integers

LEAST_RECORDINGS = 10
_DAMPING = 2.0  # 1 would be CORAL; more is better, since most of a new domain's excess is its channels
_PRIOR_VOICES = 15  # the training domain is worth this many
_CHANCE = 0.3  # about the share of an embedding's variance that is its voice's
_SAME_VOICE = 0.5  # of the cosine that the PLDA expects between one speaker's recordings
_MOST_COMPARED = 2000


def adapt_unlabelled(backend: Backend, heard: UncertainEmbeddings, speakers: ArrayLike | None = None) -> Backend:
    """Re-centre, and damp the directions in which the domain varies more than the PLDA expects.

    Let C (K, K) be the transformed embeddings' covariance about the PLDA's mean, shrunk toward B + W as by a prior
    worth K of them, with Uᵀ (B + W) U = I and Uᵀ C U = diag(λ). For V distinct voices, and t = ``trust(V)``:

        A ← A U diag(1 + 2 t max(λ − 1 − 0.3 K / V, 0))^−½ U⁻¹        centre ← centre + t (mean − centre)

    That is CORAL, applied to the embeddings and not the PLDA so that their uncertainty follows. C holds the shift of
    the mean too, so speech from the old domain does not all come to sound alike. Each of V voices stands out by about
    0.3 K / V on its own account, and damping that would blur the very people who were adapted on.
    """
    vectors, plda, old = backend.without_drift(heard).vectors, backend.plda, backend.projection
    offsets, expected = backend.transform(vectors) - plda.mean, plda.between + plda.within
    (count, size), rows = offsets.shape, _distinct_voices(offsets, plda)
    voices = len(rows if speakers is None else np.unique(np.asarray(speakers)[rows]))

    ratios, basis = diagonalise((offsets.T @ offsets + size * expected) / (count + size), expected)
    excess = np.maximum(ratios - 1 - _CHANCE * size / voices, 0)
    damping = basis / np.sqrt(1 + _DAMPING * trust(voices) * excess) @ basis.T @ expected
    if backend.normalises_length:
        damping *= np.sqrt(np.trace(expected) / np.trace(damping.T @ expected @ damping))

    landing = plda.mean * (not backend.normalises_length)  # of the training speech's mean, once projected
    mean, matrix = old.centre + landing @ np.linalg.pinv(old.matrix), old.matrix @ damping
    mean += trust(voices) * (vectors.mean(axis=0, dtype=np.float64) - mean)
    return replace(backend, projection=Projection(mean - landing @ np.linalg.pinv(matrix), matrix))


def interpolate(
    backend: Backend, heard: UncertainEmbeddings, speakers: ArrayLike, weight: float | None = None
) -> Backend:
    """Σ ← (1 − α) Σ + α Σ′ tr Σ / tr Σ′ for B and W, where Σ′ is these speakers' own.

    α = weight · f / (f + K), with f the estimate's degrees of freedom and K its size.
    """
    scatter = Scatter.of(backend.transform(backend.without_drift(heard).vectors), speakers)
    share = trust(len(scatter.counts)) if weight is None else weight

    def mixed(old: Floats, new: Floats, freedom: int) -> Floats:
        alpha = share * freedom / (freedom + len(old))
        return (1 - alpha) * old + alpha * new * np.trace(old) / (np.trace(new) or 1)

    def moved(plda: Plda) -> Plda:
        between = mixed(plda.between, scatter.between, len(scatter.counts) - 1)
        return of_rank(plda.mean, between, mixed(plda.within, scatter.within, scatter.freedom), plda.loadings.shape[1])

    return replace(backend, plda=moved(backend.plda), residual=moved(backend.residual))


def trust(voices: int) -> float:
    return voices / (voices + _PRIOR_VOICES)


def _distinct_voices(transformed: Floats, plda: Plda) -> Integers:
    """A row for each person that there seems to be, once the common mean is taken away.

    Noise splits one person among several groups. Their means are cleaner, and are grouped again.
    """
    rows = np.random.default_rng(0).permutation(len(transformed))[:_MOST_COMPARED]
    directions = length_normalise(transformed[rows] - transformed.mean(axis=0))
    leaders = _unlike(directions, _SAME_VOICE * np.trace(plda.between) / np.trace(plda.between + plda.within))
    groups = (directions @ directions[leaders].T).argmax(axis=1) == np.arange(len(leaders))[:, None]
    return rows[leaders[_unlike(length_normalise(groups @ directions), _SAME_VOICE)]]


def _unlike(directions: Floats, cosine: float) -> Integers:
    """The rows that are within this cosine of no earlier one that is kept."""
    kept, too_alike = np.ones(len(directions), bool), directions @ directions.T > cosine
    for at in range(len(directions)):
        if kept[at]:
            kept[at + 1 :] &= ~too_alike[at, at + 1 :]
    return np.flatnonzero(kept)
