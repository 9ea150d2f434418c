"""From a stream's cached features to its extractor and its examples. Each step that finishes leaves a checkpoint."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from earwitness.backend.examples import TrainingExamples
from earwitness.backend.uncertainty import Covariances
from earwitness.data.recording import Recording
from earwitness.extractors.encoder import Encoder
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.ivector import ExtractorSettings, IvectorExtractor, Step, last_step
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.ubm import train_gmm
from earwitness.model.recipe import Recipe
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.cache import Cache
from earwitness.runtime.checkpoint import Checkpoint
from earwitness.runtime.errors import DataError
from earwitness.runtime.progress import Advance, log, stage
from earwitness.runtime.workers import workers
from earwitness.system.examples import Take, encodings, factors, labelled, lay_out
from earwitness.system.material import class_of, is_plain, sample_frames, session_of, voice_of
from earwitness.system.shards import FeatureShard
from earwitness.system.stream import fingerprint


class Embedded(NamedTuple):
    examples: TrainingExamples
    posteriors: Covariances | None = None
    extractor: IvectorExtractor | Encoder | None = None

    def for_back_end(self, recipe: Recipe) -> "Embedded":
        """Without the spoofs, unless they are to be classes of their own."""
        if recipe.spoofing.verifier == "joint" or not self.examples.is_spoof.any():
            return self
        rows, every = np.flatnonzero(~self.examples.is_spoof), self.posteriors
        return self._replace(examples=self.examples[rows], posteriors=every and (lambda some: every(rows[some])))


def encode(shards: Sequence[FeatureShard], recipe: Recipe, cache: Cache, encoder: Encoder) -> Embedded:
    """A ready-made encoder's examples. It may take days, so each shard has a checkpoint."""
    takes, pin = _takes(shards, recipe), (encoder.settings, encoder.signature.tobytes())
    checkpoints = [cache.checkpoint(fingerprint(shard.key, own, pin)) for shard, own in zip(shards, takes, strict=True)]
    parts = [each.load().get("vectors") for each in checkpoints]
    if len(missing := [at for at, part in enumerate(parts) if part is None]) < len(parts):
        log.info(f"Resuming the encoder after {len(parts) - len(missing):,} of {len(parts):,} shards")
    with stage("Encoding recordings and truncated copies", sum(len(shards[at].usable) for at in missing)) as advance:
        work = [shards[at] for at in missing], [takes[at] for at in missing]
        for at, vectors in zip(
            missing, workers().map(partial(encodings, encoder), *work, advance=advance), strict=True
        ):
            checkpoints[at].save(vectors=vectors)
            parts[at] = vectors
    vectors = np.concatenate([part for part in parts if part is not None])
    examples = _examples(shards, takes, vectors, np.zeros(len(vectors)))
    return Embedded(examples[np.flatnonzero(vectors.any(axis=1))], None, encoder)


def embed_without(shards: Sequence[FeatureShard], recipe: Recipe, cache: Cache, held_out: Collection[str]) -> Embedded:
    """Train an extractor on all but the held-out people, and embed everyone's examples."""
    used = [np.array([each.speaker not in held_out for each in shard.usable]) for shard in shards]
    if sum(map(np.count_nonzero, used)) < 2:
        raise DataError("too few recordings remain")
    settings = recipe.extractor
    if held_out and recipe.calibration.iterations:
        settings = settings.model_copy(update={"iterations": min(settings.iterations, recipe.calibration.iterations)})

    key = fingerprint([shard.key for shard in shards], np.concatenate(used).tobytes(), recipe.ubm, recipe.seed)
    ubm = cache.remembered(
        key,
        lambda: train_gmm(
            sample_frames(shards, used, recipe.ubm.frames), recipe.ubm, recipe.seed, cache.checkpoint(key)
        ),
    )
    labels = [fingerprint([session_of(each) for each in shard.usable]) for shard in shards]
    key = fingerprint(key, labels, settings, recipe.copies, recipe.scoring.needs_posteriors, models=[ubm])
    return cache.remembered(key, lambda: _embed(shards, used, ubm, recipe, settings, cache, key))


