"""The pruning pass: from every component's log-likelihood to the few posteriors that matter."""

from typing import NamedTuple

import numpy as np

from earwitness.arrays import Floats, Integers
from earwitness.compiled import compiled


class Alignment(NamedTuple):
    """Sparse posteriors γ of T frames. Frame t owns the entries ``offsets[t]`` to ``offsets[t + 1]``.

    offsets           (T + 1,)
    components        (entries,)
    posteriors        (entries,)   summing to 1 in each frame
    log_likelihoods   (T,)         of each frame, over the components that it kept
    """

    offsets: Integers
    components: Integers
    posteriors: Floats
    log_likelihoods: Floats


def prune(joint: Floats, pruning: float) -> Alignment:
    """Keep the components that are at least ``pruning`` times as likely as each frame's best.

    ``joint`` is log p(frame, component), (T, C). With ``pruning`` 0 the posteriors are exact.
    """
    offsets, best = np.zeros(len(joint) + 1, np.int64), joint.max(axis=1)
    components, posteriors = np.empty(joint.size + 8, np.int32), np.empty(joint.size, joint.dtype)
    beam = joint.dtype.type(-np.log(pruning) if pruning else np.inf)
    _prune(joint, beam, best, offsets, components, posteriors)
    return Alignment(offsets, components[: offsets[-1]], posteriors[: offsets[-1]], best)


@compiled
def _prune(
    joint: Floats, beam: float, best: Floats, offsets: Integers, components: Integers, posteriors: Floats
) -> None:
    """Fill the alignment, and turn ``best`` into each frame's log-likelihood."""
    # Comparing runs in SIMD. Reading the flags eight to a word then skips nearly all of them.
    words = np.zeros((joint.shape[1] + 7) // 8, np.uint64)
    flags = words.view(np.uint8)
    end = 0
    for t in range(len(joint)):
        row, start, threshold = joint[t], end, best[t] - beam
        for c in range(len(row)):
            flags[c] = row[c] >= threshold
        for word in range(len(words)):
            if words[word]:
                for c in range(8 * word, 8 * word + 8):
                    components[end] = c
                    end += flags[c]
        total = 0.0
        for entry in range(start, end):
            posteriors[entry] = np.exp(row[components[entry]] - best[t])
            total += posteriors[entry]
        for entry in range(start, end):
            posteriors[entry] /= total
        best[t] += np.log(total)
        offsets[t + 1] = end


@compiled
def accumulate(
    offsets: Integers, components: Integers, posteriors: Floats, values: Floats, sums: Floats
) -> None:
    """sums[c] += Σₜ γₜ꜀ values[t], over as many leading columns of ``values`` as ``sums`` has."""
    for t in range(len(offsets) - 1):
        row = values[t]
        for entry in range(offsets[t], offsets[t + 1]):
            total, posterior = sums[components[entry]], np.float64(posteriors[entry])
            for d in range(len(total)):
                total[d] += posterior * row[d]
