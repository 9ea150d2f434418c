"""The extractor of i-vectors or of JFA's factors, and training its subspace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from earwitness import packed
from earwitness.arrays import Floats
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.jfa import JointSubspace
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace, SubspaceSums, maximise
from earwitness.parallel import sum_shards
from earwitness.progress import Advance, stage, unwatched
from earwitness.settings import Settings

_STARTING_SCALE = 0.03  # about the size of a trained loading

_LEFT_OUT = 0.9999  # not quite all, so that rounding cannot make a sum of squares negative

Shard: TypeAlias = Statistics | Callable[[], Statistics]


class ExtractorSettings(Settings):
    rank: int = Field(default=200, ge=1, le=2048)
    iterations: int = Field(default=5, ge=1, le=1000)
    ridge: float = Field(default=2000, ge=0)
    leave_out: bool = True
    half_precision: bool = False
    session_rank: int = Field(default=0, ge=0, le=2048)
    spoof_rank: int = Field(default=0, ge=0, le=2048)

    @model_validator(mode="after")
    def _nested(self) -> Self:
        if self.spoof_rank and not self.session_rank:
            raise ValueError("spoof_rank is JFA's third subspace, so it needs a session_rank")
        return self

    @property
    def ranks(self) -> list[int]:
        """One subspace for i-vectors, and two or three for JFA."""
        return [rank for rank in (self.rank, self.spoof_rank, self.session_rank) if rank]


@dataclass(frozen=True, eq=False)
class IvectorExtractor:
    """``pruning`` is the one that the subspace was trained with."""

    ubm: Gmm
    subspace: Subspace
    pruning: float

    @property
    def size(self) -> int:
        return self.subspace.size

    def statistics(self, recordings: Sequence[Floats]) -> Statistics:
        """From each recording's frames (T, D)."""
        return Statistics.of(recordings, self.ubm, self.pruning)

    def extract(self, statistics: Statistics, covariances: bool = False) -> tuple[Floats, Floats | None]:
        """The embeddings (N, size) and, if asked for, their posterior covariances (N, size, size)."""
        posterior = self.subspace.posterior(statistics, covariances)
        spreads = None if posterior.covariances is None else packed.unpack(posterior.covariances, self.size)
        return posterior.means[:, : self.size], spreads


@dataclass(frozen=True, eq=False)
class Step:
    """One iteration of EM, from ``before`` to ``after``."""

    before: Subspace
    sums: SubspaceSums
    ridge: float
    basis: Floats
    after: Subspace

    def without(self, statistics: Statistics) -> Subspace:
        """What ``after`` would have been without these of its training recordings, in the same coordinates.

        A subspace learns its training recordings by heart, so their i-vectors are unlike those of new speech
        and would mislead the back end and the calibration. Under this one they are new speech.
        """
        rest = self.before.sums(statistics)
        for own, total in ((rest.weighted, self.sums.weighted), (rest.cross, self.sums.cross)):
            own *= -_LEFT_OUT
            own += total
        return self.before.rebased(maximise(rest, self.ridge), self.basis)


def train_subspace(shards: Sequence[Shard], ubm: Gmm, settings: ExtractorSettings, seed: int = 0) -> Subspace:
    """Run EM from a random start. A shard is statistics, or a function that loads them.

    For JFA, the statistics carry ``groups``, and recordings that share a factor must share a shard.
    """
    return last_step(shards, ubm, settings, seed).after


def last_step(shards: Sequence[Shard], ubm: Gmm, settings: ExtractorSettings, seed: int = 0) -> Step:
    shape = (*ubm.means.shape, sum(settings.ranks))
    loadings = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(_STARTING_SCALE)
    subspace = JointSubspace(loadings, np.array(settings.ranks)) if settings.session_rank else Subspace(loadings)
    with stage("Subspace", settings.iterations * len(shards)) as advance:
        for _ in range(settings.iterations - 1):
            subspace = em_step(subspace, shards, ubm.weights, settings.ridge, advance).after
        return em_step(subspace, shards, ubm.weights, settings.ridge, advance)


def em_step(
    subspace: Subspace, shards: Sequence[Shard], weights: Floats, ridge: float = 0, advance: Advance = unwatched
) -> Step:
    """One pass over the shards, and an update. ``weights`` are the UBM's."""

    def expect(shard: Shard) -> SubspaceSums:
        sums = subspace.sums(shard() if callable(shard) else shard)
        advance(1)
        return sums

    subspace.prepared(to_train=True)
    sums = sum_shards(expect, shards)
    loadings = maximise(sums, ridge)
    basis = subspace.basis(loadings, sums, weights)
    return Step(subspace, sums, ridge, basis, subspace.rebased(loadings, basis))
