"""The extractor of i-vectors or of JFA's factors, and training its subspace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from earwitness.extractors.accumulators import SubspaceAccumulators, Terms
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.jfa import JointSubspace
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace, maximise, rebased
from earwitness.runtime import packed
from earwitness.runtime.arrays import Floats
from earwitness.runtime.checkpoint import NO_CHECKPOINT, Checkpoint
from earwitness.runtime.devices import like, to_device, to_host
from earwitness.runtime.progress import Advance, log, no_progress, stage
from earwitness.runtime.settings import Settings
from earwitness.runtime.threads import even_slices, map_shards
from earwitness.runtime.workers import workers

_STARTING_SCALE = 0.03  # about the size of a trained loading
_COMPONENTS_AT_A_TIME = 256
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

    def subspace(self, loadings: Floats) -> Subspace:
        return JointSubspace(loadings, np.array(self.ranks)) if self.session_rank else Subspace(loadings)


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
        posterior = self.subspace.prepared().posterior(statistics, covariances)
        spreads = None if posterior.covariances is None else packed.unpack(posterior.covariances, self.size)
        return to_host(posterior.means[:, : self.size]), to_host(spreads)


@dataclass(frozen=True, eq=False)
class Step:
    """One iteration of EM, from ``before`` to ``after``."""

    before: Subspace
    sums: SubspaceAccumulators
    ridge: float
    basis: Floats
    after: Subspace

    def without(self, statistics: Statistics) -> Subspace:
        """What ``after`` would have been without these of its training recordings, in the same coordinates.

        A subspace learns its training recordings by heart, so their i-vectors are unlike those of new speech
        and would mislead the back end and the calibration. Under this one they are new speech.
        """
        before = self.before.prepared(to_train=True)
        own, loadings = before.terms(statistics), np.empty_like(self.after.loadings)
        for part in even_slices(len(loadings), _COMPONENTS_AT_A_TIME):
            weighted, cross = (
                like(each[part] / -_LEFT_OUT, own.means) for each in (self.sums.weighted, self.sums.cross)
            )
            own.add_to(weighted, cross, part)
            weighted *= -_LEFT_OUT
            cross *= -_LEFT_OUT
            loadings[part] = to_host(rebased(maximise(weighted, cross, self.ridge), self.basis))
        return replace(self.after, loadings=loadings)


def train_subspace(shards: Sequence[Shard], ubm: Gmm, settings: ExtractorSettings, seed: int = 0) -> Subspace:
    """Run EM from a random start. A shard is statistics, or a function that loads them.

    For JFA, the statistics carry ``groups``, and recordings that share a factor must share a shard.
    """
    return last_step(shards, ubm, settings, seed).after


def last_step(
    shards: Sequence[Shard],
    ubm: Gmm,
    settings: ExtractorSettings,
    seed: int = 0,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> Step:
    """The checkpoint holds the subspace after each iteration. Of the last, it holds the start and the sums."""
    saved = checkpoint.load()
    if done := int(saved.pop("iterations", 0)):
        log.info(f"Resuming the subspace after iteration {done} of {settings.iterations}")
        loadings = saved.pop("loadings")
    else:
        shape = (*ubm.means.shape, sum(settings.ranks))
        loadings = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(_STARTING_SCALE)
    subspace = settings.subspace(loadings)
    with stage("Subspace", (settings.iterations - done) * len(shards)) as advance:
        for iteration in range(done + 1, settings.iterations):
            subspace = em_step(subspace, shards, ubm.weights, settings.ridge, advance).after
            checkpoint.save(iterations=iteration, loadings=subspace.loadings)
        if saved:
            return _update(subspace, SubspaceAccumulators(**saved), ubm.weights, settings.ridge)
        step = em_step(subspace, shards, ubm.weights, settings.ridge, advance)
        checkpoint.save(iterations=settings.iterations, loadings=subspace.loadings, **vars(step.sums))
        return step


def em_step(
    subspace: Subspace, shards: Sequence[Shard], weights: Floats, ridge: float = 0, advance: Advance = no_progress
) -> Step:
    """One pass over the shards, and an update. ``weights`` are the UBM's."""
    return _update(subspace, workers().sum(partial(_expect, subspace), shards, advance), weights, ridge)


def _expect(subspace: Subspace, shards: Sequence[Shard], advance: Advance) -> SubspaceAccumulators:
    subspace = subspace.prepared(to_train=True)

    def terms(shard: Shard) -> Terms:
        own = subspace.terms(shard() if callable(shard) else shard)
        advance(1)
        return own

    return SubspaceAccumulators.of(map_shards(terms, shards, ahead=1)).on_host()


def _update(subspace: Subspace, sums: SubspaceAccumulators, weights: Floats, ridge: float) -> Step:
    loadings = maximise(to_device(sums.weighted), to_device(sums.cross), ridge)
    basis = subspace.basis(loadings, sums, weights)
    return Step(subspace, sums, ridge, basis, replace(subspace, loadings=to_host(rebased(loadings, basis))))
