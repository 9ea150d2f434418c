"""From cached features to a UBM, a subspace and the examples' i-vectors. Each step leaves a checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from earwitness.augmentation.labels import class_of, session_of, voice_of
from earwitness.data.recording import Recording
from earwitness.extractors.base import TrainedExtractor, TrainingSet
from earwitness.extractors.crops import JoinedSegment
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.settings import ExtractorRecipe, ExtractorSettings
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace
from earwitness.extractors.subspace_training import Step, last_step, subspace_of
from earwitness.extractors.ubm import train_gmm
from earwitness.features.shards import FeatureShard, sample_frames
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.checkpoint import Checkpoint
from earwitness.runtime.device_thread import on_device_thread
from earwitness.runtime.parts import fingerprint
from earwitness.runtime.progress import Advance, log, no_progress, stage
from earwitness.runtime.threads import even_slices
from earwitness.runtime.workers import workers

_JOINED_AT_A_TIME = 32


def train_ivectors(data: TrainingSet, recipe: ExtractorRecipe) -> tuple[Gmm, Subspace, dict[str, Floats]]:
    """Return the UBM, the subspace, and the examples' arrays, under their names in `TrainedExtractor`."""
    shards, used, cache = data.shards, data.used, data.cache
    key = fingerprint([shard.key for shard in shards], np.concatenate(used).tobytes(), recipe.ubm, recipe.seed)
    sample, checkpoint = partial(sample_frames, shards, used, recipe.ubm.frames), cache.checkpoint(key)
    ubm = cache.remembered(key, lambda: train_gmm(sample(), recipe.ubm, recipe.seed, checkpoint))

    recordings = [r for shard, rows in zip(shards, used, strict=True) for r in compress(shard.usable, rows)]
    most = min(len(recordings) - 1, ubm.means.size)
    settings = _supported_ranks(recipe.extractor, _factor_groups(recordings, recipe.extractor), most)
    labels = [fingerprint(list(map(session_of, shard.usable))) for shard in shards]
    key = fingerprint(
        key,
        labels,
        settings,
        TrainedExtractor._fields,
        data.joined,
        data.keeps_uncertainty,
        arrays=ubm.arrays().values(),
    )
    iterations = cache.checkpoint(f"{key}.subspace")
    train = partial(_train_and_extract, data, ubm, recipe.model_copy(update={"extractor": settings}), iterations)
    arrays = dict(cache.remembered(key, lambda: cache.checkpoint(key).kept(train)))
    iterations.discard()
    return ubm, subspace_of(arrays.pop("loadings"), settings), arrays


@dataclass(frozen=True)
class _ShardStatistics:
    """The statistics of a shard, which are cached on disk. Calling it gives those of the `used` recordings."""

    shard: FeatureShard
    used: Flags
    ubm: Gmm
    pruning: float
    groups: Integers | None

    @property
    def number(self) -> int:
        return self.shard.number

    def __call__(self) -> Statistics:
        return self.used_of(self.read())

    def used_of(self, statistics: Statistics) -> Statistics:
        statistics = replace(statistics, groups=self.groups)
        return statistics if self.used.all() else statistics[self.used]

    def read(self, advance: Advance = no_progress) -> Statistics:
        """Return the statistics of every usable recording, gathering them first if the cache lacks them."""
        shard, cache = self.shard, self.shard.shard.cache
        name = f"{fingerprint(shard.key, self.pruning, arrays=self.ubm.arrays().values())}.statistics"
        statistics = Statistics.zeros(len(shard.usable), self.ubm)
        arrays = statistics.counts, statistics.first, statistics.log_likelihoods
        if cache.holds(name):
            with (cache.folder / name).open("rb") as file:
                for array in arrays:
                    file.readinto(array.data)
            advance(len(statistics))
            return statistics

        def normalised() -> Iterator[Floats]:
            for frames in shard.frames(range(len(statistics))):
                yield shard.front_end.normalise(frames)
                advance(1)

        statistics.fill_rows(enumerate(normalised()), self.ubm, self.pruning)
        with cache.writing(name) as (output,):
            output.write(*(array.data for array in arrays))
        return statistics

    def gather(self, advance: Advance) -> None:
        self.read(advance)

    def of_joined(self, joined: Sequence[JoinedSegment], recordings: Statistics) -> Statistics:
        """Return the statistics of each joined segment, which are the sum of its recordings', and of its crops.

        A crop is cut before normalisation, as a short test would be.
        """
        starts = np.cumsum([0, *(1 + len(crops) for _, crops in joined)]).tolist()
        statistics = Statistics.zeros(starts.pop(), self.ubm)
        for at, (rows, _) in zip(starts, joined, strict=True):
            statistics.counts[at], statistics.first[at] = recordings.counts[rows].sum(0), recordings.first[rows].sum(0)
            statistics.log_likelihoods[at] = recordings.log_likelihoods[rows].sum()

        def normalised_crops() -> Iterator[tuple[int, Floats]]:
            for at, (rows, crops) in zip(starts, joined, strict=True):
                frames = np.concatenate(list(self.shard.frames(rows)))
                yield from enumerate((self.shard.front_end.normalise(frames[crop]) for crop in crops), at + 1)

        statistics.fill_rows(normalised_crops(), self.ubm, self.pruning)
        return statistics


