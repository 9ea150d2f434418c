"""PyTorch's versions of the pruning pass and of the batched Cholesky routines. See the functions of the same names.

A GPU gains nothing from sparse posteriors or packed triangles, so these work on whole matrices.
"""

import math
from typing import Any

import torch

from earwitness.runtime.packed import pack, unpack


def monomials(frames: Any, centre: Any, full: bool) -> Any:
    about = frames - centre
    rows, columns = torch.triu_indices(len(centre), len(centre), device=frames.device) if full else (..., ...)
    return torch.cat([torch.ones_like(about[:, :1]), about, about[:, rows] * about[:, columns]], dim=1)


def add_posteriors(joint: Any, pruning: float, values: Any, sums: Any) -> Any:
    best = joint.amax(dim=1, keepdim=True)
    kept = joint - best >= (math.log(pruning) if pruning else -math.inf)
    likelihoods = torch.exp(joint - best) * kept
    totals = likelihoods.sum(dim=1, keepdim=True)
    sums += (likelihoods / totals).T @ values[:, : sums.shape[1]]
    return (best + torch.log(totals))[:, 0]


def add_products(packed: Any, factors: Any) -> None:
    packed += pack(factors.mT @ factors)


def factorise(packed: Any) -> None:
    packed[...] = pack(torch.linalg.cholesky(unpack(packed), upper=True))


def solve(factors: Any, rows: Any) -> None:
    rows[...] = torch.cholesky_solve(rows.mT, _lower(factors)).mT


def whiten(factors: Any, rows: Any) -> None:
    rows[...] = torch.linalg.solve_triangular(_lower(factors), rows.mT, upper=False).mT


def invert(factors: Any) -> None:
    factors[...] = pack(torch.cholesky_inverse(_lower(factors)))


def _lower(factors: Any) -> Any:
    return torch.tril(unpack(factors))
