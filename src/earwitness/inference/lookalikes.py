"""Learning from a large gallery how rare the people are who sound like someone else.

Calibration bounds a ratio by 1 / δ, where δ is the share of non-targets who sound like the speaker. It cannot show δ to
be less than one among its own pairs of speakers, yet picking one of N speakers takes a ratio N times as great as
verifying one. The gallery itself holds N (N − 1) / 2 further pairs, in the user's own conditions. If k of n of them
match one another as well as the test matches its speaker, and calibration counts as one lookalike among 1 / δ pairs:

    δ′ = (k + 1) / (n + 1 / δ)

A stranger is as likely as an enrolled speaker to have such a lookalike in the gallery, so N δ′ estimates how often a
stranger would score as high. A group of g speakers who all match counts g − 1 times, and not once for each of its
pairs, since it is usually one person under several names.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from earwitness.backend.condition_calibration import ConditionCalibration
from earwitness.backend.scoring import Pairs
from earwitness.data.embeddings import Embeddings
from earwitness.inference.evidence import evidence_of
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import prepare
from earwitness.inference.verdicts import Verdict
from earwitness.model.model import BOUND_MARGIN
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.threads import even_slices
from earwitness.spoofing.joint import least_llr

MOST_TRIALS = 4_000_000
_TRIALS_AT_A_TIME = 250_000

type Found = tuple[Verdict, dict[int, float]]  # as `verdicts.search` returns it


class _Census(NamedTuple):
    """The unbounded ratios (P, N) of the probes against the gallery, and the number n of pairs that they cover.

    A trial that could not have been an accept has −∞, and so has a probe against its own speaker.
    """

    llrs: Floats
    pairs: int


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

    @classmethod
    def of(cls, gallery: Gallery, table: Embeddings, model_index: Integers) -> Self:
        """Take the longest recording of as many speakers as `MOST_TRIALS` allows, the longest first."""
        longest_first = np.argsort(-table.seconds, kind="stable")
        firsts = np.sort(np.unique(model_index[longest_first], return_index=True)[1])
        rows = longest_first[firsts[: max(1, MOST_TRIALS // len(gallery.seconds))]]
        return cls(gallery, table.take(rows), model_index[rows])

    def identify(self, search: Callable[[Gallery], Found], threshold: float) -> Found:
        """Return what `search` finds in the gallery, under δ′ if the bound could be what decides the verdict.

        It could not if it is well above the speaker's ratio that an accept needs, which an unsure spoof check raises,
        or if the ratio would fall short even with no bound. The `threshold` given is that for one speaker.
        """
        found, calibration, count = search(self.gallery), self.gallery.model.calibration, len(self.gallery.seconds)
        if not isinstance(calibration, ConditionCalibration) or count < 2:
            return found
        spoof_llr, spoof_share = found[0].spoof_llr, found[0].spoof_share
        if spoof_llr is not None and spoof_share:
            needed = least_llr(threshold, spoof_llr, 1 - spoof_share)
            threshold = needed if threshold < needed < math.inf else threshold
        threshold, (misses, share) = threshold + math.log(count), calibration.calibrator.outliers.tolist()
        if not share or threshold < -math.log(share) - BOUND_MARGIN:
            return found
        if found[0].speaker_llr < math.log1p(-misses) - np.logaddexp(-threshold, math.log(share)):
            return found
        lookalikes = self._lookalikes(search(self._bounded_by(0))[0].speaker_llr)
        return search(self._bounded_by((lookalikes + 1) / (self._census.pairs + 1 / share)))

    def _bounded_by(self, share: float) -> Gallery:
        """Return the gallery under a calibration whose δ is `share`."""
        model, calibration = self.gallery.model, self.gallery.model.calibration
        assert isinstance(calibration, ConditionCalibration)
        calibrator = replace(calibration.calibrator, outliers=np.array([calibration.calibrator.outliers[0], share]))
        return replace(self.gallery, model=replace(model, calibration=replace(calibration, calibrator=calibrator)))

    def _lookalikes(self, llr: float) -> int:
        """Return k, by which joining the speakers who match with this ratio or more would lessen their number."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        (probes, models), count = np.nonzero(self._census.llrs >= llr), len(self.gallery.seconds)
        matches = coo_array((np.ones(len(probes), bool), (self.speakers[probes], models)), shape=(count, count))
        return count - connected_components(matches, directed=False)[0]

    @cached_property
    def _census(self) -> _Census:
        gallery, count = self._bounded_by(0), len(self.gallery.seconds)
        probes, least = prepare(gallery.model, self.probes), gallery.model.recipe.decision.least_seconds_to_accept
        llrs = np.empty((len(self.speakers), count), np.float32)
        for part in even_slices(len(llrs), max(1, _TRIALS_AT_A_TIME // count)):
            rows = np.arange(part.start, part.stop)
            evidence = evidence_of(gallery, probes, rows, Pairs.every(count, len(rows)))
            llrs[part] = np.where(evidence.is_unfamiliar, -np.inf, evidence.speaker_llrs).reshape(count, -1).T
        llrs[probes.seconds < least] = llrs[:, gallery.seconds < least] = -np.inf
        llrs[np.arange(len(llrs)), self.speakers] = -np.inf
        is_tried = np.isfinite(llrs)
        among_probes = is_tried[:, self.speakers]
        return _Census(llrs, int(is_tried.sum() - (among_probes & among_probes.T).sum() // 2))
