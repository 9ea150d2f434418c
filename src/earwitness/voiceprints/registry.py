"""Enrolling, verifying, identifying and forgetting speakers."""

import os
import threading
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness.data.embeddings import Embeddings, read_embeddings
from earwitness.evaluation.metrics import DEFAULT_COSTS, Costs
from earwitness.runtime.arrays import Integers
from earwitness.runtime.errors import DataError, StoreError
from earwitness.runtime.files import PathLike
from earwitness.system.acceptance import accepted
from earwitness.system.model import System
from earwitness.system.routing import Gallery
from earwitness.system.sources import SpeechLike, hear, one_source, sources_for, trusted
from earwitness.system.storage import load
from earwitness.verdicts import Verdict, against_all, decide, seconds_of
from earwitness.voiceprints.enrolment import MOST_RECORDINGS, check_enough, check_one_person, check_speech, plain_name
from earwitness.voiceprints.store import Prints, Speaker, transaction

_CANDIDATES = 5


class Candidate(NamedTuple):
    name: str
    speaker_llr: float


@dataclass(frozen=True)
class Identification(Verdict):
    """The verdict on the likeliest of those ``enrolled``. ``name`` is None, for nobody, unless it is an accept."""

    name: str | None
    candidates: tuple[Candidate, ...]
    enrolled: int

    def as_dict(self) -> dict[str, object]:
        return super().as_dict() | {"candidates": [each._asdict() for each in self.candidates]}

    def __str__(self) -> str:
        nearest = ", ".join(f"{name} {llr:+.1f}" for name, llr in self.candidates)
        ranking = f"\n  likeliest of {self.enrolled:,}: {nearest}" if nearest else ""
        return f"{'nobody' if self.name is None else self.name}\n{super().__str__()}{ranking}"


