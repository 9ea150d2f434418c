"""From recordings to training data: augmentation, features, and the way to train each subsystem's extractor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from earwitness.augmentation.corpus import augmented, forged
from earwitness.augmentation.labels import is_original
from earwitness.data.corpus import Corpus
from earwitness.data.recording import Recording
from earwitness.extractors.base import Extractor, TrainingSet
from earwitness.extractors.crops import lay_out
from earwitness.extractors.registry import EXTRACTORS
from earwitness.features.front_end import FrontEnd
from earwitness.features.shards import Entry, FeatureShard, feature_shards
from earwitness.features.skipped import Skipped, no_speech, without_skipped
from earwitness.model.default import load_named
from earwitness.model.recipe import Recipe, load_recipe
from earwitness.runtime.cache import Cache
from earwitness.runtime.errors import DataError, ListError
from earwitness.runtime.parts import fingerprint
from earwitness.runtime.progress import log
from earwitness.spoofing.base import SpoofLabels, SpoofTrainingSet
from earwitness.spoofing.registry import COUNTERMEASURES
from earwitness.training import corpus
from earwitness.training.examples import Extraction
from earwitness.training.pipeline import TrainingData, do_without_detector
from earwitness.training.shared_conditions import CalibrationSpeech


def audio_training_data(
    recordings: list[Recording],
    recipe: Recipe,
    cache: Cache,
    where: str,
    pretrained: Mapping[str, Extractor],
    held_out: Sequence[Collection[str]] = (),
    corpora: Sequence[Corpus] = (),
) -> TrainingData:
    """Check the recordings, and compute their features. `pretrained` has the extractors that need no training.

    `held_out` has the speakers of each corpus that is kept from the extractors, to calibrate on. `corpora` are
    those that the recordings come from, of each of which only a small share may be skipped.
    """
    skipped = Skipped(corpora, where)
    if doubt := next((recording.unclear_label for recording in recordings if recording.unclear_label), None):
        raise ListError(doubt)
    recipe = corpus.suited_to_features(recipe, recordings, where)
    verifier, forgeries = recipe.spoofing.verifier, forged(recordings, recipe.augmentation, recipe.seed)
    spoofs = [recording for recording in recordings if recording.attack is not None]
    # With no real spoofs, the forgeries' twins are all the bona fide speech that the detector gets, so both are alike.
    both_classes = recordings + forgeries if spoofs else forgeries
    attacks = _attacks_to_learn(both_classes, held_out, recipe, where)
    start = load_named(recipe.network.start) if attacks and recipe.network.start else None

    speech = corpus.without_excerpts([recording for recording in recordings if recording.attack is None])
    speech += [] if verifier == "bona-fide" else spoofs + forgeries
    if verifier != "none" and recipe.ubm.per_gender and not any(recording.gender for recording in speech):
        log.warning(f"{where}: gives no genders, so one UBM serves everyone")
        recipe = load_recipe(recipe, {"ubm.per_gender": False})
    members = {} if verifier == "none" else {"main": speech}
    members = corpus.by_gender(speech, where) if members and recipe.ubm.per_gender else members
    places = {name: where if name == "main" else f"{where}, gender {name}" for name in members}
    for name in members:
        corpus.check_labels(members[name], places[name])
    groups = {name: _Group.of(members[name], recipe, cache, places[name], pretrained, skipped) for name in members}

    shards = [shard for group in groups.values() for shard in group.sets["main"].shards]
    features = partial(_features, both_classes, cache=cache, skipped=skipped)
    for_detector = SpoofTrainingSet(both_classes, features, (), skipped, held_out, recipe.augmentation, cache)
    if start:
        for_detector = for_detector._replace(start=start.checked_detector().countermeasure)
        attacks = sorted({*attacks, *start.provenance.attacks})
    facts, needs_detector = _facts(shards, recordings), verifier != "bona-fide"
    usable = [recording for shard in shards for recording in shard.usable if is_original(recording)]
    flags = [entry.is_narrow_band for shard in shards for entry in shard.entries if entry.length]
    narrow = sum(flags) / max(len(flags), 1)
    speakers = [{str(recording.speaker) for recording in part} for part in corpora]
    for_calibration = CalibrationSpeech(usable, held_out, speakers, cache, fingerprint([shard.key for shard in shards]))
    return TrainingData(recipe, where, groups, facts, attacks, needs_detector, for_detector, narrow, for_calibration)


@dataclass(frozen=True, eq=False)
class _Group:
    """The subsystems of one gender, or of everyone. `fixed` has the examples of the pretrained extractors."""

    recipe: Recipe
    sets: dict[str, TrainingSet]
    fixed: dict[str, Extraction]

    @classmethod
    def of(
        cls,
        recordings: list[Recording],
        recipe: Recipe,
        cache: Cache,
        where: str,
        pretrained: Mapping[str, Extractor],
        skipped: Skipped,
    ) -> _Group:
        recipes, originals = recipe.by_subsystem(), list(filter(is_original, recordings))
        recordings = recordings + augmented(originals, recipe.augmentation, recipe.seed)
        shards = _features(recordings, [part.features for part in recipes.values()], cache, skipped)
        usable = [recording.speaker for shard in shards[0] for recording in shard.usable if is_original(recording)]
        corpus.check_variety(usable, f"{where}, of which {len(usable):,} recordings can be used")
        data = TrainingSet(shards[0], lay_out(shards[0], recipe.copies), [], cache, recipe.scoring.needs_posteriors)
        sets, fixed = {key: replace(data, shards=features) for key, features in zip(recipes, shards, strict=True)}, {}
        for key, extractor in pretrained.items():
            fixed[key] = Extraction.of(sets[key].embedded_by(extractor, recipes[key].encoder), sets[key])
        return cls(recipe, sets, fixed)

    def __call__(self, held_out: Collection[str], fold: bool = False) -> list[Extraction]:
        """Train each extractor on all but the held-out speakers, and embed everyone's examples."""
        used = [np.array([r.speaker not in held_out for r in shard.usable]) for shard in self.sets["main"].shards]
        if sum(map(np.count_nonzero, used)) < 2:
            raise DataError("too few recordings remain")
        extractions, most_iterations = [], self.recipe.calibration.iterations if fold else 0
        for key, recipe in self.recipe.by_subsystem().items():
            if 0 < most_iterations < recipe.extractor.iterations:
                recipe = load_recipe(recipe, {"extractor.iterations": most_iterations})
            data, kind = replace(self.sets[key], used=used), EXTRACTORS[recipe.extractor_kind]
            extractions.append(self.fixed.get(key) or Extraction.of(kind.train(data, recipe), data))
        return extractions


