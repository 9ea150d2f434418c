"""Adapt a UBM's means to a speaker by MAP, and score frames by the GMM-UBM likelihood ratio."""

from dataclasses import replace

import numpy as np

from earwitness.extractors.gmm import Gmm, GmmAccumulators
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.compiled import compiled

PRUNING = 1e-4  # wider than for statistics, since adaptation reorders a frame's components


def adapt(ubm: Gmm, accumulators: GmmAccumulators, relevance: float = 16) -> Gmm:
    """Adapt the means by MAP, given the UBM's accumulators of the speaker's frames.

        μ̂꜀ = (Σₜ γₜ꜀ xₜ + r μ꜀) / (n꜀ + r)

    Here r is the `relevance` factor, and n꜀ = Σₜ γₜ꜀.
    """
    counts, first = accumulators.counts[:, None], accumulators.monomials[:, 1 : 1 + len(ubm.centre)]
    return replace(ubm, means=ubm.centre + (first + relevance * ubm.offsets) / (counts + relevance))


def tilts(ubm: Gmm, speaker: Gmm) -> Floats:
    """Return how adaptation changes each component's log-likelihood, as coefficients of [1, x] (C, 1 + D).

        log N(x; μ̂, Σ) − log N(x; μ, Σ) = (x − μ − δ / 2)ᵀ Σ⁻¹ δ,    δ = μ̂ − μ

    The change is linear in x, so the adapted Gaussian is an exponential tilt of the UBM's.
    """
    shifts = speaker.means - ubm.means
    slopes = ubm.solve(shifts)
    return np.column_stack([-np.vecdot(ubm.offsets + shifts / 2, slopes), slopes])


def frame_llrs(ubm: Gmm, frames: Floats, speakers: Floats, chosen: Integers, pruning: float = PRUNING) -> Floats:
    """Return the mean over frames of log p(x | speaker) − log p(x | UBM), for each of `speakers[chosen]`.

    `speakers` (M, C, 1 + D) holds tilts. A frame's ratio is Σ꜀ γ꜀ exp(tilt꜀ · [1, x]), with γ the UBM's posteriors, so
    the frames are aligned once for all the speakers.
    """
    if speakers.shape[1:] != (len(ubm.weights), 1 + len(ubm.centre)):
        raise ValueError(f"tilts of shape {speakers.shape} do not belong to this UBM")
    chosen, totals = np.arange(len(speakers))[chosen], np.zeros(len(chosen))
    for monomials, (offsets, components, posteriors, _) in ubm.align(frames, pruning):
        _add_llrs(offsets, components, posteriors, monomials, speakers, chosen, totals)
    return totals / max(len(frames), 1)


@compiled
def _add_llrs(
    offsets: Integers,
    components: Integers,
    posteriors: Floats,
    monomials: Floats,
    speakers: Floats,
    chosen: Integers,
    totals: Floats,
) -> None:
    """Add Σₜ log Σ꜀ γₜ꜀ exp(tilt꜀ · [1, xₜ]) to each chosen speaker's entry of `totals`."""
    exponents = np.empty(speakers.shape[1], monomials.dtype)
    for m in range(len(chosen)):
        speaker = speakers[chosen[m]]
        for t in range(len(monomials)):
            start, count, frame = offsets[t], offsets[t + 1] - offsets[t], monomials[t]
            largest = -np.inf
            for k in range(count):
                tilt, exponent = speaker[components[start + k]], monomials.dtype.type(0)
                for d in range(len(tilt)):
                    exponent += tilt[d] * frame[d]
                exponents[k], largest = exponent, max(largest, float(exponent))
            ratio = 0.0
            for k in range(count):
                ratio += posteriors[start + k] * np.exp(exponents[k] - largest)
            totals[m] += largest + np.log(ratio)
