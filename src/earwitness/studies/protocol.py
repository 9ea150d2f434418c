"""A study's test data and trials, read and checked before any long work."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from earwitness.audio.source import Audio
from earwitness.data.corpus import Corpus, CorpusLike, read_corpus
from earwitness.data.embeddings import Embeddings, as_embeddings
from earwitness.data.recording import Recording
from earwitness.data.trials import EnrolmentLike, Trials, TrialsLike, read_enrolment, read_trials
from earwitness.inference.pairing import Pairing, pair_up
from earwitness.runtime.arrays import Flags


@dataclass(frozen=True, eq=False)
class Protocol:
    """The test data and the trials of a study. Make one with `Protocol.read`.

    Attributes:
        recordings: The test corpus. For stored embeddings these give only the ids and labels, row for row.
        pairing: The trials, as indices among the recordings.
        trials: The trials as they were listed.
        embeddings: The test corpus, if it is stored embeddings.
    """

    recordings: list[Recording]
    pairing: Pairing
    trials: Trials
    embeddings: Embeddings | None = None

    @classmethod
    def read(
        cls,
        test: CorpusLike | Embeddings,
        trials: TrialsLike,
        enroll: EnrolmentLike | None = None,
        *,
        spoofs: bool = False,
    ) -> Protocol:
        """Read a study's tests and trials, and check that they fit together.

        Args:
            test: The enrolment and test recordings, or their stored embeddings.
            trials: The labelled trials.
            enroll: An enrolment list. Without one, a model is the recording that has its id.
            spoofs: Whether to keep the spoofed trials.

        Returns:
            The protocol.

        Raises:
            EarwitnessError: A list cannot be read, or names an id that the data lack.
        """
        listed, embeddings = read_trials(trials) if spoofs else read_trials(trials).bona_fide(), as_embeddings(test)
        corpus = _labels_of(embeddings) if embeddings else read_corpus(test)
        enrolment = None if enroll is None else read_enrolment(enroll)
        pairing = pair_up([recording.id for recording in corpus], listed, enrolment, corpus.origin)
        return cls(corpus, pairing, listed, embeddings)

    @property
    def is_target(self) -> Flags:
        """Which trials are targets."""
        return self.trials.is_target


def _labels_of(table: Embeddings) -> Corpus:
    columns = [table.labels(name).tolist() for name in ("speakers", "sessions", "genders", "attacks")]
    file, rows = Audio(Path(table.origin)), zip(table.ids.tolist(), *columns, strict=True)
    return Corpus((Recording(name, file, *(label or None for label in labels)) for name, *labels in rows), table.origin)
