"""Define `Audio`, the one entry point that turns any source into mono samples at a requested rate."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earwitness.audio.channels import choose_track, mix_down
from earwitness.audio.decoders import HIGHEST_RATE as HIGHEST_RATE
from earwitness.audio.decoders import LOWEST_RATE as LOWEST_RATE
from earwitness.audio.decoders import MOST_CHANNELS, Decoder, array_decoder, check_layout
from earwitness.audio.decoders import resampled_blocks as resampled_blocks
from earwitness.audio.files import file_tracks, has_header
from earwitness.audio.names import Name, parse_name
from earwitness.audio.pipeline import Pipeline
from earwitness.audio.stored_features import StoredFeatures, source_of
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError
from earwitness.runtime.files import PathLike, file_sha256
from earwitness.runtime.progress import log

MOST_HOURS = 24
OVERSHOOT_SECONDS = 0.5  # how far a span may run past the end, as lists made from rounded times do
HELD_SECONDS = 600  # the longest audio that is kept in memory to spare decoding it again

type Effect = Callable[["Audio", int], Floats]


@dataclass(frozen=True)
class Audio:
    """An `Audio` refers to a recording, or to a span or channel of one, and decodes it on demand.

    Create one with `Audio.of`. A file's format is recognised from its content.

    Attributes:
        source: A path, the bytes of a file, `(samples, rate)`, a pipeline of programs, or stored features.
        start: The start of the span in seconds, or None for the start of the recording.
        end: The end of the span in seconds, or None for the end of the recording.
        channel: The channel to read, counting from 1 and on through any further audio tracks, or None to mix the
            channels down.
        effect: An augmentation for training. `effect(original, rate)` returns the samples to use instead.
        raw: The format of a file that has no header, as in `"mulaw-8000"`. A file that has one goes by its header.
    """

    source: Path | bytes | tuple[NDArray[Any], int] | Pipeline | StoredFeatures
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    effect: Effect | None = None
    raw: str | None = None

    def __post_init__(self) -> None:
        """Accept any source that `Audio.of` does."""
        source: Any = self.source
        if isinstance(source, Path | bytes | Pipeline | StoredFeatures):
            return
        if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], np.ndarray):
            return
        audio = Audio.of(source, self.start, self.end, self.channel, raw=self.raw)
        for name, value in (vars(audio) | {"effect": self.effect or audio.effect}).items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(
        cls,
        source: AudioLike,
        start: float | None = None,
        end: float | None = None,
        channel: int | None = None,
        *,
        raw: str | None = None,
    ) -> Audio:
        """Create an `Audio` from any supported source, without decoding it.

        Args:
            source: A path, the bytes of a file, an open binary file, `(samples, rate)`, or another `Audio`. A path may
                end in a raw format, a span and a channel, as in `"call.ulaw@mulaw-8000@8-12:2"`. Those, and the ones
                of an `Audio`, are kept unless they are given here. Samples are an array or a tensor of shape (n,),
                (n, channels) or (channels, n), with integers at full scale or floats within ±1.
            start: The start of the span in seconds.
            end: The end of the span in seconds.
            channel: The channel to read, counting from 1 and on through any further audio tracks.
            raw: For a file with no header, `"ENCODING-RATE"` or `"ENCODING-RATE-CHANNELS"`, as in `"s16le-16000"`.

        Returns:
            The audio. An open file is read into memory at once, from its start.

        Raises:
            AudioError: If `source` is a URL, a file that is closed or opened as text, or of an unsupported type.
        """
        if isinstance(source, str | os.PathLike):
            if "://" in os.fspath(source):
                raise AudioError(f"{source}: is a URL; only local files are read")
            name = parse_name(os.fspath(source))
            source = cls.named(source_of(Path(name.path)), name)
        if isinstance(source, Audio):
            given = {"start": start, "end": end, "channel": channel, "raw": raw}
            changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
            return replace(source, **changes) if changes else source
        if isinstance(source, tuple) and len(source) == 2:
            if not isinstance(source[1], Real):
                raise AudioError("audio in memory must be (samples, rate), in that order")
            return cls((_as_array(source[0]), int(source[1])), start, end, channel)
        content = _content_of(source) if hasattr(source, "read") else source
        if not isinstance(content, bytes | bytearray | memoryview):
            kind = type(content).__name__
            raise AudioError(f"audio must be a path, bytes, a binary file or (samples, rate), not {kind}")
        return cls(bytes(content), start, end, channel, raw=raw)

    @classmethod
    def named(cls, source: Path | bytes | StoredFeatures, name: Name) -> Audio:
        """Create an `Audio` with the span, the channel and the raw format of a parsed name."""
        return cls(source, name.start, name.end, name.channel, raw=name.raw)

    def __str__(self) -> str:
        name = "audio in memory" if self.is_in_memory else str(self.source)
        if self.start is None and self.end is None:
            return name
        return f"{name} ({self.start or 0:g} s to {'the end' if self.end is None else f'{self.end:g} s'})"

    @property
    def is_in_memory(self) -> bool:
        """Return True if the source is bytes or an array of samples."""
        return isinstance(self.source, bytes | tuple)

    @property
    def is_brief(self) -> bool:
        """Return True if the audio is known, without opening it, to be very quick to decode and analyse.

        That means about two seconds at 16 kHz or less: a WAV, FLAC or SPHERE file of up to 64 KiB, a span of such a
        file of any size that lasts up to 2 s, or an array of up to 32,768 samples.
        """
        if isinstance(self.source, Path) and self.source.suffix.lower() in (".wav", ".flac", ".sph"):
            with suppress(OSError):
                return (self.end or np.inf) - (self.start or 0) <= 2 or self.source.stat().st_size <= 1 << 16
        return isinstance(self.source, tuple) and self.source[0].size <= 1 << 15

    @property
    def layout(self) -> tuple[int, int]:
        """Return the sample rate and the number of channels of the source, counting those of all its audio tracks.

        Raises:
            AudioError: If the source cannot be opened as audio.
        """
        with self._tracks() as tracks:
            return self._chosen(tracks)[0].rate, sum(track.channels for track in tracks)

    def sha256(self) -> str:
        """Compute the SHA-256 digest of the whole source, whatever the span and channel.

        Returns:
            The hexadecimal digest of the file, or of the bytes, samples, program output or stored features.
        """
        match self.source:
            case Path():
                return file_sha256(self.source)
            case Pipeline():
                with self.source.output() as path:
                    return file_sha256(path)
            case StoredFeatures():
                return hashlib.sha256(b"".join(part.tobytes() for part in self.source.read())).hexdigest()
            case bytes():
                return hashlib.sha256(self.source).hexdigest()
        return hashlib.sha256(self.source[0].tobytes()).hexdigest()

    def read(self, rate: int) -> Floats:
        """Decode all the samples.

        Args:
            rate: The sample rate to resample to, in Hz.

        Returns:
            Mono float32 samples of shape (n,), where full scale is ±1.

        Raises:
            AudioError: If the source cannot be decoded, has lost more than 0.5 s to damage, lacks the span or
                channel, or has channels or tracks with different voices and none is chosen.
        """
        return np.concatenate([np.empty(0, np.float32), *self.blocks(rate)])

    def head(self, rate: int, seconds: float) -> Floats:
        """Decode only the beginning of the audio.

        Args:
            rate: The sample rate to resample to, in Hz.
            seconds: The greatest duration to return.

        Returns:
            Mono float32 samples of shape (n,).

        Raises:
            AudioError: As for `read`.
        """
        blocks, missing = [], round(seconds * rate)
        for block in self.blocks(rate):
            blocks.append(block[:missing])
            if (missing := missing - len(block)) < 0:
                break
        return blocks[0] if len(blocks) == 1 else np.concatenate([np.empty(0, np.float32), *blocks])

    def held(self, rate: int) -> Audio:
        """Decode the audio into memory, so that reading it again is cheap.

        Args:
            rate: The sample rate to resample to, in Hz.

        Returns:
            The decoded audio, or this object itself if it lasts ten minutes or more or is stored features.

        Raises:
            AudioError: As for `read`.
        """
        if isinstance(self.source, StoredFeatures):
            return self
        samples = self.head(rate, HELD_SECONDS)
        return Audio((samples, rate)) if len(samples) < HELD_SECONDS * rate else self

    @property
    def original(self) -> Audio:
        """Return the same audio without its `effect`."""
        return replace(self, effect=None) if self.effect else self

    def blocks(self, rate: int) -> Iterator[Floats]:
        """Decode the audio one block at a time, so that memory does not grow with its length.

        Args:
            rate: The sample rate to resample to, in Hz.

        Yields:
            Consecutive blocks of mono float32 samples.

        Raises:
            AudioError: As for `read`. Some faults are found only after the last block.
        """
        if self.effect:
            yield self.effect(self.original, rate)
            return
        with self._tracks() as tracks:
            decoder, channel = self._chosen(tracks)
            if channel is None and len(tracks) > 1:
                rates, channels = [track.rate for track in tracks], [track.channels for track in tracks]
                decoder = tracks[choose_track([track.read(*self._range(track)) for track in tracks], rates, channels)]
            yield from resampled_blocks(self._mono(decoder, channel), decoder.rate, rate)
        for note in dict.fromkeys(decoder.notes):
            log.warning(f"{self}: {note}")

    @contextmanager
    def _tracks(self) -> Iterator[list[Decoder]]:
        """Open and check the source, and prefix the audio's name to any `AudioError` raised within the block."""
        try:
            with ExitStack() as stack:
                match source := self.source:
                    case StoredFeatures():
                        raise AudioError("holds features, but this model takes audio")
                    case Pipeline():
                        tracks = stack.enter_context(file_tracks(stack.enter_context(source.output()), self.raw))
                    case Path() | bytes():
                        tracks = stack.enter_context(file_tracks(source, self.raw))
                    case _:
                        tracks = [array_decoder(*source)]
                self._check(tracks)
                yield tracks
        except AudioError as error:
            raise AudioError(f"{self}: {error}") from error.__cause__

    def _check(self, tracks: list[Decoder]) -> None:
        """Raise `AudioError` if the rate, channels, span or claimed duration is out of range."""
        if len(tracks) > MOST_CHANNELS:
            raise AudioError(f"has {len(tracks)} audio tracks; the limit is {MOST_CHANNELS}")
        for track in tracks:
            check_layout(track.rate, track.channels)
        if self.channel is not None and not 1 <= self.channel <= (channels := sum(track.channels for track in tracks)):
            raise AudioError(f"has no channel {self.channel}; its channels are 1 to {channels}")
        if not 0 <= (self.start or 0) < (np.inf if self.end is None else self.end):
            raise AudioError("a span must start at 0 or later, and end after its start")
        if min(tracks[0].seconds, np.inf if self.end is None else self.end) > MOST_HOURS * 3600:
            raise AudioError(
                f"claims {tracks[0].seconds / 3600:,.0f} hours, which is past the limit of {MOST_HOURS} hours"
            )

    def _chosen(self, tracks: list[Decoder]) -> tuple[Decoder, int | None]:
        """Return the track that has the chosen channel, and the channel's number in it, or else the first track."""
        channel = self.channel
        for track in tracks:
            if channel is None or channel <= track.channels:
                break
            channel -= track.channels
        return track, channel

    def _mono(self, decoder: Decoder, channel: int | None) -> Iterator[Floats]:
        """Yield the span's blocks from one channel of a track, or mixed down if none is chosen."""
        blocks = self._span(decoder)
        if channel is None and decoder.channels > 1:
            return mix_down(blocks, decoder.rate)
        return (np.ascontiguousarray(block[:, (channel or 1) - 1]) for block in blocks)

    def _range(self, decoder: Decoder) -> tuple[int, int]:
        """Return the span's first sample and the one after its last, which is at most a second past the limit."""
        longest = MOST_HOURS * 3600
        start, end = min(self.start or 0, longest), longest + 1 if self.end is None else min(self.end, longest + 1)
        return round(start * decoder.rate), round(end * decoder.rate)

    def _span(self, decoder: Decoder) -> Iterator[Floats]:
        """Yield the span's blocks with every channel, and then check that the recording covered the span."""
        (first, stop), count = self._range(decoder), 0
        for block in decoder.read(first, stop):
            if len(block):
                count += len(block)
                yield block
        reached = (first + count) / decoder.rate
        if reached > MOST_HOURS * 3600:
            raise AudioError(f"runs past the limit of {MOST_HOURS} hours")
        if self.start and not count:
            raise AudioError("the span starts after the recording ends")
        if self.end is not None and reached < stop / decoder.rate - OVERSHOOT_SECONDS:
            raise AudioError(f"the recording ends at {reached:.2f} s, before the span does")


type AudioLike = Audio | PathLike | bytes | BinaryIO | tuple[ArrayLike, int]


def _as_array(samples: Any) -> NDArray[Any]:
    """Convert samples to an array. A tensor may need gradients, be on a GPU, or have a type that NumPy lacks."""
    if hasattr(samples, "detach"):
        samples = samples.detach().cpu()
        samples = samples.float() if "bfloat16" in str(samples.dtype) else samples
    array = np.asarray(samples)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _content_of(file: Any) -> object:
    """Read an open file from its start, and leave its position as it was.

    If a recording starts at its position, as one within an archive does, it is read from there.
    """
    name = getattr(file, "name", "the file")
    if isinstance(file, io.TextIOBase):
        raise AudioError(f"{name}: is open as text; open it with mode 'rb'")
    try:
        if not (hasattr(file, "seekable") and file.seekable()):
            return file.read()
        position, content = file.tell(), file.read()
        if position and not has_header(content):
            file.seek(0)
            content = file.read()
        file.seek(position)
    except ValueError as error:
        raise AudioError(f"{name}: is closed, or is not open for reading") from error
    return content
