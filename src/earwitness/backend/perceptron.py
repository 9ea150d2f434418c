"""A network with one hidden layer, for the back end's two small regressions.

    y = relu(x W + w) V + v

It is trained by Adam with decoupled weight decay, at a rate that warms up and then falls to zero. scikit-learn's has
neither that schedule nor noise on its inputs, and without them it fits embeddings worse than a linear map does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from earwitness.runtime.arrays import Fitted, Flags, Floats, Integers
from earwitness.runtime.threads import check_not_cancelled

BATCH = 512
_WARM_STEPS = 50
_FIRST_MOMENT_RATE, _SECOND_MOMENT_RATE = 0.1, 0.01


@dataclass(frozen=True, eq=False)
class Perceptron(Fitted):
    """`hidden` is W (F, H), `biases` is w (H,), `output` is V (H, K), and `offsets` is v (K,)."""

    hidden: Floats
    biases: Floats
    output: Floats
    offsets: Floats

    def __call__(self, inputs: Floats) -> Floats:
        """Return the outputs (N, K) for the inputs (N, F)."""
        return np.maximum(inputs @ self.hidden + self.biases, 0) @ self.output + self.offsets

    def of_unscaled(self, centre: Floats, scales: Floats) -> Self:
        """Return the network that takes x, if this one takes (x − centre) / scales."""
        hidden = self.hidden / scales[:, None]
        return type(self)(hidden, self.biases - centre @ hidden, self.output, self.offsets)

    @classmethod
    def mean(cls, networks: Sequence[Self]) -> Self:
        """Return one wider network whose output is the mean of theirs."""
        hidden, biases, output, offsets = zip(*(network.arrays().values() for network in networks), strict=True)
        return cls(np.hstack(hidden), np.hstack(biases), np.vstack(output) / len(networks), np.mean(offsets, axis=0))


def train_perceptron(
    inputs: Floats,
    targets: Floats | Flags,
    batches: Integers,
    rng: np.random.Generator,
    *,
    units: int,
    rate: float,
    decay: float,
    noise: float = 0,
    link: Callable[[Floats], Floats] = np.asarray,
) -> Perceptron:
    """Fit to inputs (N, F) of unit variance and targets (N, K), taking a step for each row of `batches` (S, B).

    The loss is the one whose gradient is link(y) − target: squared error by default, or cross-entropy under the
    logistic function. `noise` is the deviation of the noise that is added to the inputs.
    """
    inputs, targets, size = inputs.astype(np.float32), targets.astype(np.float32), inputs.shape[1]
    hidden = rng.standard_normal((size, units), np.float32) / np.float32(np.sqrt(size))
    rest = (np.zeros(shape, np.float32) for shape in [units, (units, targets.shape[1]), targets.shape[1]])
    network = Perceptron(*(weights := [hidden, *rest]))  # whose fields are views of the weights
    firsts, seconds = ([np.zeros_like(array) for array in weights] for _ in range(2))
    for step, rows in enumerate(batches):
        check_not_cancelled()
        batch = inputs[rows] + noise * rng.standard_normal((len(rows), size), np.float32) if noise else inputs[rows]
        activations = np.maximum(batch @ network.hidden + network.biases, 0)
        errors = (link(activations @ network.output + network.offsets) - targets[rows]) / len(rows)
        by_unit = (errors @ network.output.T) * (activations > 0)
        gradients = batch.T @ by_unit, by_unit.sum(axis=0), activations.T @ errors, errors.sum(axis=0)
        length = rate * min((step + 1) / _WARM_STEPS, 1 - step / len(batches))
        for array, first, second, gradient in zip(weights, firsts, seconds, gradients, strict=True):
            first += _FIRST_MOMENT_RATE * (gradient - first)
            second += _SECOND_MOMENT_RATE * (gradient**2 - second)
            array -= length * (first / (np.sqrt(second) + 1e-7) + decay * array)
    return network
