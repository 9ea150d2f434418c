"""Training a system: each stream of the verifier, its calibration, and the spoof detector."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from earwitness import __version__
from earwitness.backend.calibration import Calibrator, Labelled, train_calibrator
from earwitness.backend.examples import Examples
from earwitness.errors import DataError, ModelError
from earwitness.features.augmentation import augmented, forged
from earwitness.io.atomic import PathLike
from earwitness.io.corpus import CorpusLike, describe_source
from earwitness.io.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.io.recording import Recording
from earwitness.progress import log
from earwitness.recipe import Recipe, RecipeLike, load_recipe
from earwitness.spoofing.detector import Detector
from earwitness.system import detector_training as detectors
from earwitness.system import material
from earwitness.system.cache import Cache, FeatureShard, open_cache
from earwitness.system.gate import train_gate
from earwitness.system.model import Provenance, System
from earwitness.system.storage import extractor_fingerprint
from earwitness.system.stream import Embedder, Stream, stream_name
from earwitness.system.stream_training import Embedded, embed_without, train_and_validate

_LEAST_BAND_TRIALS = 30  # of each kind, for narrow-band speech to be calibrated on its own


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
    stored, audio = list[Embeddings | PathLike](), list[CorpusLike]()
    for source in data:
        if isinstance(source, Embeddings) or is_embeddings_file(source):
            stored.append(source)
        else:
            audio.append(source)
    if bool(stored) == bool(audio):
        raise DataError("training takes one or more sources, either all audio or all embeddings")
    if stored:
        return _train_on_embeddings(list(map(read_embeddings, stored)), chosen)
    recordings = material.for_training(audio, channel)
    with open_cache(cache) as folder:
        return train_on_recordings(recordings, chosen, folder, ", ".join(dict.fromkeys(map(describe_source, data))))


class _Verifier(NamedTuple):
    """``shards`` and ``examples`` are the first stream's."""

    streams: dict[str, Stream]
    folds: list[Labelled]
    shards: list[FeatureShard]
    examples: Examples | None = None


def train_on_recordings(recordings: list[Recording], recipe: Recipe, cache: Cache, where: str) -> System:
    recipe = material.fitted_to(recipe, recordings, where)
    spoofing, pairs = recipe.spoofing, forged(recordings, recipe.augmentation, recipe.seed)
    spoofs = [each for each in recordings if each.attack is not None]
    # With no real spoofs, the forgeries' twins are all the bona fide speech that the detector gets, so both are alike.
    both_kinds = recordings + pairs if spoofs else pairs
    wants_detector = _check_spoofs(both_kinds, recipe, where)

    verifier = _Verifier({}, [], [])
    if spoofing.verifier != "none":
        heard = material.without_excerpts([each for each in recordings if each.attack is None])
        heard += spoofs + pairs if spoofing.verifier != "bona-fide" else []
        if recipe.ubm.per_gender and not any(recording.gender for recording in heard):
            log.warning(f"{where}: gives no genders, so one UBM serves everyone")
            recipe = load_recipe(recipe, {"ubm.per_gender": False})
        verifier = _train_verifier(heard, recipe, cache, where)
    trials = Labelled.joined(verifier.folds) if verifier.folds else None
    detector = _train_detector(both_kinds, verifier, trials, recipe, cache, where) if wants_detector else None

    sounds = recipe.augmentation.sounds
    gate = train_gate(verifier.shards, sounds, recipe.seed) if sounds and verifier.shards else None

    given = [
        (recording, length, narrow)
        for shard in verifier.shards
        for recording, length, narrow in zip(shard.recordings, shard.lengths, shard.narrow, strict=True)
        if recording.audio.effect is None
    ]
    usable = [recording for recording, length, _ in given if length] or recordings
    narrow_band = 2 * sum(narrow for *_, narrow in given) > len(usable)
    calibrators, calibration = _calibrators(trials, recipe, narrow_band) if verifier.streams else ({}, None)
    provenance = Provenance(
        version=__version__,
        speakers=len({recording.speaker for recording in usable} - {None}),
        recordings=len(usable),
        skipped=sum(not length for _, length, _ in given),
        speech_seconds=sum(length for _, length, _ in given) * recipe.features.frame_seconds,
        narrow_band=narrow_band,
        extractor=extractor_fingerprint(verifier.streams, detector),
        calibration=calibration,
        attacks=sorted({each.attack for each in both_kinds if each.attack}) if detector else [],
    )
    return System(recipe, verifier.streams, calibrators, provenance, detector, gate)


def _check_spoofs(recordings: Sequence[Recording], recipe: Recipe, where: str) -> bool:
    """Whether to train a detector, settled before any long work."""
    spoofs, spoofing = sum(each.attack is not None for each in recordings), recipe.spoofing
    if not spoofs and spoofing.verifier != "bona-fide":
        raise DataError(
            f"{where}: this recipe needs spoofs; give a manifest an attack column, or set augmentation.vocoded"
        )
    if spoofs and spoofing.detector == "none" and spoofing.verifier == "bona-fide":
        log.warning(f"left out {spoofs:,} spoofed recordings: this recipe has no spoofing.detector")
    if not spoofs or spoofing.detector == "none":
        return False
    try:
        detectors.Rows.of(recordings).check()
    except DataError as error:
        _do_without_detector(error, recipe, where)
        return False
    return True


def _do_without_detector(cause: DataError, recipe: Recipe, where: str) -> None:
    """A verifier that never heard the spoofs is sound without one. Any other recipe has lost its point."""
    if recipe.spoofing.verifier != "bona-fide":
        raise DataError(f"{where}: {cause}") from None
    log.warning(f"{where}: {cause}, so this model has no spoof check")


