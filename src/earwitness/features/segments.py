"""Segments: the stretches of a recording that extractors and countermeasures take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

from earwitness.audio.source import Audio
from earwitness.data.recording import Recording
from earwitness.features.frames import Analyser, Frames, analyse_together
from earwitness.features.front_end import LEAST_SPEECH_SECONDS, FrontEnd
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError, first_few
from earwitness.runtime.progress import log


@dataclass(frozen=True, eq=False)
class Segment:
    """A stretch of a recording, with its frames under every analyser that a model needs.

    A whole recording is one segment, and `between` cuts shorter ones from it without analysing it again.

    Attributes:
        audio: The segment's samples.
        front_end: The front end whose frames say how much speech there is.
        frames: The frames under each analyser, before normalisation.
        name: What to call the recording in an error.
    """

    audio: Audio
    front_end: FrontEnd
    frames: Mapping[Analyser, Frames]
    name: str = "a recording"

    @classmethod
    def of(cls, audio: Audio, front_end: FrontEnd, others: Sequence[Analyser] = ()) -> Self:
        """Analyse a whole recording in one pass. If any analyser keeps no frames, it has no speech."""
        if front_end.columns:
            return cls(audio, front_end, {front_end: front_end.frames(audio)})
        analysers = list(dict.fromkeys([front_end, *others]))
        rows = analyse_together(audio.blocks(front_end.sample_rate), analysers)
        frames = {analyser: analyser.select(rows.pop(0)) for analyser in analysers}
        return cls(audio, front_end, frames) if all(frames.values()) else cls.silent(audio, front_end)

    @classmethod
    def silent(cls, audio: Audio, front_end: FrontEnd) -> Self:
        """Return a segment that has no speech. No extractor or countermeasure is ever given one."""
        return cls(audio, front_end, {front_end: Frames.empty(front_end.size, front_end.frame_seconds)})

    @property
    def speech(self) -> Frames:
        """The frames of `front_end`, which carry the segment's times and speech activity."""
        return self.frames[self.front_end]

    @property
    def seconds(self) -> float:
        """The duration of the speech."""
        return len(self.speech) * self.front_end.frame_seconds

    @property
    def is_narrow_band(self) -> bool:
        return self.front_end.is_narrow_band(self.speech.values)

    def between(self, start: float, end: float) -> Self:
        """Cut out the segment from `start` to `end`, in seconds from the start of the recording.

        The audio is cut where the frames of `front_end` are, so that the two stay in step through further cuts.
        """
        frames = {analyser: whole.between(start, end) for analyser, whole in self.frames.items()}
        offset, speech = (self.audio.start or 0) - self.speech.start, frames[self.front_end]
        audio = replace(self.audio, start=offset + speech.start, end=offset + speech.end)
        return replace(self, audio=audio, frames=frames)


def no_speech_in(recordings: Sequence[Recording | str]) -> str:
    """Say in a message that these recordings have no speech."""
    names = [recording if isinstance(recording, str) else _name(recording) for recording in recordings]
    return f"no speech, or less than the least of {LEAST_SPEECH_SECONDS:g} s, in {first_few(names, 20)}"


def note_no_speech(recordings: Sequence[Recording | str], consequence: str) -> None:
    """Log which recordings have no speech, if any, and what becomes of them."""
    if recordings:
        log.warning(f"{no_speech_in(recordings)}: {consequence}")


def _name(recording: Recording) -> str:
    audio = str(recording.audio)
    return audio if audio.endswith(recording.id) else f"{recording.id} [{audio}]"


def check_some_speech(recordings: Sequence[Recording | str], seconds: Floats, consequence: str) -> None:
    """Raise `DataError` if no recording has any speech, and otherwise note those that have none."""
    if not seconds.any():
        raise DataError(no_speech_in(recordings))
    note_no_speech(list(compress(recordings, seconds == 0)), consequence)
