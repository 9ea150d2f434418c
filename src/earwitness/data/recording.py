"""Define the labelled recording that corpora are made of."""

from dataclasses import dataclass

from earwitness.audio.source import Audio

BONA_FIDE = "bonafide"
BONA_FIDE_WORDS = (BONA_FIDE, "bona fide", "bona-fide", "bona_fide", "human", "genuine", "-")


@dataclass(frozen=True, slots=True)
class Recording:
    """A recording is a span of audio together with its id and labels.

    Attributes:
        id: The name by which trial and enrolment lists refer to the recording.
        audio: Where the samples come from.
        speaker: The speaker's name, if known.
        session: The recording session, if known.
        gender: The speaker's gender, usually `"f"` or `"m"`, if known.
        attack: The name of the spoofing attack, or None for bona fide speech.
    """

    id: str
    audio: Audio
    speaker: str | None = None
    session: str | None = None
    gender: str | None = None
    attack: str | None = None
