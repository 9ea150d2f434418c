"""One row of a corpus."""

from dataclasses import dataclass

from earwitness.audio.source import Audio

BONA_FIDE = "bonafide"
BONA_FIDE_WORDS = (BONA_FIDE, "bona fide", "bona-fide", "bona_fide", "human", "genuine", "-")


@dataclass(frozen=True, slots=True)
class Recording:
    """A stretch of audio and its labels. ``attack`` is None for bona fide speech."""

    id: str
    audio: Audio
    speaker: str | None = None
    session: str | None = None
    gender: str | None = None
    attack: str | None = None
