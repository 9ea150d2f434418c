"""Muon: momentum whose update of each convolution is made orthogonal (Jordan and others, 2024).

The traces of synthesis lie in directions of little variance, which plain gradients are slow to find. An orthogonal
update moves as far in those as in any other. PyTorch's own version takes only matrices, and works in bfloat16.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _WEIGHT_DECAY = 0.9, 0.1
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Optimizer):
    """The optimiser for weights (outputs, ...), each of which it takes as a matrix with a row for each output."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {"lr": 0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                direction = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                weight -= group["lr"] * (
                    orthogonalised(direction.flatten(1)).view(weight.shape) + _WEIGHT_DECAY * weight
                )


def orthogonalised(matrix: Tensor) -> Tensor:
    """Bring the singular values of X near 1 by Newton-Schulz steps: X ← (a + b X Xᵀ + c (X Xᵀ)²) X."""
    matrix, (a, b, c) = matrix / (matrix.norm() + 1e-12), _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix
