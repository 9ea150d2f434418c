"""A small network that scores a trial again, knowing the conditions of both its sides.

A condition that both sides share looks like a shared voice. How much of a score is owed to it, and which directions of
the embeddings can still be trusted, depends on the conditions in a way that no linear rule follows. So the score, both
sides' measures of quality, and their agreement in each band go through one hidden layer:

    score′ = relu(inputs · W + w) · V

It is the mean of several networks, each trained without some of the speakers. The trials among those speakers then
show how it does on new ones, and they are what the calibrator is fitted to.
"""

import warnings
from dataclasses import dataclass

import numpy as np

from earwitness.backend.calibration import LEAST_TRIALS
from earwitness.runtime.arrays import Fitted, Flags, Floats, Integers
from earwitness.runtime.errors import DataError

_FOLDS, _HIDDEN = 4, 24
_SAMPLES, _EPOCHS, _BATCH, _LEARNING_RATE, _PENALTY = 150_000, 8, 512, 0.005, 0.05


@dataclass(frozen=True, eq=False)
class ConditionNetwork(Fitted):
    """`hidden` is W (F, H), `biases` is w (H,), `output` is V (H,), and `offset` (1,) is added to the result."""

    hidden: Floats
    biases: Floats
    output: Floats
    offset: Floats

    def __call__(self, inputs: Floats) -> Floats:
        """Return the new scores (N,) of the trials' inputs (N, F)."""
        return np.maximum(inputs @ self.hidden + self.biases, 0) @ self.output + self.offset


def train_condition_network(
    inputs: Floats, is_target: Flags, weights: Floats, speakers: Integers
) -> tuple[ConditionNetwork, Integers, Floats]:
    """Train on trials drawn with these `weights`, given the number (N, 2) of each side's speaker.

    Returns the network, the rows of the trials whose speakers are both in one fold, and their scores under the network
    that never met those speakers. Raises `DataError` if a fold leaves too few trials.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    rng, centre, scales = np.random.default_rng(0), inputs.mean(axis=0), np.maximum(inputs.std(axis=0), 1e-6)
    folds, networks, rows, scores = _speaker_folds(speakers, is_target), [], [], []
    for fold in range(_FOLDS):
        chances, sample = weights * (folds != fold).all(axis=1), []
        for kind in (is_target, ~is_target):
            if np.count_nonzero(chances * kind) < LEAST_TRIALS:
                raise DataError("too few speakers give trials in shared conditions")
            sample.append(rng.choice(len(inputs), min(_SAMPLES // 2, len(inputs)), p=chances * kind / (chances @ kind)))
        options = {"alpha": _PENALTY, "batch_size": _BATCH, "learning_rate_init": _LEARNING_RATE, "max_iter": _EPOCHS}
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # it is stopped early on purpose
            chosen = np.concatenate(sample)
            fit = MLPClassifier((_HIDDEN,), random_state=fold, **options).fit(
                (inputs[chosen] - centre) / scales, is_target[chosen]
            )
        hidden = fit.coefs_[0] / scales[:, None]
        networks.append(
            ConditionNetwork(hidden, fit.intercepts_[0] - centre @ hidden, fit.coefs_[1][:, 0], fit.intercepts_[1])
        )
        rows.append(np.flatnonzero((folds == fold).all(axis=1)))
        scores.append(networks[-1](inputs[rows[-1]]))
    hidden, biases, output, offsets = (
        np.hstack(parts) for parts in zip(*(n.arrays().values() for n in networks), strict=True)
    )
    mean = ConditionNetwork(hidden, biases, output / _FOLDS, offsets.mean(keepdims=True))
    return mean, np.concatenate(rows), np.concatenate(scores).astype(np.float64)


def _speaker_folds(speakers: Integers, is_target: Flags) -> Integers:
    """Deal the speakers to the folds in turn, those with most targets first, and return each side's fold (N, 2)."""
    numbers = np.unique(speakers, return_inverse=True)[1].reshape(speakers.shape)
    targets = np.bincount(numbers[:, 0], is_target, numbers.max() + 1)
    return (np.argsort(np.argsort(-targets, kind="stable")) % _FOLDS)[numbers]
