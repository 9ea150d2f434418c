"""Adapt a back end to another domain, from its unlabelled embeddings or from a few labelled speakers.

Both methods keep the overall size of the covariances, so the scores keep their scale and the calibration still holds.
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
_PRIOR_SPEAKERS = 15  # the training domain counts as this many speakers
_SPEAKER_SHARE = 0.3  # about the share of an embedding's variance that lies between speakers
_SAME_SPEAKER = 0.5  # of the cosine that the PLDA expects between one speaker's recordings
_MOST_COMPARED = 2000


def adapt_unlabelled(backend: Backend, embeddings: UncertainEmbeddings, speakers: ArrayLike | None = None) -> Backend:
    """Re-centre the projection, and damp the directions in which the domain varies more than the PLDA expects.

    Let C (K, K) be the covariance of the transformed embeddings about the PLDA's mean, shrunk toward B + W as by a
    prior worth K embeddings, with Uᵀ (B + W) U = I and Uᵀ C U = diag(λ). For V distinct speakers, and t =
    `adaptation_weight(V)`:

        A ← A U diag(1 + 2 t max(λ − 1 − 0.3 K / V, 0))^−½ U⁻¹        centre ← centre + t (mean − centre)

    This is CORAL, applied to the embeddings and not to the PLDA so that their uncertainty follows. C includes the shift
    of the mean, so that speakers from the old domain do not all come to look alike. Each of V speakers adds about 0.3 K
    / V to the variance in their direction, and damping that would blur the very people who were adapted on.
    """
    vectors, plda, old = backend.without_drift(embeddings).vectors, backend.plda, backend.projection
    offsets, expected = backend.transform(vectors) - plda.mean, plda.between + plda.within
    (count, size), rows = offsets.shape, _distinct_speakers(offsets, plda)
    speaker_count = len(rows if speakers is None else np.unique(np.asarray(speakers)[rows]))

    ratios, basis = diagonalise((offsets.T @ offsets + size * expected) / (count + size), expected)
    excess = np.maximum(ratios - 1 - _SPEAKER_SHARE * size / speaker_count, 0)
    damping = basis / np.sqrt(1 + _DAMPING * adaptation_weight(speaker_count) * excess) @ basis.T @ expected
    if backend.normalises_length:
        damping *= np.sqrt(np.trace(expected) / np.trace(damping.T @ expected @ damping))

    projected_mean = plda.mean * (not backend.normalises_length)  # of the training speech's mean, once projected
    shift = adaptation_weight(speaker_count) * (vectors.mean(axis=0, dtype=np.float64) - backend.mean)
    mean, matrix = backend.mean + shift, old.matrix @ damping
    return replace(backend, projection=Projection(mean - projected_mean @ np.linalg.pinv(matrix), matrix))


def interpolate(
    backend: Backend, embeddings: UncertainEmbeddings, speakers: ArrayLike, weight: float | None = None
) -> Backend:
    """Interpolate the PLDA's covariances toward those of the labelled speakers.

        Σ ← (1 − α) Σ + α Σ′ tr Σ / tr Σ′        α = weight · f / (f + K)

    Σ is B or W, Σ′ is its estimate from these speakers, f is that estimate's degrees of freedom, and K is its size.
    """
    scatter = Scatter.of(backend.transform(backend.without_drift(embeddings).vectors), speakers)
    share = adaptation_weight(len(scatter.counts)) if weight is None else weight

    def mixed(old: Floats, new: Floats, freedom: int) -> Floats:
        alpha = share * freedom / (freedom + len(old))
        return (1 - alpha) * old + alpha * new * np.trace(old) / (np.trace(new) or 1)

    def interpolated(plda: Plda) -> Plda:
        between = mixed(plda.between, scatter.between, len(scatter.counts) - 1)
        return of_rank(plda.mean, between, mixed(plda.within, scatter.within, scatter.freedom), plda.loadings.shape[1])

    return replace(backend, plda=interpolated(backend.plda), residual=interpolated(backend.residual))


def adaptation_weight(speaker_count: int) -> float:
    """Return how far to move toward a new domain, from 0 to 1, given its number of speakers."""
    return speaker_count / (speaker_count + _PRIOR_SPEAKERS)


def _distinct_speakers(transformed: Floats, plda: Plda) -> Integers:
    """Return one row for each speaker that the embeddings seem to hold, once their common mean is removed.

    Noise splits one speaker among several groups. The groups' means are less noisy, so they are grouped again.
    """
    rows = np.random.default_rng(0).permutation(len(transformed))[:_MOST_COMPARED]
    directions = length_normalise(transformed[rows] - transformed.mean(axis=0))
    expected = np.trace(plda.between) / np.trace(plda.between + plda.within)
    representatives = _dissimilar_rows(directions, _SAME_SPEAKER * expected)
    groups = (directions @ directions[representatives].T).argmax(axis=1) == np.arange(len(representatives))[:, None]
    return rows[representatives[_dissimilar_rows(length_normalise(groups @ directions), _SAME_SPEAKER)]]


def _dissimilar_rows(directions: Floats, cosine: float) -> Integers:
    """Select rows in order, skipping any whose cosine with a selected row is above `cosine`."""
    kept, too_alike = np.ones(len(directions), bool), directions @ directions.T > cosine
    for at in range(len(directions)):
        if kept[at]:
            kept[at + 1 :] &= ~too_alike[at, at + 1 :]
    return np.flatnonzero(kept)
