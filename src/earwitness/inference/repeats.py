"""Keep repeated audio out of the evidence: a prompt that both sides share, a loop, or one recording given twice."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from earwitness.audio.source import Audio
from earwitness.backend.scoring import Pairs
from earwitness.data.embeddings import Embeddings
from earwitness.data.recording import Recording
from earwitness.features.hashes import Hasher, Hashes
from earwitness.features.repeats import have_shared_audio, looped_frames, runs, shared_frames
from earwitness.inference.embedding import Embedder, as_table
from earwitness.inference.sources import Source
from earwitness.model.model import Model
from earwitness.runtime.arrays import Flags, Integers
from earwitness.runtime.progress import no_progress
from earwitness.runtime.threads import map_shards

type Side = Literal["enrolment", "test"]

_SAME_RECORDING_SHARE = 0.9  # of the foreground, since noise can hide the rest of a repeat
_FRAMES_A_BATCH, _FRAMES_OF_OVERHEAD = 1 << 17, 256


@dataclass(frozen=True)
class Repeat:
    """A stretch of a recording that is no evidence, because it is not new audio.

    Attributes:
        side: `enrolment` or `test`: the recording that holds it.
        kind: `shared` if the other side has it too, or `looped` if it came earlier in the same recording.
        start: Its start, in seconds from the start of the audio that was given.
        end: Its end, likewise.
        speech_seconds: The duration of the speech in it.
    """

    side: Side
    kind: Literal["shared", "looped"]
    start: float
    end: float
    speech_seconds: float


class Screened(NamedTuple):
    """One side of a trial, once it has been checked against the other.

    Attributes:
        table: Its one embedding, made again without the shared stretches if its audio is at hand.
        repeats: The stretches that are shared or looped.
        is_same_recording: Whether nearly all of it is in the other side.
        holds_shared_audio: Whether a shared stretch is still in the embedding, which was stored.
    """

    table: Embeddings
    repeats: tuple[Repeat, ...] = ()
    is_same_recording: bool = False
    holds_shared_audio: bool = False


def screen(model: Model, side: Side, source: Source, table: Embeddings, other: Hashes, spoof_check: bool) -> Screened:
    """Find what the `source`, whose embedding is `table`, repeats of itself or of the `other` side's hashes."""
    if not len(hashes := joined_hashes(table)):
        return Screened(table)
    shared, step = shared_frames(hashes, other), Hasher(model.recipe.features.sample_rate).frame_seconds
    repeats = [
        Repeat(side, kind, *(round(frames * step, 2) for frames in (first, stop, speech)))  # type: ignore[arg-type]
        for kind, flags in (("shared", shared), ("looped", looped_frames(hashes) & ~shared))
        for first, stop in runs(flags).tolist()
        if (speech := int(np.count_nonzero(hashes[first:stop])))
    ]
    if not shared.any():
        return Screened(table, tuple(repeats))
    is_same_recording = bool(shared[hashes & 1 > 0].mean() >= _SAME_RECORDING_SHARE)
    if is_same_recording or not isinstance(source, Audio):
        return Screened(table, tuple(repeats), is_same_recording, holds_shared_audio=True)
    embedder, recording = Embedder.of(model, spoof_check, finds_repeats=True), Recording(str(table.ids[0]), source)
    columns = embedder.embed(1, lambda _: embedder.segment(recording, shared), no_progress)
    return Screened(as_table(model, [recording.id], columns), tuple(repeats))


def describe(repeats: Sequence[Repeat]) -> str:
    """Total the repeats by side and kind, as in `4.9 s of the test is shared`."""
    totals = defaultdict[tuple[str, str], float](float)
    for repeat in repeats:
        totals[repeat.side, repeat.kind] += repeat.speech_seconds
    return ", ".join(f"{seconds:.1f} s of the {side} is {kind}" for (side, kind), seconds in totals.items())


def joined_hashes(table: Embeddings) -> Hashes:
    """Put the hashes of a table's recordings end to end. There are none if it has no such array."""
    return np.concatenate([np.empty(0, np.uint32), *table.arrays.get("hashes", ())])


def trials_with_shared_audio(
    hashes: Sequence[Hashes], enrolment: Integers, model_index: Integers, pairs: Pairs
) -> Flags:
    """Mark the trials whose test shares a stretch with any of the model's recordings.

    Row `enrolment[i]` of the `hashes` enrols model `model_index[i]`, in rising order, and `pairs.tests` are rows too.
    Trials are batched by model, so that its table is made once, and the cost is linear in the trials' audio.
    """
    order, shares = np.argsort(pairs.models, kind="stable"), np.zeros(len(pairs.models), bool)
    lengths, models = np.array([len(row) for row in hashes]) + _FRAMES_OF_OVERHEAD, pairs.models[order]
    enrolled_lengths = np.bincount(model_index, lengths[enrolment])[models] * (np.diff(models, prepend=-1) > 0)
    batch_numbers = np.cumsum(lengths[pairs.tests[order]] + enrolled_lengths) // _FRAMES_A_BATCH

    def check(trials: Integers) -> Flags:
        speakers, reference_of = np.unique(pairs.models[trials], return_inverse=True)
        bounds = zip(model_index.searchsorted(speakers), model_index.searchsorted(speakers, "right"), strict=True)
        references = [np.concatenate([hashes[row] for row in enrolment[first:stop]]) for first, stop in bounds]
        return have_shared_audio(references, [hashes[row] for row in pairs.tests[trials].tolist()], reference_of)

    if len(order):
        shares[order] = np.concatenate(
            list(map_shards(check, np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1)))
        )
    return shares
