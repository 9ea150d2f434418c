"""Make trials for calibration, scored by back ends that were trained without their speakers."""

import zlib
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from earwitness.backend.back_end import Backend, ScoringSettings, UncertainEmbeddings
from earwitness.backend.calibration import LabelledScores
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.projection import length_normalise
from earwitness.backend.scatter import group_means
from earwitness.backend.scoring import Pairs
from earwitness.backend.uncertainty import Covariances
from earwitness.runtime.arrays import Flags, Floats, Integers, indices_by_label
from earwitness.runtime.errors import DataError

type Names = NDArray[np.str_]

_LEAST_SPEAKERS_A_FOLD, _MOST_SPEAKERS_A_FOLD = 10, 150
_CLUSTERS = 3

# The most rows of a held-out cluster of each kind: joined segments and crops, augmentations, and plain recordings.
# Out-of-domain speakers' short recordings often share their words, which makes them the hardest impostors.
_MOST_ROWS, _MOST_OUT_OF_DOMAIN_ROWS = (1000, 400, 0), (220, 140, 350)


def speaker_folds(examples: TrainingExamples, folds: int, seed: int = 0) -> list[Names]:
    """Split the speakers to hold out into folds, with the genders spread evenly.

    Only speakers who give target trials are held out, so that non-targets come from the same population. Others are
    added only to reach the least size of a fold.
    """
    segments = examples[examples.is_joined & _is_real_speaker(examples) & ~examples.is_augmented]
    names, firsts = np.unique(segments.speakers, return_index=True)
    unit_rows = np.unique(_independent_units(segments), return_index=True)[1]
    gives_targets = np.bincount(names.searchsorted(segments.speakers[unit_rows]), minlength=len(names)) > 1
    order = np.random.default_rng(seed).permutation(len(names))
    order = order[np.argsort(~gives_targets[order], kind="stable")]
    chosen = order[: np.clip(gives_targets.sum(), _LEAST_SPEAKERS_A_FOLD * folds, _MOST_SPEAKERS_A_FOLD * folds)]
    chosen = chosen[np.argsort(segments.genders[firsts][chosen], kind="stable")]
    return [names[chosen[at::folds]] for at in range(min(folds, len(chosen)))]


def out_of_domain_clusters(examples: TrainingExamples, folds: Sequence[Names], seed: int = 0) -> list[Names]:
    """Find clusters of speakers who resemble one another and not the rest, as those of one corpus or microphone do.

    Under a model trained without their domain, such speakers all score high against each other, and users' speakers
    will too. They are the smaller k-means clusters of the speakers' mean embeddings, with each gender's mean removed.
    They leave out the speakers in `folds`, and hold at most half of all speakers.
    """
    from sklearn.cluster import KMeans

    recordings = examples[examples.is_recording & _is_real_speaker(examples) & ~examples.is_augmented]
    names, firsts, speaker_index, counts = np.unique(recordings.speakers, True, True, True)
    if len(names) < 2 * _CLUSTERS * _LEAST_SPEAKERS_A_FOLD:
        return []
    centred = recordings.vectors - recordings.vectors.mean(axis=0)
    directions = length_normalise(group_means(centred, speaker_index, counts))
    for rows in indices_by_label(np.unique(recordings.genders[firsts], return_inverse=True)[1]):
        directions[rows] -= directions[rows].mean(axis=0)
    candidates = indices_by_label(KMeans(_CLUSTERS, n_init=5, random_state=seed % 2**32).fit_predict(directions))
    clusters, room = [], len(names) // 2
    for rows in sorted(candidates, key=len)[:-1]:
        cluster = np.setdiff1d(names[rows], np.concatenate(folds))
        if _LEAST_SPEAKERS_A_FOLD <= len(cluster) <= room:
            clusters.append(cluster)
            room -= len(cluster)
    return clusters


def likely_genders(examples: TrainingExamples) -> dict[str, str]:
    """Return each person's gender. One with no label gets that of the nearer mean among those who have one.

    Impostors of another gender are easy to tell apart, so a corpus with no labels would flatter the calibration. The
    labels stay as they are unless both genders occur among them.
    """
    rows = examples[examples.is_recording & _is_real_speaker(examples) & ~examples.is_augmented]
    names, firsts, person_index, counts = np.unique(rows.people, True, True, True)
    directions, genders = length_normalise(group_means(rows.vectors, person_index, counts)), rows.genders[firsts]
    if {"f", "m"} <= set(genders.tolist()):
        female, male = (directions[genders == gender].mean(axis=0) for gender in "fm")
        guesses = np.where((directions - (female + male) / 2) @ (female - male) > 0, "f", "m")
        genders = np.where(genders == "", guesses, genders)
    return dict(zip(names.tolist(), genders.tolist(), strict=True))


