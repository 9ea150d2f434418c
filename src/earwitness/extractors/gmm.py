"""Define Gaussian mixtures with diagonal or full covariances.

log p(x, c) is linear in the monomials of x, [1, xᵢ, xᵢ xⱼ]. So the likelihoods of a block of frames are one matrix
product, and EM's statistics are posterior-weighted sums of the same monomials. The two kinds of mixture differ only in
which products xᵢ xⱼ they keep. Frames are centred on the mixture's mean, which keeps float32 accurate.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from earwitness.extractors.alignment import Alignment, add_posteriors, dense_posteriors, prune
from earwitness.runtime.arrays import Accumulators, Fitted, Floats
from earwitness.runtime.compiled import compiled
from earwitness.runtime.device_thread import on_device_thread
from earwitness.runtime.devices import (
    batch_size,
    current_device,
    is_tensor,
    like,
    namespace,
    to_device,
    to_host,
    total,
    zeros,
)
from earwitness.runtime.errors import DataError

_BLOCK = 512  # frames whose likelihoods stay in the processor's cache
_CHUNK = 128  # on a device, recordings are padded to whole chunks of this many frames
_MOST_DEVICE_FRAMES = 1 << 17  # since a batch's sums are in float32, and each thread prepares one


@dataclass(frozen=True, eq=False)
class GmmAccumulators(Accumulators):
    """These accumulators hold the statistics of EM for a Gaussian mixture.

    Attributes:
        monomials: Σₜ γₜ꜀ [1, xᵢ, xᵢ xⱼ], with x centred on the mixture's mean, and shape (C, 1 + D + products).
        log_likelihood: Σₜ log p(xₜ).
    """

    monomials: Floats
    log_likelihood: float

    @property
    def counts(self) -> Floats:
        """Return each component's soft count of frames (C,)."""
        return self.monomials[:, 0]


