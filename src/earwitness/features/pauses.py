"""Shortening the pauses of a segment, which is all that is done to the samples that a neural encoder is given."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from earwitness.features.segments import Segment
from earwitness.runtime.arrays import Flags, Floats


class Waveform(NamedTuple):
    """Some `samples` (n,), and which of them are `speech` (n,)."""

    samples: Floats
    speech: Flags

    @classmethod
    def joined(cls, parts: Iterable[Waveform]) -> Waveform:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def part(self, samples: slice | Flags) -> Waveform:
        return Waveform(self.samples[samples], self.speech[samples])

    def speech_between(self, start: int, stop: int) -> Floats:
        """Return the samples from the `start`-th sample of speech to the `stop`-th, with the pauses among them."""
        places = np.flatnonzero(self.speech)
        return self.samples[places[min(start, len(places) - 1)] : places[min(stop, len(places)) - 1] + 1]


def with_short_pauses(segment: Segment, seconds: float, pause_seconds: float) -> Iterator[Waveform]:
    """Yield the segment with its pauses cut to `pause_seconds`, in near-equal pieces of at most about `seconds`."""
    front_end, speech = segment.front_end, segment.speech.speech
    speech = speech if speech.any() else np.ones(len(speech) or 1, bool)
    reach, hop = round(pause_seconds / 2 / front_end.frame_seconds), front_end.hop
    counts = np.cumsum(np.pad(speech, (reach + 1, reach)))
    kept = counts[2 * reach + 1 :] > counts[: len(speech)]
    length = np.count_nonzero(kept) * hop
    pieces = -(-length // round(seconds * front_end.sample_rate))

    waiting, position, size = Waveform(np.empty(0, np.float32), np.empty(0, bool)), 0, length // pieces
    for block in segment.audio.blocks(front_end.sample_rate):
        (first, offset), position = divmod(position, hop), position + len(block)
        frames = np.minimum(np.arange(first, position // hop + 1), len(speech) - 1)
        is_speech, is_kept = (flags[frames].repeat(hop)[offset : offset + len(block)] for flags in (speech, kept))
        waiting = Waveform.joined([waiting, Waveform(block, is_speech).part(slice(None) if is_kept.all() else is_kept)])
        while pieces > 1 and len(waiting.samples) >= size:
            yield waiting.part(slice(size))
            waiting, pieces = waiting.part(slice(size, None)), pieces - 1
    yield waiting
