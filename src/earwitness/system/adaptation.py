"""Adapting a system's back ends to a user's domain."""

from dataclasses import replace

import numpy as np

from earwitness.backend.adaptation import LEAST_RECORDINGS, adapt_unlabelled, interpolate
from earwitness.data.corpus import CorpusLike, describe_source
from earwitness.data.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.runtime.errors import DataError, EarwitnessError
from earwitness.system import material
from earwitness.system.acceptance import accepted
from earwitness.system.embedding import embed_recordings, note_no_speech
from earwitness.system.model import System
from earwitness.system.routing import best_groups, by_stream
from earwitness.system.stream import group_name


def adapt(
    system: System,
    data: CorpusLike | Embeddings | None,
    labelled: CorpusLike | Embeddings | None,
    weight: float | None,
    channel: int | None,
    skip_unreadable: bool,
) -> System:
    """The labelled speech is of the domain too, so it also counts among the unlabelled."""
    system.check_verifies()
    if data is None and labelled is None:
        raise EarwitnessError("adaptation needs speech from your domain: unlabelled, labelled or both")
    if weight is not None and (labelled is None or not 0 <= weight <= 1):
        raise EarwitnessError("the weight is from 0 to 1, and goes with labelled speakers")
    known = None if labelled is None else _usable(system, labelled, channel, skip_unreadable, needs_labels=True)
    parts = ([] if data is None else [_usable(system, data, channel, skip_unreadable)]) + ([known] if known else [])
    every = Embeddings.joined([replace(each, ids=f"{at} " + each.ids) for at, each in enumerate(parts)])
    if len(every) < LEAST_RECORDINGS:
        where = ", ".join(each.origin for each in parts)
        raise DataError(f"{where}: has {len(every)} recordings with speech, but adaptation needs {LEAST_RECORDINGS}")
    assert every.speakers is not None
    is_known = np.arange(len(every)) >= len(every) - len(known or ())
    voices = np.where(is_known, "speaker " + every.speakers, every.ids)

    streams, rows = dict(system.streams), np.arange(len(every))
    groups = best_groups(system, every, rows, rows, len(rows))
    for (name, stream), heard in zip(system.streams.items(), by_stream(system, every), strict=True):
        own, backend = groups == group_name(name), stream.backend
        if own.sum() >= min(LEAST_RECORDINGS, len(every) / 2):
            backend = adapt_unlabelled(backend, heard[np.flatnonzero(own)], voices[own])
        if 2 <= len(set(voices[own & is_known])) < (own & is_known).sum():
            backend = interpolate(backend, heard[np.flatnonzero(own & is_known)], voices[own & is_known], weight)
        streams[name] = replace(stream, backend=backend)
    note = f"{len(every):,} recordings" + (
        f", {len(set(voices[is_known])):,} speakers of them labelled" if known else ""
    )
    facts = system.provenance.model_copy(update={"adaptations": [*system.provenance.adaptations, note]})
    return replace(system, streams=streams, provenance=facts, sha256=None)


def _usable(
    system: System,
    data: CorpusLike | Embeddings,
    channel: int | None,
    skip_unreadable: bool,
    needs_labels: bool = False,
) -> Embeddings:
    """The bona fide rows that have speech."""
    if isinstance(data, Embeddings) or is_embeddings_file(data):
        embeddings = read_embeddings(data)
        where = embeddings.origin
    else:
        recordings, where = material.for_training([data], channel), describe_source(data)
        if needs_labels:
            material.check_labels(recordings, where)
        embeddings = embed_recordings(system, recordings, skip_unreadable=skip_unreadable)
        note_no_speech([recordings[row] for row in np.flatnonzero(~embeddings.has_speech)], "skipped")
    embeddings = accepted(system, embeddings, system.recipe.scoring.model_copy(update={"uncertainty": "duration"}))
    rows = np.flatnonzero(embeddings.has_speech & (True if embeddings.attacks is None else embeddings.attacks == ""))
    if not len(rows):
        raise DataError(f"{where}: has no bona fide speech to adapt on")
    speakers = np.full(len(embeddings), "") if embeddings.speakers is None else embeddings.speakers
    if needs_labels:
        if (speakers[rows] == "").any():
            raise DataError(f"{where}: is given as labelled, but not every embedding has a speaker")
        material.check_variety(speakers[rows].tolist(), where)
    bare = Embeddings(
        embeddings.ids, embeddings.vectors, embeddings.seconds, speakers, fit=embeddings.fit, origin=where
    )
    return bare.take(rows)
