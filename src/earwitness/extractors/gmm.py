"""Gaussian mixtures with diagonal or full covariances.

log p(x, c) is linear in the monomials of x, [1, xᵢ, xᵢ xⱼ]. So the likelihoods of a block of frames are one
matrix product, and EM's statistics are posterior-weighted sums of the same monomials. The two kinds of
mixture differ only in which products xᵢ xⱼ they keep. Frames are taken about the mixture's mean, which
keeps float32 accurate.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from earwitness.extractors.alignment import Alignment, add_posteriors, prune
from earwitness.runtime.arrays import Accumulators, Fitted, Floats
from earwitness.runtime.compiled import compiled
from earwitness.runtime.devices import current_device, is_tensor, like, namespace, to_device, to_host, total, zeros
from earwitness.runtime.errors import DataError

_BLOCK = 512  # frames whose likelihoods stay in the processor's cache
_GPU_BLOCK = 16_384


@dataclass(frozen=True, eq=False)
class GmmAccumulators(Accumulators):
    """``monomials`` (C, 1 + D + products) is Σₜ γₜ꜀ [1, xᵢ, xᵢ xⱼ], with x about the mixture's mean."""

    monomials: Floats
    log_likelihood: float

    @property
    def counts(self) -> Floats:
        return self.monomials[:, 0]


