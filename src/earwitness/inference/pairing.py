"""Matching the ids in a trial list and an enrolment list with rows of the data."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from earwitness.audio import htk
from earwitness.backend.scoring import Pairs
from earwitness.data.labels import canonical_name
from earwitness.data.trials import Trials, distinct
from earwitness.runtime.arrays import Flags, Integers
from earwitness.runtime.errors import ListError, first_few
from earwitness.runtime.files import AUDIO_SUFFIXES


@dataclass(frozen=True, eq=False)
class Pairing:
    """N trials of M models against T tests, as indices.

    Attributes:
        models: The number of models, M.
        enrolment: The row (E,) in the data of each enrolment recording.
        model_index: The model (E,) that each of those belongs to, in rising order.
        tests: The row (T,) in the data of each test.
        pairs: Each trial's model and test.
    """

    models: int
    enrolment: Integers
    model_index: Integers
    tests: Integers
    pairs: Pairs

    @property
    def rows(self) -> Integers:
        """The rows of the data that any trial needs."""
        return np.union1d(self.enrolment, self.tests)

    def compacted(self) -> Self:
        """Return the same trials over data that hold only `rows`."""
        rows = self.rows
        return replace(self, enrolment=rows.searchsorted(self.enrolment), tests=rows.searchsorted(self.tests))

    def trial_rows(self) -> tuple[Integers, Integers]:
        """Return the row of each trial's first enrolment recording, and of its test."""
        firsts = self.enrolment[np.unique(self.model_index, return_index=True)[1]]
        return firsts[self.pairs.models], self.tests[self.pairs.tests]

    def on_both_sides(self, flags: Flags) -> Flags:
        """Mark the trials whose test's row is flagged, as is at least one of the model's recordings."""
        if flags.all() or not flags.any():
            return np.full(len(self.pairs.models), flags.any())
        enrolled = np.bincount(self.model_index, flags[self.enrolment], self.models) > 0
        return enrolled[self.pairs.models] & flags[self.tests][self.pairs.tests]


def pair_up(
    ids: Sequence[str], trials: Trials, enrolment: Mapping[str, Sequence[str]] | None, data_name: str
) -> Pairing:
    """Find each trial's rows among the `ids`. With no enrolment list, a model is the one recording with its id."""
    (models, trial_models), (tests, trial_tests) = (distinct(trials.table[side]) for side in ("model", "test"))
    if enrolment is not None:
        enrolment = {canonical_name(model): names for model, names in enrolment.items()}
    if enrolment is not None and (unknown := [model for model in models if canonical_name(model) not in enrolment]):
        raise ListError(f"{trials.origin}: these models are not in the enrolment list: {first_few(unknown)}")
    members = [[model] if enrolment is None else enrolment[canonical_name(model)] for model in models]
    enrolled = [name for names in members for name in names]

    rows = {name: row for row, name in enumerate(ids)}
    if not all(name in rows for name in (*enrolled, *tests)):
        rows = _short_names(ids) | rows
    listed = (trials.origin, "; is an enrolment list needed?") if enrolment is None else ("the enrolment list", "")
    for names, source, hint in ((tests, trials.origin, ""), (enrolled, *listed)):
        if missing := sorted({name for name in names if name not in rows}):
            raise ListError(f"{source}: these ids are not in {data_name}: {first_few(missing)}{hint}")
    model_index = np.repeat(np.arange(len(models)), [len(names) for names in members])
    enrolment_rows, test_rows = (np.array([rows[name] for name in names]) for names in (enrolled, tests))
    return Pairing(len(models), enrolment_rows, model_index, test_rows, Pairs(trial_models, trial_tests))


def _short_names(ids: Sequence[str]) -> dict[str, int]:
    """Map the other names to which an id answers to its row, unless another id answers to them too.

    An audio file's path may lose its folders or its suffix, or end in .wav as in VoxCeleb's lists. One side of a
    call, `x.sph:2`, `x-B` or `x_b`, is also NIST's `x:b` or `x.sph:B`.
    """
    found: dict[str, set[int]] = {}
    for row, name in enumerate(ids):
        call = re.fullmatch(r"(?s)(.+)(?::([12])|[-_:]([abAB]))", name)
        file = call[1] if call else name
        stem, suffix = posixpath.splitext(file)
        names = {file, f"{file}.sph"} if call else set()
        if suffix.lower() in AUDIO_SUFFIXES or suffix.lower() in htk.SUFFIXES:
            names |= {stem, posixpath.basename(stem), posixpath.basename(file), f"{stem}.wav"}
        if call:
            side = call[3] or "ab"[int(call[2]) - 1]
            with_side = {f"{short}:{mark}" for short in names for mark in (side.lower(), side.upper())}
            names = with_side | names if side in "aA" else with_side
        for short in names:
            found.setdefault(short, set()).add(row)
    return {short: rows.pop() for short, rows in found.items() if len(rows) == 1}
