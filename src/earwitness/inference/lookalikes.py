"""Learning from a large gallery how rare the people are who sound like someone else.

Calibration bounds a ratio by 1 / δ, where δ is the share of non-targets who sound like the speaker. It cannot show δ to
be less than one among its own pairs of speakers, yet picking one of N speakers takes a ratio N times as great as
verifying one. The gallery itself holds N (N − 1) / 2 further pairs, in the user's own conditions. If k of n of them
would pass the threshold for one another, and calibration counts as one lookalike among 1 / δ pairs, then

    δ′ = (k + 1) / (n + 1 / δ)

A stranger is as likely as an enrolled speaker to have a lookalike in the gallery, so N δ′ estimates how often a
stranger is accepted. One person enrolled under two names counts as a lookalike, which errs on the safe side.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from earwitness.backend.condition_calibration import ConditionCalibration
from earwitness.backend.scoring import Pairs
from earwitness.data.embeddings import Embeddings
from earwitness.inference.evidence import evidence_of
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import prepare
from earwitness.model.model import BOUND_MARGIN
from earwitness.runtime.arrays import Flags, Integers
from earwitness.runtime.threads import even_slices

MOST_TRIALS = 4_000_000
_TRIALS_AT_A_TIME = 250_000


@dataclass(frozen=True, eq=False)
class LookalikeSearch:
    """A gallery, and recordings of some of its speakers to try against all of the others.

    Attributes:
        gallery: The N enrolled speakers.
        probes: One recording each of P of them.
        speakers: The place (P,) of each probe's speaker in the gallery.
    """

    gallery: Gallery
    probes: Embeddings
    speakers: Integers
    _counts: dict[float, tuple[int, int]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, gallery: Gallery, table: Embeddings, model_index: Integers) -> Self:
        """Take the longest recording of as many speakers as `MOST_TRIALS` allows, the longest first."""
        longest_first = np.argsort(-table.seconds, kind="stable")
        firsts = np.sort(np.unique(model_index[longest_first], return_index=True)[1])
        rows = longest_first[firsts[: MOST_TRIALS // len(gallery.seconds)]]
        return cls(gallery, table.take(rows), model_index[rows])

    def rebounded(self, speaker_llr: float, threshold: float) -> Gallery | None:
        """Return the gallery under δ′, or None if the bound cannot be what decides a verdict with this ratio.

        That is so if the bound is well above the threshold, or if the ratio would fall short even with no bound. The
        `threshold` given is that for one speaker.
        """
        gallery, calibration, count = self.gallery, self.gallery.model.calibration, len(self.gallery.seconds)
        if not isinstance(calibration, ConditionCalibration) or count < 2:
            return None
        threshold, (misses, share) = threshold + math.log(count), calibration.calibrator.outliers.tolist()
        is_far_below_bound = not share or threshold < -math.log(share) - BOUND_MARGIN
        if is_far_below_bound or speaker_llr < math.log1p(-misses) - np.logaddexp(-threshold, math.log(share)):
            return None
        if threshold not in self._counts:
            self._counts[threshold] = self._count(_with_lookalike_share(gallery, calibration, 0), threshold)
        lookalikes, pairs = self._counts[threshold]
        return _with_lookalike_share(gallery, calibration, (lookalikes + 1) / (pairs + 1 / share))

    def _count(self, unbounded: Gallery, threshold: float) -> tuple[int, int]:
        """Return k and n. A pair counts once, and only if one of its trials could have been an accept."""
        model, count = unbounded.model, len(unbounded.seconds)
        probes, least = prepare(model, self.probes, spoof_check=False), model.recipe.decision.least_seconds_to_accept
        is_tried, is_alike = np.zeros((2, len(self.speakers), count), bool)
        for part in even_slices(len(self.speakers), max(1, _TRIALS_AT_A_TIME // count)):
            rows = np.arange(part.start, part.stop)
            trials = Pairs.every(count, len(rows))
            evidence, places = evidence_of(unbounded, probes, rows, trials), (rows[trials.tests], trials.models)
            is_tried[places], is_alike[places] = ~evidence.is_unfamiliar, evidence.speaker_llrs >= threshold
        is_tried &= (probes.seconds >= least)[:, None] & (unbounded.seconds >= least)
        return self._distinct_pairs(is_tried & is_alike), self._distinct_pairs(is_tried)

    def _distinct_pairs(self, flags: Flags) -> int:
        """Count the pairs of two speakers that the flags (P, N) mark in either order."""
        among_probes = flags[:, self.speakers]
        return int(flags.sum() - among_probes.sum() + np.triu(among_probes | among_probes.T, 1).sum())


def _with_lookalike_share(gallery: Gallery, calibration: ConditionCalibration, share: float) -> Gallery:
    """Return the gallery under a calibration whose δ is `share`."""
    calibrator = replace(calibration.calibrator, outliers=np.array([calibration.calibrator.outliers[0], share]))
    return replace(gallery, model=replace(gallery.model, calibration=replace(calibration, calibrator=calibrator)))