class Voiceprints:
    """A store of enrolled speakers. Threads and processes may share it.

    With no ``path`` it is ``EARWITNESS_STORE``, or else in the user's data folder. With no ``system`` it uses the
    bundled model, which is loaded only when needed.
    """

    def __init__(self, path: PathLike | None = None, system: System | None = None) -> None:
        if path is None and not (path := os.environ.get("EARWITNESS_STORE")):
            from platformdirs import user_data_path

            path = user_data_path("earwitness", appauthor=False) / "voiceprints.sqlite"
        self.path, self._given = Path(path).absolute(), system
        self._lock = threading.Lock()
        self._everyone: tuple[str, list[str], Gallery] | None = None

    @cached_property
    def system(self) -> System:
        return self._given or load()

    def speakers(self) -> list[Speaker]:
        with transaction(self.path) as store:
            return store.listing()

    def enroll(self, name: str, *audio: SpeechLike, replace: bool = False, force: bool = False) -> Speaker:
        """Add recordings to a speaker's voiceprint, or ``replace`` it. A recording that it has already counts once.

        Recordings that are plainly synthetic, or of different people, are refused unless ``force`` is set.
        """
        name = plain_name(name)
        sources = [source for each in audio for source in sources_for(name, each, MOST_RECORDINGS)]
        if not 0 < len(sources) <= MOST_RECORDINGS:
            raise DataError(f"a voiceprint takes 1 to {MOST_RECORDINGS:,} recordings, not {len(sources):,}")
        heard, labels = hear(self.system, sources, spoof_check=True), list(map(str, sources))
        check_speech(heard, labels, force)
        embeddings = self._kept(heard)
        with transaction(self.path, writes=True) as store:
            store.check_model(self.system.fingerprint, self.system.origin)
            if not replace and (earlier := store.read(name)):
                labels = [f"enrolled recording {row + 1}" for row in range(len(earlier.model_index))] + labels
                embeddings = _joined(earlier.embeddings, embeddings)
            rows = _distinct(embeddings)
            if len(rows) > MOST_RECORDINGS:
                raise DataError(f"a voiceprint takes at most {MOST_RECORDINGS:,} recordings; start {name}'s afresh")
            embeddings = embeddings.take(rows)
            check_one_person(self.system, name, embeddings, [labels[row] for row in rows], force)
            store.write(self._prints([name], embeddings, np.zeros(len(rows), np.intp)), self.system.fingerprint)
            return store.listing(name)[0]

    def enroll_embeddings(self, embeddings: Embeddings | PathLike) -> None:
        """Enrol many speakers at once from stored embeddings, under their ``speakers`` or else their ids.

        Each replaces any voiceprint of its name. That a speaker's recordings are of one person is taken on trust.
        """
        system, given = self.system, trusted(self.system, read_embeddings(embeddings), spoof_check=True)
        check_speech(given, given.ids.tolist(), force=False)
        labels = given.ids if given.speakers is None else given.speakers
        names, model_index = np.unique([plain_name(label) for label in labels.tolist()], return_inverse=True)
        assert given.seconds is not None
        for name, seconds in zip(names, np.bincount(model_index, given.seconds), strict=True):
            check_enough(f"{given.origin}: {name}", seconds)
        prints = self._prints(names.tolist(), self._kept(given), model_index)
        with transaction(self.path, writes=True) as store:
            store.check_model(system.fingerprint, system.origin)
            store.write(prints, system.fingerprint)

    def verify(
        self, name: str, audio: SpeechLike, *, costs: Costs = DEFAULT_COSTS, spoof_check: bool = True
    ) -> Verdict:
        """Is this the enrolled speaker?"""
        name, source = plain_name(name), one_source(audio)
        with transaction(self.path) as store:
            store.check_model(self.system.fingerprint, self.system.origin)
            if (prints := store.read(name)) is None:
                raise StoreError(f"{self.path}: nobody is enrolled as {name}")
        gallery, heard = self._gallery(prints), hear(self.system, [source], spoof_check)
        return decide(gallery, against_all(gallery, heard, 0, spoof_check), 0, seconds_of(heard, 0), [source], costs)

    def identify(self, audio: SpeechLike, *, costs: Costs = DEFAULT_COSTS, spoof_check: bool = True) -> Identification:
        """Which enrolled speaker is this, if any? The threshold rises with their number."""
        source = one_source(audio)
        with self._lock, transaction(self.path) as store:
            revision = store.check_model(self.system.fingerprint, self.system.origin)
            if not self._everyone or self._everyone[0] != revision:
                if (prints := store.read()) is None:
                    raise StoreError(f"{self.path}: nobody is enrolled")
                self._everyone = revision, prints.names, self._gallery(prints)
            _, names, gallery = self._everyone
        heard = hear(self.system, [source], spoof_check)
        evidence, seconds = against_all(gallery, heard, 0, spoof_check), seconds_of(heard, 0)
        best = np.argpartition(-evidence.speaker, np.arange(count := min(_CANDIDATES, len(names))))[:count]
        verdict = decide(gallery, evidence, int(best[0]), seconds, [source], costs, among=len(names))
        candidates = tuple(Candidate(names[at], float(evidence.speaker[at])) for at in best if seconds)
        return Identification(
            **vars(verdict), name=names[best[0]] if verdict else None, candidates=candidates, enrolled=len(names)
        )

    def forget(self, name: str) -> None:
        """Erase a speaker from the file. It takes no model."""
        name = plain_name(name)
        missing = StoreError(f"{self.path}: nobody is enrolled as {name}")
        if not self.path.exists():
            raise missing
        with transaction(self.path, writes=True, rebuilds=True) as store:
            if not store.delete(name):
                raise missing
        self._everyone = None

    def _kept(self, embeddings: Embeddings) -> Embeddings:
        """Only what scoring needs."""
        kept = ["seconds", "fit", "narrow", "genuine"]
        if self.system.recipe.scoring.needs_posteriors:
            kept += ["counts"] if any(stream.components for stream in self.system.streams.values()) else []
            if embeddings.variances is None and embeddings.covariances is not None:
                embeddings = replace(embeddings, variances=embeddings.covariances.diagonal(axis1=1, axis2=2))
            kept += ["variances"] if "counts" not in kept else []
        return Embeddings(embeddings.ids, embeddings.vectors, **{name: getattr(embeddings, name) for name in kept})

    def _prints(self, names: list[str], embeddings: Embeddings, model_index: Integers) -> Prints:
        gallery = Gallery.of(
            self.system, embeddings, np.arange(len(model_index)), model_index, self.system.recipe.scoring
        )
        return Prints(names, embeddings, model_index, gallery.moments)

    def _gallery(self, prints: Prints) -> Gallery:
        system, rows = self.system, np.arange(len(prints.model_index))
        embeddings = accepted(system, prints.embeddings, system.recipe.scoring)
        return Gallery.of(system, embeddings, rows, prints.model_index, system.recipe.scoring, prints.moments)


def _joined(earlier: Embeddings, later: Embeddings) -> Embeddings:
    return Embeddings.joined([earlier, replace(later, ids=np.char.add("new ", later.ids))])


def _distinct(embeddings: Embeddings) -> Integers:
    """The rows that do not repeat an earlier one, to within rounding."""
    vectors = embeddings.vectors.astype(np.float64)
    products = vectors @ vectors.T
    lengths = products.diagonal()
    return np.flatnonzero(~np.tril(lengths + lengths[:, None] - 2 * products < 1e-6 * lengths, -1).any(axis=1))
