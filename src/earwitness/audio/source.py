"""Define `Audio`, the one entry point that turns any source into mono samples at a requested rate."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earwitness.audio.channels import mix_down
from earwitness.audio.decoders import Decoder, array_decoder, file_decoder
from earwitness.audio.pipeline import Pipeline
from earwitness.audio.stored_features import StoredFeatures, source_of
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError
from earwitness.runtime.files import PathLike, file_sha256

LOWEST_RATE, HIGHEST_RATE = 4_000, 384_000
MOST_CHANNELS = 32
MOST_HOURS = 24
OVERSHOOT_SECONDS = 0.5  # how far a span may run past the end, as lists made from rounded times do
HELD_SECONDS = 600  # the longest audio that is kept in memory to spare decoding it again

Effect: TypeAlias = Callable[["Audio", int], Floats]


@dataclass(frozen=True)
class Audio:
    """An `Audio` refers to a recording, or to a span or channel of one, and decodes it on demand.

    Create one with `Audio.of`. A file's format is recognised from its content.

    Attributes:
        source: A path, the bytes of a file, `(samples, rate)`, a pipeline of programs, or stored features.
        start: The start of the span in seconds, or None for the start of the recording.
        end: The end of the span in seconds, or None for the end of the recording.
        channel: The channel to read, counting from 1, or None to mix the channels down.
        effect: An augmentation for training. `effect(original, rate)` returns the samples to use instead.
    """

    source: Path | bytes | tuple[NDArray[Any], int] | Pipeline | StoredFeatures
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    effect: Effect | None = None

    @classmethod
    def of(
        cls, source: "AudioLike", start: float | None = None, end: float | None = None, channel: int | None = None
    ) -> "Audio":
        """Create an `Audio` from any supported source, without decoding it.

        Args:
            source: A path, the bytes of a file, an open binary file, `(samples, rate)`, or another `Audio`, whose span
                and channel are kept unless they are given here. Samples have shape (n,), (n, channels) or (channels,
                n), and are integers at full scale or floats within ±1.
            start: The start of the span in seconds.
            end: The end of the span in seconds.
            channel: The channel to read, counting from 1.

        Returns:
            The audio. An open file is read into memory at once.

        Raises:
            AudioError: If `source` is a URL, a file opened as text, or of an unsupported type.
        """
        if isinstance(source, Audio):
            given = {"start": start, "end": end, "channel": channel}
            changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
            return replace(source, **changes) if changes else source
        if isinstance(source, str | os.PathLike):
            if "://" in os.fspath(source):
                raise AudioError(f"{source}: is a URL; only local files are read")
            return cls(source_of(Path(source)), start, end, channel)
        if isinstance(source, tuple) and len(source) == 2:
            if not isinstance(source[1], Real):
                raise AudioError("audio in memory must be (samples, rate), in that order")
            return cls((np.asarray(source[0]), int(source[1])), start, end, channel)
        if isinstance(source, io.TextIOBase):
            raise AudioError(f"{getattr(source, 'name', 'the file')}: is open as text; open it with mode 'rb'")
        content = source.read() if hasattr(source, "read") else source
        if not isinstance(content, bytes):
            kind = type(content).__name__
            raise AudioError(f"audio must be a path, bytes, a binary file or (samples, rate), not {kind}")
        return cls(content, start, end, channel)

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
        """Return the sample rate and the number of channels of the source.

        Raises:
            AudioError: If the source cannot be opened as audio.
        """
        with self._decoder() as decoder:
            return decoder.rate, decoder.channels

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
            AudioError: If the source cannot be decoded, lacks the span or channel, or has channels with different
                voices and none is chosen.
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

    def held(self, rate: int) -> "Audio":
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
    def original(self) -> "Audio":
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
        with self._decoder() as decoder:
            yield from resampled_blocks(self._mono(decoder), decoder.rate, rate)

    @contextmanager
    def _decoder(self) -> Iterator[Decoder]:
        """Open and check the source, and prefix the audio's name to any `AudioError` raised within the block."""
        try:
            with ExitStack() as stack:
                match source := self.source:
                    case StoredFeatures():
                        raise AudioError("holds features, but this model takes audio")
                    case Pipeline():
                        decoder = stack.enter_context(file_decoder(stack.enter_context(source.output())))
                    case Path() | bytes():
                        decoder = stack.enter_context(file_decoder(source))
                    case _:
                        decoder = array_decoder(*source)
                self._check(decoder)
                yield decoder
        except AudioError as error:
            raise AudioError(f"{self}: {error}") from error.__cause__

    def _check(self, decoder: Decoder) -> None:
        """Raise `AudioError` if the rate, channels, span or claimed duration is out of range."""
        if not LOWEST_RATE <= decoder.rate <= HIGHEST_RATE:
            raise AudioError(f"its rate of {decoder.rate} Hz is outside {LOWEST_RATE} to {HIGHEST_RATE} Hz")
        if not 1 <= decoder.channels <= MOST_CHANNELS:
            raise AudioError(f"has {decoder.channels} channels; the limit is {MOST_CHANNELS}")
        if self.channel is not None and not 1 <= self.channel <= decoder.channels:
            raise AudioError(f"has no channel {self.channel}; its channels are 1 to {decoder.channels}")
        if not 0 <= (self.start or 0) < (np.inf if self.end is None else self.end):
            raise AudioError("a span must start at 0 or later, and end after its start")
        if min(decoder.seconds, np.inf if self.end is None else self.end) > MOST_HOURS * 3600:
            raise AudioError(
                f"claims {decoder.seconds / 3600:,.0f} hours, which is past the limit of {MOST_HOURS} hours"
            )

    def _mono(self, decoder: Decoder) -> Iterator[Floats]:
        """Yield the span's blocks from the chosen channel, or mixed down if none is chosen."""
        blocks = self._span(decoder)
        if self.channel is None and decoder.channels > 1:
            return mix_down(blocks, decoder.rate)
        return (np.ascontiguousarray(block[:, (self.channel or 1) - 1]) for block in blocks)

    def _span(self, decoder: Decoder) -> Iterator[Floats]:
        """Yield the span's blocks with every channel, and then check that the recording covered the span."""
        longest = MOST_HOURS * 3600
        start = min(self.start or 0, longest)
        end = longest + 1 if self.end is None else min(self.end, longest + 1)
        count = 0
        for block in decoder.read(round(start * decoder.rate), round(end * decoder.rate)):
            if len(block):
                count += len(block)
                yield block
        reached = start + count / decoder.rate
        if reached > longest:
            raise AudioError(f"runs past the limit of {MOST_HOURS} hours")
        if start and not count:
            raise AudioError("the span starts after the recording ends")
        if self.end is not None and reached < end - OVERSHOOT_SECONDS:
            raise AudioError(f"the recording ends at {reached:.2f} s, before the span does")


AudioLike: TypeAlias = Audio | PathLike | bytes | BinaryIO | tuple[ArrayLike, int]


def resampled_blocks(blocks: Iterator[Floats], source_rate: int, rate: int) -> Iterator[Floats]:
    """Resample consecutive blocks of mono samples from `source_rate` to `rate`, as one continuous signal."""
    if source_rate == rate:
        yield from blocks
        return
    import soxr

    resampler = soxr.ResampleStream(source_rate, rate, 1, dtype="float32")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
