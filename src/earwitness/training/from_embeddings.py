"""From any toolkit's stored embeddings to training data, which enter the pipeline after extraction."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from earwitness.augmentation.labels import ATTACK_MARK
from earwitness.backend.examples import TrainingExamples
from earwitness.data.embeddings import Embeddings, as_embeddings
from earwitness.extractors.crops import SHORTEST_PARENT
from earwitness.extractors.external import ExternalExtractor
from earwitness.inference.preparation import seconds_by_variance
from earwitness.model.recipe import Recipe, load_recipe
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError, ModelError
from earwitness.runtime.progress import log
from earwitness.spoofing.base import SpoofTrainingSet
from earwitness.spoofing.registry import COUNTERMEASURES
from earwitness.training.corpus import check_variety
from earwitness.training.examples import Extraction
from earwitness.training.pipeline import TrainingData


def stored_among(sources: Sequence[object]) -> list[Embeddings]:
    """Return the embeddings that the sources hold, or none if they are audio."""
    tables = [table for table in map(as_embeddings, sources) if table]
    if not sources or 0 < len(tables) < len(sources):
        raise DataError("training takes one or more sources, either all audio or all embeddings")
    return tables


def embedding_training_data(tables: Sequence[Embeddings], recipe: Recipe) -> TrainingData:
    """Check labelled embeddings, and suit the recipe to having no audio."""
    table, typical_variance = _merged(tables), 0.0
    seconds, variances = table.arrays.get("seconds"), table.arrays.get("variances")
    if seconds is None and variances is not None and (typical_variance := float(np.median(variances.sum(axis=1)))):
        seconds = seconds_by_variance(variances, typical_variance)
    examples, needs_detector = _examples(table, seconds), recipe.spoofing.verifier != "bona-fide"
    recipe = _without_audio(recipe, table, int(examples.is_spoof.sum()))
    originals = examples[examples.is_recording & ~examples.is_augmented & ~examples.is_spoof]
    check_variety(originals.speakers.tolist(), table.origin)

    uncertainty = table.vectors[:, :0] if variances is None else variances.astype(np.float32)
    extractor = ExternalExtractor(recipe.features, table.vectors.shape[1])
    extraction = Extraction(extractor, examples, uncertainty, has_posterior=bool(uncertainty.any()))
    facts = {
        "speakers": len(set(originals.speakers)),
        "recordings": len(originals),
        "skipped": sum(map(len, tables)) - len(examples),
        "speech_seconds": originals.seconds.sum() if "seconds" in table.arrays else 0,
        "extractor": table.extractor,
        "variance": typical_variance,
    }
    attacks = [] if recipe.spoofing.detector == "none" else sorted(set(table.labels("attacks").tolist()) - {""})
    groups = {"main": lambda _, fold=False: [extraction]}
    narrow = float(np.mean(table.arrays.get("narrow", 0)))
    return TrainingData(recipe, table.origin, groups, facts, attacks, needs_detector, SpoofTrainingSet(), narrow)


def _merged(tables: Sequence[Embeddings]) -> Embeddings:
    """Join the rows that have speech, keeping the arrays that all tables have. Ids need differ only within a table."""
    parts = []
    for number, table in enumerate(tables):
        if (table.labels("speakers") == "").any():
            raise DataError(f"{table.origin}: training needs a speaker for every embedding")
        if (table.vectors.shape[1], table.extractor) != (tables[0].vectors.shape[1], tables[0].extractor):
            raise ModelError(f"{table.origin}: is of another size or model than {tables[0].origin}")
        if not table.has_speech.any():
            raise DataError(f"{table.origin}: none of its embeddings has speech")
        ids, sources = f"{number} " + table.ids, table.original_rows
        arrays = {name: table.labels(name) for name in ("sessions", "genders", "attacks")}
        arrays |= {"ids": ids, "originals": np.where(sources == np.arange(len(table)), "", ids[sources])}
        if "covariances" in table.arrays:
            arrays["variances"] = table.arrays["covariances"].diagonal(axis1=1, axis2=2)
        rows = np.flatnonzero(table.has_speech & table.has_speech[sources])
        parts.append(table.replace(**arrays, covariances=None, counts=None, fit=None).take(rows))
    return Embeddings.joined(parts).replace(origin=", ".join(dict.fromkeys(table.origin for table in tables)))


def _examples(table: Embeddings, seconds: Floats | None) -> TrainingExamples:
    """Label the rows. One that names an original is its crop if it is much shorter, and otherwise an augmentation."""
    sources, speakers, attacks = table.original_rows, table.labels("speakers"), table.labels("attacks")
    classes = np.where(attacks == "", speakers, speakers + ATTACK_MARK + attacks)
    bare = TrainingExamples.of(table.vectors, classes, seconds, table.labels("sessions"), table.labels("genders"))
    is_derived = sources != np.arange(len(table))
    is_crop = is_derived & (bare.seconds * SHORTEST_PARENT <= bare.seconds[sources])
    firsts = np.flatnonzero(~is_derived)[np.unique(bare.groups[~is_derived], return_index=True)[1]]
    return replace(
        bare,
        people=speakers,
        sessions=bare.sessions[sources],
        groups=bare.groups[sources],
        is_recording=~is_crop,
        is_joined=np.where(is_derived, ~is_crop, np.isin(np.arange(len(table)), firsts)),
        is_augmented=is_derived & ~is_crop,
        is_spoof=attacks != "",
        traces=table.arrays.get("variances", table.vectors[:, :0]).sum(axis=1, dtype=np.float64),
    )


def _without_audio(recipe: Recipe, table: Embeddings, spoofs: int) -> Recipe:
    """Keep one subsystem and a detector that reads embeddings, and take any given variances as the uncertainty."""
    spoofing, where = recipe.spoofing, table.origin
    if spoofing.verifier == "none":
        raise DataError(f"{where}: this recipe trains on spoofed audio, not on embeddings")
    if spoofing.verifier != "bona-fide" and not spoofs:
        raise DataError(f"{where}: this recipe needs spoofs; give the embeddings an array of attacks")
    changes: dict[str, object] = {"streams": "none", "encoder.source": ""}
    if spoofs and spoofing.detector != "none":
        detector = spoofing.detector if COUNTERMEASURES[spoofing.detector].reads_embeddings else "svm"
        verifier = "joint" if spoofing.verifier == "joint" else "shared"
        changes |= {"spoofing.detector": detector, "spoofing.verifier": verifier, "ubm.per_gender": False}
    elif spoofs and spoofing.verifier == "bona-fide":
        log.warning(f"left out {spoofs:,} spoofed embeddings: this recipe has no spoofing.detector")
    return load_recipe(recipe, changes | ({"scoring.uncertainty": "posterior"} if "variances" in table.arrays else {}))
