"""Reading and checking the recordings that training is given, and cutting them into shards."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np

from earwitness.audio.stored_features import StoredFeatures
from earwitness.augmentation.corpus import AugmentationSettings
from earwitness.augmentation.labels import is_original, session_of
from earwitness.backend.scatter import check_speakers
from earwitness.data.corpus import Corpus, CorpusLike, read_corpus
from earwitness.data.recording import Recording
from earwitness.features.shards import identity
from earwitness.model.recipe import Recipe, load_recipe
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError, DataError, first_few
from earwitness.runtime.progress import log

_MOST_RECORDINGS_A_SHARD = 384
_FEWEST_SHARDS = 16


def read_training_corpora(sources: Sequence[CorpusLike], channel: int | None = None) -> list[Recording]:
    """Return the recordings of every source's `training_part`, once each."""
    return without_repeats([recording for source in sources for recording in training_part(source, channel)])


def training_part(source: CorpusLike, channel: int | None = None) -> Corpus:
    """Read a corpus without its evaluation part, unless that is all of it. Links to folders are resolved."""
    corpus = read_corpus(source, channel)
    kept = [recording for recording in corpus if recording.id not in corpus.held_out] or corpus
    if left_out := len(corpus) - len(kept):
        remedy = "name a part to use it"
        log.warning(f"{corpus.origin}: left out {left_out:,} recordings outside its training part; {remedy}")
    return Corpus(_in_real_folders(kept), corpus.origin)


def suited_to_features(recipe: Recipe, recordings: Sequence[Recording], where: str) -> Recipe:
    """If the recordings are stored features, give the recipe their shape and drop all that needs samples."""
    stored = [r.audio.source for r in recordings if isinstance(r.audio.source, StoredFeatures)]
    if not stored or (recipe.features.columns and not recipe.streams and recipe.augmentation == AugmentationSettings()):
        return recipe
    if recipe.encoder.source:
        raise DataError(f"{where}: holds stored features, but an encoder takes audio")
    if len(stored) < len(recordings):
        raise DataError(f"{where}: has both audio and stored features; training takes one kind")
    first, header = next((frames for frames in map(_frames_or_none, stored) if frames.size), None), stored[0].header
    if first is None:
        raise DataError(f"{where}: none of its features can be read, such as {stored[0]}")
    changes: dict[str, object] = {"features.kind": "stored", "features.columns": first.shape[1], "streams": "none"}
    changes |= {"augmentation": AugmentationSettings().model_dump(), "features.mean_share": 1}
    changes |= {"calibration.conditions": 0, "features.speech_detector": "energy"}
    changes |= {"spoofing.detector": "gmm"} if recipe.spoofing.detector == "excitation" else {}
    if header:
        hop = round(1000 * header.frame_seconds, 3)
        changes |= {"features.hop_ms": hop, "features.window_ms": max(hop, recipe.features.window_ms)}
        changes |= {"features.deltas": 0} if header.has_deltas else {}
    recipe = load_recipe(recipe, changes)
    treatment = f"{recipe.features.deltas} orders of deltas and no augmentation"
    log.warning(f"{where}: holds features of {first.shape[1]} columns, which get {treatment}")
    return recipe


def _frames_or_none(source: StoredFeatures) -> Floats:
    try:
        return source.read()[0]
    except AudioError:
        return np.empty(0)


def without_repeats(recordings: Sequence[Recording]) -> list[Recording]:
    """Keep each stretch of a file once, by whatever path it is listed."""
    found: dict[object, Recording] = {}
    for recording in _in_real_folders(recordings):
        key = id(recording) if recording.audio.is_in_memory else identity(recording.audio)
        if (found.setdefault(key, recording).attack is None) != (recording.attack is None):
            raise DataError(f"{recording.audio}: is listed both as bona fide and as a spoof")
    if repeats := len(recordings) - len(found):
        log.warning(f"left out {repeats:,} recordings that are listed twice")
    return list(found.values())


def _in_real_folders(recordings: Sequence[Recording]) -> Iterator[Recording]:
    """Yield the recordings with each file's folder given by its absolute path, with no links in it."""
    folders = cache(lambda folder: Path(os.path.realpath(folder)))
    for recording in recordings:
        if isinstance(source := recording.audio.source, Path) and (real := folders(source.parent)) != source.parent:
            recording = replace(recording, audio=replace(recording.audio, source=real / source.name))
        yield recording


def without_excerpts(recordings: Sequence[Recording]) -> list[Recording]:
    """Leave out the spans of files that are also listed whole for that speaker, as they only repeat its speech."""
    listed = {(recording.speaker, identity(recording.audio)) for recording in recordings}
    return [
        recording
        for recording in recordings
        if (recording.audio.start, recording.audio.end) == (None, None)
        or (recording.speaker, identity(replace(recording.audio, start=None, end=None))) not in listed
    ]


def by_gender(recordings: list[Recording], where: str) -> dict[str, list[Recording]]:
    """Split recordings into those of female and of male speakers."""
    if unknown := [recording.id for recording in recordings if recording.gender not in ("f", "m")]:
        raise DataError(f"{where}: ubm.per_gender needs a gender of f or m, which {first_few(unknown)} lack")
    genders = sorted({str(recording.gender) for recording in recordings})
    return {gender: [recording for recording in recordings if recording.gender == gender] for gender in genders}


def check_labels(recordings: Sequence[Recording], where: str) -> None:
    """Raise `DataError` unless every recording has a speaker, and the speakers can train a back end."""
    if unlabelled := [recording.id for recording in recordings if recording.speaker is None]:
        raise DataError(
            f"{where}: no speaker is given for {first_few(unlabelled)}; "
            "put each speaker's files in a folder of their own, or give a manifest a speaker column"
        )
    check_variety([recording.speaker for recording in recordings if is_original(recording)], where)


def check_variety(speakers: Sequence[str | None], where: str) -> None:
    """Raise `DataError` unless there are two speakers or more, and one of them has two recordings."""
    try:
        check_speakers(np.array(list(Counter(speakers).values())))
    except DataError as error:
        raise DataError(f"{where}: {error}") from None


def into_shards(recordings: Sequence[Recording]) -> list[list[Recording]]:
    """Cut a corpus into shards, keeping each speaker's recordings together unless they would overfill one."""
    size = min(_MOST_RECORDINGS_A_SHARD, max(16, len(recordings) // _FEWEST_SHARDS))
    shards: list[list[Recording]] = [[]]
    for _, group in groupby(sorted(recordings, key=lambda r: (r.speaker or "", session_of(r))), lambda r: r.speaker):
        of_speaker = list(group)
        if shards[-1] and len(shards[-1]) + len(of_speaker) / 2 > size:
            shards.append([])
        for recording in of_speaker:
            if len(shards[-1]) == 2 * _MOST_RECORDINGS_A_SHARD:
                shards.append([])
            shards[-1].append(recording)
    return shards
