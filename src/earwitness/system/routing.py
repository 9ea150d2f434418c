"""Taking each trial to its stream's back end.

Where a model has a stream for each gender, a speaker is scored in the stream whose UBM fits the enrolment
speech best, so no labels are needed.
"""

from collections.abc import Callable, Iterator

import numpy as np

from earwitness.arrays import Floats
from earwitness.backend.chain import Heard, ScoringSettings
from earwitness.backend.uncertainty import Covariances
from earwitness.io.embeddings import Embeddings
from earwitness.progress import Advance, unwatched
from earwitness.system.model import System
from earwitness.system.pairing import Pairing


def score_embeddings(
    system: System,
    embeddings: Embeddings,
    pairing: Pairing,
    settings: ScoringSettings,
    ideal: Floats | None = None,
    advance: Advance = unwatched,
) -> Floats:
    """Raw scores, with 0 for trials that lack speech. ``ideal`` holds the oracle's vectors, row for row."""
    has_speech, scores = embeddings.has_speech, np.zeros(len(pairing.pairs.models))
    heard, spoken = pairing.on_both_sides(has_speech), has_speech[pairing.enrolment]
    chosen = np.zeros(pairing.models, int)
    if embeddings.fit is not None and embeddings.seconds is not None and len(system.streams) > 1:
        evidence = (embeddings.fit * embeddings.seconds[:, None])[pairing.enrolment]
        chosen = np.argmax([np.bincount(pairing.owners, column) for column in evidence.T], axis=0)

    for at, (stream, own) in enumerate(
        zip(system.streams.values(), _by_stream(system, embeddings, ideal), strict=True)
    ):
        trials = heard & (chosen == at)[pairing.pairs.models] if len(system.streams) > 1 else heard
        if trials.any():
            models, tests, pairs = pairing.pairs.take(trials).compacted()
            members = spoken & np.isin(pairing.owners, models)
            enrolment, owners = own[pairing.enrolment[members]], models.searchsorted(pairing.owners[members])
            scores[trials] = stream.backend.score(
                enrolment, owners, own[pairing.tests[tests]], pairs, settings, advance
            )
    return scores


def _by_stream(system: System, embeddings: Embeddings, ideal: Floats | None) -> Iterator[Heard]:
    """Each stream's columns. Posterior covariances are made again from the counts, or else read as stored."""
    column = component = 0
    assert embeddings.seconds is not None
    for stream in system.streams.values():
        columns, posteriors = slice(column, column := column + stream.size), None
        if stream.embedder and embeddings.counts is not None:
            extractor = stream.embedder.extractor
            counts = embeddings.counts[:, component : (component := component + len(extractor.ubm.weights))]
            posteriors = _rows_of(counts, extractor.subspace.covariances)
        elif embeddings.covariances is not None:
            posteriors = _rows_of(embeddings.covariances[:, columns, columns], lambda stored: stored.astype(np.float32))
        yield Heard(
            embeddings.vectors[:, columns], embeddings.seconds, posteriors, None if ideal is None else ideal[:, columns]
        )


def _rows_of(array: Floats, function: Callable[[Floats], Floats]) -> Covariances:
    return lambda rows: function(array[rows])
