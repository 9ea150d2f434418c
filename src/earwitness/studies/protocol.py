"""A study's test data and trials, read and checked before any long work."""

from dataclasses import dataclass
from pathlib import Path

from earwitness.audio.source import Audio
from earwitness.data.corpus import Corpus, CorpusLike, read_corpus
from earwitness.data.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.data.recording import Recording
from earwitness.data.trials import EnrolmentLike, Trials, TrialsLike, read_enrolment, read_trials
from earwitness.runtime.arrays import Flags
from earwitness.system.pairing import Pairing, pair_up


@dataclass(frozen=True, eq=False)
class Protocol:
    """If the tests are stored ``embeddings``, the ``recordings`` give only their ids and labels, row for row."""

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
    ) -> "Protocol":
        """Spoofed trials are left out, unless ``spoofs`` is set."""
        listed = read_trials(trials) if spoofs else read_trials(trials).bona_fide()
        if isinstance(test, Embeddings) or is_embeddings_file(test):
            corpus = _labels_of(embeddings := read_embeddings(test))
        else:
            corpus, embeddings = read_corpus(test), None
        enrolment = None if enroll is None else read_enrolment(enroll)
        return cls(corpus, pair_up([each.id for each in corpus], listed, enrolment, corpus.origin), listed, embeddings)

    @property
    def is_target(self) -> Flags:
        return self.trials.is_target


def _labels_of(embeddings: Embeddings) -> Corpus:
    columns = embeddings.speakers, embeddings.sessions, embeddings.genders, embeddings.attacks
    labels = ([None] * len(embeddings) if own is None else [each or None for each in own.tolist()] for own in columns)
    file, rows = Audio(Path(embeddings.origin)), zip(embeddings.ids.tolist(), *labels, strict=True)
    return Corpus((Recording(name, file, *own) for name, *own in rows), embeddings.origin)
