"""What models in format version 1 need in order to open whole, and to score as they always have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from earwitness.backend.calibration import Calibrator
from earwitness.backend.condition_calibration import Conditions
from earwitness.backend.scoring import Pairs
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.parts import NamedArrays, below, named_arrays, restore

_KINDS = {"ubm/means": "ivector", "encoder/vector": "encoder"}
_CALIBRATORS = ("calibrator", "calibrator.one-narrow", "calibrator.both-narrow")


def migrate(arrays: NamedArrays, description: dict[str, Any]) -> None:
    """Bring a description up to version 2.

    Its arrays showed each subsystem's kind of extractor. A model that had a classifier against music now has the
    speech activity network confirm that there is speech, and picks the same frames as before.
    """
    kinds = {key.partition("/")[0]: _KINDS[part] for key in arrays if (part := key.partition("/")[2]) in _KINDS}
    description["extractors"] = {name: kinds.get(name, "external") for name in description["streams"]}
    description["recipe"]["augmentation"].pop("sounds", None)
    if below(arrays, "gate"):
        description["recipe"]["features"]["speech_detector"] = "confirmed-energy"


@dataclass(frozen=True, eq=False)
class BandCalibration:
    """A version 1 calibration, which has a calibrator for each number of narrow-band sides that it had trials of.

    It was fitted to no measure of quality. Two narrow-band sides are unfamiliar to it, unless it has a calibrator for
    them or was calibrated mostly on narrow-band speech. Their ratios then keep their order, but stay below 0.
    """

    calibrators: Mapping[int, Calibrator]
    is_narrow_band: bool

    @classmethod
    def restore(cls, arrays: NamedArrays, is_narrow_band: bool) -> Self:
        stored = {sides: name for sides, name in enumerate(_CALIBRATORS) if below(arrays, name)}
        return cls({sides: restore(Calibrator, arrays, name) for sides, name in stored.items()}, is_narrow_band)

    @property
    def calibrator(self) -> Calibrator:
        return self.calibrators[0]

    def __call__(self, scores: Floats, pairs: Pairs, models: Conditions, tests: Conditions) -> tuple[Floats, Flags]:
        sides = models.is_narrow_band.astype(np.int8)[pairs.models] + tests.is_narrow_band[pairs.tests]
        llrs = self.calibrator(scores, pairs, models.seconds, tests.seconds)
        for count in set(self.calibrators) - {0}:
            if (trials := sides == count).any():
                llrs[trials] = self.calibrators[count](
                    scores[trials], pairs.take(trials), models.seconds, tests.seconds
                )
        is_unfamiliar = (sides == 2) & (2 not in self.calibrators and not self.is_narrow_band)
        llrs[is_unfamiliar] = -np.logaddexp(0, -llrs[is_unfamiliar] / 2)
        return llrs, is_unfamiliar

    def arrays(self) -> NamedArrays:
        return named_arrays({_CALIBRATORS[sides]: calibrator for sides, calibrator in self.calibrators.items()})
