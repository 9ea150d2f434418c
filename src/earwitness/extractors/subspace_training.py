"""Training the subspace of i-vectors or of JFA by expectation maximisation (EM)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from earwitness.extractors.accumulators import SubspaceAccumulators, Terms
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.jfa import JointSubspace
from earwitness.extractors.settings import ExtractorSettings
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace, maximise, rebased
from earwitness.runtime.arrays import Floats
from earwitness.runtime.checkpoint import NO_CHECKPOINT, Checkpoint
from earwitness.runtime.device_thread import on_device_thread
from earwitness.runtime.devices import is_tensor, like, to_device, to_host
from earwitness.runtime.progress import Advance, log, no_progress, stage
from earwitness.runtime.threads import check_not_cancelled, even_slices, map_shards
from earwitness.runtime.workers import workers

_STARTING_SCALE = 0.03  # about the size of a trained loading
_COMPONENTS_AT_A_TIME = 256
_LEFT_OUT = 0.9999  # not quite all, so that rounding cannot make a sum of squares negative

type Shard = Statistics | Callable[[], Statistics]


def subspace_of(loadings: Floats, settings: ExtractorSettings) -> Subspace:
    """Wrap loadings (C, D, R) as the i-vector or JFA subspace that the settings describe."""
    return JointSubspace(loadings, np.array(settings.ranks)) if settings.session_rank else Subspace(loadings)


@dataclass(frozen=True, eq=False)
class Step:
    """One iteration of EM, which took the subspace from `before` to `after`."""

    before: Subspace
    accumulators: SubspaceAccumulators
    ridge: float
    basis: Floats
    after: Subspace

    @on_device_thread
    def without(self, statistics: Statistics) -> Subspace:
        """Return what `after` would have been without these training recordings, in the same coordinates.

        A subspace overfits its training recordings, so their i-vectors are unlike those of new speech and would
        mislead the back end and the calibration. To the subspace that is returned, they are new speech.
        """
        before = self.before.prepared(to_train=True)
        batches = list(map(before.terms, before.batches(statistics, to_train=True)))
        loadings = np.empty_like(self.after.loadings)
        for part in even_slices(len(loadings), _COMPONENTS_AT_A_TIME):
            weighted = like(self.accumulators.weighted[part], batches[0].means) / -_LEFT_OUT
            cross = like(self.accumulators.cross[part], batches[0].means) / -_LEFT_OUT
            for terms in batches:
                terms.add_to(weighted, cross, part)
            weighted *= -_LEFT_OUT
            cross *= -_LEFT_OUT
            loadings[part] = to_host(rebased(maximise(weighted, cross, self.ridge), self.basis))
        return replace(self.after, loadings=loadings)


def train_subspace(shards: Sequence[Shard], ubm: Gmm, settings: ExtractorSettings, seed: int = 0) -> Subspace:
    """Train a total-variability or JFA subspace by EM, from a random start.

    Args:
        shards: The training recordings' statistics in parts, each given as it is or as a function that loads it.
            For JFA they carry `groups`, and recordings that share a factor must share a shard.
        ubm: The mixture under which the statistics were gathered.
        settings: The ranks, the number of iterations and the ridge.
        seed: The seed of the random start.

    Returns:
        The subspace, whose `posterior` method gives i-vectors or JFA's factors.

    Raises:
        DataError: The settings ask for JFA, but the statistics have no groups.
    """
    return last_step(shards, ubm, settings, seed).after


def last_step(
    shards: Sequence[Shard],
    ubm: Gmm,
    settings: ExtractorSettings,
    seed: int = 0,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> Step:
    """Run EM and return its last step.

    The checkpoint holds the subspace after each iteration. Of the last, it holds the start and the accumulators.
    """
    saved = checkpoint.load()
    if done := int(saved.pop("iterations", 0)):
        log.info(f"Resuming the subspace after iteration {done} of {settings.iterations}")
        loadings = saved.pop("loadings")
    else:
        shape = (*ubm.means.shape, sum(settings.ranks))
        loadings = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(_STARTING_SCALE)
    subspace = subspace_of(loadings, settings)
    with stage("Subspace", (settings.iterations - done) * len(shards)) as advance:
        for iteration in range(done + 1, settings.iterations):
            subspace = em_step(subspace, shards, ubm.weights, settings.ridge, advance).after
            checkpoint.save(iterations=iteration, loadings=subspace.loadings)
        if saved:
            return _update(subspace, SubspaceAccumulators(**saved), ubm.weights, settings.ridge)
        step = em_step(subspace, shards, ubm.weights, settings.ridge, advance)
        checkpoint.save(iterations=settings.iterations, loadings=subspace.loadings, **vars(step.accumulators))
        return step


def em_step(
    subspace: Subspace, shards: Sequence[Shard], weights: Floats, ridge: float = 0, advance: Advance = no_progress
) -> Step:
    """Make one pass over the shards, and update the subspace. `weights` are the UBM's."""
    return _update(subspace, workers().sum(partial(_expect, subspace), shards, advance), weights, ridge)


@on_device_thread
def _expect(subspace: Subspace, shards: Sequence[Shard], advance: Advance) -> SubspaceAccumulators:
    subspace = subspace.prepared(to_train=True)

    def loaded(shard: Shard) -> Statistics:
        check_not_cancelled()
        advance(1)
        return shard() if callable(shard) else shard

    terms: Iterable[Terms]
    if is_tensor(subspace.loadings):
        batches = (batch for shard in shards for batch in subspace.batches(loaded(shard), to_train=True))
        terms = map(subspace.terms, batches)
    else:
        terms = map_shards(lambda shard: subspace.terms(loaded(shard)), shards, ahead=1)
    return SubspaceAccumulators.of(terms).on_host()


@on_device_thread
def _update(subspace: Subspace, accumulators: SubspaceAccumulators, weights: Floats, ridge: float) -> Step:
    loadings = maximise(to_device(accumulators.weighted), to_device(accumulators.cross), ridge)
    basis = subspace.basis(loadings, accumulators, weights)
    return Step(subspace, accumulators, ridge, basis, replace(subspace, loadings=to_host(rebased(loadings, basis))))