def _attacks_to_learn(
    recordings: Sequence[Recording], held_out: Sequence[Collection[str]], recipe: Recipe, where: str
) -> list[str]:
    """Return the attacks on which to train a detector, or none. This is settled before any long work."""
    attacks, spoofing = [recording.attack for recording in recordings if recording.attack], recipe.spoofing
    if not attacks and spoofing.verifier != "bona-fide":
        remedy = "give a manifest an attack column, or set augmentation.vocoded"
        raise DataError(f"{where}: this recipe needs spoofs; {remedy}")
    if attacks and spoofing.detector == "none" and spoofing.verifier == "bona-fide":
        log.warning(f"left out {len(attacks):,} spoofed recordings: this recipe has no spoofing.detector")
    if not attacks or spoofing.detector == "none":
        return []
    try:
        SpoofLabels.of(recordings).check()
    except DataError as error:
        do_without_detector(error, spoofing.verifier != "bona-fide", where)
        return []
    unheard = set[str]().union(*held_out) if COUNTERMEASURES[spoofing.detector].leaves_held_out else ()
    return sorted({r.attack for r in recordings if r.attack and str(r.speaker) not in unheard})


def _features(
    recordings: Sequence[Recording], front_ends: list[FrontEnd], cache: Cache, skipped: Skipped
) -> list[list[FeatureShard]]:
    """Return each front end's shards, and name and count the recordings that cannot be read or have no speech."""
    shards = feature_shards(corpus.into_shards(recordings), front_ends, cache)
    given = _given(shards[front_ends[0]])
    outcomes = [entry if entry.length else entry.error or no_speech(recording.audio) for recording, entry in given]
    without_skipped([recording for recording, _ in given], outcomes, skipped)
    return [[shard for shard in shards[front_end] if shard.usable] for front_end in front_ends]


def _given(shards: Sequence[FeatureShard]) -> list[tuple[Recording, Entry]]:
    """List the recordings that the user gave, as opposed to augmentations, with their entries in the cache."""
    rows = (row for shard in shards for row in zip(shard.shard.recordings, shard.entries, strict=True))
    return [(recording, entry) for recording, entry in rows if recording.audio.effect is None]


def _facts(shards: Sequence[FeatureShard], recordings: Sequence[Recording]) -> dict[str, Any]:
    """Describe the verifier's speech or, for a model with no verifier, the recordings."""
    given = _given(shards)
    usable = [recording for recording, entry in given if entry.length] or recordings
    return {
        "speakers": len({recording.speaker for recording in usable} - {None}),
        "recordings": len(usable),
        "speech_seconds": sum(entry.length for _, entry in given)
        * (shards[0].front_end.frame_seconds if shards else 0),
    }