def corpus_clusters(
    examples: TrainingExamples, folds: Sequence[Names], corpora: Sequence[Collection[str]]
) -> list[Names]:
    """Return each corpus's speakers who are not in the `folds` or an earlier corpus, the largest cluster first.

    Dealt to the folds in turn, they are then each scored by a back end that never met their corpus.
    """
    remaining, clusters = np.setdiff1d(examples.people, np.concatenate(folds)), []
    for corpus in corpora:
        is_member = np.isin(remaining, list(corpus))
        clusters.append(remaining[is_member])
        remaining = remaining[~is_member]
    return sorted((cluster for cluster in clusters if len(cluster) >= _LEAST_SPEAKERS_A_FOLD), key=len, reverse=True)


def held_out_trials(
    examples: TrainingExamples,
    posteriors: Covariances | None,
    clusters: Sequence[Names],
    backend: Backend,
    scoring: ScoringSettings,
    seed: int = 0,
) -> LabelledScores:
    """Score trials within each cluster of people, with a back end that was trained without them.

    The first cluster is the fold, and the others are out-of-domain clusters.
    """
    rng, parts = np.random.default_rng(seed), []
    kinds = examples.is_augmented + 2 * (examples.is_recording & ~examples.is_joined)
    for at, cluster in enumerate(clusters):
        inside = np.isin(examples.people, cluster) & _is_real_speaker(examples)
        limits = enumerate(_MOST_OUT_OF_DOMAIN_ROWS if at else _MOST_ROWS)
        rows = [rng.permutation(np.flatnonzero(inside & (kinds == kind)))[:most] for kind, most in limits]
        members = np.sort(np.concatenate(rows))
        restricted = posteriors and partial(_of_rows, posteriors, members)
        parts.append(trials_among(examples[members], backend, scoring, 1 + at, restricted))
    return LabelledScores.joined(parts)


def trials_among(
    examples: TrainingExamples,
    backend: Backend,
    scoring: ScoringSettings,
    stratum: int,
    posteriors: Covariances | None = None,
) -> LabelledScores:
    """Score the examples against one another, as trials of this `stratum`.

    Target trials cross sessions if any speaker has two, and always cross joined segments, so no segment meets a crop of
    itself. Non-target trials are within one gender, unless that leaves none.
    """
    speakers, genders = (np.unique(labels, return_inverse=True)[1] for labels in (examples.speakers, examples.genders))
    units, tests = _independent_units(examples), np.arange(len(examples))
    members = _models(tests, examples.is_joined & ~examples.is_augmented, units)
    firsts = np.array([rows[0] for rows in members], int)[:, None]
    is_target = speakers[firsts] == speakers
    impostors = ~is_target & (genders[firsts] == genders)
    # Within one session, a recording may be part of a joined segment, so it meets only other recordings.
    comparable = _has_sessions(examples) | (examples.is_recording[firsts] == examples.is_recording)
    targets = is_target & (units[firsts] != units) & comparable
    wanted = targets | (impostors if impostors.any() else ~is_target)
    if not wanted.any():
        raise DataError("the held-out speakers give no trials")

    rows, model_index = np.concatenate(members), np.repeat(np.arange(len(members)), list(map(len, members)))
    pairs, seconds = Pairs(*np.nonzero(wanted)), examples.seconds
    inputs = UncertainEmbeddings(examples.vectors, seconds, posteriors, log_likelihoods=examples.log_likelihoods)
    enrolled = backend.quality(inputs[rows]).pooled(seconds[rows], model_index, len(members))
    # The pair's number must be the same in every set of trials, so that a pair that recurs counts once.
    names = np.array([zlib.crc32(name.encode(errors="replace")) >> 1 for name in examples.speakers.tolist()])
    return LabelledScores(
        backend.score(inputs[rows], model_index, inputs, pairs, scoring),
        is_target[wanted],
        np.bincount(model_index, seconds[rows]).astype(float)[pairs.models],
        seconds[pairs.tests],
        (names[firsts] << 31 | names)[wanted],
        enrolled.of_trials(backend.quality(inputs), pairs),
        np.full(len(pairs.models), stratum),
    )


def _of_rows(posteriors: Covariances, members: Integers, rows: Integers) -> Floats:
    return posteriors(members[rows])


def _is_real_speaker(examples: TrainingExamples) -> Flags:
    """Flag the rows that are bona fide and at their original speed."""
    return examples.speakers == examples.people


def _has_sessions(examples: TrainingExamples) -> bool:
    """Return True if any real speaker has more than one session."""
    segments = examples[examples.is_joined & _is_real_speaker(examples)]
    return len(np.unique(segments.sessions)) > len(np.unique(segments.speakers))


def _independent_units(examples: TrainingExamples) -> Integers:
    """Label the units that a target trial must cross: sessions if any speaker has two, or else joined segments."""
    return np.unique(examples.sessions if _has_sessions(examples) else examples.groups, return_inverse=True)[1]


def _models(rows: Integers, is_joined: Flags, units: Integers) -> list[Integers]:
    """List the rows of each model: every row alone, and two joined segments for each session that has two."""
    sessions = [rows[is_joined][part][:2] for part in indices_by_label(units[is_joined])]
    return [*rows[:, None], *(segments for segments in sessions if len(segments) == 2)]