@dataclass(frozen=True, eq=False)
class Gmm(Fitted, ABC):
    """``weights`` (C,), ``means`` (C, D), and ``covariances`` (C, D) or (C, D, D)."""

    weights: Floats
    means: Floats
    covariances: Floats

    full: ClassVar[bool]

    @cached_property
    def centre(self) -> Floats:
        return (self.weights @ self.means).astype(np.float32)

    @cached_property
    def offsets(self) -> Floats:
        """The means about ``centre``."""
        return self.means - self.centre

    def align(self, frames: Floats, pruning: float = 0) -> Iterator[tuple[Floats, Alignment]]:
        """For each block of the frames (T, D), its monomials and its pruned posteriors."""
        return ((terms, prune(joint, pruning)) for terms, joint in self._joints(frames))

    def log_likelihoods(self, frames: Floats) -> Floats:
        """log p(xₜ) for each frame: (T,). Components below the rounding error are pruned."""
        pruning = float(np.finfo(np.result_type(frames, np.float32)).eps)
        return np.concatenate([np.empty(0), *(part.log_likelihoods for _, part in self.align(frames, pruning))])

    def sums(self, frames: Floats, pruning: float = 0, second_order: bool = True) -> GmmAccumulators:
        """The E-step, summed in float64."""
        width = len(self._coefficients) if second_order else 1 + len(self.centre)
        frames = to_device(frames)
        sums = zeros((len(self.weights), width), frames, namespace(frames).float64)
        log_likelihoods = [total(add_posteriors(joint, pruning, terms, sums)) for terms, joint in self._joints(frames)]
        return GmmAccumulators(to_host(sums), sum(log_likelihoods))

    def updated(self, sums: GmmAccumulators, variance_floor: Floats, least_count: float = 0) -> Self:
        """The M-step, with no variance below ``variance_floor`` (D,). Components with too few frames go."""
        kept = sums.monomials[(sums.counts > least_count) | (sums.counts == sums.counts.max())]
        counts, size = kept[:, 0], len(self.centre)
        offsets, products = np.hsplit(kept[:, 1:] / counts[:, None], [size])
        covariances = self._covariances_from(offsets, products, variance_floor)
        return type(self)(counts / counts.sum(), self.centre + offsets, covariances)

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        components = rng.choice(len(self.weights), count, p=self.weights)
        noise = rng.standard_normal((count, len(self.centre), 1))
        return self.means[components] + (self.roots()[components] @ noise)[..., 0]

    @cached_property
    def _coefficients(self) -> Floats:
        """log p(x, c) = [1, xᵢ, xᵢ xⱼ] · column c, from log w − ½ log|2πΣ| − ½ (x − μ)ᵀ Σ⁻¹ (x − μ)."""
        linear, (log_determinants, quadratic) = self.solve(self.offsets), self._precision_terms()
        normaliser = len(self.centre) * np.log(2 * np.pi) + log_determinants + np.vecdot(linear, self.offsets)
        return np.vstack([np.log(self.weights) - normaliser / 2, linear.T, quadratic.T]).copy()

    def _joints(self, frames: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Each block's monomials and log p(x, c) (T, C), in float64 for float64 frames and in float32 otherwise."""
        if frames.ndim != 2 or frames.shape[1] != len(self.centre):
            raise DataError(f"the frames have shape {tuple(frames.shape)}, but the GMM takes (T, {len(self.centre)})")
        xp, block = namespace(frames), _GPU_BLOCK if is_tensor(frames) else _BLOCK
        frames = frames if frames.dtype == xp.float64 else xp.astype(frames, xp.float32, copy=False)
        if (kind := (current_device(), frames.dtype)) not in self._copies:
            self._copies[kind] = like(self.centre, frames), like(self._coefficients, frames)
        centre, coefficients = self._copies[kind]
        for at in range(0, len(frames), block):
            terms = monomials(frames[at : at + block], centre, self.full)
            yield terms, terms @ coefficients

    @cached_property
    def _copies(self) -> dict[object, tuple[Floats, Floats]]:
        """Of the centre and the coefficients, for each device and type."""
        return {}

    @abstractmethod
    def roots(self) -> Floats:
        """The Cholesky factor of each covariance: (C, D, D)."""

    @abstractmethod
    def whiten(self, vectors: Floats) -> Floats:
        """Σ꜀^−½ v꜀ for one vector a component: (C, D)."""

    @abstractmethod
    def solve(self, vectors: Floats) -> Floats:
        """Σ꜀⁻¹ v꜀ for one vector a component: (C, D)."""

    @abstractmethod
    def _precision_terms(self) -> tuple[Floats, Floats]:
        """log|Σ| (C,), and the coefficients of xᵢ xⱼ in −½ xᵀ Σ⁻¹ x."""

    @abstractmethod
    def _covariances_from(self, offsets: Floats, products: Floats, floor: Floats) -> Floats:
        """Floored covariances from E[x] and E[xᵢ xⱼ]."""


class DiagonalGmm(Gmm):
    full = False

    def roots(self) -> Floats:
        return np.sqrt(self.covariances)[:, None] * np.eye(len(self.centre))

    def whiten(self, vectors: Floats) -> Floats:
        return vectors * self._whiteners

    def solve(self, vectors: Floats) -> Floats:
        return vectors / self.covariances

    def as_full(self) -> "FullGmm":
        return FullGmm(self.weights, self.means, self.roots() ** 2)

    @cached_property
    def _whiteners(self) -> Floats:
        return self.covariances**-0.5

    def _precision_terms(self) -> tuple[Floats, Floats]:
        return np.log(self.covariances).sum(axis=1), -0.5 / self.covariances

    def _covariances_from(self, offsets: Floats, products: Floats, floor: Floats) -> Floats:
        return np.maximum(products - offsets**2, floor)


class FullGmm(Gmm):
    full = True

    def roots(self) -> Floats:
        return np.linalg.cholesky(self.covariances)

    def whiten(self, vectors: Floats) -> Floats:
        return (self._whiteners @ vectors[..., None])[..., 0]

    def solve(self, vectors: Floats) -> Floats:
        return (self.whiten(vectors)[:, None] @ self._whiteners)[:, 0]

    @cached_property
    def _whiteners(self) -> Floats:
        return np.linalg.inv(self.roots())

    def _precision_terms(self) -> tuple[Floats, Floats]:
        rows, columns = np.triu_indices(len(self.centre))
        quadratic = (self._whiteners.mT @ self._whiteners)[:, rows, columns] * np.where(rows == columns, -0.5, -1)
        return np.linalg.slogdet(self.covariances)[1], quadratic

    def _covariances_from(self, offsets: Floats, products: Floats, floor: Floats) -> Floats:
        """In units of the floor, eigenvalues below 1 are raised to it."""
        rows, columns = np.triu_indices(len(floor))
        moments = np.empty((len(offsets), len(floor), len(floor)))
        moments[:, rows, columns] = moments[:, columns, rows] = products
        units = np.sqrt(np.outer(floor, floor))
        values, vectors = np.linalg.eigh((moments - offsets[:, None] * offsets[..., None]) / units)
        return (vectors * np.maximum(values, 1)[:, None]) @ vectors.mT * units


def monomials(frames: Floats, centre: Floats, full: bool) -> Floats:
    """[1, xᵢ, xᵢ xⱼ] of each frame, about the centre: (T, 1 + D + products)."""
    if is_tensor(frames):
        xp, centred = namespace(frames), frames - centre
        rows, columns = xp.triu_indices(len(centre), len(centre), device=frames.device) if full else (..., ...)
        return xp.concat([xp.ones_like(centred[:, :1]), centred, centred[:, rows] * centred[:, columns]], axis=1)
    size = len(centre)
    out = np.empty((len(frames), 1 + size + (size * (size + 1) // 2 if full else size)), frames.dtype)
    _expand(np.ascontiguousarray(frames), centre, full, out)
    return out


@compiled
def _expand(frames: Floats, centre: Floats, full: bool, out: Floats) -> None:
    size = frames.shape[1]
    for t in range(len(frames)):
        frame, products = out[t, 1 : 1 + size], out[t, 1 + size :]
        out[t, 0] = 1
        for i in range(size):
            frame[i] = frames[t, i] - centre[i]
        if full:
            for i in range(size):
                tail = frame[i:]
                for j in range(len(tail)):
                    products[j] = frame[i] * tail[j]
                products = products[len(tail) :]
        else:
            for i in range(size):
                products[i] = frame[i] * frame[i]
