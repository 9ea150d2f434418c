"""Enrolling, verifying, identifying and forgetting speakers."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness.data.embeddings import Embeddings, read_embeddings
from earwitness.evaluation.metrics import DEFAULT_COSTS, Costs
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import prepare
from earwitness.inference.sources import SpeechLike, completed, embed_sources, one_source, sources_for
from earwitness.inference.verdicts import Verdict, against_everyone, decide
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import DataError, StoreError
from earwitness.runtime.files import PathLike
from earwitness.system.system import System, load
from earwitness.voiceprints.enrolment import MOST_RECORDINGS, check_enough, check_one_person, check_speech, plain_name
from earwitness.voiceprints.store import Enrolments, Speaker, transaction

_CANDIDATES = 5


class Candidate(NamedTuple):
    """An enrolled speaker, and the log-likelihood ratio of that speaker against someone else."""

    name: str
    speaker_llr: float


@dataclass(frozen=True)
class Identification(Verdict):
    """The verdict on the likeliest of the enrolled speakers.

    Attributes:
        name: That speaker's name if the verdict is an accept, and otherwise None.
        candidates: The five likeliest speakers, best first, each with `name` and `speaker_llr`.
        enrolled: The number of speakers in the store.
    """

    name: str | None
    candidates: tuple[Candidate, ...]
    enrolled: int

    def as_dict(self) -> dict[str, object]:
        """Return the fields as a dictionary, which is what `--json` prints."""
        return super().as_dict() | {"candidates": [candidate._asdict() for candidate in self.candidates]}

    def __str__(self) -> str:
        nearest = ", ".join(f"{name} {llr:+.1f}" for name, llr in self.candidates)
        ranking = f"\n  likeliest of {self.enrolled:,}: {nearest}" if nearest else ""
        return f"{'nobody' if self.name is None else self.name}\n{super().__str__()}{ranking}"


class Voiceprints:
    """A store of enrolled speakers, which threads and processes may share.

    Args:
        path: The SQLite file. By default it is `EARWITNESS_STORE`, or else a file in the user's data folder.
        system: The system that makes and scores the voiceprints. By default it is the bundled model, which is loaded
            only when it is needed.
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
        """The system that makes and scores the voiceprints."""
        return self._given or load()

    def speakers(self) -> list[Speaker]:
        """List the enrolled speakers.

        Returns:
            Each speaker's `name`, `recordings`, `speech_seconds` and time of the last change, in order of name.

        Raises:
            StoreError: The file is not a voiceprint store.
        """
        with transaction(self.path) as store:
            return store.listing()

    def enroll(self, name: str, *audio: SpeechLike, replace: bool = False, force: bool = False) -> Speaker:
        """Make a speaker's voiceprint, or add to it. A recording that it has already counts once.

        Args:
            name: The speaker's name.
            *audio: Recordings of the speaker, in any form that `System.compare` takes.
            replace: Whether to start the voiceprint afresh.
            force: Whether to take recordings that seem synthetic, or of different people.

        Returns:
            The speaker's line of the listing.

        Raises:
            EarwitnessError: A recording is unreadable, has too little speech, or is refused. Nothing is then changed.
        """
        name, model = plain_name(name), self.system.model
        sources = [source for speech in audio for source in sources_for(name, speech, MOST_RECORDINGS)]
        if not 0 < len(sources) <= MOST_RECORDINGS:
            raise DataError(f"a voiceprint takes 1 to {MOST_RECORDINGS:,} recordings, not {len(sources):,}")
        table, labels = embed_sources(model, sources, spoof_check=True), list(map(str, sources))
        check_speech(table, labels, model.recipe.decision, force)
        table = self._for_storage(table)
        with transaction(self.path, writes=True) as store:
            store.check_model(model)
            if not replace and (earlier := store.read(name)):
                labels = [f"enrolled recording {row + 1}" for row in range(len(earlier.embeddings))] + labels
                table = Embeddings.joined([earlier.embeddings, table.replace(ids="new " + table.ids)])
            if len(rows := _distinct_rows(table.vectors)) > MOST_RECORDINGS:
                raise DataError(f"a voiceprint takes at most {MOST_RECORDINGS:,} recordings; start {name}'s afresh")
            check_one_person(model, name, table := table.take(rows), [labels[row] for row in rows], force)
            store.write(self._enrolments([name], table, np.zeros(len(rows), np.intp)), model)
            return store.listing(name)[0]

    def enroll_embeddings(self, embeddings: Embeddings | PathLike) -> None:
        """Enrol many speakers at once, each in place of any voiceprint of the same name.

        That a speaker's recordings are of one person is taken on trust.

        Args:
            embeddings: Stored embeddings. They are enrolled under their `speakers`, or else under their ids.

        Raises:
            EarwitnessError: The embeddings are another model's, or some are spoofs or have too little speech.
        """
        model, policy = self.system.model, self.system.recipe.decision
        table = completed(model, read_embeddings(embeddings), spoof_check=True)
        check_speech(table, table.ids.tolist(), policy, force=False)
        labels = table.arrays.get("speakers", table.ids).tolist()
        names, model_index = np.unique(list(map(plain_name, labels)), return_inverse=True)
        for name, seconds in zip(names, np.bincount(model_index, table.seconds), strict=True):
            check_enough(f"{table.origin}: {name}", seconds, policy)
        enrolments = self._enrolments(names.tolist(), self._for_storage(table), model_index)
        with transaction(self.path, writes=True) as store:
            store.check_model(model)
            store.write(enrolments, model)

    def verify(
        self, name: str, audio: SpeechLike, *, costs: Costs = DEFAULT_COSTS, spoof_check: bool = True
    ) -> Verdict:
        """Decide whether a recording is of an enrolled speaker.

        Args:
            name: The speaker who is claimed.
            audio: The questioned recording, in any form that `System.compare` takes.
            costs: The prior and the costs that set the threshold, which by default is ln 99.
            spoof_check: Whether to allow for synthetic speech, if the model has a spoof detector.

        Returns:
            The verdict, which is true only for an accept.

        Raises:
            EarwitnessError: Nobody has that name, the store is another model's, or the recording cannot be read.
        """
        name, source, model = plain_name(name), one_source(audio), self.system.model
        with transaction(self.path) as store:
            store.check_model(model)
            if (enrolments := store.read(name)) is None:
                raise StoreError(f"{self.path}: nobody is enrolled as {name}")
        gallery = self._gallery(*enrolments[1:])
        test = prepare(model, embed_sources(model, [source], spoof_check), spoof_check=spoof_check)
        return decide(gallery, against_everyone(gallery, test, 0), 0, float(test.seconds[0]), [source], costs)

    def identify(self, audio: SpeechLike, *, costs: Costs = DEFAULT_COSTS, spoof_check: bool = True) -> Identification:
        """Decide which enrolled speaker a recording is of, if any. The threshold rises with their number.

        Args:
            audio: The questioned recording, in any form that `System.compare` takes.
            costs: As for `verify`.
            spoof_check: As for `verify`.

        Returns:
            The verdict on the likeliest speaker, with the name if it is an accept.

        Raises:
            EarwitnessError: Nobody is enrolled, the store is another model's, or the recording cannot be read.
        """
        source, model = one_source(audio), self.system.model
        with self._lock, transaction(self.path) as store:
            revision = store.check_model(model)
            if not self._everyone or self._everyone[0] != revision:
                if (enrolments := store.read()) is None:
                    raise StoreError(f"{self.path}: nobody is enrolled")
                self._everyone = revision, enrolments.names, self._gallery(*enrolments[1:])
            _, names, gallery = self._everyone
        test = prepare(model, embed_sources(model, [source], spoof_check), spoof_check=spoof_check)
        evidence, seconds = against_everyone(gallery, test, 0), float(test.seconds[0])
        best = np.argpartition(-evidence.speaker_llrs, np.arange(count := min(_CANDIDATES, len(names))))[:count]
        verdict = decide(gallery, evidence, int(best[0]), seconds, [source], costs)
        candidates = tuple(Candidate(names[at], float(evidence.speaker_llrs[at])) for at in best if seconds)
        name = names[best[0]] if verdict else None
        return Identification(**vars(verdict), name=name, candidates=candidates, enrolled=len(names))

    def forget(self, name: str) -> None:
        """Erase a speaker from the file, leaving no trace. This needs no model.

        Args:
            name: The speaker's name.

        Raises:
            StoreError: Nobody has that name.
        """
        name = plain_name(name)
        missing = StoreError(f"{self.path}: nobody is enrolled as {name}")
        if not self.path.exists():
            raise missing
        with transaction(self.path, writes=True, rebuilds=True) as store:
            if not store.delete(name):
                raise missing
        self._everyone = None

    def _for_storage(self, table: Embeddings) -> Embeddings:
        """Keep only the arrays that scoring needs."""
        arrays, kept = dict(table.arrays), ["seconds", "fit", "narrow", "genuine"]
        if "covariances" in arrays:
            arrays.setdefault("variances", arrays["covariances"].diagonal(axis1=1, axis2=2))
        if self.system.recipe.scoring.needs_posteriors:
            kept += ["counts" if any(e.uncertainty_size for e in self.system.model.extractors) else "variances"]
        return Embeddings(table.ids, table.vectors, **{name: arrays[name] for name in kept if name in arrays})

    def _enrolments(self, names: list[str], table: Embeddings, model_index: Integers) -> Enrolments:
        return Enrolments(names, table, model_index, self._gallery(table, model_index).moments)

    def _gallery(self, table: Embeddings, model_index: Integers, moments: Floats | None = None) -> Gallery:
        embeddings = prepare(self.system.model, table, spoof_check=True)
        return Gallery.of(self.system.model, embeddings, np.arange(len(table)), model_index, moments=moments)


def _distinct_rows(vectors: Floats) -> Integers:
    """Return the rows that do not repeat an earlier one, to within rounding."""
    products = vectors.astype(np.float64) @ vectors.T
    lengths = products.diagonal()
    return np.flatnonzero(~np.tril(lengths + lengths[:, None] - 2 * products < 1e-6 * lengths, -1).any(axis=1))
