"""Training one stream from cached features: UBM, statistics, subspace, back end, and trials to calibrate on."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from earwitness.arrays import Flags, Floats
from earwitness.backend.calibration import Labelled
from earwitness.backend.chain import Backend
from earwitness.backend.cross_validation import deal_speakers, held_out_trials
from earwitness.backend.examples import Examples
from earwitness.backend.training import train_backend
from earwitness.backend.uncertainty import Covariances
from earwitness.errors import DataError
from earwitness.extractors.ivector import IvectorExtractor, last_step
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.ubm import train_gmm
from earwitness.parallel import for_each, map_shards
from earwitness.progress import log, quietly, stage
from earwitness.recipe import Recipe
from earwitness.system.cache import FeatureShard
from earwitness.system.examples import session_of, shard_examples
from earwitness.system.stream import Embedder, Stream


class Embedded(NamedTuple):
    examples: Examples
    posteriors: Covariances | None = None
    extractor: IvectorExtractor | None = None


def train_stream(shards: Sequence[FeatureShard], recipe: Recipe) -> tuple[Stream, list[Labelled]]:
    embed_without = partial(_embed_without, shards, recipe)
    embedded = embed_without(())
    assert embedded.extractor
    backend, folds = train_and_validate(embedded, recipe, embed_without if recipe.calibration.retrain else None)
    return Stream(Embedder(recipe.features, embedded.extractor), backend), folds


def train_and_validate(
    embedded: Embedded, recipe: Recipe, embed_without: Callable[[Collection[str]], Embedded] | None = None
) -> tuple[Backend, list[Labelled]]:
    """The back end, and each fold's trials. A fold that leaves too little to train on is passed over."""
    with stage("Back end", 1):
        backend, folds = train_backend(embedded.examples, recipe.backend), []
    for number, held_out in enumerate(deal_speakers(embedded.examples, recipe.calibration.folds, recipe.seed), 1):
        with quietly(), suppress(DataError):
            examples, posteriors, _ = embed_without(set(held_out)) if embed_without else embedded
            with stage(f"Trials for calibration, fold {number}", 1):
                folds.append(
                    held_out_trials(examples, posteriors, held_out, recipe.backend, recipe.scoring, recipe.seed)
                )
    return backend, folds


def _embed_without(shards: Sequence[FeatureShard], recipe: Recipe, held_out: Collection[str]) -> Embedded:
    """Train an extractor on all but the held-out speakers, and embed everyone's examples."""
    used = [np.array([each.speaker not in held_out for each in shard.usable]) for shard in shards]
    count = sum(map(np.count_nonzero, used))
    if count < 2:
        raise DataError("too few recordings remain")
    ubm = train_gmm(_sample_frames(shards, used, recipe.ubm.frames), recipe.ubm, recipe.seed)
    with stage("Statistics", sum(map(len, used))) as advance:
        statistics = list(map_shards(lambda shard: shard.statistics(ubm, recipe.ubm.pruning, advance), shards))
    rank = min(recipe.extractor.rank, int(count) - 1, ubm.means.size)
    if rank < recipe.extractor.rank:
        log.warning(f"the i-vectors have {rank} dimensions, not {recipe.extractor.rank}: the data bear no more")

    def used_part(at: int, own: Statistics) -> Statistics:
        return own if used[at].all() else own[used[at]]

    def load_used(at: int) -> Statistics:
        return used_part(at, statistics[at]())

    loaders = [partial(load_used, at) for at in range(len(shards)) if used[at].any()]
    step = last_step(loaders, ubm, recipe.extractor.model_copy(update={"rank": rank}), recipe.seed)
    subspace = step.after
    extractor = IvectorExtractor(ubm, subspace, recipe.ubm.pruning)
    recordings = [each for shard in shards for each in shard.usable]
    one_session_each = len(set(map(session_of, recordings))) == len({each.speaker for each in recordings})
    first_takes = np.cumsum([0, *map(len, used)])

    def embed(at: int) -> tuple[Examples, Floats]:
        own, unacquainted = statistics[at](), extractor
        if recipe.extractor.leave_out and 0 < 3 * used[at].sum() <= count:
            unacquainted = replace(extractor, subspace=step.without(used_part(at, own)))
        examples, counts = shard_examples(
            shards[at], own, unacquainted, recipe.copies, first_takes[at], one_session_each
        )
        advance(1)
        return examples, counts if recipe.scoring.needs_posteriors else counts[:, :0].copy()

    with stage("I-vectors of recordings and truncated copies", len(shards)) as advance:
        parts, counts = zip(*map_shards(embed, range(len(shards))), strict=True)
    every = np.concatenate(counts)
    return Embedded(Examples.joined(parts), lambda rows: subspace.covariances(every[rows]), extractor)


def _sample_frames(shards: Sequence[FeatureShard], used: Sequence[Flags], most: int) -> Floats:
    """At most ``most`` frames, evenly spaced through the used recordings."""
    starts = np.cumsum([0, *(shard.usable_lengths[own].sum() for shard, own in zip(shards, used, strict=True))])
    positions = np.linspace(0, starts[-1] - 1, min(most, starts[-1])).round().astype(np.int64)
    sample = np.empty((len(positions), shards[0].front_end.size), np.float32)
    with stage("UBM sample", len(shards)) as advance:

        def fill(index: int) -> None:
            start = starts[index]
            for frames in compress(shards[index].frames(), used[index]):
                rows = slice(*np.searchsorted(positions, [start, start + len(frames)]))
                sample[rows] = frames[positions[rows] - start]
                start += len(frames)
            advance(1)

        for_each(fill, range(len(shards)))
    return sample
