"""Saeidi and Alku's experiment: every scorer, on tests made shorter or noisier, against whole enrolments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from earwitness.audio.source import AudioLike
from earwitness.evaluation.metrics import Costs, Roc
from earwitness.evaluation.resampling import Resampling
from earwitness.inference.embedding import column_slices
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import prepare
from earwitness.runtime.arrays import Floats
from earwitness.runtime.progress import stage
from earwitness.runtime.workers import ClusterLike, running_on
from earwitness.studies.conditions import Conditions, noise_levels, truncations
from earwitness.studies.degraded_tests import degraded_tests
from earwitness.studies.protocol import Protocol
from earwitness.studies.results import Study
from earwitness.studies.systems import STUDIED_SYSTEMS
from earwitness.system.system import System

PAPER_COSTS = Costs(prior=0.001)


def study_duration(
    system: System,
    protocol: Protocol,
    durations: Sequence[float] = (5, 10, 20, 40),
    *,
    costs: Costs = PAPER_COSTS,
    resamples: int = 500,
    cluster: ClusterLike | None = None,
    device: str | None = None,
) -> Study:
    """Compare every scorer on tests that are truncated to their first seconds of speech.

    The oracle knows the embedding of the whole recording.

    Args:
        system: The system whose scorers are compared.
        protocol: The tests and the trials.
        durations: The seconds of speech to keep.
        costs: The prior and the costs for minDCF. The default is the paper's prior of 0.001.
        resamples: The number of draws of the speakers, for the intervals.
        cluster: As for `System.embed`.
        device: As for `System.embed`.

    Returns:
        EER and minDCF for every scorer in every condition.

    Raises:
        EarwitnessError: The conditions are invalid, or leave too few trials.
    """
    with running_on(cluster, device):
        return run_study(system, protocol, truncations(durations), costs, resamples)


def study_noise(
    system: System,
    protocol: Protocol,
    snrs: Sequence[float] = (0, 5, 10, 20),
    *,
    noise: AudioLike | None = None,
    costs: Costs = PAPER_COSTS,
    resamples: int = 500,
    cluster: ClusterLike | None = None,
    device: str | None = None,
) -> Study:
    """Compare every scorer on tests to which noise is added.

    The oracle knows the embedding of the clean recording.

    Args:
        system: The system whose scorers are compared.
        protocol: The tests and the trials.
        snrs: The signal-to-noise ratios, in decibels.
        noise: A recording to add in place of pink noise.
        costs: The prior and the costs for minDCF. The default is the paper's prior of 0.001.
        resamples: The number of draws of the speakers, for the intervals.
        cluster: As for `System.embed`.
        device: As for `System.embed`.

    Returns:
        EER and minDCF for every scorer in every condition.

    Raises:
        EarwitnessError: The conditions are invalid, or leave too few trials.
    """
    with running_on(cluster, device):
        conditions = noise_levels(snrs, noise, system.recipe.features.sample_rate)
        return run_study(system, protocol, conditions, costs, resamples)


def run_study(system: System, protocol: Protocol, conditions: Conditions, costs: Costs, resamples: int) -> Study:
    """Run a study. A scorer is left out if the embeddings lack its source of uncertainty."""
    model, pairing, is_target = system.model, protocol.pairing, protocol.is_target
    resampling = Resampling.of(*pairing.trial_rows(), is_target, resamples)
    labels, table, enrolment, tests, oracle = degraded_tests(model, protocol, conditions)
    embeddings = with_oracle = prepare(model, table)
    if oracle is not None:
        blocks = zip(embeddings.subsystems, column_slices([e.size for e in model.extractors]), strict=True)
        with_oracle = replace(embeddings, subsystems=[replace(part, ideal=oracle[:, block]) for part, block in blocks])
    lacking = {"oracle": oracle is None, "posterior": not any(part.posteriors for part in embeddings.subsystems)}
    contenders = [contender for contender in STUDIED_SYSTEMS if not lacking.get(contender.source or "")]

    kept = (tests >= 0)[:, pairing.pairs.tests]
    genders = np.array([recording.gender for recording in protocol.recordings])[pairing.trial_rows()[0]]
    groups = {"pooled": np.ones(len(genders), bool), "f": genders == "f", "m": genders == "m"}
    groups = {
        name: rows for name, rows in groups.items() if all(len(set(is_target[rows & used])) == 2 for used in kept)
    }
    sizes = {name: tuple(np.bincount(~is_target[rows & kept.any(axis=0)]).tolist()) for name, rows in groups.items()}

    figures = np.empty((1 + resamples, len(groups), len(labels), len(contenders), 2))
    with stage("Scoring and resampling", len(labels) * len(contenders)) as advance:
        for at, contender in enumerate(contenders):
            gallery = Gallery.of(model, embeddings, enrolment, pairing.model_index, contender.settings)
            tested = with_oracle if contender.source == "oracle" else embeddings
            for condition, (rows, trials) in enumerate(zip(tests, kept, strict=True)):
                scores, draws = gallery.scores(tested, rows, pairing.pairs.take(trials)), resampling.take(trials)
                for group, inside in enumerate(members[trials] for members in groups.values()):
                    figures[:, group, condition, at] = _figures(scores[inside], draws.take(inside), costs)
                advance(1)
    return Study.of(replace(conditions, labels=labels), contenders, sizes, figures, costs)


def _figures(scores: Floats, resampling: Resampling, costs: Costs) -> Floats:
    """Return EER and minDCF of the trials as they are, and then of each draw: (1 + R, 2)."""
    roc = Roc(scores[resampling.is_target], scores[~resampling.is_target])
    return np.vstack([[roc.eer(), roc.min_dcf(costs)], resampling.figures(scores, costs)[:, :2]])
