"""Training a system: checking the data, caching its features, training each stream, and calibrating."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np

from earwitness import __version__
from earwitness.backend.calibration import Calibrator, Labelled, train_calibrator
from earwitness.backend.examples import Examples
from earwitness.backend.scatter import check_speakers
from earwitness.errors import DataError, ModelError, first_few
from earwitness.io.atomic import PathLike
from earwitness.io.corpus import CorpusLike, describe_source, read_corpus
from earwitness.io.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.io.recording import Recording
from earwitness.parallel import map_shards
from earwitness.progress import log, stage
from earwitness.recipe import Recipe, RecipeLike, load_recipe
from earwitness.system.cache import Cache, FeatureShard, open_cache
from earwitness.system.embedding import note_no_speech
from earwitness.system.examples import session_of
from earwitness.system.model import Provenance, System
from earwitness.system.stream import Stream, fingerprint
from earwitness.system.stream_training import Embedded, train_and_validate, train_stream

_MOST_RECORDINGS_A_SHARD = 384
_FEWEST_SHARDS = 16


def train(
    *data: CorpusLike | Embeddings,
    recipe: RecipeLike = "default",
    settings: Mapping[str, object] | None = None,
    cache: PathLike | None = None,
    channel: int | None = None,
) -> System:
    """Train a system on labelled audio, or a back end alone on labelled embeddings.

    ``settings`` override the recipe's, as in ``{"ubm.components": 256}``. ``cache`` is a folder in which to
    keep features and statistics for later runs. ``channel`` serves recordings that name none of their own.
    """
    chosen = load_recipe(recipe, settings)
    stored = [source for source in data if isinstance(source, Embeddings) or is_embeddings_file(source)]
    audio = [source for source in data if not (isinstance(source, Embeddings) or is_embeddings_file(source))]
    if bool(stored) == bool(audio):
        raise DataError("training takes one or more sources, either all audio or all embeddings")
    if stored:
        return _train_on_embeddings(list(map(read_embeddings, stored)), chosen)

    where = ", ".join(dict.fromkeys(map(describe_source, data)))
    recordings = _labelled([recording for source in audio for recording in read_corpus(source, channel)], where)
    if chosen.ubm.per_gender and not any(recording.gender for recording in recordings):
        log.warning(f"{where}: gives no genders, so one UBM serves everyone")
        chosen = load_recipe(chosen, {"ubm.per_gender": False})
    groups = _by_gender(recordings, where) if chosen.ubm.per_gender else {"main": recordings}
    places = {name: f"{where}, gender {name}" if chosen.ubm.per_gender else where for name in groups}
    for name, group in groups.items():
        _check_speakers([recording.speaker for recording in group], places[name])

    with open_cache(cache) as folder:
        shards = {name: _features(group, chosen, folder, places[name]) for name, group in groups.items()}
        trained = {name: train_stream(shards[name], chosen) for name in groups}
    streams = {name: stream for name, (stream, _) in trained.items()}
    calibrator, calibration = _calibrator([fold for _, folds in trained.values() for fold in folds], chosen)
    every = [shard for group in shards.values() for shard in group]
    usable = [recording for shard in every for recording in shard.usable]
    extractors = [stream.embedder.extractor for stream in streams.values() if stream.embedder]
    provenance = Provenance(
        version=__version__,
        speakers=len({recording.speaker for recording in usable}),
        recordings=len(usable),
        skipped=len(recordings) - len(usable),
        speech_seconds=sum(sum(shard.lengths) for shard in every) * chosen.features.frame_seconds,
        narrow_band=2 * sum(shard.narrow for shard in every) > len(usable),
        extractor=fingerprint(chosen.features, models=[part for e in extractors for part in (e.ubm, e.subspace)]),
        calibration=calibration,
    )
    return System(chosen, streams, calibrator, provenance)


def _calibrator(folds: Sequence[Labelled], recipe: Recipe) -> tuple[Calibrator | None, str | None]:
    if folds:
        trials = Labelled(*map(np.concatenate, zip(*folds, strict=True)))
        with suppress(DataError):
            return train_calibrator(trials, recipe.calibration.prior), trials.describe("cross-validated")
    if recipe.calibration.folds:
        log.warning("these speakers are too few to calibrate on; scores will be raw until you run calibrate")
    return None, None


def _features(recordings: Sequence[Recording], recipe: Recipe, cache: Cache, where: str) -> list[FeatureShard]:
    with stage("Features", len(recordings)) as advance:
        shards = list(map_shards(lambda part: cache.features(part, recipe.features, advance), _shards(recordings)))
    outcomes = [row for shard in shards for row in zip(shard.recordings, shard.lengths, shard.errors, strict=True)]
    errors = [error for _, _, error in outcomes if error]
    for error in errors[:20]:
        log.warning(f"skipped {error}")
    if errors:
        log.warning(f"skipped {len(errors):,} of {len(recordings):,} recordings, which could not be read")
    note_no_speech([recording for recording, length, error in outcomes if not length and not error], "skipped")
    usable = [recording.speaker for shard in shards for recording in shard.usable]
    _check_speakers(usable, f"{where}, of which {len(usable):,} recordings can be used")
    return [shard for shard in shards if shard.usable]


def _shards(recordings: Sequence[Recording]) -> list[list[Recording]]:
    """Keep each speaker's recordings together, unless they alone would overfill a shard."""
    size = min(_MOST_RECORDINGS_A_SHARD, max(16, len(recordings) // _FEWEST_SHARDS))
    shards: list[list[Recording]] = [[]]
    for _, group in groupby(sorted(recordings, key=lambda r: (r.speaker, session_of(r))), key=lambda r: r.speaker):
        own = list(group)
        if shards[-1] and len(shards[-1]) + len(own) / 2 > size:
            shards.append([])
        for recording in own:
            if len(shards[-1]) == 2 * _MOST_RECORDINGS_A_SHARD:
                shards.append([])
            shards[-1].append(recording)
    return shards


def _labelled(recordings: list[Recording], where: str) -> list[Recording]:
    """The bona fide recordings, each stretch of a file once."""
    bona_fide = [recording for recording in recordings if recording.attack is None]
    if spoofed := len(recordings) - len(bona_fide):
        log.warning(f"left out {spoofed:,} spoofed recordings: speaker models train on bona fide speech")
    if unlabelled := [recording.id for recording in bona_fide if recording.speaker is None]:
        raise DataError(
            f"{where}: no speaker is given for {first_few(unlabelled)}; "
            "put each speaker's files in a folder of their own, or give a manifest a speaker column"
        )
    distinct = {r.audio if isinstance(r.audio.source, os.PathLike) else id(r): r for r in bona_fide}
    if repeats := len(bona_fide) - len(distinct):
        log.warning(f"left out {repeats:,} recordings that are listed twice")
    return list(distinct.values())


def _by_gender(recordings: list[Recording], where: str) -> dict[str, list[Recording]]:
    if unknown := [recording.id for recording in recordings if recording.gender not in ("f", "m")]:
        raise DataError(f"{where}: ubm.per_gender needs a gender of f or m, which {first_few(unknown)} lack")
    genders = sorted({str(recording.gender) for recording in recordings})
    return {gender: [r for r in recordings if r.gender == gender] for gender in genders}


def _check_speakers(speakers: Sequence[str | None], where: str) -> None:
    try:
        check_speakers(np.array(list(Counter(speakers).values())))
    except DataError as error:
        raise DataError(f"{where}: {error}") from None


def _train_on_embeddings(sets: Sequence[Embeddings], recipe: Recipe) -> System:
    """There are no truncated copies to learn uncertainty from, so the embeddings are taken as certain."""
    for each in sets:
        if each.speakers is None or (each.speakers == "").any():
            raise DataError(f"{each.origin}: training needs a speaker for every embedding")
        if (each.vectors.shape[1], each.extractor) != (sets[0].vectors.shape[1], sets[0].extractor):
            raise ModelError(f"{each.origin}: is of another size or model than {sets[0].origin}")

    def gathered(name: str) -> Any:
        if any(getattr(each, name) is None for each in sets):
            return None
        return np.concatenate([getattr(each, name)[each.has_speech] for each in sets])

    speakers, seconds, narrow = map(gathered, ("speakers", "seconds", "narrow"))
    _check_speakers(speakers.tolist(), ", ".join(each.origin for each in sets))
    examples = Examples.of(gathered("vectors"), speakers, seconds, gathered("sessions"), gathered("genders"))
    backend, folds = train_and_validate(Embedded(examples), recipe)
    calibrator, calibration = _calibrator(folds, recipe)
    provenance = Provenance(
        version=__version__,
        speakers=len(set(speakers)),
        recordings=len(speakers),
        skipped=sum(map(len, sets)) - len(speakers),
        speech_seconds=0 if seconds is None else seconds.sum(),
        extractor=sets[0].extractor,
        narrow_band=narrow is not None and narrow.mean() > 0.5,
        calibration=calibration,
    )
    return System(recipe, {"main": Stream(None, backend)}, calibrator, provenance)
