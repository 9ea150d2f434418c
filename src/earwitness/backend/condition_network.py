"""A small network that scores a trial again, knowing the conditions of both its sides.

A condition that both sides share looks like a shared voice. How much of a score is owed to it, and which directions of
the embeddings can still be trusted, depends on the conditions in a way that no linear rule follows. So the score, both
sides' measures of quality, and their agreement in each view (see `quality`) go through a `Perceptron`.

It is the mean of several networks, each trained without some of the speakers. The trials among those speakers then
show how it does on new ones, and they are what the calibrator is fitted to.
"""

import numpy as np

from earwitness.backend.calibration import LEAST_TRIALS
from earwitness.backend.perceptron import BATCH, Perceptron, train_perceptron
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.errors import DataError

_FOLDS, _UNITS = 4, 32
_EPOCHS, _LEAST_STEPS, _MOST_STEPS, _RATE, _DECAY = 8, 300, 4000, 0.01, 0.02


def train_condition_network(
    inputs: Floats, is_target: Flags, weights: Floats, speakers: Integers
) -> tuple[Perceptron, Integers, Floats]:
    """Train on trials drawn with these `weights`, given the number (N, 2) of each side's speaker.

    Returns the network, the rows of the trials whose speakers are both in one fold, and their scores under the network
    that never met those speakers. Raises `DataError` if a fold leaves too few trials.
    """
    from scipy.special import expit

    rng, centre, scales = np.random.default_rng(0), inputs.mean(axis=0), np.maximum(inputs.std(axis=0), 1e-6)
    standard, steps = (inputs - centre) / scales, np.clip(_EPOCHS * len(inputs) // BATCH, _LEAST_STEPS, _MOST_STEPS)
    folds, networks, rows, scores = _speaker_folds(speakers, is_target), [], [], []
    for fold in range(_FOLDS):
        chances, halves = weights * (folds != fold).all(axis=1), []
        for kind in (is_target, ~is_target):
            if np.count_nonzero(chances * kind) < LEAST_TRIALS:
                raise DataError("too few speakers give trials in shared conditions")
            halves.append(rng.choice(len(inputs), (steps, BATCH // 2), p=chances * kind / (chances @ kind)))
        fit = train_perceptron(
            standard, is_target[:, None], np.hstack(halves), rng, units=_UNITS, rate=_RATE, decay=_DECAY, link=expit
        )
        networks.append(fit.of_unscaled(centre, scales))
        rows.append(np.flatnonzero((folds == fold).all(axis=1)))
        scores.append(networks[-1](inputs[rows[-1]])[:, 0])
    return Perceptron.mean(networks), np.concatenate(rows), np.concatenate(scores).astype(np.float64)


def _speaker_folds(speakers: Integers, is_target: Flags) -> Integers:
    """Deal the speakers to the folds in turn, those with most targets first, and return each side's fold (N, 2)."""
    numbers = np.unique(speakers, return_inverse=True)[1].reshape(speakers.shape)
    targets = np.bincount(numbers[:, 0], is_target, numbers.max() + 1)
    return (np.argsort(np.argsort(-targets, kind="stable")) % _FOLDS)[numbers]
