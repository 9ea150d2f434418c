"""Scoring trials by GMM-UBM, which works on frames and needs no embeddings."""

from collections.abc import Sequence

import numpy as np

from earwitness.data.recording import Recording
from earwitness.extractors.adaptation import adapt, frame_llrs, tilts
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.errors import ModelError
from earwitness.runtime.progress import stage
from earwitness.runtime.threads import even_slices, for_each, map_shards
from earwitness.system.embedding import Reader
from earwitness.system.model import System
from earwitness.system.pairing import Pairing
from earwitness.system.stream import recipe_name

_MOST_TILT_BYTES = 1 << 29


def score_frames(
    system: System, recordings: Sequence[Recording], pairing: Pairing, skip_unreadable: bool
) -> tuple[Floats, Floats]:
    """Adapt as many speakers as fit in memory, run their tests past them, and repeat.

    Returns the scores, and each recording's seconds of speech. Only the first stream of a group is used.
    """
    embedders, recipe = zip(system.streams, system.embedders, strict=True), system.recipe
    ubms = [
        own.ubm for name, (_, own) in embedders if recipe_name(name) == "main" and isinstance(own, IvectorExtractor)
    ]
    if not ubms:
        raise ModelError(f"{system.origin}: has an encoder and no UBM, so it cannot score by gmm-ubm")
    read = Reader([recipe.features], system.gate, skip_unreadable=skip_unreadable)
    values, seconds = np.zeros(len(pairing.pairs.models)), np.zeros(len(recordings))
    members = [pairing.enrolment[rows] for rows in indices_by_label(pairing.model_index)]

    def frames_of(row: int) -> Floats:
        frames = read(recordings[row]).frames[recipe.features]
        seconds[row] = len(frames) * recipe.features.frame_seconds
        return recipe.features.normalise(frames)

    def enrol(model: int) -> tuple[int, Floats]:
        frames = np.concatenate([frames_of(row) for row in members[model]])
        sums = [ubm.sums(frames, recipe.ubm.pruning, second_order=False) for ubm in ubms]
        best = int(np.argmax([each.log_likelihood for each in sums]))
        return best, tilts(ubms[best], adapt(ubms[best], sums[best], recipe.ubm.relevance)).astype(np.float32)

    def score_batch(batch: slice) -> None:
        enrolled = list(map_shards(enrol, range(batch.start, batch.stop)))
        streams = np.array([stream for stream, _ in enrolled])
        speakers = [np.array([tilt for stream, tilt in enrolled if stream == at]) for at in range(len(ubms))]

        def score_test(trials: Integers) -> None:
            frames, models = (
                frames_of(pairing.tests[pairing.pairs.tests[trials[0]]]),
                pairing.pairs.models[trials] - batch.start,
            )
            for at in np.unique(streams[models]):
                own = streams[models] == at
                places = np.flatnonzero(streams == at).searchsorted(models[own])
                values[trials[own]] = frame_llrs(ubms[at], frames, speakers[at], places)
            advance(len(trials))

        inside = np.flatnonzero((pairing.pairs.models >= batch.start) & (pairing.pairs.models < batch.stop))
        for_each(score_test, [inside[trials] for trials in indices_by_label(pairing.pairs.tests[inside])])

    with stage("GMM-UBM scoring", len(values)) as advance:
        for batch in even_slices(pairing.models, max(1, _MOST_TILT_BYTES // (4 * ubms[0].means.size))):
            score_batch(batch)
    return values, seconds
