"""Trials for calibration, scored by back ends that never met their speakers."""

from collections.abc import Iterator

import numpy as np

from earwitness.arrays import Flags, Integers, runs
from earwitness.backend.calibration import Labelled
from earwitness.backend.chain import Heard, ScoringSettings
from earwitness.backend.examples import Examples
from earwitness.backend.scoring import Pairs
from earwitness.backend.training import BackendSettings, train_backend
from earwitness.backend.uncertainty import Covariances
from earwitness.errors import DataError
from earwitness.progress import quietly

_LEAST_SPEAKERS_A_FOLD, _MOST_SPEAKERS_A_FOLD = 10, 150
_MOST_ROWS_A_FOLD = 1000


def held_out_trials(
    examples: Examples,
    posteriors: Covariances | None,
    settings: BackendSettings,
    scoring: ScoringSettings,
    folds: int,
    seed: int = 0,
) -> Iterator[Labelled]:
    """For each fold of speakers, its takes and their copies against one another.

    Targets cross sessions if any speaker has two, and always cross takes, so nothing meets a copy of itself.
    Non-targets share a gender, where that leaves any. A fold whose absence leaves too little to train on
    is passed over.
    """
    rng, takes = np.random.default_rng(seed), examples[examples.is_take]
    crosses_sessions = len(np.unique(takes.sessions)) > len(np.unique(takes.speakers))
    heard = Heard(examples.vectors, examples.seconds, posteriors)
    occasions = np.unique(examples.sessions if crosses_sessions else examples.takes, return_inverse=True)[1]
    speakers, genders = (
        np.unique(labels, return_inverse=True)[1] for labels in (examples.speakers, examples.genders)
    )

    for held_out in _deal(
        speakers[examples.is_take], occasions[examples.is_take], genders[examples.is_take], folds, rng
    ):
        inside = np.isin(speakers, held_out)
        tests = np.sort(
            rng.permutation(np.flatnonzero(inside & (examples.is_take | examples.is_copy)))[:_MOST_ROWS_A_FOLD]
        )
        members = _models(tests, examples.is_take[tests], occasions[tests])
        firsts = np.array([rows[0] for rows in members])[:, None]
        is_target = speakers[firsts] == speakers[tests]
        impostors = ~is_target & (genders[firsts] == genders[tests])
        wanted = (is_target & (occasions[firsts] != occasions[tests])) | (
            impostors if impostors.any() else ~is_target
        )
        if not wanted.any():
            continue
        try:
            with quietly():
                backend = train_backend(examples[~inside], settings)
        except DataError:
            continue
        rows, owners = np.concatenate(members), np.repeat(np.arange(len(members)), list(map(len, members)))
        pairs = Pairs(*np.nonzero(wanted))
        scores = backend.score(heard[rows], owners, heard[tests], pairs, scoring)
        enrolled_seconds = np.bincount(owners, examples.seconds[rows]).astype(float)
        yield Labelled(
            scores, is_target[wanted], enrolled_seconds[pairs.models], examples.seconds[tests][pairs.tests]
        )


def _deal(
    speakers: Integers, occasions: Integers, genders: Integers, folds: int, rng: np.random.Generator
) -> list[Integers]:
    """Hold out the speakers who give targets, so that non-targets come from the same population.

    Others are added only to reach the least size. Genders are dealt evenly.
    """
    names, firsts = np.unique(speakers, return_index=True)
    gives_targets = (
        np.unique(np.unique(np.column_stack([speakers, occasions]), axis=0)[:, 0], return_counts=True)[1] > 1
    )
    order = rng.permutation(len(names))
    order = order[np.argsort(~gives_targets[order], kind="stable")]
    chosen = order[
        : np.clip(gives_targets.sum(), _LEAST_SPEAKERS_A_FOLD * folds, _MOST_SPEAKERS_A_FOLD * folds)
    ]
    chosen = chosen[np.argsort(genders[firsts][chosen], kind="stable")]
    return [names[chosen[at::folds]] for at in range(min(folds, len(chosen)))]


def _models(rows: Integers, is_take: Flags, occasions: Integers) -> list[Integers]:
    """Each row alone, and two takes together for each session that has them."""
    sessions = [rows[is_take][part][:2] for part in runs(occasions[is_take])]
    return [*rows[:, None], *(takes for takes in sessions if len(takes) == 2)]