@dataclass(frozen=True, eq=False)
class Gmm(Fitted, ABC):
    """A Gaussian mixture models frames of D features with C components.

    Attributes:
        weights: The components' weights (C,).
        means: The components' means (C, D).
        covariances: The components' covariances, (C, D) if they are diagonal and (C, D, D) if they are full.
    """

    weights: Floats
    means: Floats
    covariances: Floats

    full: ClassVar[bool]

    @cached_property
    def centre(self) -> Floats:
        """Return the mixture's mean (D,), in float32."""
        return (self.weights @ self.means).astype(np.float32)

    @cached_property
    def offsets(self) -> Floats:
        """Return the components' means minus `centre` (C, D)."""
        return self.means - self.centre

    def align(self, frames: Floats, pruning: float = 0) -> Iterator[tuple[Floats, Alignment]]:
        """Yield the monomials and the pruned posteriors of each block of the frames (T, D)."""
        return ((terms, prune(joint, pruning)) for terms, joint in self._joints(frames))

    def log_likelihoods(self, frames: Floats) -> Floats:
        """Compute the log-likelihood of each frame. Components below the rounding error are pruned.

        Args:
            frames: The frames (T, D).

        Returns:
            log p(xₜ), with shape (T,).

        Raises:
            DataError: If the frames do not have D features.
        """
        pruning = float(np.finfo(np.result_type(frames, np.float32)).eps)
        return np.concatenate([np.empty(0), *(part.log_likelihoods for _, part in self.align(frames, pruning))])

    @on_device_thread
    def device_frames(self) -> int:
        """Return how many frames make a batch on the current device, which is a multiple of `_CHUNK`.

        A frame needs its monomials and its C posteriors, with their temporaries and its share of its chunk's sums.
        """
        numbers = 4 * len(self._coefficients) + len(self.weights) * (6 + len(self.centre) // _CHUNK)
        return max(1, min(batch_size(numbers), _MOST_DEVICE_FRAMES) // _CHUNK) * _CHUNK

    @on_device_thread
    def accumulate_batch(self, recordings: Sequence[Floats], pruning: float) -> list[GmmAccumulators]:
        """Return the zeroth- and first-order accumulators of several recordings, from one batch on the device.

        Each recording (T, D) is padded to whole chunks, and together they must fit in `device_frames`. One batched
        product gives every chunk's sums, and a second adds the chunks of each recording.
        """
        chunks = [self.padded_length(frames) // _CHUNK for frames in recordings]
        shape = (sum(chunks) * _CHUNK, len(self.centre))
        padded, is_frame = np.zeros(shape, np.result_type(np.float32, *recordings)), np.zeros(shape[0], bool)
        for start, frames in zip(np.cumsum([0, *chunks]) * _CHUNK, recordings, strict=False):
            padded[start : start + len(frames)], is_frame[start : start + len(frames)] = frames, True
        ((terms, joint),) = self._joints(to_device(padded), len(padded))
        posteriors, log_likelihoods = dense_posteriors(joint, pruning)
        values = (terms[:, : 1 + len(self.centre)] * like(is_frame[:, None], terms)).reshape(sum(chunks), _CHUNK, -1)
        by_chunk = posteriors.reshape(sum(chunks), _CHUNK, -1).mT @ values
        membership = np.eye(len(chunks)).repeat(chunks, axis=1)
        sums = to_host(like(membership, by_chunk) @ by_chunk.reshape(sum(chunks), -1))
        totals = membership @ (to_host(log_likelihoods) * is_frame).reshape(-1, _CHUNK).sum(axis=1, dtype=np.float64)
        return list(map(GmmAccumulators, sums.reshape(len(chunks), len(self.weights), -1), totals, strict=True))

    @staticmethod
    def padded_length(frames: Floats) -> int:
        """Return the number of frames that a recording takes up in a batch, which is one chunk or more."""
        return max(1, -(-len(frames) // _CHUNK)) * _CHUNK

    def check_frames(self, frames: Floats) -> None:
        """Raise `DataError` unless the frames have shape (T, D)."""
        if frames.ndim != 2 or frames.shape[1] != len(self.centre):
            raise DataError(f"the frames have shape {tuple(frames.shape)}, but the GMM takes (T, {len(self.centre)})")

    @on_device_thread
    def accumulate(self, frames: Floats, pruning: float = 0, second_order: bool = True) -> GmmAccumulators:
        """Run the E-step on frames (T, D), accumulating in float64. Products xᵢ xⱼ are kept only if `second_order`."""
        width = len(self._coefficients) if second_order else 1 + len(self.centre)
        frames = to_device(frames)
        sums = zeros((len(self.weights), width), frames, namespace(frames).float64)
        blocks = self._joints(frames, self.device_frames() if is_tensor(frames) else _BLOCK)
        log_likelihoods = [total(add_posteriors(joint, pruning, terms, sums)) for terms, joint in blocks]
        return GmmAccumulators(to_host(sums), sum(log_likelihoods))

    def updated(self, accumulators: GmmAccumulators, variance_floor: Floats, least_count: float = 0) -> Self:
        """Run the M-step, with no variance below `variance_floor` (D,).

        Components with `least_count` frames or fewer are dropped, but the heaviest always stays.
        """
        occupancy = accumulators.counts
        kept = accumulators.monomials[(occupancy > least_count) | (occupancy == occupancy.max())]
        counts, size = kept[:, 0], len(self.centre)
        offsets, products = np.hsplit(kept[:, 1:] / counts[:, None], [size])
        covariances = self._covariances_from(offsets, products, variance_floor)
        return type(self)(counts / counts.sum(), self.centre + offsets, covariances)

    def as_full(self) -> FullGmm:
        """Return the same mixture with its covariances as full matrices."""
        return FullGmm(self.weights, self.means, self.roots() @ self.roots().mT)

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        """Draw `count` frames from the mixture, with shape (count, D)."""
        components = rng.choice(len(self.weights), count, p=self.weights)
        noise = rng.standard_normal((count, len(self.centre), 1))
        return self.means[components] + (self.roots()[components] @ noise)[..., 0]

    @cached_property
    def _coefficients(self) -> Floats:
        """Return the matrix whose column c gives log p(x, c) as a product with [1, xᵢ, xᵢ xⱼ].

        It comes from expanding log w − ½ log|2πΣ| − ½ (x − μ)ᵀ Σ⁻¹ (x − μ).
        """
        linear, (log_determinants, quadratic) = self.solve(self.offsets), self._precision_terms()
        normaliser = len(self.centre) * np.log(2 * np.pi) + log_determinants + np.vecdot(linear, self.offsets)
        return np.vstack([np.log(self.weights) - normaliser / 2, linear.T, quadratic.T]).copy()

    def _joints(self, frames: Floats, block: int = _BLOCK) -> Iterator[tuple[Floats, Floats]]:
        """Yield each block's monomials and log p(x, c) (T, C), in float64 for float64 frames and else in float32."""
        self.check_frames(frames)
        xp = namespace(frames)
        frames = frames if frames.dtype == xp.float64 else xp.astype(frames, xp.float32, copy=False)
        if (kind := (current_device(), frames.dtype)) not in self._device_arrays:
            self._device_arrays[kind] = like(self.centre, frames), like(self._coefficients, frames)
        centre, coefficients = self._device_arrays[kind]
        for at in range(0, len(frames), block):
            terms = monomials(frames[at : at + block], centre, self.full)
            yield terms, terms @ coefficients

    @cached_property
    def _device_arrays(self) -> dict[object, tuple[Floats, Floats]]:
        """Return the cache of the centre and the coefficients for each device and type."""
        return {}

    @abstractmethod
    def roots(self) -> Floats:
        """Return the Cholesky factor of each covariance (C, D, D)."""

    @abstractmethod
    def whiten(self, vectors: Floats) -> Floats:
        """Return Σ꜀^−½ v꜀, given one vector for each component (C, D)."""

    @abstractmethod
    def solve(self, vectors: Floats) -> Floats:
        """Return Σ꜀⁻¹ v꜀, given one vector for each component (C, D)."""

    @abstractmethod
    def _precision_terms(self) -> tuple[Floats, Floats]:
        """Return log|Σ| (C,), and the coefficients of xᵢ xⱼ in −½ xᵀ Σ⁻¹ x."""

    @abstractmethod
    def _covariances_from(self, offsets: Floats, products: Floats, floor: Floats) -> Floats:
        """Compute floored covariances from E[x] and E[xᵢ xⱼ]."""


class DiagonalGmm(Gmm):
    """This Gaussian mixture has diagonal covariances, stored as variances (C, D)."""

    full = False

    def roots(self) -> Floats:
        return np.sqrt(self.covariances)[:, None] * np.eye(len(self.centre))

    def whiten(self, vectors: Floats) -> Floats:
        return vectors * self._whiteners

    def solve(self, vectors: Floats) -> Floats:
        return vectors / self.covariances

    @cached_property
    def _whiteners(self) -> Floats:
        return self.covariances**-0.5

    def _precision_terms(self) -> tuple[Floats, Floats]:
        return np.log(self.covariances).sum(axis=1), -0.5 / self.covariances

    def _covariances_from(self, offsets: Floats, products: Floats, floor: Floats) -> Floats:
        return np.maximum(products - offsets**2, floor)


class FullGmm(Gmm):
    """This Gaussian mixture has full covariances (C, D, D)."""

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
        """Compute the covariances, and raise to 1 any eigenvalue that is below 1 in units of the floor."""
        rows, columns = np.triu_indices(len(floor))
        moments = np.empty((len(offsets), len(floor), len(floor)))
        moments[:, rows, columns] = moments[:, columns, rows] = products
        units = np.sqrt(np.outer(floor, floor))
        values, vectors = np.linalg.eigh((moments - offsets[:, None] * offsets[..., None]) / units)
        return (vectors * np.maximum(values, 1)[:, None]) @ vectors.mT * units


def monomials(frames: Floats, centre: Floats, full: bool) -> Floats:
    """Return [1, xᵢ, xᵢ xⱼ] for each frame minus the centre, with shape (T, 1 + D + products)."""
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
    """Fill `out` with the monomials. The products are the upper triangle if `full`, and otherwise the squares."""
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
