"""Trials for calibration, scored by back ends that never met their speakers."""

import numpy as np
from numpy.typing import NDArray

from earwitness.arrays import Flags, Integers, runs
from earwitness.backend.calibration import Labelled
from earwitness.backend.chain import Heard, ScoringSettings
from earwitness.backend.examples import Examples
from earwitness.backend.scoring import Pairs
from earwitness.backend.training import BackendSettings, train_backend
from earwitness.backend.uncertainty import Covariances
from earwitness.errors import DataError

_LEAST_SPEAKERS_A_FOLD, _MOST_SPEAKERS_A_FOLD = 10, 150
_MOST_ROWS_A_FOLD = 1000


def deal_speakers(examples: Examples, folds: int, seed: int = 0) -> list[NDArray[np.str_]]:
    """Hold out the speakers who give targets, so that non-targets come from the same population.

    Others are added only to reach the least size. Genders are dealt evenly.
    """
    takes = examples[examples.is_take]
    names, firsts = np.unique(takes.speakers, return_index=True)
    one_each = np.unique(_occasions(takes), return_index=True)[1]
    gives_targets = np.bincount(names.searchsorted(takes.speakers[one_each]), minlength=len(names)) > 1
    order = np.random.default_rng(seed).permutation(len(names))
    order = order[np.argsort(~gives_targets[order], kind="stable")]
    chosen = order[: np.clip(gives_targets.sum(), _LEAST_SPEAKERS_A_FOLD * folds, _MOST_SPEAKERS_A_FOLD * folds)]
    chosen = chosen[np.argsort(takes.genders[firsts][chosen], kind="stable")]
    return [names[chosen[at::folds]] for at in range(min(folds, len(chosen)))]


def held_out_trials(
    examples: Examples,
    posteriors: Covariances | None,
    held_out: NDArray[np.str_],
    settings: BackendSettings,
    scoring: ScoringSettings,
    seed: int = 0,
) -> Labelled:
    """The held-out speakers' takes and copies against one another, under a back end trained on the rest.

    Targets cross sessions if any speaker has two, and always cross takes, so nothing meets a copy of itself.
    Non-targets share a gender, where that leaves any.
    """
    inside, occasions = np.isin(examples.speakers, held_out), _occasions(examples)
    backend = train_backend(examples[~inside], settings)
    speakers, genders = (np.unique(labels, return_inverse=True)[1] for labels in (examples.speakers, examples.genders))

    candidates = np.flatnonzero(inside & (examples.is_take | examples.is_copy))
    tests = np.sort(np.random.default_rng(seed).permutation(candidates)[:_MOST_ROWS_A_FOLD])
    members = _models(tests, examples.is_take[tests], occasions[tests])
    firsts = np.array([rows[0] for rows in members])[:, None]
    is_target = speakers[firsts] == speakers[tests]
    impostors = ~is_target & (genders[firsts] == genders[tests])
    wanted = (is_target & (occasions[firsts] != occasions[tests])) | (impostors if impostors.any() else ~is_target)

    if not wanted.any():
        raise DataError("the held-out speakers give no trials")

    rows, owners = np.concatenate(members), np.repeat(np.arange(len(members)), list(map(len, members)))
    heard, pairs = Heard(examples.vectors, examples.seconds, posteriors), Pairs(*np.nonzero(wanted))
    scores = backend.score(heard[rows], owners, heard[tests], pairs, scoring)
    enrolled_seconds = np.bincount(owners, examples.seconds[rows]).astype(float)
    return Labelled(scores, is_target[wanted], enrolled_seconds[pairs.models], examples.seconds[tests][pairs.tests])


def _occasions(examples: Examples) -> Integers:
    """What a target trial must cross: sessions if any speaker has two, and otherwise takes."""
    takes = examples[examples.is_take]
    has_sessions = len(np.unique(takes.sessions)) > len(np.unique(takes.speakers))
    return np.unique(examples.sessions if has_sessions else examples.takes, return_inverse=True)[1]


def _models(rows: Integers, is_take: Flags, occasions: Integers) -> list[Integers]:
    """Each row alone, and two takes together for each session that has them."""
    sessions = [rows[is_take][part][:2] for part in runs(occasions[is_take])]
    return [*rows[:, None], *(takes for takes in sessions if len(takes) == 2)]
