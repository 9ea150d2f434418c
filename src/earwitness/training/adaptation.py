"""Adapting a model's back ends to a user's domain."""

from dataclasses import replace

import numpy as np

from earwitness.backend.adaptation import LEAST_RECORDINGS, adapt_unlabelled, interpolate
from earwitness.data.corpus import CorpusLike, describe_source
from earwitness.data.embeddings import Embeddings, as_embeddings
from earwitness.features.segments import note_no_speech
from earwitness.inference.embedding import embed_recordings
from earwitness.inference.gallery import best_groups
from earwitness.inference.preparation import prepare
from earwitness.model.model import Model
from earwitness.runtime.errors import DataError, EarwitnessError
from earwitness.training.corpus import check_labels, check_variety, read_training_corpora


def adapt(
    model: Model,
    data: CorpusLike | Embeddings | None,
    labelled: CorpusLike | Embeddings | None,
    weight: float | None,
    channel: int | None,
    skip_unreadable: bool,
) -> Model:
    """Adapt as `System.adapt` describes. The labelled speech is of the domain too, so it also counts as unlabelled."""
    model.check_verifies()
    if data is None and labelled is None:
        raise EarwitnessError("adaptation needs speech from your domain: unlabelled, labelled or both")
    if weight is not None and (labelled is None or not 0 <= weight <= 1):
        raise EarwitnessError("the weight is from 0 to 1, and goes with labelled speakers")
    known = [] if labelled is None else [_usable(model, labelled, channel, skip_unreadable, needs_labels=True)]
    parts = ([] if data is None else [_usable(model, data, channel, skip_unreadable, needs_labels=False)]) + known
    table = Embeddings.joined([part.replace(ids=f"{at} " + part.ids) for at, part in enumerate(parts)])
    if len(table) < LEAST_RECORDINGS:
        where = ", ".join(part.origin for part in parts)
        raise DataError(f"{where}: has {len(table)} recordings with speech, but adaptation needs {LEAST_RECORDINGS}")
    rows, embeddings, subsystems = np.arange(len(table)), prepare(model, table), dict(model.subsystems)
    is_known = rows >= len(table) - sum(map(len, known))
    voices = np.where(is_known, "speaker " + table.labels("speakers"), table.ids)

    chosen = best_groups(model, embeddings, rows, rows, len(rows))
    for name, group, vectors in zip(model.subsystems, model.groups, embeddings.subsystems, strict=True):
        backend, members, named = subsystems[name].backend, rows[chosen == group], rows[(chosen == group) & is_known]
        if len(members) >= min(LEAST_RECORDINGS, len(table) / 2):
            backend = adapt_unlabelled(backend, vectors[members], voices[members])
        if 2 <= len(set(voices[named])) < len(named):
            backend = interpolate(backend, vectors[named], voices[named], weight)
        subsystems[name] = replace(subsystems[name], backend=backend)
    speakers = f", {len(set(voices[is_known])):,} speakers of them labelled" if known else ""
    history = [*model.provenance.adaptations, f"{len(table):,} recordings{speakers}"]
    facts = model.provenance.model_copy(update={"adaptations": history, "ancestors": model.lineage})
    return replace(model, subsystems=subsystems, provenance=facts, sha256=None)


def _usable(
    model: Model, data: CorpusLike | Embeddings, channel: int | None, skip_unreadable: bool, needs_labels: bool
) -> Embeddings:
    """Embed the data if they are audio, and keep the bona fide rows that have speech."""
    if not (table := as_embeddings(data)):
        recordings, where = read_training_corpora([data], channel), describe_source(data)
        if needs_labels:
            check_labels(recordings, where)
        table = embed_recordings(model, recordings, skip_unreadable=skip_unreadable).replace(origin=where)
        note_no_speech([recordings[row] for row in np.flatnonzero(~table.has_speech)], "skipped")
    ready, speakers, where = prepare(model, table), table.labels("speakers"), table.origin
    if not len(rows := np.flatnonzero(table.has_speech & (table.labels("attacks") == ""))):
        raise DataError(f"{where}: has no bona fide speech to adapt on")
    if needs_labels:
        if (speakers[rows] == "").any():
            raise DataError(f"{where}: is given as labelled, but not every embedding has a speaker")
        check_variety(speakers[rows].tolist(), where)
    usable = Embeddings(table.ids, table.vectors, ready.seconds, speakers, fit=ready.log_likelihoods, origin=where)
    return usable.take(rows)