@dataclass(frozen=True)
class _Source:
    """Call it for the statistics of a shard's ``used`` recordings."""

    shard: FeatureShard
    used: Flags
    ubm: Gmm
    pruning: float
    groups: Integers | None

    @property
    def number(self) -> int:
        return self.shard.number

    def __call__(self) -> Statistics:
        return self.used_of(self.shard.statistics(self.ubm, self.pruning))

    def used_of(self, statistics: Statistics) -> Statistics:
        statistics = replace(statistics, groups=self.groups)
        return statistics if self.used.all() else statistics[self.used]


def _embed(
    shards: Sequence[FeatureShard],
    used: Sequence[Flags],
    ubm: Gmm,
    recipe: Recipe,
    settings: ExtractorSettings,
    cache: Cache,
    key: str,
) -> Embedded:
    heard = [each for shard, own in zip(shards, used, strict=True) for each in compress(shard.usable, own)]
    settings = _bearable(settings, _groups(heard, settings), min(len(heard) - 1, ubm.means.size))
    pruning, takes = recipe.ubm.pruning, _takes(shards, recipe)
    sources = [
        _Source(shard, own, ubm, pruning, _groups(shard.usable, settings))
        for shard, own in zip(shards, used, strict=True)
    ]

    iterations = cache.checkpoint(f"{key}.subspace")
    arrays = cache.checkpoint(key).kept(partial(_train_and_extract, sources, takes, recipe, settings, iterations))
    iterations.discard()
    subspace, counts = settings.subspace(arrays["loadings"]), arrays["counts"]
    examples = _examples(shards, takes, arrays["vectors"], arrays["traces"])
    return Embedded(examples, lambda rows: subspace.covariances(counts[rows]), IvectorExtractor(ubm, subspace, pruning))


def _train_and_extract(
    sources: Sequence[_Source],
    takes: Sequence[list[Take]],
    recipe: Recipe,
    settings: ExtractorSettings,
    checkpoint: Checkpoint,
) -> dict[str, Any]:
    ubm, count = sources[0].ubm, sum(source.used.sum() for source in sources)
    with stage("Statistics", sum(len(source.used) for source in sources)) as advance:
        list(workers().map(_gather, sources, advance=advance))
    step = last_step([source for source in sources if source.used.any()], ubm, settings, recipe.seed, checkpoint)
    subspace = step.after.in_half_precision() if settings.half_precision else step.after
    extractor = IvectorExtractor(ubm, subspace, recipe.ubm.pruning)

    leaves_out = [settings.leave_out and 0 < 3 * source.used.sum() <= count for source in sources]
    extract = partial(_extract, extractor, step if any(leaves_out) else None, recipe.scoring.needs_posteriors)
    del step
    with stage("Embedding recordings and truncated copies", len(sources)) as advance:
        parts = list(workers().map(extract, sources, takes, leaves_out, advance=advance))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} | {"loadings": subspace.loadings}


def _gather(source: _Source, advance: Advance) -> None:
    source.shard.statistics(source.ubm, source.pruning, advance)


def _extract(
    extractor: IvectorExtractor,
    step: Step | None,
    keeps_counts: bool,
    source: _Source,
    takes: list[Take],
    leaves_out: bool,
    advance: Advance,
) -> dict[str, Floats]:
    statistics = source.shard.statistics(source.ubm, source.pruning)
    if step and leaves_out:
        extractor = replace(extractor, subspace=step.without(source.used_of(statistics)))
    arrays = factors(source.shard, takes, statistics, extractor)
    advance(1)
    return arrays if keeps_counts else arrays | {"counts": arrays["counts"][:, :0].copy()}


def _takes(shards: Sequence[FeatureShard], recipe: Recipe) -> list[list[Take]]:
    """If nobody has two sessions, each is halved, so that there are target trials to calibrate on."""
    plain = [each for shard in shards for each in shard.usable if is_plain(each)]
    one_session_each = len(set(map(session_of, plain))) == len({each.speaker for each in plain})
    return [lay_out(shard, recipe.copies, one_session_each) for shard in shards]


def _examples(
    shards: Sequence[FeatureShard], takes: Sequence[list[Take]], vectors: Floats, traces: Floats
) -> TrainingExamples:
    parts, first_take, row = [], 0, 0
    for shard, own in zip(shards, takes, strict=True):
        rows = slice(row, row := row + len(shard.usable) + sum(1 + len(take.cuts) for take in own))
        parts.append(labelled(shard, own, first_take, vectors[rows, :0], traces[rows]))
        first_take += len(shard.usable)
    return replace(TrainingExamples.joined(parts), vectors=vectors)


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
