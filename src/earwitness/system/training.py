"""Training a system: each stream of the verifier, its calibration, and the spoof detector."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from earwitness import __version__
from earwitness.augmentation.corpus import augmented, forged
from earwitness.backend.calibration import LabelledScores
from earwitness.backend.examples import TrainingExamples
from earwitness.data.corpus import CorpusLike, describe_source
from earwitness.data.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.data.recording import Recording
from earwitness.extractors.encoder import Encoder
from earwitness.model.recipe import Recipe, RecipeLike, load_recipe
from earwitness.runtime.cache import Cache, open_cache
from earwitness.runtime.errors import DataError
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import log
from earwitness.runtime.workers import ClusterLike, running_on
from earwitness.spoofing.detector import Detector
from earwitness.system import detector_training as detectors
from earwitness.system import material
from earwitness.system.encoders import ExtractorLike, opened
from earwitness.system.extractor_training import Embedded, embed_without, encode
from earwitness.system.gate import train_gate
from earwitness.system.model import Provenance, System
from earwitness.system.shards import FeatureShard
from earwitness.system.storage import extractor_fingerprint
from earwitness.system.stored_training import train_on_embeddings
from earwitness.system.stream import Embedder, Stream, stream_name
from earwitness.system.stream_training import calibrators_from, train_and_validate


def train(
    *data: CorpusLike | Embeddings,
    recipe: RecipeLike | None = None,
    settings: Mapping[str, object] | None = None,
    extractor: ExtractorLike | None = None,
    cache: PathLike | None = None,
    resume: PathLike | None = None,
    channel: int | None = None,
    cluster: ClusterLike | None = None,
    device: str | None = None,
) -> System:
    """Train a system on labelled audio, or a back end alone on labelled embeddings.

    ``settings`` override the recipe's, as in ``{"ubm.components": 256}``. ``extractor`` is a function from samples
    to a vector, an ONNX file, or a mapping from stream to either. The recipe is ``neural`` with one and ``default``
    without, unless it is named. ``channel`` serves recordings that name none of their own.

    ``cache`` is a folder in which to keep features, statistics and checkpoints for later runs, and ``resume`` one
    for the checkpoints alone. With either, the same call goes on from where a killed one stopped.
    """
    chosen = load_recipe(recipe or ("default" if extractor is None else "neural"), settings)
    if stored := stored_among(data):
        if extractor is not None:
            raise DataError(f"{stored[0].origin}: holds embeddings already, so it takes no extractor")
        with running_on(device=None if cluster else device):
            return train_on_embeddings(stored, chosen)
    recordings = material.for_training([each for each in data if not isinstance(each, Embeddings)], channel)
    where, (chosen, encoders) = ", ".join(dict.fromkeys(map(describe_source, data))), opened(chosen, extractor)
    with running_on(cluster, device), open_cache(cache, resume) as folder:
        return train_on_recordings(recordings, chosen, folder, where, encoders)


def stored_among(data: Sequence[CorpusLike | Embeddings]) -> list[Embeddings]:
    """The embeddings that the sources hold, or none if they are audio."""
    stored = [each for each in data if isinstance(each, Embeddings) or is_embeddings_file(each)]
    if not data or 0 < len(stored) < len(data):
        raise DataError("training takes one or more sources, either all audio or all embeddings")
    return list(map(read_embeddings, stored))


class _Verifier(NamedTuple):
    """``shards`` and ``examples`` are the first stream's."""

    streams: dict[str, Stream]
    folds: list[LabelledScores]
    shards: list[FeatureShard]
    examples: TrainingExamples | None = None


def train_on_recordings(
    recordings: list[Recording], recipe: Recipe, cache: Cache, where: str, encoders: Mapping[str, Encoder]
) -> System:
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
        verifier = _train_verifier(heard, recipe, cache, where, encoders)
    trials = LabelledScores.joined(verifier.folds) if verifier.folds else None
    detector = _train_detector(both_kinds, verifier, trials, recipe, cache, where) if wants_detector else None

    sounds = recipe.augmentation.sounds
    gate = train_gate(verifier.shards, sounds, recipe.seed) if sounds and verifier.shards else None

    given = [
        (recording, length, narrow)
        for shard in verifier.shards
        for recording, length, narrow in zip(
            shard.batch.recordings, shard.index.lengths, shard.index.narrow, strict=True
        )
        if recording.audio.effect is None
    ]
    usable = [recording for recording, length, _ in given if length] or recordings
    narrow_band = 2 * sum(narrow for *_, narrow in given) > len(usable)
    calibrators, calibration = calibrators_from(trials, recipe, narrow_band) if verifier.streams else ({}, None)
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
        detectors.do_without(error, recipe, where)
        return False
    return True


def _train_verifier(
    recordings: list[Recording], recipe: Recipe, cache: Cache, where: str, encoders: Mapping[str, Encoder]
) -> _Verifier:
    groups = material.by_gender(recordings, where) if recipe.ubm.per_gender else {"main": recordings}
    places = {name: f"{where}, gender {name}" if recipe.ubm.per_gender else where for name in groups}
    for name, group in groups.items():
        material.check_labels(group, places[name])
    trained = [_train_group(name, group, recipe, cache, places[name], encoders) for name, group in groups.items()]
    return _Verifier(
        {name: stream for each in trained for name, stream in each.streams.items()},
        [fold for each in trained for fold in each.folds],
        [shard for each in trained for shard in each.shards],
        trained[0].examples,
    )


def _train_group(
    group: str, recordings: list[Recording], recipe: Recipe, cache: Cache, where: str, encoders: Mapping[str, Encoder]
) -> _Verifier:
    """The streams of one gender, or of everyone."""
    recipes = recipe.by_stream()
    versions = augmented([each for each in recordings if material.is_plain(each)], recipe.augmentation, recipe.seed)
    shards = material.features(recordings + versions, [each.features for each in recipes.values()], cache)
    usable = [each.speaker for shard in shards[0] for each in shard.usable if material.is_plain(each)]
    material.check_variety(usable, f"{where}, of which {len(usable):,} recordings can be used")

    own_shards = dict(zip(recipes, shards, strict=True))
    encoded = {
        name: encode(own_shards[name], recipes[name], cache, encoders[name]) for name in recipes if name in encoders
    }

    def embed(held_out: Collection[str] = ()) -> list[Embedded]:
        return [
            encoded.get(name) or embed_without(own_shards[name], own, cache, held_out) for name, own in recipes.items()
        ]

    embedded, streams = embed(), {}
    backends, shares, folds = train_and_validate(embedded, recipe, embed if recipe.calibration.retrain else None)
    for (name, own), (_, _, extractor), backend, share in zip(recipes.items(), embedded, backends, shares, strict=True):
        assert extractor
        weight = float(share) if recipe.calibration.weigh_streams and len(recipes) > 1 else None
        streams[stream_name(group, name)] = Stream(Embedder(own.features, extractor), backend, weight)
    return _Verifier(streams, folds, shards[0], embedded[0].examples)


def _train_detector(
    recordings: list[Recording],
    verifier: _Verifier,
    trials: LabelledScores | None,
    recipe: Recipe,
    cache: Cache,
    where: str,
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
        detectors.do_without(error, recipe, where)
        return None
    return detectors.with_sum_scale(*trained, trials)
