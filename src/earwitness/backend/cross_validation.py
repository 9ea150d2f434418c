"""Trials for calibration, scored by back ends that never met their speakers."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from earwitness.backend.back_end import Backend, ScoringSettings, UncertainEmbeddings
from earwitness.backend.calibration import LabelledScores
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.projection import length_normalise
from earwitness.backend.scatter import group_means
from earwitness.backend.scoring import Pairs
from earwitness.backend.training import BackendSettings, train_backend
from earwitness.backend.uncertainty import Covariances
from earwitness.runtime.arrays import Flags, Integers, indices_by_label
from earwitness.runtime.errors import DataError

Names: TypeAlias = NDArray[np.str_]

_LEAST_SPEAKERS_A_FOLD, _MOST_SPEAKERS_A_FOLD = 10, 150
_CLUSTERS = 3

# The most rows of a crowd that are takes and copies, altered, altered to a narrow band, and recordings as they came.
# Strangers' own short recordings often share their words, which makes them the hardest impostors.
_MOST_ROWS, _MOST_STRANGERS_ROWS = (1000, 200, 200, 0), (220, 40, 100, 350)


def speaker_folds(examples: TrainingExamples, folds: int, seed: int = 0) -> list[Names]:
    """Hold out the speakers who give targets, so that non-targets come from the same population.

    Others are added only to reach the least size. Genders are dealt evenly.
    """
    takes = examples[examples.is_joined & _are_real(examples) & ~examples.is_augmented]
    names, firsts = np.unique(takes.speakers, return_index=True)
    one_each = np.unique(_occasions(takes), return_index=True)[1]
    gives_targets = np.bincount(names.searchsorted(takes.speakers[one_each]), minlength=len(names)) > 1
    order = np.random.default_rng(seed).permutation(len(names))
    order = order[np.argsort(~gives_targets[order], kind="stable")]
    chosen = order[: np.clip(gives_targets.sum(), _LEAST_SPEAKERS_A_FOLD * folds, _MOST_SPEAKERS_A_FOLD * folds)]
    chosen = chosen[np.argsort(takes.genders[firsts][chosen], kind="stable")]
    return [names[chosen[at::folds]] for at in range(min(folds, len(chosen)))]


def out_of_domain_clusters(examples: TrainingExamples, dealt: Sequence[Names], seed: int = 0) -> list[Names]:
    """Crowds of speakers who sound like one another and unlike the rest, as those of one corpus or microphone do.

    To a model that never heard their like, such speakers all score high against each other, and users' speakers
    will too. They are the smaller clusters of the speakers' mean embeddings, gender aside, up to half of everyone.
    """
    from sklearn.cluster import KMeans

    recordings = examples[examples.is_recording & _are_real(examples) & ~examples.is_augmented]
    names, firsts, model_index, counts = np.unique(recordings.speakers, True, True, True)
    if len(names) < 2 * _CLUSTERS * _LEAST_SPEAKERS_A_FOLD:
        return []
    voices = length_normalise(group_means(recordings.vectors - recordings.vectors.mean(axis=0), model_index, counts))
    for rows in indices_by_label(np.unique(recordings.genders[firsts], return_inverse=True)[1]):
        voices[rows] -= voices[rows].mean(axis=0)
    clusters = indices_by_label(KMeans(_CLUSTERS, n_init=5, random_state=seed % 2**32).fit_predict(voices))
    crowds, room = [], len(names) // 2
    for rows in sorted(clusters, key=len)[:-1]:
        crowd = np.setdiff1d(names[rows], np.concatenate(dealt))
        if _LEAST_SPEAKERS_A_FOLD <= len(crowd) <= room:
            crowds.append(crowd)
            room -= len(crowd)
    return crowds


def held_out_trials(
    examples: TrainingExamples,
    posteriors: Covariances | None,
    crowds: Sequence[Names],
    settings: BackendSettings,
    scoring: ScoringSettings,
    seed: int = 0,
) -> LabelledScores:
    """Trials within each crowd of held-out people, under a back end trained on the rest. The first is the fold."""
    backend = train_backend(examples[~np.isin(examples.people, np.concatenate(crowds))], settings)
    rng, heard = np.random.default_rng(seed), UncertainEmbeddings(examples.vectors, examples.seconds, posteriors)
    kinds, parts = (
        examples.is_augmented * (1 + examples.is_narrow_band) + 3 * (examples.is_recording & ~examples.is_joined),
        [],
    )
    for at, crowd in enumerate(crowds):
        inside = np.isin(examples.people, crowd) & _are_real(examples)
        limits = enumerate(_MOST_STRANGERS_ROWS if at else _MOST_ROWS)
        rows = [rng.permutation(np.flatnonzero(inside & (kinds == kind)))[:most] for kind, most in limits]
        parts.append(_trials(examples, heard, np.sort(np.concatenate(rows)), backend, scoring))
    return LabelledScores.joined(parts)


def _trials(
    examples: TrainingExamples, heard: UncertainEmbeddings, tests: Integers, backend: Backend, scoring: ScoringSettings
) -> LabelledScores:
    """These rows against one another.

    Targets cross sessions if any speaker has two, and always cross takes, so nothing meets a copy of itself.
    Non-targets share a gender, where that leaves any.
    """
    speakers, genders = (np.unique(labels, return_inverse=True)[1] for labels in (examples.speakers, examples.genders))
    occasions = _occasions(examples)
    members = _models(tests, (examples.is_joined & ~examples.is_augmented)[tests], occasions[tests])
    firsts = np.array([rows[0] for rows in members], int)[:, None]
    is_target = speakers[firsts] == speakers[tests]
    impostors = ~is_target & (genders[firsts] == genders[tests])
    # Only its session shows that an altered recording, or one that is part of a take, is other speech.
    loose = examples.is_augmented | (examples.is_recording & ~examples.is_joined)
    comparable = _has_sessions(examples) | ~(loose[firsts] | loose[tests])
    targets = is_target & (occasions[firsts] != occasions[tests]) & comparable
    wanted = targets | (impostors if impostors.any() else ~is_target)
    if not wanted.any():
        raise DataError("the held-out speakers give no trials")

    rows, model_index = np.concatenate(members), np.repeat(np.arange(len(members)), list(map(len, members)))
    pairs = Pairs(*np.nonzero(wanted))
    return LabelledScores(
        backend.score(heard[rows], model_index, heard[tests], pairs, scoring),
        is_target[wanted],
        np.bincount(model_index, examples.seconds[rows]).astype(float)[pairs.models],
        examples.seconds[tests][pairs.tests],
        (speakers[firsts] * (speakers.max() + 1) + speakers[tests])[wanted],
        (examples.is_narrow_band[firsts].astype(np.int8) + examples.is_narrow_band[tests])[wanted],
    )


def _are_real(examples: TrainingExamples) -> Flags:
    """The rows that are bona fide and at their own speed."""
    return examples.speakers == examples.people


def _has_sessions(examples: TrainingExamples) -> bool:
    takes = examples[examples.is_joined & _are_real(examples)]
    return len(np.unique(takes.sessions)) > len(np.unique(takes.speakers))


def _occasions(examples: TrainingExamples) -> Integers:
    """What a target trial must cross: sessions if any speaker has two, and otherwise takes."""
    return np.unique(examples.sessions if _has_sessions(examples) else examples.groups, return_inverse=True)[1]


def _models(rows: Integers, is_joined: Flags, occasions: Integers) -> list[Integers]:
    """Each row alone, and two takes together for each session that has them."""
    sessions = [rows[is_joined][part][:2] for part in indices_by_label(occasions[is_joined])]
    return [*rows[:, None], *(takes for takes in sessions if len(takes) == 2)]
