"""Fold centring, LDA and WCCN into one affine map, and normalise lengths."""

from dataclasses import dataclass

import numpy as np

from earwitness.backend.scatter import Scatter, diagonalise, shrunk, whitener
from earwitness.runtime.arrays import Fitted, Floats
from earwitness.runtime.progress import log


@dataclass(frozen=True, eq=False)
class Projection(Fitted):
    """A projection maps x to Aᵀ (x − centre), with `centre` (D,) and A = `matrix` (D, K)."""

    centre: Floats
    matrix: Floats

    def __call__(self, vectors: Floats) -> Floats:
        return (vectors - self.centre) @ self.matrix


def train_projection(scatter: Scatter, lda: int = 0, wccn: bool = False, prior_speakers: float = 0) -> Projection:
    """Fit a projection that centres, reduces to `lda` dimensions unless that is 0, and applies WCCN if asked."""
    weight = scatter.shrinkage(prior_speakers)
    matrix = _supported_directions(scatter)
    if lda:
        matrix = matrix @ lda_matrix(scatter.through(matrix), lda, weight)
    if wccn:
        matrix = matrix @ wccn_matrix(scatter.through(matrix), weight)
    return Projection(scatter.centre, matrix)


def damp_channel_directions(projection: Projection, changes: Floats, weight: float) -> Projection:
    """Extend the projection so that it damps the directions in which channels move embeddings.

    The added step whitens I + weight · C, where C is the covariance of the `changes` (N, K), scaled to the trace of I.
    A change is what a channel does to an embedding. Its directions are damped and not removed, because speakers differ
    along them too.
    """
    if not (weight and changes.any()):
        return projection
    covariance = shrunk(changes.T @ changes, changes.shape[1] / sum(changes.shape))
    covariance *= weight * len(covariance) / np.trace(covariance)
    return Projection(projection.centre, projection.matrix @ whitener(np.eye(len(covariance)) + covariance))


def lda_matrix(scatter: Scatter, size: int, shrinkage: float = 0) -> Floats:
    """Return the leading solutions of B a = λ W a, each of unit length, with shape (D, size)."""
    most = min(len(scatter.counts) - 1, scatter.means.shape[1])
    if size > most:
        log.warning(f"LDA keeps {most} dimensions, not {size}: the data have no more that separate speakers")
    directions = diagonalise(scatter.between, shrunk(scatter.within, shrinkage))[1][:, : min(size, most)]
    return directions / np.linalg.norm(directions, axis=0)


def wccn_matrix(scatter: Scatter, shrinkage: float = 0) -> Floats:
    """Return the matrix A (D, D) that whitens the within-speaker covariance: Aᵀ W A = I."""
    return whitener(shrunk(scatter.within, shrinkage))


def length_normalise(vectors: Floats) -> Floats:
    """Return x / |x| along the last axis. A vector of zeros stays as it is."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def _supported_directions(scatter: Scatter) -> Floats:
    """Return the principal directions that the data span, but no more than W has degrees of freedom."""
    variances, directions = np.linalg.eigh(scatter.between + scatter.within)
    size = min(int((variances > 1e-10 * variances[-1]).sum()), scatter.freedom)
    if size == len(variances):
        return np.eye(size)
    log.warning(f"the back end keeps {size} of {len(variances)} dimensions: the recordings support no more")
    return directions[:, -size:]