def _train_verifier(recordings: list[Recording], recipe: Recipe, cache: Cache, where: str) -> _Verifier:
    groups = material.by_gender(recordings, where) if recipe.ubm.per_gender else {"main": recordings}
    places = {name: f"{where}, gender {name}" if recipe.ubm.per_gender else where for name in groups}
    for name, group in groups.items():
        material.check_labels(group, places[name])
    trained = [_train_group(name, group, recipe, cache, places[name]) for name, group in groups.items()]
    return _Verifier(
        {name: stream for each in trained for name, stream in each.streams.items()},
        [fold for each in trained for fold in each.folds],
        [shard for each in trained for shard in each.shards],
        trained[0].examples,
    )


def _train_group(group: str, recordings: list[Recording], recipe: Recipe, cache: Cache, where: str) -> _Verifier:
    """The streams of one gender, or of everyone."""
    recipes = recipe.by_stream()
    versions = augmented([each for each in recordings if material.is_plain(each)], recipe.augmentation, recipe.seed)
    shards = material.features(recordings + versions, [each.features for each in recipes.values()], cache)
    usable = [each.speaker for shard in shards[0] for each in shard.usable if material.is_plain(each)]
    material.check_variety(usable, f"{where}, of which {len(usable):,} recordings can be used")

    def embed(held_out: Collection[str] = ()) -> list[Embedded]:
        return [embed_without(own, each, cache, held_out) for own, each in zip(shards, recipes.values(), strict=True)]

    embedded, streams = embed(), {}
    backends, folds = train_and_validate(embedded, recipe, embed if recipe.calibration.retrain else None)
    for (name, own), (_, _, extractor), backend in zip(recipes.items(), embedded, backends, strict=True):
        assert extractor
        streams[stream_name(group, name)] = Stream(Embedder(own.features, extractor), backend)
    return _Verifier(streams, folds, shards[0], embedded[0].examples)


def _train_detector(
    recordings: list[Recording], verifier: _Verifier, trials: Labelled | None, recipe: Recipe, cache: Cache, where: str
) -> Detector | None:
    try:
        if recipe.spoofing.detector == "gmm":
            trained = detectors.train_gmm_detector(material.features(recordings, [recipe.features], cache)[0], recipe)
        elif recipe.spoofing.detector == "svm":
            assert verifier.examples
            joint = verifier.streams["main"].backend.projection if recipe.spoofing.verifier == "joint" else None
            trained = detectors.train_svm_detector(verifier.examples, joint, recipe)
        else:
            trained = detectors.train_excitation_detector(recordings, recipe)
    except DataError as error:
        _do_without_detector(error, recipe, where)
        return None
    return detectors.with_sum_scale(*trained, trials)


def _calibrators(
    trials: Labelled | None, recipe: Recipe, narrow_band: bool
) -> tuple[dict[int, Calibrator], str | None]:
    """One for each number of narrow-band sides that has trials enough. The first serves the rest."""
    if trials is not None:
        sides = np.zeros(len(trials.scores)) if narrow_band or trials.narrow_sides is None else trials.narrow_sides
        calibrators = {}
        for count in range(3):
            own = trials.take(sides == count)
            if not count or min(own.is_target.sum(), (~own.is_target).sum()) >= _LEAST_BAND_TRIALS:
                with suppress(DataError):
                    calibrators[count] = train_calibrator(own, recipe.calibration.prior)
        if 0 in calibrators:
            return calibrators, trials.describe("cross-validated")
    if recipe.calibration.folds:
        log.warning("these speakers are too few to calibrate on; scores will be raw until you run calibrate")
    return {}, None


def _train_on_embeddings(sets: Sequence[Embeddings], recipe: Recipe) -> System:
    """There are no truncated copies to learn uncertainty from, so the embeddings are taken as certain."""
    for each in sets:
        if each.speakers is None or (each.speakers == "").any():
            raise DataError(f"{each.origin}: training needs a speaker for every embedding")
        if (each.vectors.shape[1], each.extractor) != (sets[0].vectors.shape[1], sets[0].extractor):
            raise ModelError(f"{each.origin}: is of another size or model than {sets[0].origin}")
    if recipe.spoofing.verifier != "bona-fide":
        raise DataError(f"{sets[0].origin}: this recipe trains on spoofed audio, not on embeddings")
    if spoofs := sum(np.count_nonzero(each.attacks != "") for each in sets if each.attacks is not None):
        log.warning(f"left out {spoofs:,} spoofed embeddings: a detector trains on audio")
        sets = [each if each.attacks is None else each.take(np.flatnonzero(each.attacks == "")) for each in sets]

    def gathered(name: str) -> Any:
        if any(getattr(each, name) is None for each in sets):
            return None
        return np.concatenate([getattr(each, name)[each.has_speech] for each in sets])

    speakers, seconds, narrow = map(gathered, ("speakers", "seconds", "narrow"))
    material.check_variety(speakers.tolist(), ", ".join(each.origin for each in sets))
    examples = Examples.of(gathered("vectors"), speakers, seconds, gathered("sessions"), gathered("genders"))
    recipe = load_recipe(recipe, {"streams": "none"})
    (backend,), folds = train_and_validate([Embedded(examples)], recipe)
    calibrators, calibration = _calibrators(Labelled.joined(folds) if folds else None, recipe, False)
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
    return System(recipe, {"main": Stream(None, backend)}, calibrators, provenance)
