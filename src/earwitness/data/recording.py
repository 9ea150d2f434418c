"""Define the labelled recording that corpora are made of."""

from dataclasses import dataclass, field

from earwitness.audio.source import Audio
from earwitness.data.labels import canonical_name

BONA_FIDE = "bonafide"
BONA_FIDE_WORDS = (BONA_FIDE, "bona fide", "bona-fide", "bona_fide", "human", "genuine", "-")


@dataclass(frozen=True, slots=True)
class Recording:
    """A recording is a span of audio together with its id and labels.

    Attributes:
        id: The name by which trial and enrolment lists refer to the recording.
        audio: Where the samples come from.
        speaker: The speaker's name, if known. Spellings that differ only in Unicode form become one.
        session: The recording session, if known.
        gender: The speaker's gender, usually `"f"` or `"m"`, if known.
        attack: The name of the spoofing attack, or None for bona fide speech.
        subset: The subset that an ASVspoof 2021 key puts it in, such as `"progress"`, if the key has several.
        unclear_label: A message, if its manifest has labels that may mark spoofs but were not understood. Training
            refuses such a recording.
    """

    id: str
    audio: Audio
    speaker: str | None = None
    session: str | None = None
    gender: str | None = None
    attack: str | None = None
    subset: str | None = field(default=None, repr=False)
    unclear_label: str | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.speaker, str) and not self.speaker.isascii():
            object.__setattr__(self, "speaker", canonical_name(self.speaker) or None)
