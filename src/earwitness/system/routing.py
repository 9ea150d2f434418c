"""Taking each trial to its streams' back ends, and adding their scores in their shares.

Where a model has a group of streams for each gender, a speaker is scored in the group whose UBMs fit the
enrolment speech best, so no labels are needed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from earwitness.backend.back_end import EnrolledSpeakers, ScoringSettings, UncertainEmbeddings
from earwitness.backend.scoring import Pairs, occurring
from earwitness.backend.uncertainty import Covariances, diagonal_covariances
from earwitness.data.embeddings import Embeddings
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.progress import Advance, no_progress
from earwitness.system.model import System
from earwitness.system.stream import group_name

if TYPE_CHECKING:
    from earwitness.system.pairing import Pairing


@dataclass(frozen=True, eq=False)
class Gallery:
    """M enrolled speakers, ready for any tests.

    ``places`` (S, M) is each one's index among a stream's ``models``, or −1 if it is scored in another group or has
    no speech. ``seconds``, ``narrow`` and ``genuine`` (M,) sum up its recordings.
    """

    system: System
    places: Integers
    models: list[EnrolledSpeakers | None]
    seconds: Floats
    narrow: Integers
    genuine: Floats | None

    @classmethod
    def of(
        cls,
        system: System,
        embeddings: Embeddings,
        rows: Integers,
        model_index: Integers,
        settings: ScoringSettings,
        moments: Floats | None = None,
    ) -> Self:
        """The ``rows`` of the embeddings belong to ``model_index``. ``moments`` are an earlier gallery's of the same."""
        assert embeddings.seconds is not None
        count, spoken = int(model_index.max()) + 1, embeddings.has_speech[rows]
        rows, model_index, groups = rows[spoken], model_index[spoken], [group_name(name) for name in system.streams]
        seconds = np.bincount(model_index, embeddings.seconds[rows], count).astype(float)
        chosen = best_groups(system, embeddings, rows, model_index, count)

        places, models = np.full((len(groups), count), -1, np.int32), list[EnrolledSpeakers | None]()
        for at, (stream, own) in enumerate(zip(system.streams.values(), by_stream(system, embeddings), strict=True)):
            inside = (chosen == groups[at]) & (seconds > 0)
            places[at, inside], members = np.arange(inside.sum()), inside[model_index]
            known = None if moments is None else moments[inside, at].T
            enrolled = own[rows[members]], places[at, model_index[members]], settings, known
            models.append(stream.backend.enrol(*enrolled) if inside.any() else None)

        narrow, genuine = np.zeros(count, np.int8), None
        if embeddings.narrow is not None:
            narrow[model_index[embeddings.narrow[rows] > 0]] = 1
        if embeddings.genuine is not None:
            np.minimum.at(genuine := np.full(count, np.inf), model_index, embeddings.genuine[rows])
        return cls(system, places, models, seconds, narrow, genuine)

    @property
    def moments(self) -> Floats:
        """Each speaker's moments against each stream's cohort: (M, S, 2)."""
        moments = np.zeros((*self.places.T.shape, 2))
        for at, models in enumerate(self.models):
            if models and models.moments is not None:
                moments[self.places[at] >= 0, at] = models.moments.T
        return moments

    def scores(
        self,
        embeddings: Embeddings,
        tests: Integers,
        pairs: Pairs,
        ideal: Floats | None = None,
        advance: Advance = no_progress,
    ) -> Floats:
        """Raw scores, with 0 for trials that lack speech. ``pairs.tests`` count among the rows in ``tests``."""
        scores, spoken, system = np.zeros(len(pairs.models)), embeddings.has_speech[tests], self.system
        even = len({group_name(name) for name in system.streams}) / len(system.streams)
        parts = zip(
            system.streams.values(), by_stream(system, embeddings, ideal), self.places, self.models, strict=True
        )
        for stream, own, places, models in parts:
            everyone = places.min() >= 0
            trials = (
                np.ones(len(scores), bool)
                if everyone and spoken.all()
                else (places >= 0)[pairs.models] & spoken[pairs.tests]
            )
            if models and trials.any():
                chosen = pairs.take(trials)
                tested, among = occurring(chosen.tests)
                inner = Pairs(chosen.models if everyone else places[chosen.models], among)
                own_scores = stream.backend.test(
                    models, own[tests[tested]], inner, lambda done: advance(round(done * even))
                )
                scores[slice(None) if chosen is pairs else trials] += (
                    even if stream.share is None else stream.share
                ) * own_scores
        return scores


def score_embeddings(
    system: System, embeddings: Embeddings, pairing: "Pairing", settings: ScoringSettings, ideal: Floats | None = None
) -> Floats:
    """Raw scores. ``ideal`` holds the oracle's vectors, row for row."""
    gallery = Gallery.of(system, embeddings, pairing.enrolment, pairing.model_index, settings)
    return gallery.scores(embeddings, pairing.tests, pairing.pairs, ideal)


def best_groups(
    system: System, embeddings: Embeddings, rows: Integers, model_index: Integers, count: int
) -> NDArray[np.str_]:
    """For each owner of these rows, the group whose UBMs fit their speech best."""
    groups = np.array([group_name(name) for name in system.streams])
    if len(names := np.unique(groups)) == 1:
        return names.repeat(count)
    assert embeddings.fit is not None and embeddings.seconds is not None
    evidence = (embeddings.fit * embeddings.seconds[:, None])[rows] @ (groups[:, None] == names)
    return names[np.argmax([np.bincount(model_index, column, count) for column in evidence.T], axis=0)]


def by_stream(system: System, embeddings: Embeddings, ideal: Floats | None = None) -> Iterator[UncertainEmbeddings]:
    """Each stream's columns. Posterior covariances are made again from the counts, or else read as stored."""
    column = component = 0
    assert embeddings.seconds is not None
    for stream in system.streams.values():
        columns, posteriors = slice(column, column := column + stream.size), None
        if stream.factors and embeddings.counts is not None:
            counts = embeddings.counts[:, component : (component := component + stream.components)]
            posteriors = _rows_of(counts, stream.factors.subspace.covariances)
        elif embeddings.covariances is not None and (stream.factors or not stream.embedder):
            posteriors = _rows_of(embeddings.covariances[:, columns, columns], lambda stored: stored.astype(np.float32))
        elif embeddings.variances is not None:
            posteriors = diagonal_covariances(embeddings.variances[:, columns].astype(np.float32, copy=False))
        yield UncertainEmbeddings(
            embeddings.vectors[:, columns], embeddings.seconds, posteriors, None if ideal is None else ideal[:, columns]
        )


def _rows_of(array: Floats, function: Callable[[Floats], Floats]) -> Covariances:
    return lambda rows: function(array[rows])
