"""Parse the names that say how to read a file, such as `call.wav@8-12:2` and `call.ulaw@mulaw-8000`."""

import os
import re
from typing import NamedTuple

from earwitness.runtime.errors import AudioError

# FFmpeg's name for each encoding, and libsndfile's subtype and byte order for it.
ENCODINGS = {
    "mulaw": ("ULAW", "FILE"),
    "alaw": ("ALAW", "FILE"),
    "gsm": ("GSM610", "FILE"),
    "u8": ("PCM_U8", "FILE"),
    "s8": ("PCM_S8", "FILE"),
    **{f"s{bits}{end[0].lower()}e": (f"PCM_{bits}", end) for bits in (16, 24, 32) for end in ("LITTLE", "BIG")},
    "f32le": ("FLOAT", "LITTLE"),
    "f32be": ("FLOAT", "BIG"),
}
_RAW = r"([A-Za-z][A-Za-z0-9]*)-(\d{1,9})(?:-(\d{1,3}))?"
_SECONDS = r"(\d+\.?\d*|\.\d+)?"
_NAME = rf"(?s)(.+?)(?:@(?P<raw>{_RAW}))?(?:@{_SECONDS}-{_SECONDS})?(?::(\d{{1,9}}))?"


class RawFormat(NamedTuple):
    """A raw format says what a header would: the encoding of the samples, their rate, and the number of channels."""

    encoding: str
    rate: int
    channels: int

    @classmethod
    def parse(cls, text: str) -> RawFormat:
        """Parse `ENCODING-RATE` or `ENCODING-RATE-CHANNELS`, or raise `AudioError`."""
        match = re.fullmatch(_RAW, text)
        if not match or (encoding := re.sub("^ulaw$", "mulaw", match[1].lower())) not in ENCODINGS:
            raise AudioError(f"{text} is not ENCODING-RATE, such as mulaw-8000, with one of {', '.join(ENCODINGS)}")
        return cls(encoding, int(match[2]), int(match[3] or 1))


class Name(NamedTuple):
    """A name is a path, with the span, the channel and the raw format that were written after it."""

    path: str
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    raw: str | None = None


def parse_name(text: str) -> Name:
    """Split `PATH[@ENCODING-RATE][@START-END][:CHANNEL]`. If a file has the whole text as its name, it is the path."""
    if ("@" not in text and ":" not in text) or os.path.lexists(text) or not (match := re.fullmatch(_NAME, text)):
        return Name(text)
    path, raw, *_, start, end, channel = match.groups()
    if raw and os.path.lexists(f"{path}@{raw}"):
        path, raw = f"{path}@{raw}", None
    first, last = (float(time) if time else None for time in (start, end))
    return Name(path, first, last, int(channel) if channel else None, raw)


def raw_remedy(suffix: str, holder: str = "FILE") -> str:
    """Say how to read files with this suffix that have no header, with the likeliest format as the example."""
    guesses = {".ul": "mulaw", ".ulaw": "mulaw", ".mulaw": "mulaw", ".al": "alaw", ".alaw": "alaw", ".gsm": "gsm"}
    example = f"{guesses[suffix.lower()]}-8000" if suffix.lower() in guesses else "s16le-16000"
    return f"give the encoding and rate after the name of the file, folder or manifest, as in {holder}@{example}"
