"""All that a system needs of one recording, from one pass over its samples."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np

from earwitness.audio.source import Audio
from earwitness.features.front_end import FrontEnd
from earwitness.runtime.arrays import Floats
from earwitness.spoofing.excitation_features import cues_of, loud, stretches

Analyser: TypeAlias = Callable[[Iterator[Floats]], Iterator[Floats]]


class Clip(NamedTuple):
    """Its speech frames under each of some front ends, not yet normalised, and its audio if at hand.

    ``summaries`` are those of its excitation, if they were asked for.
    """

    frames: dict[FrontEnd, Floats]
    audio: Audio | None = None
    summaries: Floats | None = None

    @classmethod
    def of(cls, audio: Audio, front_ends: Sequence[FrontEnd], reread: bool = False, summarise: bool = False) -> "Clip":
        """If any front end finds no speech, none has any. ``reread`` keeps the samples."""
        rate, summaries = front_ends[0].sample_rate, None
        audio = audio.held(rate) if reread else audio
        if front_ends[0].columns:
            frames = {each: each.speech_frames(audio) for each in front_ends}
        else:
            analysers: list[Analyser] = [each.static_blocks for each in front_ends]
            parts = _in_step(audio.blocks(rate), analysers + [partial(cues_of, rate=rate)] * summarise)
            summaries = stretches(loud(parts.pop())) if summarise else None
            frames = {each: each.speech_in(each.joined(parts.pop(0))) for each in front_ends}
        return cls(frames, audio, summaries) if all(map(len, frames.values())) else cls.empty(front_ends)

    @classmethod
    def empty(cls, front_ends: Sequence[FrontEnd]) -> "Clip":
        return cls({each: np.empty((0, each.size), np.float32) for each in front_ends})

    @property
    def seconds(self) -> float:
        front_end, frames = next(iter(self.frames.items()))
        return len(frames) * front_end.frame_seconds

    @property
    def is_narrow(self) -> bool:
        front_end, frames = next(iter(self.frames.items()))
        return front_end.is_narrow(frames)


def _in_step(blocks: Iterator[Floats], analysers: Sequence[Analyser]) -> list[list[Floats]]:
    """The float32 rows that each analyser makes of the same blocks, in one array or none.

    ``itertools.tee`` would hold an hour of samples at a time.
    """
    queues = [deque[Floats]() for _ in analysers]

    def feed(own: deque[Floats]) -> Iterator[Floats]:
        while own or (block := next(blocks, None)) is not None:
            if not own:
                for queue in queues:
                    queue.append(block)  # type: ignore[arg-type]
            yield own.popleft()

    # A buffer grows in place and goes back to the system whole, which a list of small arrays does not.
    buffers, widths = [bytearray() for _ in analysers], [0] * len(analysers)
    for step in zip_longest(*(analyse(feed(own)) for analyse, own in zip(analysers, queues, strict=True))):
        for at, part in enumerate(step):
            if part is not None and len(part):
                buffers[at] += part.data
                widths[at] = part.shape[1]
    return [
        [np.frombuffer(own, np.float32).reshape(-1, width)] if width else []
        for own, width in zip(buffers, widths, strict=True)
    ]
