"""Decide what may be enrolled: enough real speech, all of one person. One speaker and many go through the same code."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from earwitness.backend.scoring import Pairs
from earwitness.data.embeddings import Embeddings
from earwitness.features.segments import no_speech_in
from earwitness.inference.evidence import evidence_of
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import prepare
from earwitness.model.model import Model
from earwitness.model.recipe import DecisionPolicy
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.errors import DataError, first_few
from earwitness.runtime.progress import log
from earwitness.voiceprints.rows import Row, from_blobs, speakers_of, table_of

MOST_RECORDINGS = 1000  # of one speaker
LEAST_LLR_TO_JOIN = 2.0  # against the voiceprint. The page on verdicts gives the error rates that go with it.


class Entry(NamedTuple):
    """An entry is a recording's `row`, and its `label` in messages, which is None if it is enrolled already."""

    row: Row
    label: str | None


@dataclass
class Refusals:
    """This class collects the speakers who cannot be enrolled, with the first cause for each.

    Attributes:
        force: Whether doubts about a recording are only noted.
        skip: Whether refused speakers are left out with a note. Otherwise they stop the whole enrolment.
        causes: The cause for each refused speaker.
    """

    force: bool = False
    skip: bool = False
    causes: dict[str, str] = field(default_factory=dict)

    def refuse(self, name: str, cause: str) -> None:
        self.causes.setdefault(name, cause)

    def doubt(self, name: str, cause: str) -> None:
        """Refuse a speaker for a cause that someone who knows the recordings may overrule."""
        if self.force:
            log.warning(cause)
        else:
            self.refuse(name, f"{cause}; if you are sure, --force (force=True in Python) enrols it anyway")

    def passed(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the recordings of the speakers who were not refused."""
        return [entry for entry in entries if entry.row.name not in self.causes]

    def settle(self, has_others: bool) -> None:
        """Note each refusal, or raise `DataError` if they may not be skipped or if nobody else is left."""
        if not self.causes:
            return
        if len(self.causes) == 1 and not has_others:
            raise DataError(f"{next(iter(self.causes.values()))}; nothing was enrolled")
        for name, cause in self.causes.items():
            log.warning(f"{name} is not enrolled: {cause}")
        if not (self.skip and has_others):
            name, cause = next(iter(self.causes.items()))
            remedy = ", and --skip-refused would enrol the other speakers" if has_others else ""
            raise DataError(f"refused {first_few(list(self.causes))} ({name}: {cause}); nothing was enrolled{remedy}")


def check_speech(
    names: Sequence[str], table: Embeddings, labels: Sequence[str], policy: DecisionPolicy, refusals: Refusals
) -> None:
    """Refuse the speakers of recordings that have no speech, and doubt those of recordings that are plainly spoofs."""
    for name, silent in _by_speaker(names, labels, ~table.has_speech).items():
        refusals.refuse(name, no_speech_in(silent))
    for name, spoofs in _by_speaker(names, labels, table.labels("attacks") != "").items():
        refusals.doubt(name, f"{first_few(spoofs)}: are marked as spoofs")
    is_synthetic = table.arrays.get("genuine", np.zeros(0)) < policy.veto
    for name, fakes in _by_speaker(names, labels, is_synthetic).items():
        refusals.doubt(name, f"{first_few(fakes)}: is likely synthetic")


def shortfall(label: str, seconds: float, policy: DecisionPolicy) -> str | None:
    """Return the cause if a voiceprint has too little speech for any decision. Note one with too little to accept."""
    if seconds < policy.least_seconds:
        return f"{label}: has {seconds:.2f} s of speech, and enrolment needs {policy.least_seconds:g} s"
    if seconds < (least := policy.least_seconds_to_accept):
        log.warning(f"{label}: has {seconds:.2f} s of speech, and can accept nobody until it has {least:g} s")
    return None


def admitted(model: Model, entries: Sequence[Entry], refusals: Refusals, origin: str) -> list[Row]:
    """Return the rows of the voiceprints that pass every check, with each recording once.

    `entries` are the speakers' enrolled recordings, and then their new ones. `DataError` is raised unless the
    `refusals` allow the enrolment to go on.
    """
    by_speaker = defaultdict[str, list[Entry]](list)
    for entry in refusals.passed(entries):
        by_speaker[entry.row.name].append(entry)
    for name, recordings in by_speaker.items():
        if sum(recording.label is not None for recording in recordings) <= MOST_RECORDINGS:
            by_speaker[name] = recordings = _without_repeats(recordings, origin)
        seconds = sum(recording.row.seconds for recording in recordings)
        if len(recordings) > MOST_RECORDINGS:
            refusals.refuse(name, f"a voiceprint takes at most {MOST_RECORDINGS:,} recordings; start {name}'s afresh")
        elif cause := shortfall(first_few([r.label or name for r in recordings]), seconds, model.recipe.decision):
            refusals.refuse(name, cause)
    several = [recording for recordings in by_speaker.values() if len(recordings) > 1 for recording in recordings]
    check_one_person(model, refusals.passed(several), refusals, origin)
    passed = refusals.passed([recording for recordings in by_speaker.values() for recording in recordings])
    refusals.settle(has_others=bool(passed))
    return [entry.row for entry in passed]


def check_one_person(model: Model, entries: Sequence[Entry], refusals: Refusals, origin: str) -> None:
    """Doubt each speaker who has a new recording that is not shown to be theirs.

    A voiceprint of two people accepts either, so a lack of evidence against a recording is not enough.
    """
    if not entries:
        return
    rows, labels = [entry.row for entry in entries], [entry.label or "" for entry in entries]
    names, is_enrolled = [row.name for row in rows], np.array([entry.label is None for entry in entries])
    if model.calibration is None:
        for name in _by_speaker(names, labels, ~is_enrolled):
            refusals.doubt(
                name, f"{model.origin}: has no calibration to show that {name}'s recordings are of one person"
            )
        return
    llrs = _joining_llrs(model, table_of(rows, origin), speakers_of(rows)[1], is_enrolled)
    described = [
        f"{label} ({'audio unlike any that this model was calibrated on' if np.isnan(llr) else f'ratio {llr:+.1f}'})"
        for label, llr in zip(labels, llrs.tolist(), strict=True)
    ]
    for name, doubtful in _by_speaker(names, described, ~(llrs >= LEAST_LLR_TO_JOIN)).items():
        refusals.doubt(
            name,
            f"the recordings for {name} may be of different people: joining the rest takes a log-likelihood ratio of "
            f"{LEAST_LLR_TO_JOIN:+.1f}, which is not reached by {first_few(doubtful)}",
        )


def _joining_llrs(model: Model, table: Embeddings, model_index: Integers, is_enrolled: Flags) -> Floats:
    """Return each recording's ratio (N,) against its speaker's voiceprint, or NaN if the audio is unfamiliar.

    A voiceprint starts as the enrolled recordings or, if there are none, as the longest new one. These have an infinite
    ratio. The recordings that reach `LEAST_LLR_TO_JOIN` then join it, and the rest are scored again against the larger
    voiceprint, until none joins. So new recordings cannot outvote enrolled ones, and their order does not matter.
    """
    embeddings, llrs = prepare(model, table), np.where(is_enrolled, np.inf, np.nan)
    order = np.lexsort((-embeddings.seconds, ~is_enrolled, model_index))
    llrs[order[np.unique(model_index[order], return_index=True)[1]]] = np.inf
    has_grown = np.ones(len(table), bool)
    while len(tests := np.flatnonzero(~(has_joined := llrs >= LEAST_LLR_TO_JOIN) & has_grown)):
        speakers, among_speakers = np.unique(model_index[tests], return_inverse=True)
        members = np.flatnonzero(has_joined & np.isin(model_index, speakers))
        gallery = Gallery.of(model, embeddings, members, speakers.searchsorted(model_index[members]))
        evidence = evidence_of(gallery, embeddings, tests, Pairs(among_speakers, np.arange(len(tests))))
        llrs[tests] = np.where(evidence.is_unfamiliar, np.nan, evidence.speaker_llrs)
        has_grown = np.isin(model_index, model_index[tests[llrs[tests] >= LEAST_LLR_TO_JOIN]])
    return llrs


def _without_repeats(recordings: list[Entry], origin: str) -> list[Entry]:
    """Drop recordings whose vector repeats an earlier one to within rounding, but keep any audio that they bring."""
    if len(recordings) == 1:
        return recordings
    vectors = from_blobs([recording.row.vector for recording in recordings], origin).astype(np.float64)
    lengths = (products := vectors @ vectors.T).diagonal()
    firsts = (lengths + lengths[:, None] - 2 * products <= 1e-6 * lengths).argmax(axis=1)
    distinct: dict[int, Entry] = {}
    for first, recording in zip(firsts.tolist(), recordings, strict=True):
        row, label = distinct.get(first, recording)
        distinct[first] = Entry(row._replace(audio=row.audio or recording.row.audio), label)
    return list(distinct.values())


def _by_speaker(names: Iterable[str], labels: Iterable[str], is_chosen: Flags) -> dict[str, list[str]]:
    """Group the labels of the chosen recordings by their speakers' names."""
    groups = defaultdict[str, list[str]](list)
    for name, label in compress(zip(names, labels, strict=True), is_chosen):
        groups[name].append(label)
    return groups
