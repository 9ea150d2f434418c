"""Enrolling, verifying, identifying, migrating and forgetting speakers."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.destinations import check_destination
from earwitness.data.embeddings import Embeddings, as_embeddings, read_embeddings
from earwitness.data.file_kinds import EXPORT
from earwitness.evaluation.metrics import Costs
from earwitness.inference.embedding import embed_recordings
from earwitness.inference.lookalikes import LookalikeSearch
from earwitness.inference.sources import Source, SpeechLike, completed, embed_sources, one_source, sources_for
from earwitness.inference.verdicts import Terms, Verdict, decision_threshold, located, search
from earwitness.model.bundled import choose_model, released_extractor
from earwitness.model.model import Model
from earwitness.runtime.errors import DataError, StoreError, first_few
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import log
from earwitness.runtime.threads import map_shards
from earwitness.system.system import System, extractors_of, load
from earwitness.voiceprints.enrolment import MOST_RECORDINGS, Entry, Refusals, admitted, check_speech
from earwitness.voiceprints.exports import Export, check_rows, read_export, write_export
from earwitness.voiceprints.galleries import for_storage, gallery_of, read_enrolments
from earwitness.voiceprints.kept_audio import audio_to_keep
from earwitness.voiceprints.migration import Migration, enrol_again, refresh
from earwitness.voiceprints.names import new_spelling, plain_name
from earwitness.voiceprints.rows import Fingerprints, Row, rows_of, speakers_of, table_of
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
        system: The system that makes and scores the voiceprints. By default it is the user's default model, which is
            loaded only when it is needed. A store that an earlier default made is then used with that model.
    """

    def __init__(self, path: PathLike | None = None, system: System | None = None) -> None:
        if path is None and not (path := os.environ.get("EARWITNESS_STORE")):
            from platformdirs import user_data_path

            path = user_data_path("earwitness", appauthor=False) / "voiceprints.sqlite"
        self.path, self._given = Path(path).absolute(), system
        self._lock = threading.Lock()
        self._everyone: tuple[tuple[str, str], list[str], LookalikeSearch] | None = None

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

    def kept_audio(self) -> dict[str, int]:
        """Say whose audio the store keeps.

        Returns:
            The number of recordings with audio, for each speaker who has any.

        Raises:
            StoreError: The file is not a voiceprint store.
        """
        with transaction(self.path) as store:
            return store.kept_audio()

    def enroll(
        self, name: str, *audio: SpeechLike, replace: bool = False, force: bool = False, keep_audio: bool = False
    ) -> Speaker:
        """Make a speaker's voiceprint, or add to it. A recording that it has already counts once.

        A further recording joins only if the model finds evidence that it is of the same person.

        Args:
            name: The speaker's name.
            *audio: Recordings of the speaker, in any form that `System.compare` takes.
            replace: Whether to start the voiceprint afresh, erasing the old one and its audio.
            force: Whether to enrol recordings that seem synthetic, or that are not shown to be of this person.
            keep_audio: Whether to keep the recordings in the store, so that `migrate` can enrol them again.

        Returns:
            The speaker's line of the listing.

        Raises:
            EarwitnessError: A recording is unreadable, has too little speech, or is refused. Nothing is then changed.
        """
        label = new_spelling(name := plain_name(name))
        sources = [source for speech in audio for source in sources_for(label, speech, MOST_RECORDINGS)]
        if not 0 < len(sources) <= MOST_RECORDINGS:
            raise DataError(f"a voiceprint takes 1 to {MOST_RECORDINGS:,} recordings, not {len(sources):,}")
        with transaction(self.path) as store:
            model = self._model_for(store, sources)
        table, labels = embed_sources(model, sources, spoof_check=True), list(map(str, sources))
        kept = sources if keep_audio else None
        return self._enroll(model, [name] * len(table), table, labels, kept, replace, Refusals(force))[0]

    def enroll_all(
        self,
        data: CorpusLike | Embeddings,
        *,
        replace: bool = False,
        force: bool = False,
        keep_audio: bool = False,
        skip_refused: bool = False,
        channel: int | None = None,
    ) -> list[Speaker]:
        """Enrol many speakers in one transaction, each as `enroll` would.

        Args:
            data: Stored embeddings, or recordings as for `System.embed`. They are enrolled under their speakers' names
                or, if none has a speaker, under their ids.
            replace: As for `enroll`.
            force: As for `enroll`.
            keep_audio: As for `enroll`. It needs recordings, which are all held in memory, compressed.
            skip_refused: Whether to enrol the others if some speakers are refused. A note names each of those.
            channel: The channel, from 1, of recordings that name none.

        Returns:
            The enrolled speakers' lines of the listing.

        Raises:
            EarwitnessError: The data are unreadable or another model's, or a speaker is refused. Nothing is then
                changed.
        """
        table, kept = as_embeddings(data), None
        with transaction(self.path) as store:
            model = self._model_for(store, [table])
        if table is not None and keep_audio:
            raise DataError(f"{table.origin}: holds embeddings, so there is no audio to keep; give the recordings")
        if table is None:
            assert not isinstance(data, Embeddings)
            recordings = read_corpus(data, channel)
            table = embed_recordings(model, recordings, detects=True, finds_repeats=True)
            kept = [recording.audio for recording in recordings] if keep_audio else None
        else:
            table = completed(model, table, spoof_check=True)
        if len(unnamed := table.ids[table.labels("speakers") == ""]) not in (0, len(table)):
            raise DataError(f"{table.origin}: names no speaker for {first_few(unnamed.tolist())}")
        names = list(map(plain_name, (table.ids if len(unnamed) else table.speakers).tolist()))
        return self._enroll(model, names, table, table.ids.tolist(), kept, replace, Refusals(force, skip_refused))

    def enroll_embeddings(
        self,
        embeddings: Embeddings | PathLike,
        *,
        replace: bool = False,
        force: bool = False,
        skip_refused: bool = False,
    ) -> list[Speaker]:
        """Enrol many speakers from stored embeddings. This is `enroll_all`, for a file of any name.

        Args:
            embeddings: The embeddings, or their file.
            replace: As for `enroll`.
            force: As for `enroll`.
            skip_refused: As for `enroll_all`.

        Returns:
            The enrolled speakers' lines of the listing.

        Raises:
            EarwitnessError: As for `enroll_all`.
        """
        return self.enroll_all(read_embeddings(embeddings), replace=replace, force=force, skip_refused=skip_refused)

    def verify(
        self,
        name: str,
        audio: SpeechLike,
        *,
        costs: Costs | None = None,
        threshold: float | None = None,
        spoof_check: bool = True,
        spoof_share: float | None = None,
    ) -> Verdict:
        """Decide whether a recording is of an enrolled speaker.

        Args:
            name: The speaker who is claimed.
            audio: The questioned recording, in any form that `System.compare` takes.
            costs: The prior and the costs that set the threshold, which by default is ln 99.
            threshold: The least `llr` for an accept, on the scale of `System.score`, in place of `costs`.
            spoof_check: Whether to allow for synthetic speech, if the model has a spoof detector.
            spoof_share: The prior share of spoofs among the trials to reject, if not the recipe's. Raise it if you
                expect attacks.

        Returns:
            The verdict, which is true only for an accept.

        Raises:
            EarwitnessError: Nobody has that name, the store is another extractor's, the recording cannot be read,
                or both `costs` and `threshold` are given.
        """
        name, source = plain_name(name), one_source(audio)
        terms = Terms(decision_threshold(costs, threshold), spoof_check, spoof_share)
        with transaction(self.path) as store:
            terms.check(model := self._model_for(store, [source]))
            name = store.spellings([name])[name]
            enrolments, hashes = read_enrolments(store, model, name), store.hashes(name)
        gallery, table = enrolments.gallery(model), embed_sources(model, [source], spoof_check)
        return located(model, search(gallery, source, table, lambda _: hashes, terms)[0], source)

    def identify(
        self,
        audio: SpeechLike,
        *,
        costs: Costs | None = None,
        threshold: float | None = None,
        spoof_check: bool = True,
        spoof_share: float | None = None,
    ) -> Identification:
        """Decide which enrolled speaker a recording is of, if any. The threshold rises with their number.

        Args:
            audio: The questioned recording, in any form that `System.compare` takes.
            costs: As for `verify`.
            threshold: As for `verify`. It is that for one enrolled speaker, and rises in the same way.
            spoof_check: As for `verify`.
            spoof_share: As for `verify`.

        Returns:
            The verdict on the likeliest speaker, with the name if it is an accept.

        Raises:
            EarwitnessError: Nobody is enrolled, the store is another extractor's, the recording cannot be read,
                or both `costs` and `threshold` are given.
        """
        source, terms = one_source(audio), Terms(decision_threshold(costs, threshold), spoof_check, spoof_share)
        with transaction(self.path) as store:
            terms.check(model := self._model_for(store, [source]))
        table = embed_sources(model, [source], spoof_check)
        with transaction(self.path) as store:
            self._check(store, model)
            with self._lock:
                state = store.revision(), model.fingerprint
                if not self._everyone or self._everyone[0] != state:
                    enrolments = read_enrolments(store, model)
                    everyone = LookalikeSearch.of(enrolments.gallery(model), enrolments.table, enrolments.model_index)
                    self._everyone = state, enrolments.names, everyone
                _, names, everyone = self._everyone
            verdict, best = everyone.identify(
                lambda gallery: search(gallery, source, table, lambda at: store.hashes(names[at]), terms),
                terms.threshold,
            )
        verdict = located(model, verdict, source)
        candidates = tuple(Candidate(names[at], llr) for at, llr in best.items())
        name = candidates[0].name if verdict else None
        return Identification(**vars(verdict), name=name, candidates=candidates, enrolled=len(names))

    def forget(self, name: str) -> None:
        """Erase a speaker from the file, with any audio, leaving no trace. This needs no model.

        Args:
            name: The speaker's name.

        Raises:
            StoreError: Nobody has that name.
        """
        name = plain_name(name)
        missing = StoreError(f"{self.path}: nobody is enrolled as {name}")
        if not self.path.exists():
            raise missing
        with transaction(self.path, writes=True) as store:
            if not store.delete(store.spellings([name])[name]):
                raise missing
            if alike := [other.name for other in store.listing() if new_spelling(other.name) == new_spelling(name)]:
                log.warning(f"{self.path}: still has names that read as {name}: {first_few(list(map(ascii, alike)))}")
        self._everyone = None

    def migrate(self, *, drop_missing: bool = False) -> Migration:
        """Move the store to this object's `system`, by enrolling every speaker again from the kept audio.

        Everyone is moved in one transaction, or nobody is. If the system can score the voiceprints as they are, no
        audio is needed, and only their cohort moments are computed again.

        Args:
            drop_missing: Whether to erase recordings that have no usable audio, and speakers who have no others.

        Returns:
            The speakers, and what was erased.

        Raises:
            EarwitnessError: Nobody is enrolled, some recordings have no usable audio and `drop_missing` is not set, or
                the store was changed meanwhile. Nothing is then changed.
        """
        with transaction(self.path) as store:
            if (made_by := store.fingerprints()) is None:
                raise StoreError(f"{self.path}: nobody is enrolled")
        if not self._with_extractor(made_by).fit(model := self.system.model):
            return enrol_again(self.path, model, drop_missing)
        with transaction(self.path, writes=True) as store:
            self._check(store, model)
            return refresh(store, model)

    def export(self, path: PathLike, *names: str, keep_audio: bool = False, force: bool = False) -> list[Speaker]:
        """Write voiceprints to one file, which only its owner can read. This needs no model.

        Args:
            path: The file, which by convention ends in `.voiceprints`.
            *names: The speakers to export. With none, everyone is exported.
            keep_audio: Whether to include the audio that the store keeps. Otherwise the file holds none.
            force: Whether to replace a file that is not an earlier export.

        Returns:
            The exported speakers' lines of the listing.

        Raises:
            EarwitnessError: A name or anyone at all is missing, or the file cannot be written or is of another kind.
        """
        check_destination(path, kind=EXPORT, force=force)
        with transaction(self.path) as store:
            chosen: Sequence[str | None] = sorted(set(store.spellings(map(plain_name, names)).values())) or [None]
            speakers = [speaker for name in chosen for speaker in store.listing(name)]
            changed = {speaker.name: speaker.changed for speaker in speakers}
            if missing := [name for name in chosen if name and name not in changed]:
                raise StoreError(f"{self.path}: nobody is enrolled as {first_few(missing)}")
            if (made_by := store.fingerprints()) is None:
                raise StoreError(f"{self.path}: nobody is enrolled")
            rows = [row for name in chosen for row in store.read(name, audio=keep_audio)]
            if not keep_audio and any(map(store.kept_audio, chosen)):
                log.warning(f"{path}: leaves out the audio that the store keeps; --keep-audio would include it")
        made_by = self._with_extractor(made_by)
        if self._given and made_by.fit(self._given.model):  # the model may know the extractor of a version 1 store
            made_by = Fingerprints.of(self._given.model)
        write_export(path, Export(made_by, changed, rows))
        return speakers

    def import_(self, path: PathLike, *, replace: bool = False) -> list[Speaker]:
        """Add the voiceprints of an export to this store, all of them or none, with any audio that it holds.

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
            spellings = store.spellings(names)
            if not replace and (taken := list(filter(store.has, spellings.values()))):
                raise StoreError(
                    f"{self.path}: already has {first_few(taken)}; nothing was imported; --replace would replace them"
                )
            counts = Counter(spellings.values())  # names that read the same may be different people, so they stay apart
            spellings = {name: spelling if counts[spelling] == 1 else name for name, spelling in spellings.items()}
            rows, names = [row._replace(name=spellings[row.name]) for row in rows], list(spellings.values())
            _note_lost_audio(store, rows)
            store.put(names, rows, {spellings[name]: time for name, time in changed.items()})
            store.write_moments(names, moments, model)
            return [store.listing(name)[0] for name in sorted(names)]

    def _enroll(
        self,
        model: Model,
        names: Sequence[str],
        table: Embeddings,
        labels: Sequence[str],
        kept: Sequence[Source] | None,
        replace: bool,
        refusals: Refusals,
    ) -> list[Speaker]:
        """Enrol each row of the table, for the speaker that `names` gives it. Every enrolment ends here.

        `labels` are what to call the rows in messages, and `kept` are their recordings if the audio is to be kept.
        """
        audio = [None] * len(table) if kept is None else list(map_shards(audio_to_keep, kept))
        with transaction(self.path, writes=True) as store:
            self._check(store, model)
            spellings, origin = store.spellings(names), str(self.path)
            names = [spellings[name] for name in names]
            check_speech(names, table, labels, model.recipe.decision, refusals)
            enrolled = [] if replace else list(filter(store.has, dict.fromkeys(names)))
            entries = [Entry(row, None) for name in enrolled for row in store.read(name, audio=True)]
            new = zip(rows_of(names, for_storage(model, table)), audio, labels, strict=True)
            entries += [Entry(row._replace(audio=content), label) for row, content, label in new]
            names, model_index = speakers_of(rows := admitted(model, entries, refusals, origin))
            _note_lost_audio(store, rows)
            store.put(names, rows, is_addition=not replace)
            store.write_moments(names, gallery_of(model, table_of(rows, origin), model_index).moments, model)
            return [store.listing(name)[0] for name in sorted(names)]

    def _model_for(self, store: Transaction, inputs: Sequence[object], *more: tuple[str, str | None]) -> Model:
        """Return the model for this store and these inputs. `more` are further origins, each with its extractor."""
        stored = extractors_of(inputs)
        extractors, for_audio = [*stored, *more], len(stored) < len(inputs)
        if made_by := store.fingerprints():
            extractors.append((str(self.path), self._with_extractor(made_by).extractor))
        maker = made_by.model if made_by else None
        model = choose_model(self.system.model, self.system.earlier, extractors, maker, for_audio)
        self._check(store, model)
        return model

    def _check(self, store: Transaction, model: Model) -> None:
        """Refuse a store that this model cannot score. A writer asks again, as another may have filled it meanwhile."""
        if made_by := store.fingerprints():
            self._with_extractor(made_by).check(model, self.path)

    def _with_extractor(self, made_by: Fingerprints) -> Fingerprints:
        """Fill in the extractor where only the model was recorded, if that is a released model."""
        earlier = self._given.earlier if self._given else ()
        return made_by._replace(extractor=made_by.extractor or released_extractor(made_by.model, earlier))


def _note_lost_audio(store: Transaction, rows: Sequence[Row]) -> None:
    """Name the speakers who have kept audio now, and whom `migrate` could not move whole once these rows are stored."""
    if names := list(filter(store.kept_audio, dict.fromkeys(row.name for row in rows if not row.audio))):
        log.warning(f"{store.path}: will lack audio of {first_few(names)}, which migrate needs; see --keep-audio")
