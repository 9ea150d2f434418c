"""Training streams from cached features: UBM, statistics, subspace, back end, and trials to calibrate on."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from earwitness.arrays import Flags, Floats, Integers
from earwitness.backend.calibration import Labelled
from earwitness.backend.chain import Backend
from earwitness.backend.cross_validation import deal_speakers, find_strangers, held_out_trials
from earwitness.backend.examples import Examples
from earwitness.backend.training import train_backend
from earwitness.backend.uncertainty import Covariances
from earwitness.errors import DataError
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.ivector import ExtractorSettings, IvectorExtractor, last_step
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.ubm import train_gmm
from earwitness.io.recording import Recording
from earwitness.parallel import map_shards
from earwitness.progress import log, quietly, stage
from earwitness.recipe import Recipe
from earwitness.system.cache import Cache, FeatureShard
from earwitness.system.examples import shard_examples
from earwitness.system.material import class_of, is_plain, sample_frames, session_of, voice_of
from earwitness.system.stream import fingerprint


class Embedded(NamedTuple):
    examples: Examples
    posteriors: Covariances | None = None
    extractor: IvectorExtractor | None = None

    def for_back_end(self, recipe: Recipe) -> "Embedded":
        """Without the spoofs, unless they are to be classes of their own."""
        if recipe.spoofing.verifier == "joint" or not self.examples.is_spoof.any():
            return self
        rows, every = np.flatnonzero(~self.examples.is_spoof), self.posteriors
        return self._replace(examples=self.examples[rows], posteriors=every and (lambda some: every(rows[some])))


def train_and_validate(
    streams: Sequence[Embedded], recipe: Recipe, retrain: Callable[[Collection[str]], list[Embedded]] | None = None
) -> tuple[list[Backend], list[Labelled]]:
    """Each stream's back end, and each fold's trials with the streams' mean score.

    ``retrain`` embeds again without some people. A fold that leaves too little to train on is passed over.
    """
    with stage("Back end", 1):
        backends = [train_backend(each.for_back_end(recipe).examples, recipe.backend) for each in streams]
    dealt, folds = deal_speakers(streams[0].examples, recipe.calibration.folds, recipe.seed), []
    strangers = (
        find_strangers(streams[0].examples, dealt, recipe.seed) if dealt and recipe.calibration.strangers else []
    )
    for number, fold in enumerate(dealt, 1):
        with quietly(), suppress(DataError):
            crowds = [fold, *strangers[number - 1 :: len(dealt)]]
            unacquainted = retrain(set(np.concatenate(crowds))) if retrain else streams
            with stage(f"Trials for calibration, fold {number}", 1):
                trials = [
                    held_out_trials(*each.for_back_end(recipe)[:2], crowds, recipe.backend, recipe.scoring, recipe.seed)
                    for each in unacquainted
                ]
            folds.append(trials[0]._replace(scores=np.mean([each.scores for each in trials], axis=0)))
    return backends, folds


def embed_without(shards: Sequence[FeatureShard], recipe: Recipe, cache: Cache, held_out: Collection[str]) -> Embedded:
    """Train an extractor on all but the held-out people, and embed everyone's examples."""
    used = [np.array([each.speaker not in held_out for each in shard.usable]) for shard in shards]
    if sum(map(np.count_nonzero, used)) < 2:
        raise DataError("too few recordings remain")
    key = fingerprint([shard.path for shard in shards], sorted(held_out), recipe.ubm, recipe.seed)
    settings = recipe.extractor
    if held_out and recipe.calibration.iterations:
        settings = settings.model_copy(update={"iterations": min(settings.iterations, recipe.calibration.iterations)})
    ubm = cache.remembered(
        key, lambda: train_gmm(sample_frames(shards, used, recipe.ubm.frames), recipe.ubm, recipe.seed)
    )
    key = fingerprint(key, settings, recipe.copies, recipe.scoring.needs_posteriors)
    return cache.remembered(key, lambda: _embed(shards, used, ubm, recipe, settings))


def _embed(
    shards: Sequence[FeatureShard], used: Sequence[Flags], ubm: Gmm, recipe: Recipe, settings: ExtractorSettings
) -> Embedded:
    count = int(sum(map(np.count_nonzero, used)))
    with stage("Statistics", sum(map(len, used))) as advance:
        statistics = list(map_shards(lambda shard: shard.statistics(ubm, recipe.ubm.pruning, advance), shards))
    heard = [each for shard, own in zip(shards, used, strict=True) for each in compress(shard.usable, own)]
    settings = _bearable(settings, _groups(heard, settings), min(count - 1, ubm.means.size))

    def used_part(at: int, own: Statistics) -> Statistics:
        own = replace(own, groups=_groups(shards[at].usable, settings))
        return own if used[at].all() else own[used[at]]

    def load_used(at: int) -> Statistics:
        return used_part(at, statistics[at]())

    loaders = [partial(load_used, at) for at in range(len(shards)) if used[at].any()]
    step = last_step(loaders, ubm, settings, recipe.seed)
    subspace = step.after.in_half_precision() if settings.half_precision else step.after
    extractor = IvectorExtractor(ubm, subspace, recipe.ubm.pruning)
    plain = [each for shard in shards for each in shard.usable if is_plain(each)]
    one_session_each = len(set(map(session_of, plain))) == len({each.speaker for each in plain})
    first_takes = np.cumsum([0, *map(len, used)])

    def embed(at: int) -> tuple[Examples, Floats]:
        own, unacquainted = statistics[at](), extractor
        if settings.leave_out and 0 < 3 * used[at].sum() <= count:
            unacquainted = replace(extractor, subspace=step.without(used_part(at, own)))
        examples, counts = shard_examples(
            shards[at], own, unacquainted, recipe.copies, first_takes[at], one_session_each
        )
        advance(1)
        return examples, counts if recipe.scoring.needs_posteriors else counts[:, :0].copy()

    with stage("Embedding recordings and truncated copies", len(shards)) as advance:
        parts, counts = zip(*map_shards(embed, range(len(shards))), strict=True)
    every = np.concatenate(counts)
    return Embedded(Examples.joined(parts), lambda rows: subspace.covariances(every[rows]), extractor)


def _bearable(settings: ExtractorSettings, groups: Integers | None, most: int) -> ExtractorSettings:
    """Ranks that together are no more than ``most``. In JFA each is also below the number of its factor's draws."""
    ranks = {name: rank for name in ("rank", "spoof_rank", "session_rank") if (rank := getattr(settings, name))}
    for name, draws in zip(ranks, [] if groups is None else groups.max(axis=0).tolist(), strict=False):
        ranks[name] = min(ranks[name], draws)
    total = max(sum(ranks.values()), most)
    smaller = settings.model_copy(update={name: max(1, rank * most // total) for name, rank in ranks.items()})
    if smaller.ranks != settings.ranks:
        has, asked = (" + ".join(map(str, each.ranks)) for each in (smaller, settings))
        log.warning(f"the extractor has {has} dimensions, not {asked}: the data bear no more")
    return smaller


def _groups(recordings: Sequence[Recording], settings: ExtractorSettings) -> Integers | None:
    """The recordings that share each of JFA's factors."""
    if not settings.session_rank:
        return None
    levels = (voice_of, class_of) if settings.spoof_rank else (class_of,)
    return np.column_stack([np.unique(list(map(label, recordings)), return_inverse=True)[1] for label in levels])
