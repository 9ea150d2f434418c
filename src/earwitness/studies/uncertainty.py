"""Saeidi and Alku's experiment: every scorer, on tests made shorter or noisier, against whole enrolments."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from earwitness.audio.source import AudioLike
from earwitness.evaluation.metrics import Costs, Roc
from earwitness.evaluation.resampling import Resampling
from earwitness.runtime.arrays import Floats
from earwitness.runtime.progress import stage
from earwitness.runtime.workers import ClusterLike, running_on
from earwitness.studies.conditions import Conditions, noise_levels, truncations
from earwitness.studies.protocol import Protocol
from earwitness.studies.results import Study
from earwitness.studies.systems import CONTENDERS
from earwitness.studies.versions import versions_of
from earwitness.system.acceptance import has_posteriors
from earwitness.system.model import System
from earwitness.system.routing import score_embeddings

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
    """Truncate each test to its first seconds of speech. The oracle knows the whole recording."""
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
    """Add noise to each test at these ratios in decibels. The oracle knows the clean recording."""
    with running_on(cluster, device):
        return run_study(
            system, protocol, noise_levels(snrs, noise, system.recipe.features.sample_rate), costs, resamples
        )


def run_study(system: System, protocol: Protocol, conditions: Conditions, costs: Costs, resamples: int) -> Study:
    """A scorer is left out if the embeddings lack its source of uncertainty."""
    pairing, is_target = protocol.pairing, protocol.is_target
    resampling = Resampling.of(*pairing.trial_rows(), is_target, resamples)
    labels, embeddings, enrolment, tests, ideal = versions_of(system, protocol, conditions)
    lacking = {"oracle": ideal is None, "posterior": not has_posteriors(system, embeddings)}
    contenders = [each for each in CONTENDERS if not lacking.get(each.source or "")]

    kept = (tests >= 0)[:, pairing.pairs.tests]
    genders = np.array([each.gender for each in protocol.recordings])[pairing.trial_rows()[0]]
    groups = {"pooled": np.ones(len(genders), bool), "f": genders == "f", "m": genders == "m"}
    groups = {name: own for name, own in groups.items() if all(len(set(is_target[own & each])) == 2 for each in kept)}
    sizes = {name: tuple(np.bincount(~is_target[own & kept.any(axis=0)]).tolist()) for name, own in groups.items()}

    figures = np.empty((1 + resamples, len(groups), len(labels), len(contenders), 2))
    with stage("Scoring and resampling", len(labels) * len(contenders)) as advance:
        for condition, (rows, trials) in enumerate(zip(tests, kept, strict=True)):
            own, draws = (
                replace(pairing, enrolment=enrolment, tests=rows, pairs=pairing.pairs.take(trials)),
                resampling.take(trials),
            )
            for at, contender in enumerate(contenders):
                known = ideal if contender.source == "oracle" else None
                scores = score_embeddings(system, embeddings, own, contender.settings, known)
                for group, inside in enumerate(members[trials] for members in groups.values()):
                    figures[:, group, condition, at] = _figures(scores[inside], draws.take(inside), costs)
                advance(1)
    return Study.of(replace(conditions, labels=labels), contenders, sizes, figures, costs)


def _figures(scores: Floats, resampling: Resampling, costs: Costs) -> Floats:
    """EER and minDCF of the trials as they are, and then of each draw: (1 + R, 2)."""
    roc = Roc(scores[resampling.is_target], scores[~resampling.is_target])
    return np.vstack([[roc.eer(), roc.min_dcf(costs)], resampling.figures(scores, costs)[:, :2]])
