"""Prune the components' log-likelihoods to the few posteriors that matter for each frame."""

import math
from typing import NamedTuple

import numpy as np

from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.compiled import compiled
from earwitness.runtime.devices import is_tensor, namespace


class Alignment(NamedTuple):
    """An alignment holds the sparse posteriors γ of T frames.

    Attributes:
        offsets: Where each frame's entries lie (T + 1,). Frame t has those from `offsets[t]` to `offsets[t + 1]`.
        components: The component of each entry.
        posteriors: The posterior of each entry. They sum to 1 in each frame.
        log_likelihoods: The log-likelihood of each frame (T,), over the components that it kept.
    """

    offsets: Integers
    components: Integers
    posteriors: Floats
    log_likelihoods: Floats


def prune(joint: Floats, pruning: float) -> Alignment:
    """Keep the components that are at least `pruning` times as likely as each frame's best.

    `joint` is log p(frame, component), (T, C). With `pruning` 0 the posteriors are exact.
    """
    offsets, log_likelihoods = np.empty(len(joint) + 1, np.int64), np.empty(len(joint))
    components, posteriors = np.empty(joint.size + 8, np.uint32), np.empty(joint.size, joint.dtype)
    _prune(joint, -math.log(pruning) if pruning else math.inf, offsets, components, posteriors, log_likelihoods)
    return Alignment(offsets, components[: offsets[-1]], posteriors[: offsets[-1]], log_likelihoods)


def dense_posteriors(joint: Floats, pruning: float) -> tuple[Floats, Floats]:
    """Return the pruned posteriors γ (T, C) with their zeros, and each frame's log p(x) (T,)."""
    xp = namespace(joint)
    best = xp.max(joint, axis=1, keepdims=True)
    relative = joint - best
    posteriors = xp.exp(relative) * (relative >= (math.log(pruning) if pruning else -math.inf))
    totals = xp.sum(posteriors, axis=1, keepdims=True)
    posteriors /= totals
    return posteriors, (best + xp.log(totals))[:, 0]


def add_posteriors(joint: Floats, pruning: float, values: Floats, sums: Floats) -> Floats:
    """Add Σₜ γₜ꜀ values[t] to `sums[c]`, and return each frame's log p(x).

    Only as many leading columns of `values` are used as `sums` has.
    """
    if is_tensor(joint):  # a GPU gains nothing from sparse posteriors
        posteriors, log_likelihoods = dense_posteriors(joint, pruning)
        sums += posteriors.T @ values[:, : sums.shape[1]]
        return log_likelihoods
    offsets, components, posteriors, log_likelihoods = prune(joint, pruning)
    _accumulate(offsets, components, posteriors, values, sums)
    return log_likelihoods


@compiled
def _prune(
    joint: Floats, beam: float, offsets: Integers, components: Integers, posteriors: Floats, totals: Floats
) -> None:
    """Fill the arrays of an `Alignment` with the components that are within `beam` of each frame's best."""
    words = np.zeros((joint.shape[1] + 7) // 8, np.uint64)
    flags = words.view(np.uint8)
    offsets[0] = end = 0
    for t in range(len(joint)):
        # The last frame's components give a lower bound on this frame's best, which spares a search for it.
        row, start, best = joint[t], end, joint[t, 0]
        for entry in range(offsets[max(t - 1, 0)], start):
            best = max(best, row[components[entry]])

        # Comparing runs in SIMD. Reading the flags eight to a word then skips nearly all of them.
        bound = joint.dtype.type(best - beam)
        for c in range(len(row)):
            flags[c] = row[c] >= bound
        for word in range(len(words)):
            if words[word]:
                for c in range(8 * word, 8 * word + 8):
                    components[end] = c
                    end += flags[c]

        candidates = components[start:end]
        for component in candidates:
            best = max(best, row[component])
        end, total = start, 0.0
        for component in candidates:
            components[end] = component
            end += row[component] >= best - beam
        for entry in range(start, end):
            posteriors[entry] = np.exp(row[components[entry]] - best)
            total += posteriors[entry]
        for entry in range(start, end):
            posteriors[entry] /= total
        offsets[t + 1], totals[t] = end, best + np.log(total)


@compiled
def _accumulate(offsets: Integers, components: Integers, posteriors: Floats, values: Floats, sums: Floats) -> None:
    """Add each frame's `values`, weighted by its sparse posteriors, to its components' rows of `sums`."""
    for t in range(len(offsets) - 1):
        row = values[t]
        for entry in range(offsets[t], offsets[t + 1]):
            total, posterior = sums[components[entry]], np.float64(posteriors[entry])
            for d in range(len(total)):
                total[d] += posterior * row[d]
