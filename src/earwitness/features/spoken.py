"""The samples that a neural encoder is given: a recording as it is, but for the middle of its long pauses."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from earwitness.audio.source import Audio
from earwitness.features.front_end import FrontEnd
from earwitness.runtime.arrays import Flags, Floats

_KEPT_SECONDS = 0.5  # of a pause, at each end


class Spoken(NamedTuple):
    """``samples`` (n,), and which of them are ``speech`` (n,)."""

    samples: Floats
    speech: Flags

    @classmethod
    def joined(cls, parts: Iterable["Spoken"]) -> "Spoken":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def part(self, samples: slice | Flags) -> "Spoken":
        return Spoken(self.samples[samples], self.speech[samples])

    def speech_between(self, start: int, stop: int) -> Floats:
        """The samples from the speech's ``start``-th to its ``stop``-th, with the pauses among them."""
        places = np.flatnonzero(self.speech)
        return self.samples[places[min(start, len(places) - 1)] : places[min(stop, len(places)) - 1] + 1]


def spoken_pieces(audio: Audio, front_end: FrontEnd, seconds: float) -> Iterator[Spoken]:
    """Near-equal pieces of at most about ``seconds``, read one at a time. Audio with no pauses to find is all kept."""
    speech, hop = front_end.speech_flags(audio), front_end.hop
    speech = speech if speech.any() else np.ones(len(speech) or 1, bool)
    reach = round(_KEPT_SECONDS / front_end.frame_seconds)
    counts = np.cumsum(np.pad(speech, (reach + 1, reach)))
    kept = counts[2 * reach + 1 :] > counts[: len(speech)]
    length = np.count_nonzero(kept) * hop
    pieces = -(-length // round(seconds * front_end.sample_rate))

    waiting, position, size = Spoken(np.empty(0, np.float32), np.empty(0, bool)), 0, length // pieces
    for block in audio.blocks(front_end.sample_rate):
        frames = np.minimum(np.arange(position, position := position + len(block)) // hop, len(speech) - 1)
        waiting = Spoken.joined([waiting, Spoken(block, speech[frames]).part(kept[frames])])
        while pieces > 1 and len(waiting.samples) >= size:
            yield waiting.part(slice(size))
            waiting, pieces = waiting.part(slice(size, None)), pieces - 1
    yield waiting
