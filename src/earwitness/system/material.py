"""What training is given: checking a corpus, naming its classes, cutting it into shards and making their features."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np

from earwitness.audio.stored_features import StoredFeatures
from earwitness.augmentation.corpus import AugmentationSettings, speed_of
from earwitness.backend.scatter import check_speakers
from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.recording import Recording
from earwitness.features.front_end import FrontEnd
from earwitness.model.recipe import Recipe, load_recipe
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.cache import Cache
from earwitness.runtime.errors import AudioError, DataError, first_few
from earwitness.runtime.progress import Advance, log, stage
from earwitness.runtime.workers import workers
from earwitness.system.embedding import note_no_speech
from earwitness.system.shards import FeatureShard, feature_shards, identity

_MOST_RECORDINGS_A_SHARD = 384
_FEWEST_SHARDS = 16
_APART = "\x1f"  # joins labels without being taken for part of one
ATTACK_MARK = 2 * _APART


def voice_of(recording: Recording) -> str:
    """At another speed, a speaker is someone else."""
    speed = speed_of(recording)
    return f"{recording.speaker}" if speed == 1 else f"{recording.speaker}{_APART}{speed}"


def class_of(recording: Recording) -> str:
    """Each attack on a voice is a class of its own."""
    return voice_of(recording) + ("" if recording.attack is None else f"{ATTACK_MARK}{recording.attack}")


def session_of(recording: Recording) -> str:
    """With no session label, each file is taken as a session."""
    unlabelled = recording.id if recording.audio.is_in_memory else str(recording.audio.source)
    return f"{class_of(recording)}/{recording.session or unlabelled}"


def for_training(sources: Sequence[CorpusLike], channel: int | None = None) -> list[Recording]:
    """Every source's recordings, once each. A corpus's evaluation part is left out, unless it is all there is."""
    recordings: list[Recording] = []
    for corpus in (read_corpus(source, channel) for source in sources):
        kept = [each for each in corpus if each.id not in corpus.held_out] or corpus
        if left_out := len(corpus) - len(kept):
            log.warning(
                f"{corpus.origin}: left out {left_out:,} recordings outside its training part; name a part to use it"
            )
        recordings += kept
    return distinct(recordings)


def fitted_to(recipe: Recipe, recordings: Sequence[Recording], where: str) -> Recipe:
    """Stored features have no samples, so a recipe loses all that needs those, and takes the features' own shape."""
    stored = [each.audio.source for each in recordings if isinstance(each.audio.source, StoredFeatures)]
    if not stored or (recipe.features.columns and not recipe.streams and recipe.augmentation == AugmentationSettings()):
        return recipe
    if recipe.encoder.source:
        raise DataError(f"{where}: holds stored features, but an encoder takes audio")
    if len(stored) < len(recordings):
        raise DataError(f"{where}: has both audio and stored features; training takes one kind")
    first, header = next((frames for frames in map(_readable, stored) if frames.size), None), stored[0].header
    if first is None:
        raise DataError(f"{where}: none of its features can be read, such as {stored[0]}")
    changes: dict[str, object] = {"features.kind": "stored", "features.columns": first.shape[1], "streams": "none"}
    changes |= {f"augmentation.{key}": value for key, value in AugmentationSettings().model_dump().items()}
    changes |= {"features.mean_share": 1} | (
        {"spoofing.detector": "gmm"} if recipe.spoofing.detector == "excitation" else {}
    )
    if header:
        hop = round(1000 * header.frame_seconds, 3)
        changes |= {"features.hop_ms": hop, "features.window_ms": max(hop, recipe.features.window_ms)}
        changes |= {"features.deltas": 0} if header.has_deltas else {}
    fitted = load_recipe(recipe, changes)
    log.warning(
        f"{where}: holds features of {first.shape[1]} columns, which get "
        f"{fitted.features.deltas} orders of deltas and no augmentation"
    )
    return fitted


def _readable(source: StoredFeatures) -> Floats:
    try:
        return source.read()[0]
    except AudioError:
        return np.empty(0)


def distinct(recordings: Sequence[Recording]) -> list[Recording]:
    """Each stretch of a file once, by whatever path it is listed."""
    folders = cache(lambda folder: Path(os.path.realpath(folder)))
    found: dict[object, Recording] = {}
    for recording in recordings:
        if isinstance(source := recording.audio.source, Path):
            recording = replace(recording, audio=replace(recording.audio, source=folders(source.parent) / source.name))
        first = found.setdefault(
            id(recording) if recording.audio.is_in_memory else identity(recording.audio), recording
        )
        if (first.attack is None) != (recording.attack is None):
            raise DataError(f"{recording.audio}: is listed both as bona fide and as a spoof")
    if repeats := len(recordings) - len(found):
        log.warning(f"left out {repeats:,} recordings that are listed twice")
    return list(found.values())


