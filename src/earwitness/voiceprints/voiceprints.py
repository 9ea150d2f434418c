"""Enrolling, verifying, identifying and forgetting speakers."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness.data.embeddings import Embeddings, read_embeddings
from earwitness.evaluation.metrics import Costs
from earwitness.inference.gallery import Gallery
from earwitness.inference.sources import SpeechLike, completed, embed_sources, one_source, sources_for
from earwitness.inference.verdicts import Verdict, decision_threshold, search
from earwitness.model.bundled import choose_model, released_extractor
from earwitness.model.model import Model
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import DataError, StoreError, first_few
from earwitness.runtime.files import PathLike
from earwitness.system.system import System, extractors_of, load
from earwitness.voiceprints.enrolment import MOST_RECORDINGS, check_enough, check_one_person, check_speech, plain_name
from earwitness.voiceprints.exports import Export, check_rows, read_export, write_export
from earwitness.voiceprints.galleries import for_storage, gallery_of, read_enrolments
from earwitness.voiceprints.rows import Fingerprints, rows_of, speakers_of, table_of
from earwitness.voiceprints.store import Speaker, Transaction, transaction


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

    A store belongs to an extractor, so a model that was recalibrated or adapted still opens it.

    Args:
        path: The SQLite file. By default it is `EARWITNESS_STORE`, or else a file in the user's data folder.
        system: The system that makes and scores the voiceprints. By default it is the bundled model, which is loaded
            only when it is needed. A store that an earlier release's bundled model made is then used with that model.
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
        name = plain_name(name)
        sources = [source for speech in audio for source in sources_for(name, speech, MOST_RECORDINGS)]
        if not 0 < len(sources) <= MOST_RECORDINGS:
            raise DataError(f"a voiceprint takes 1 to {MOST_RECORDINGS:,} recordings, not {len(sources):,}")
        with transaction(self.path) as store:
            model = self._model_for(store, sources)
        table, labels = embed_sources(model, sources, spoof_check=True), list(map(str, sources))
        check_speech(table, labels, model.recipe.decision, force)
        rows = list(rows_of([name] * len(table), for_storage(model, table)))
        with transaction(self.path, writes=True) as store:
            self._check(store, model)
            earlier = [] if replace else store.read(name)
            labels = [f"enrolled recording {at + 1}" for at in range(len(earlier))] + labels
            table = table_of(rows := earlier + rows, str(self.path))
            if len(kept := _distinct_rows(table.vectors)) > MOST_RECORDINGS:
                raise DataError(f"a voiceprint takes at most {MOST_RECORDINGS:,} recordings; start {name}'s afresh")
            moments = gallery_of(model, table := table.take(kept), np.zeros(len(kept), np.intp)).moments
            check_one_person(model, name, table, [labels[at] for at in kept], force)
            store.write([name], [rows[at] for at in kept], moments, model)
            return store.listing(name)[0]

    def enroll_embeddings(self, embeddings: Embeddings | PathLike) -> None:
        """Enrol many speakers at once, each in place of any voiceprint of the same name.

        That a speaker's recordings are of one person is taken on trust.

        Args:
            embeddings: Stored embeddings. They are enrolled under their `speakers`, or else under their ids.

        Raises:
            EarwitnessError: The embeddings are another model's, or some are spoofs or have too little speech.
        """
        table = read_embeddings(embeddings)
        with transaction(self.path) as store:
            model = self._model_for(store, [table])
        table, policy = completed(model, table, spoof_check=True), model.recipe.decision
        check_speech(table, table.ids.tolist(), policy, force=False)
        labels = table.arrays.get("speakers", table.ids).tolist()
        names, model_index = np.unique(list(map(plain_name, labels)), return_inverse=True)
        for name, seconds in zip(names, np.bincount(model_index, table.seconds), strict=True):
            check_enough(f"{table.origin}: {name}", seconds, policy)
        moments = gallery_of(model, table := for_storage(model, table), model_index).moments
        with transaction(self.path, writes=True) as store:
            self._check(store, model)
            store.write(names.tolist(), rows_of(names[model_index].tolist(), table), moments, model)

    def verify(
        self,
        name: str,
        audio: SpeechLike,
        *,
        costs: Costs | None = None,
        threshold: float | None = None,
        spoof_check: bool = True,
    ) -> Verdict:
        """Decide whether a recording is of an enrolled speaker.

        Args:
            name: The speaker who is claimed.
            audio: The questioned recording, in any form that `System.compare` takes.
            costs: The prior and the costs that set the threshold, which by default is ln 99.
            threshold: The least `llr` for an accept, on the scale of `System.score`, in place of `costs`.
            spoof_check: Whether to allow for synthetic speech, if the model has a spoof detector.

        Returns:
            The verdict, which is true only for an accept.

        Raises:
            EarwitnessError: Nobody has that name, the store is another extractor's, the recording cannot be read,
                or both `costs` and `threshold` are given.
        """
        name, source, threshold = plain_name(name), one_source(audio), decision_threshold(costs, threshold)
        with transaction(self.path) as store:
            model = self._model_for(store, [source])
            enrolments, hashes = read_enrolments(store, model, name), store.hashes(name)
        gallery, table = enrolments.gallery(model), embed_sources(model, [source], spoof_check)
        return search(gallery, source, table, lambda _: hashes, threshold, spoof_check)[0]

    def identify(
        self, audio: SpeechLike, *, costs: Costs | None = None, threshold: float | None = None, spoof_check: bool = True
    ) -> Identification:
        """Decide which enrolled speaker a recording is of, if any. The threshold rises with their number.

        Args:
            audio: The questioned recording, in any form that `System.compare` takes.
            costs: As for `verify`.
            threshold: As for `verify`. It is that for one enrolled speaker, and rises in the same way.
            spoof_check: As for `verify`.

        Returns:
            The verdict on the likeliest speaker, with the name if it is an accept.

        Raises:
            EarwitnessError: Nobody is enrolled, the store is another extractor's, the recording cannot be read,
                or both `costs` and `threshold` are given.
        """
        source, threshold = one_source(audio), decision_threshold(costs, threshold)
        with transaction(self.path) as store:
            model = self._model_for(store, [source])
        table = embed_sources(model, [source], spoof_check)
        with transaction(self.path) as store:
            self._check(store, model)
            with self._lock:
                if not self._everyone or self._everyone[0] != store.revision():
                    enrolments = read_enrolments(store, model)
                    self._everyone = store.revision(), enrolments.names, enrolments.gallery(model)
                _, names, gallery = self._everyone
            verdict, best = search(gallery, source, table, lambda at: store.hashes(names[at]), threshold, spoof_check)
        candidates = tuple(Candidate(names[at], llr) for at, llr in best.items())
        name = candidates[0].name if verdict else None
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

    def export(self, path: PathLike, *names: str) -> list[Speaker]:
        """Write voiceprints to one file, which only its owner can read and which holds no audio. This needs no model.

        Args:
            path: The file, which by convention ends in `.voiceprints`. If it exists, it must be an earlier export.
            *names: The speakers to export. With none, everyone is exported.

        Returns:
            The exported speakers' lines of the listing.

        Raises:
            EarwitnessError: A name or anyone at all is missing, or the file cannot be written or is of another kind.
        """
        chosen: Sequence[str | None] = sorted(set(map(plain_name, names))) or [None]
        with transaction(self.path) as store:
            speakers = [speaker for name in chosen for speaker in store.listing(name)]
            changed = {speaker.name: speaker.changed for speaker in speakers}
            if missing := [name for name in chosen if name and name not in changed]:
                raise StoreError(f"{self.path}: nobody is enrolled as {first_few(missing)}")
            if (made_by := store.fingerprints()) is None:
                raise StoreError(f"{self.path}: nobody is enrolled")
            rows = [row for name in chosen for row in store.read(name)]
        made_by = self._with_extractor(made_by)
        if self._given and made_by.fit(self._given.model):  # the model may know the extractor of a version 1 store
            made_by = Fingerprints.of(self._given.model)
        write_export(path, Export(made_by, changed, rows))
        return speakers

    def import_(self, path: PathLike, *, replace: bool = False) -> list[Speaker]:
        """Add the voiceprints of an export to this store, all of them or none.

        Args:
            path: A file that `export` wrote.
            replace: Whether a voiceprint takes the place of one that has its name. The two are never merged.

        Returns:
            The imported speakers' lines of the listing.

        Raises:
            EarwitnessError: The file is damaged or another extractor's, or a name is taken and `replace` is not set.
        """
        made_by, changed, rows = read_export(path)
        made_by, origin = self._with_extractor(made_by), str(path)
        with transaction(self.path) as store:
            model = self._model_for(store, [], (origin, made_by.extractor))
        made_by.check(model, origin)
        check_rows(rows, model, origin)
        names, model_index = speakers_of(rows)
        moments = gallery_of(model, table_of(rows, origin), model_index).moments
        with transaction(self.path, writes=True) as store:
            self._check(store, model)
            if not replace and (taken := [name for name in names if store.listing(name)]):
                raise StoreError(
                    f"{self.path}: already has {first_few(taken)}; nothing was imported; --replace would replace them"
                )
            store.write(names, rows, moments, model, changed)
            return [store.listing(name)[0] for name in sorted(names)]

    def _model_for(self, store: Transaction, inputs: Sequence[object], *more: tuple[str, str | None]) -> Model:
        """Return the model for this store and these inputs. `more` are further origins, each with its extractor."""
        extractors = [*extractors_of(inputs), *more]
        if made_by := store.fingerprints():
            extractors.append((str(self.path), self._with_extractor(made_by).extractor))
        self._check(store, model := choose_model(self.system.model, self.system.earlier, extractors))
        return model

    def _check(self, store: Transaction, model: Model) -> None:
        """Refuse a store that this model cannot score. A writer asks again, as another may have filled it meanwhile."""
        if made_by := store.fingerprints():
            self._with_extractor(made_by).check(model, self.path)

    def _with_extractor(self, made_by: Fingerprints) -> Fingerprints:
        """Fill in the extractor where only the model was recorded, if that is a released model."""
        earlier = self._given.earlier if self._given else ()
        return made_by._replace(extractor=made_by.extractor or released_extractor(made_by.model, earlier))


def _distinct_rows(vectors: Floats) -> Integers:
    """Return the rows that do not repeat an earlier one, to within rounding."""
    products = vectors.astype(np.float64) @ vectors.T
    lengths = products.diagonal()
    return np.flatnonzero(~np.tril(lengths + lengths[:, None] - 2 * products < 1e-6 * lengths, -1).any(axis=1))
