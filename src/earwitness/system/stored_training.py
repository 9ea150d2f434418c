"""Training on anyone's stored embeddings: a back end, its calibration, and a detector if some are spoofs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from earwitness import __version__
from earwitness.backend.calibration import LabelledScores
from earwitness.backend.examples import SHORTEST_PARENT, TrainingExamples
from earwitness.backend.uncertainty import diagonal_covariances
from earwitness.data.embeddings import Embeddings
from earwitness.model.recipe import Recipe, load_recipe
from earwitness.runtime.arrays import Flags, Integers
from earwitness.runtime.errors import DataError, ModelError
from earwitness.runtime.progress import log
from earwitness.system import detector_training as detectors
from earwitness.system import material
from earwitness.system.acceptance import seconds_by_variance
from earwitness.system.extractor_training import Embedded
from earwitness.system.model import Provenance, System
from earwitness.system.stream import Stream
from earwitness.system.stream_training import calibrators_from, train_and_validate


def gathered(sets: Sequence[Embeddings]) -> Embeddings:
    """The rows that have speech, with the arrays that every set has. Ids need only be distinct within a set."""
    for each in sets:
        if each.speakers is None or (each.speakers == "").any():
            raise DataError(f"{each.origin}: training needs a speaker for every embedding")
        if (each.vectors.shape[1], each.extractor) != (sets[0].vectors.shape[1], sets[0].extractor):
            raise ModelError(f"{each.origin}: is of another size or model than {sets[0].origin}")
        if not each.has_speech.any():
            raise DataError(f"{each.origin}: none of its embeddings has speech")
    parts = []
    for number, each in enumerate(sets):
        blank, own = np.full(len(each), ""), each.original_rows
        originals = np.where(own == np.arange(len(each)), "", f"{number} " + each.ids[own])
        labels = {name: blank for name in ("sessions", "genders", "attacks") if getattr(each, name) is None}
        variances = each.variances if each.covariances is None else each.covariances.diagonal(axis1=1, axis2=2)
        each = replace(each, ids=f"{number} " + each.ids, originals=originals, variances=variances, **labels)  # type: ignore[arg-type]
        parts.append(
            replace(each, covariances=None, counts=None, fit=None).take(
                np.flatnonzero(each.has_speech & each.has_speech[own])
            )
        )
    return replace(Embeddings.joined(parts), origin=", ".join(dict.fromkeys(each.origin for each in sets)))


def examples_of(embeddings: Embeddings) -> TrainingExamples:
    """A version is a truncated copy if it is much shorter than its original, and otherwise through another channel."""
    rows, attacks = embeddings.original_rows, embeddings.attacks
    assert embeddings.speakers is not None and attacks is not None
    classes = np.where(attacks == "", embeddings.speakers, embeddings.speakers + material.ATTACK_MARK + attacks)
    own = TrainingExamples.of(embeddings.vectors, classes, embeddings.seconds, embeddings.sessions, embeddings.genders)
    is_version = rows != np.arange(len(rows))
    is_crop = is_version & (own.seconds * SHORTEST_PARENT <= own.seconds[rows])
    return replace(
        own,
        people=embeddings.speakers,
        sessions=own.sessions[rows],
        groups=own.groups[rows],
        is_recording=~is_crop,
        is_joined=np.where(is_version, ~is_crop, np.isin(np.arange(len(rows)), _firsts(own.groups, ~is_version))),
        is_augmented=is_version & ~is_crop,
        is_spoof=attacks != "",
        is_narrow_band=own.is_narrow_band if embeddings.narrow is None else embeddings.narrow > 0,
        traces=own.traces if embeddings.variances is None else embeddings.variances.sum(axis=1, dtype=np.float64),
    )


def train_on_embeddings(sets: Sequence[Embeddings], recipe: Recipe) -> System:
    embeddings, asked, variance = gathered(sets), recipe, 0.0
    timed = embeddings
    if embeddings.seconds is None and embeddings.variances is not None:
        variance = float(np.median(embeddings.variances.sum(axis=1)))
        timed = replace(timed, seconds=seconds_by_variance(embeddings.variances, variance) if variance else None)
    examples, where = examples_of(timed), embeddings.origin
    recipe, variances = _fitted(recipe, embeddings, int(examples.is_spoof.sum())), embeddings.variances
    plain = examples[examples.is_recording & ~examples.is_augmented & ~examples.is_spoof]
    material.check_variety(plain.speakers.tolist(), where)

    embedded = Embedded(examples, None if variances is None else diagonal_covariances(variances.astype(np.float32)))
    (backend,), _, folds = train_and_validate([embedded], recipe)
    trials, narrow_band, detector = (
        LabelledScores.joined(folds) if folds else None,
        bool(plain.is_narrow_band.mean() > 0.5),
        None,
    )
    if recipe.spoofing.detector == "svm" and examples.is_spoof.any():
        try:
            joint = backend.projection if recipe.spoofing.verifier == "joint" else None
            detector = detectors.with_sum_scale(*detectors.train_svm_detector(examples, joint, recipe), trials)
        except DataError as error:
            detectors.do_without(error, asked, where)
    calibrators, calibration = calibrators_from(trials, recipe, narrow_band)
    assert embeddings.attacks is not None
    provenance = Provenance(
        version=__version__,
        speakers=len(set(plain.speakers)),
        recordings=len(plain),
        skipped=sum(map(len, sets)) - len(examples),
        speech_seconds=0 if embeddings.seconds is None else plain.seconds.sum(),
        extractor=sets[0].extractor,
        narrow_band=narrow_band,
        variance=variance,
        calibration=calibration,
        attacks=sorted(set(embeddings.attacks.tolist()) - {""}) if detector else [],
    )
    return System(recipe, {"main": Stream(None, backend)}, calibrators, provenance, detector)


def _fitted(recipe: Recipe, embeddings: Embeddings, spoofs: int) -> Recipe:
    """With no audio there is one stream, the only detector is the SVM, and given variances are the uncertainty."""
    spoofing, where = recipe.spoofing, embeddings.origin
    if spoofing.verifier == "none":
        raise DataError(f"{where}: this recipe trains on spoofed audio, not on embeddings")
    if spoofing.verifier != "bona-fide" and not spoofs:
        raise DataError(f"{where}: this recipe needs spoofs; give the embeddings an array of attacks")
    changes: dict[str, object] = {"streams": "none", "encoder.source": ""}
    if spoofs and spoofing.detector != "none":
        changes |= {
            "spoofing.detector": "svm",
            "spoofing.verifier": "joint" if spoofing.verifier == "joint" else "shared",
            "ubm.per_gender": False,
        }
    elif spoofs and spoofing.verifier == "bona-fide":
        log.warning(f"left out {spoofs:,} spoofed embeddings: this recipe has no spoofing.detector")
    if embeddings.variances is not None:
        changes["scoring.uncertainty"] = "posterior"
    return load_recipe(recipe, changes)


def _firsts(takes: Integers, among: Flags) -> Integers:
    """The first row of each take, among these."""
    return np.flatnonzero(among)[np.unique(takes[among], return_index=True)[1]]