def without_excerpts(recordings: Sequence[Recording]) -> list[Recording]:
    """Leave out the spans of files that are also listed whole for that speaker, as they only repeat its speech."""
    whole = {(each.speaker, identity(each.audio)) for each in recordings}
    return [
        each
        for each in recordings
        if (each.audio.start, each.audio.end) == (None, None)
        or (each.speaker, identity(replace(each.audio, start=None, end=None))) not in whole
    ]


def by_gender(recordings: list[Recording], where: str) -> dict[str, list[Recording]]:
    if unknown := [recording.id for recording in recordings if recording.gender not in ("f", "m")]:
        raise DataError(f"{where}: ubm.per_gender needs a gender of f or m, which {first_few(unknown)} lack")
    genders = sorted({str(recording.gender) for recording in recordings})
    return {gender: [r for r in recordings if r.gender == gender] for gender in genders}


def check_labels(recordings: Sequence[Recording], where: str) -> None:
    if unlabelled := [recording.id for recording in recordings if recording.speaker is None]:
        raise DataError(
            f"{where}: no speaker is given for {first_few(unlabelled)}; "
            "put each speaker's files in a folder of their own, or give a manifest a speaker column"
        )
    check_variety([each.speaker for each in recordings if is_plain(each)], where)


def check_variety(speakers: Sequence[str | None], where: str) -> None:
    try:
        check_speakers(np.array(list(Counter(speakers).values())))
    except DataError as error:
        raise DataError(f"{where}: {error}") from None


def is_plain(recording: Recording) -> bool:
    """Bona fide, and as it was given."""
    return recording.attack is None and recording.audio.effect is None


def features(
    recordings: Sequence[Recording], front_ends: Sequence[FrontEnd], folder: Cache
) -> list[list[FeatureShard]]:
    """For each front end, the shards that have any usable recordings. Those given that have none are named."""
    with stage("Features", len(recordings)) as advance:
        shards = feature_shards(_shards(recordings), front_ends, folder, advance)
    outcomes = [
        row
        for shard in shards[0]
        for row in zip(shard.batch.recordings, shard.index.lengths, shard.index.errors, strict=True)
        if row[0].audio.effect is None
    ]
    note_unreadable([error for _, _, error in outcomes if error], len(outcomes))
    note_no_speech([recording for recording, length, error in outcomes if not length and not error], "skipped")
    return [[shard for shard in own if shard.usable] for own in shards]


def note_unreadable(errors: Sequence[str], among: int) -> None:
    for error in errors[:20]:
        log.warning(f"skipped {error}")
    if errors:
        log.warning(f"skipped {len(errors):,} of {among:,} recordings, which could not be read")


def _shards(recordings: Sequence[Recording]) -> list[list[Recording]]:
    """Keep each speaker's recordings together, unless they alone would overfill a shard."""
    size = min(_MOST_RECORDINGS_A_SHARD, max(16, len(recordings) // _FEWEST_SHARDS))
    shards: list[list[Recording]] = [[]]
    for _, group in groupby(sorted(recordings, key=lambda r: (r.speaker or "", session_of(r))), lambda r: r.speaker):
        own = list(group)
        if shards[-1] and len(shards[-1]) + len(own) / 2 > size:
            shards.append([])
        for recording in own:
            if len(shards[-1]) == 2 * _MOST_RECORDINGS_A_SHARD:
                shards.append([])
            shards[-1].append(recording)
    return shards


def sample_frames(shards: Sequence[FeatureShard], used: Sequence[Flags], most: int) -> Floats:
    """At most ``most`` normalised frames, evenly spaced through the used recordings."""
    starts = np.cumsum([0, *(shard.usable_lengths[own].sum() for shard, own in zip(shards, used, strict=True))])
    positions = np.linspace(0, starts[-1] - 1, min(most, starts[-1])).round().astype(np.int64)
    sample = np.empty((len(positions), shards[0].front_end.size), np.float32)
    edges = positions.searchsorted(starts)
    wanted = [own - start for own, start in zip(np.split(positions, edges[1:-1]), starts, strict=False)]
    with stage("UBM sample", len(shards)) as advance:
        for first, frames in zip(edges, workers().map(_frames_at, shards, used, wanted, advance=advance), strict=False):
            sample[first : first + len(frames)] = frames
    return sample


def _frames_at(shard: FeatureShard, used: Flags, positions: Integers, advance: Advance) -> Floats:
    sample, start = np.empty((len(positions), shard.front_end.size), np.float32), 0
    for frames in shard.frames(np.flatnonzero(used)):
        rows = slice(*np.searchsorted(positions, [start, start + len(frames)]))
        sample[rows] = frames[positions[rows] - start]
        start += len(frames)
    advance(1)
    return sample
