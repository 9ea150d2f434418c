"""Scoring recordings as bona fide or spoofed."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.embeddings import Embeddings, as_embeddings
from earwitness.data.recording import Recording
from earwitness.data.scores import Scores
from earwitness.data.spoof_keys import corpus_key_table, spoof_key_table
from earwitness.features.segments import check_some_speech
from earwitness.inference.embedding import Embedder
from earwitness.inference.preparation import has_other_detectors_scores, prepare
from earwitness.model.model import Model
from earwitness.runtime.errors import ModelError


def detect(model: Model, data: CorpusLike | Embeddings, channel: int | None, skip_unreadable: bool) -> Scores:
    """Return each recording's log-likelihood ratio of bona fide against spoof, beside its label and its conclusion."""
    detector, policy = model.checked_detector(), model.recipe.decision
    names: Sequence[Recording | str]
    if table := as_embeddings(data):
        if has_other_detectors_scores(model, table):
            raise ModelError(
                f"{table.origin}: its spoof scores are not those of the detector in {model.origin}; give the audio"
            )
        embeddings, names = prepare(model, table, spoof_check=True), table.ids.tolist()
        seconds, llrs = embeddings.seconds, embeddings.countermeasure_llrs
        labels = spoof_key_table(table.ids.tolist(), table.labels("attacks").tolist())
    else:
        names = recordings = read_corpus(data, channel)
        embedder = Embedder.of(model, True, skip_unreadable, policy.repeats)
        embedder = embedder if detector.countermeasure.reads_embeddings else replace(embedder, extractors=[])
        columns = embedder.run(recordings, label="Detecting")
        seconds, llrs = columns["seconds"], columns["genuine"]
        labels = corpus_key_table(recordings)
    check_some_speech(names, seconds, "scored 0")
    assert llrs is not None
    words = [policy.conclusion(llr) if some else "no speech" for llr, some in zip(llrs, seconds, strict=True)]
    return Scores(labels.with_columns(score=llrs, conclusion=pl.Series(words)))
