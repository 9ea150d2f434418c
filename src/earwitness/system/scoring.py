"""Scoring trials: from embeddings through the back ends, or from frames by GMM-UBM.

Where a model has a stream for each gender, a speaker is scored in the stream whose UBM fits the enrolment
speech best, so no labels are needed.
"""

from collections.abc import Sequence
from typing import get_args

import numpy as np
import polars as pl

from earwitness.arrays import Floats
from earwitness.backend.chain import Method
from earwitness.backend.scoring import Sides
from earwitness.errors import EarwitnessError, first_few
from earwitness.io.corpus import CorpusLike, describe_source, read_corpus
from earwitness.io.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.io.recording import Recording
from earwitness.io.scores import Scores
from earwitness.io.trials import EnrolmentLike, TrialsLike, read_enrolment, read_trials
from earwitness.progress import log
from earwitness.system.embedding import embed_recordings, note_no_speech
from earwitness.system.gmm_ubm import score_frames
from earwitness.system.model import ScoringMethod, System
from earwitness.system.pairing import Pairing, pair_up
from earwitness.system.stream import Stream


def score_trials(
    system: System,
    data: CorpusLike | Embeddings,
    trials: TrialsLike,
    enroll: EnrolmentLike | None,
    method: ScoringMethod | None,
    channel: int | None,
    skip_unreadable: bool,
) -> Scores:
    if method not in (None, *(methods := [*get_args(Method), "gmm-ubm"])):
        raise EarwitnessError(f"the method {method!r} is not one of {', '.join(methods)}")
    listed, enrolment = read_trials(trials), None if enroll is None else read_enrolment(enroll)
    streams = list(system.streams.values())

    needed: Sequence[Recording | str]
    if isinstance(data, Embeddings) or is_embeddings_file(data):
        embeddings = read_embeddings(data)
        if method == "gmm-ubm":
            raise EarwitnessError(f"{embeddings.origin}: gmm-ubm scores audio, not embeddings")
        system.check_embeddings(embeddings)
        needed = embeddings.ids.tolist()
        pairing = pair_up(needed, listed, enrolment, embeddings.origin)
        values, has_speech = _score_embeddings(streams, embeddings, pairing, method), embeddings.has_speech
    else:
        corpus = read_corpus(data, channel)
        pairing = pair_up([recording.id for recording in corpus], listed, enrolment, describe_source(data))
        needed = recordings = [corpus[row] for row in pairing.rows]
        pairing = pairing.compacted()
        if method == "gmm-ubm":
            values, has_speech = score_frames(system, recordings, pairing, skip_unreadable)
        else:
            embeddings = embed_recordings(system.embedders, recordings, None, skip_unreadable=skip_unreadable)
            values, has_speech = (
                _score_embeddings(streams, embeddings, pairing, method),
                embeddings.has_speech,
            )

    if silent := [needed[row] for row in pairing.rows[~has_speech[pairing.rows]]]:
        note_no_speech(silent, "not used as evidence")
        unheard = pairing.unheard(has_speech)
        values[unheard] = 0
        if (
            pairs := listed.table.filter(unheard)
            .select(pl.concat_str("model", "test", separator=" "))
            .to_series()
            .to_list()
        ):
            log.warning(f"{len(pairs):,} of the trials score 0 for lack of speech: {first_few(pairs)}")
    return Scores(listed.table.with_columns(score=pl.Series(values)))


def _score_embeddings(
    streams: Sequence[Stream], embeddings: Embeddings, pairing: Pairing, method: Method | None
) -> Floats:
    heard = embeddings.has_speech[pairing.enrolment]
    if not heard.any():
        return np.zeros(len(pairing.trial_models))
    rows = pairing.enrolment[heard]
    enrolled, owners = np.unique(pairing.owners[heard], return_inverse=True)
    chosen = np.zeros(len(enrolled), int)
    if embeddings.fit is not None and embeddings.seconds is not None and len(streams) > 1:
        evidence = embeddings.fit[rows] * embeddings.seconds[rows, None]
        chosen = np.argmax([np.bincount(owners, column) for column in evidence.T], axis=0)

    # A model's side is zero outside its own stream, so one product scores every stream.
    models, tests = [], []
    edges = np.cumsum([stream.size for stream in streams])[:-1]
    for at, (stream, vectors) in enumerate(zip(streams, np.hsplit(embeddings.vectors, edges), strict=True)):
        sides = stream.backend.sides(vectors[rows], owners, vectors[pairing.tests], method)
        models.append(np.zeros((pairing.models, sides.models.shape[1])))
        models[-1][enrolled[chosen == at]] = sides.models[chosen == at]
        tests.append(sides.tests)
    return Sides(np.hstack(models), np.hstack(tests)).pairs(pairing.trial_models, pairing.trial_tests)