def _train_and_extract(
    data: TrainingSet, ubm: Gmm, recipe: ExtractorRecipe, checkpoint: Checkpoint
) -> dict[str, Floats]:
    settings, count = recipe.extractor, sum(used.sum() for used in data.used)
    sources = [
        _ShardStatistics(shard, used, ubm, recipe.ubm.pruning, _factor_groups(shard.usable, settings))
        for shard, used in zip(data.shards, data.used, strict=True)
    ]
    with stage("Statistics", sum(map(len, data.used))) as advance:
        list(workers().map(_ShardStatistics.gather, sources, advance=advance))
    step = last_step([source for source in sources if source.used.any()], ubm, settings, recipe.seed, checkpoint)
    subspace = step.after.in_half_precision() if settings.half_precision else step.after

    leaves_out = [settings.leave_out and 0 < 3 * used.sum() <= count for used in data.used]
    extract = partial(_extract, subspace, step if any(leaves_out) else None, data.keeps_uncertainty)
    del step
    with stage("Embedding recordings and crops", len(sources)) as advance:
        parts = list(workers().map(extract, sources, data.joined, leaves_out, advance=advance))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} | {"loadings": subspace.loadings}


@on_device_thread
def _extract(
    subspace: Subspace,
    step: Step | None,
    keeps_counts: bool,
    source: _ShardStatistics,
    joined: list[JoinedSegment],
    leaves_out: bool,
    advance: Advance,
) -> dict[str, Floats]:
    """Embed a shard's examples, under a subspace that has not learned from them if `leaves_out` is set.

    Only joined segments and crops need the traces of their posterior covariances. All of this runs on a device's
    thread, so that the device holds only one shard's left-out subspace at a time.
    """
    recordings = source.read()
    subspace = step.without(source.used_of(recordings)) if step and leaves_out else subspace
    embedded, counts, log_likelihoods = [subspace.embed(recordings)], [recordings.counts], [recordings.log_likelihoods]
    for batch in even_slices(len(joined), _JOINED_AT_A_TIME):
        statistics = source.of_joined(joined[batch], recordings)
        embedded.append(subspace.embed(statistics, traces=True))
        counts.append(statistics.counts)
        log_likelihoods.append(statistics.log_likelihoods)
    advance(1)
    vectors, traces = map(list, zip(*embedded, strict=True))
    fits = [total / part.sum(axis=1) for total, part in zip(log_likelihoods, counts, strict=True)]
    uncertainty = [part if keeps_counts else part[:, :0] for part in counts]
    arrays = {"vectors": vectors, "uncertainty": uncertainty, "log_likelihoods": fits, "traces": traces}
    return {name: np.concatenate(parts) for name, parts in arrays.items()}


def _supported_ranks(settings: ExtractorSettings, groups: Integers | None, most: int) -> ExtractorSettings:
    """Lower the ranks until they add up to at most `most`. In JFA each is also below its factor's number of draws."""
    ranks = {name: rank for name in ("rank", "spoof_rank", "session_rank") if (rank := getattr(settings, name))}
    for name, draws in zip(ranks, [] if groups is None else groups.max(axis=0).tolist(), strict=False):
        ranks[name] = min(ranks[name], draws)
    total = max(sum(ranks.values()), most)
    smaller = settings.model_copy(update={name: max(1, rank * most // total) for name, rank in ranks.items()})
    if smaller.ranks != settings.ranks:
        has, asked = (" + ".join(map(str, ranks)) for ranks in (smaller.ranks, settings.ranks))
        log.warning(f"the extractor has {has} dimensions, not {asked}: the data bear no more")
    return smaller


def _factor_groups(recordings: Sequence[Recording], settings: ExtractorSettings) -> Integers | None:
    """Number the groups (N, levels) of recordings that share each of JFA's factors. I-vectors have none."""
    if not settings.session_rank:
        return None
    levels = (voice_of, class_of) if settings.spoof_rank else (class_of,)
    return np.column_stack([np.unique(list(map(label, recordings)), return_inverse=True)[1] for label in levels])
