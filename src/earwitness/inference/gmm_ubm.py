"""Scoring trials by GMM-UBM, which works on frames and needs no embeddings."""

from collections.abc import Sequence

import numpy as np

from earwitness.data.recording import Recording
from earwitness.extractors.adaptation import adapt, frame_llrs, tilts
from earwitness.inference.embedding import Embedder
from earwitness.inference.pairing import Pairing
from earwitness.model.model import Model
from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.errors import ModelError
from earwitness.runtime.progress import stage
from earwitness.runtime.threads import even_slices, for_each, map_shards

_MOST_TILT_BYTES = 1 << 29


def score_frames(
    model: Model, recordings: Sequence[Recording], pairing: Pairing, skip_unreadable: bool
) -> tuple[Floats, Floats]:
    """Return the trials' scores and each recording's seconds of speech, under the first subsystem of each group.

    As many speakers are adapted as fit in memory, and then their tests are scored, until none are left.
    """
    recipe, pairs = model.recipe, pairing.pairs
    firsts = [model.subsystems[group].extractor for group in dict.fromkeys(model.groups)]
    if not (ubms := [extractor.background_model for extractor in firsts if extractor.background_model]):
        raise ModelError(f"{model.origin}: has an encoder or embeddings and no UBM, so it cannot score by gmm-ubm")
    reader = Embedder(recipe.features, [], None, skip_unreadable, recipe.decision.repeats)
    scores, seconds = np.zeros(len(pairs.models)), np.zeros(len(recordings))
    members = [pairing.enrolment[rows] for rows in indices_by_label(pairing.model_index)]

    def frames_of(row: int) -> Floats:
        segment = reader.segment(recordings[row])
        seconds[row] = segment.seconds
        return recipe.features.normalise(segment.speech.values)

    def enrol(speaker: int) -> tuple[int, Floats]:
        frames = np.concatenate([frames_of(row) for row in members[speaker]])
        fits = [ubm.accumulate(frames, recipe.ubm.pruning, second_order=False) for ubm in ubms]
        best = int(np.argmax([fit.log_likelihood for fit in fits]))
        return best, tilts(ubms[best], adapt(ubms[best], fits[best], recipe.ubm.relevance)).astype(np.float32)

    def score_batch(batch: slice) -> None:
        enrolled = list(map_shards(enrol, range(batch.start, batch.stop)))
        groups = np.array([group for group, _ in enrolled])
        speakers = [np.array([tilt for group, tilt in enrolled if group == at]) for at in range(len(ubms))]

        def score_test(trials: Integers) -> None:
            frames, claimed = frames_of(pairing.tests[pairs.tests[trials[0]]]), pairs.models[trials] - batch.start
            for group in np.unique(groups[claimed]):
                in_group = groups[claimed] == group
                places = np.flatnonzero(groups == group).searchsorted(claimed[in_group])
                scores[trials[in_group]] = frame_llrs(ubms[group], frames, speakers[group], places)
            advance(len(trials))

        inside = np.flatnonzero((pairs.models >= batch.start) & (pairs.models < batch.stop))
        for_each(score_test, [inside[trials] for trials in indices_by_label(pairs.tests[inside])])

    with stage("GMM-UBM scoring", len(scores)) as advance:
        for batch in even_slices(pairing.models, max(1, _MOST_TILT_BYTES // (4 * ubms[0].means.size))):
            score_batch(batch)
    return scores, seconds
