"""Training a group's back ends, the shares in which their scores add, and the trials that calibrate them."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from earwitness.backend.back_end import Backend
from earwitness.backend.calibration import LabelledScores, subsystem_shares
from earwitness.backend.cross_validation import (
    Names,
    corpus_clusters,
    held_out_trials,
    likely_genders,
    out_of_domain_clusters,
    speaker_folds,
    trials_among,
)
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.training import train_backend
from earwitness.model.model import Subsystem
from earwitness.model.recipe import Recipe
from earwitness.runtime.errors import DataError
from earwitness.runtime.progress import captured_notes, stage
from earwitness.training.examples import Extraction
from earwitness.training.shared_conditions import CalibrationSpeech, shared_condition_examples

_LEAST_SPEAKERS = 20  # that a fold must leave to train on, or its scores would say nothing of the whole model's


class Extract(Protocol):
    def __call__(self, held_out: Collection[str], /, fold: bool = False) -> Sequence[Extraction]:
        """Return each subsystem's examples, from extractors that have not learned from the `held_out` speakers.

        An extractor for a `fold` may be trained for fewer iterations.
        """


class TrainedGroup(NamedTuple):
    """The subsystems of one gender or of everyone, their examples, and each fold's trials under their joint score."""

    subsystems: list[Subsystem]
    examples: list[TrainingExamples]
    folds: list[LabelledScores]


def train_group(extract: Extract, recipe: Recipe, speech: CalibrationSpeech) -> TrainedGroup:
    """Train the extractors and the back ends, and score held-out trials. A fold with too little data is passed over.

    If any corpora are held out, they are the one fold, and the extractors never learn from them.
    """
    held_out, calibration = speech.held_out, recipe.calibration
    extractions = extract(set().union(*held_out))
    with stage("Back end", 1):
        backends = _train_back_ends(extractions, recipe)

    examples, folds = extractions[0].examples, []
    speakers = len(np.unique(examples.people))
    for number, clusters in enumerate(_splits(examples, recipe, speech), 1):
        absent = set(np.concatenate(clusters).tolist())
        if speakers - len(absent) < _LEAST_SPEAKERS:
            continue
        with captured_notes(), suppress(DataError):
            unacquainted = extract(absent, fold=True) if calibration.retrain and not held_out else extractions
            folds.append(_fold_trials(unacquainted, clusters, speech, recipe, number))

    learns_shares = calibration.weigh_streams and len(backends) > 1
    shares = np.full(len(backends), 1 / len(backends))
    shares = subsystem_shares(LabelledScores.joined(folds)) if learns_shares and folds else shares
    parts = zip(extractions, backends, shares.tolist(), strict=True)
    return TrainedGroup(
        [Subsystem(data.extractor, backend, share if learns_shares else None) for data, backend, share in parts],
        [data.examples for data in extractions],
        [fold._replace(scores=fold.scores @ shares) for fold in folds],
    )


def _splits(examples: TrainingExamples, recipe: Recipe, speech: CalibrationSpeech) -> list[list[Names]]:
    """Return the clusters of speakers that each fold holds out. The first of a fold gives most of its targets."""
    if speech.held_out:
        clusters = [np.intersect1d(list(corpus), examples.people) for corpus in speech.held_out]
        return [present] if (present := [cluster for cluster in clusters if len(cluster) > 1]) else []
    folds, clusters = speaker_folds(examples, recipe.calibration.folds, recipe.seed), []
    if folds and recipe.calibration.by_corpus and len(speech.corpora) > 1:
        clusters = corpus_clusters(examples, folds, speech.corpora)
    elif folds and recipe.calibration.strangers:
        clusters = out_of_domain_clusters(examples, folds, recipe.seed)
    return [[fold, *clusters[number :: len(folds)]] for number, fold in enumerate(folds)]


def _train_back_ends(extractions: Sequence[Extraction], recipe: Recipe, without: Collection[str] = ()) -> list[Backend]:
    backends = []
    for data, part in zip(extractions, recipe.by_subsystem().values(), strict=True):
        data = _for_back_end(data, recipe)
        data = data.take(~np.isin(data.examples.people, list(without)))
        backends.append(train_backend(data.examples, part.backend, data.has_posterior))
    return backends


def _fold_trials(
    extractions: Sequence[Extraction], clusters: list[Names], speech: CalibrationSpeech, recipe: Recipe, number: int
) -> LabelledScores:
    """Score trials among held-out speakers, as they are and in shared conditions. `scores` has a column a subsystem."""
    extractors, scoring, subsystems = [data.extractor for data in extractions], recipe.scoring, []
    gender_of = likely_genders(extractions[0].examples)
    recordings = [replace(r, gender=gender_of.get(str(r.speaker)) or None) for r in speech.recordings]
    shared = shared_condition_examples(extractors, speech._replace(recordings=recordings), clusters, recipe)
    cluster_of = {person: place for place, cluster in enumerate(clusters, 1) for person in cluster}
    with stage(f"Trials for calibration, fold {number}", 1):
        for at, backend in enumerate(_train_back_ends(extractions, recipe, np.concatenate(clusters).tolist())):
            data = _for_back_end(extractions[at], recipe)
            genders = np.array([gender_of.get(person, "") for person in data.examples.people.tolist()])
            examples = replace(data.examples, genders=genders)
            parts = [held_out_trials(examples, data.posteriors, clusters, backend, scoring, recipe.seed)]
            parts += [
                trials_among(rows[at], backend, scoring, len(clusters) + cluster_of[rows[at].people[0]])
                for rows in shared
            ]
            subsystems.append(LabelledScores.joined(parts))
    scores = np.column_stack([trials.scores for trials in subsystems])
    return subsystems[0]._replace(scores=scores, quality=sum(trials.quality for trials in subsystems) / len(subsystems))


def _for_back_end(data: Extraction, recipe: Recipe) -> Extraction:
    """Leave out the spoofs, unless they are classes of their own in a joint system."""
    return data.take(~data.examples.is_spoof | (recipe.spoofing.verifier == "joint"))
