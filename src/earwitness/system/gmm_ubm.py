"""Scoring trials by GMM-UBM, which works on frames and needs no embeddings."""

from collections.abc import Sequence

import numpy as np

from earwitness.arrays import Flags, Floats, Integers
from earwitness.extractors.adaptation import adapt, frame_llrs, tilts
from earwitness.io.recording import Recording
from earwitness.parallel import even_slices, for_each, map_shards
from earwitness.progress import stage
from earwitness.system.embedding import read_frames
from earwitness.system.model import System
from earwitness.system.pairing import Pairing

_MOST_TILT_BYTES = 1 << 29


def score_frames(
    system: System, recordings: Sequence[Recording], pairing: Pairing, skip_unreadable: bool
) -> tuple[Floats, Flags]:
    """Adapt as many speakers as fit in memory, run their tests past them, and repeat.

    Returns the scores, and which recordings have speech.
    """
    ubms, recipe = [embedder.extractor.ubm for embedder in system.embedders], system.recipe
    values, has_speech = np.zeros(len(pairing.trial_models)), np.zeros(len(recordings), bool)
    members = np.split(pairing.enrolment, pairing.owners.searchsorted(np.arange(1, pairing.models)))

    def frames_of(row: int) -> Floats:
        frames = read_frames(recipe.features, recordings[row], skip_unreadable)
        has_speech[row] = len(frames) > 0
        return frames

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
                frames_of(pairing.tests[pairing.trial_tests[trials[0]]]),
                pairing.trial_models[trials] - batch.start,
            )
            for at in np.unique(streams[models]):
                own = streams[models] == at
                places = np.flatnonzero(streams == at).searchsorted(models[own])
                values[trials[own]] = frame_llrs(ubms[at], frames, speakers[at], places)
            advance(len(trials))

        inside = np.flatnonzero((pairing.trial_models >= batch.start) & (pairing.trial_models < batch.stop))
        inside = inside[np.argsort(pairing.trial_tests[inside], kind="stable")]
        for_each(score_test, np.split(inside, np.flatnonzero(np.diff(pairing.trial_tests[inside])) + 1))

    with stage("GMM-UBM scoring", len(values)) as advance:
        for batch in even_slices(pairing.models, max(1, _MOST_TILT_BYTES // (4 * ubms[0].means.size))):
            score_batch(batch)
    return values, has_speech
