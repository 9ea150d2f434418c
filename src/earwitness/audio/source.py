"""The one entry point for audio: any source in, blocks of mono samples at the wanted rate out."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
    """Where a recording's samples are. ``start`` and ``end`` are seconds; channels count from 1.

    ``effect(original, rate)`` gives altered samples in place of the original's, for training.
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
        """Take a path, a file's bytes, an open binary file or ``(samples, rate)``."""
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
        return isinstance(self.source, bytes | tuple)

    @property
    def layout(self) -> tuple[int, int]:
        """The source's own sample rate and number of channels."""
        with self._decoder() as decoder:
            return decoder.rate, decoder.channels

    def sha256(self) -> str:
        """Of the whole file, or else of the bytes, the samples or the features that stand for one."""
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
        """All the samples, mono, at ``rate``."""
        return np.concatenate([np.empty(0, np.float32), *self.blocks(rate)])

    def head(self, rate: int, seconds: float) -> Floats:
        """As ``read``, but no more than the first ``seconds``."""
        blocks, missing = [], round(seconds * rate)
        for block in self.blocks(rate):
            blocks.append(block[:missing])
            if (missing := missing - len(block)) < 0:
                break
        return blocks[0] if len(blocks) == 1 else np.concatenate([np.empty(0, np.float32), *blocks])

    def held(self, rate: int) -> "Audio":
        """The same audio, decoded into memory unless it is long."""
        if isinstance(self.source, StoredFeatures):
            return self
        samples = self.head(rate, HELD_SECONDS)
        return Audio((samples, rate)) if len(samples) < HELD_SECONDS * rate else self

    @property
    def original(self) -> "Audio":
        return replace(self, effect=None) if self.effect else self

    def blocks(self, rate: int) -> Iterator[Floats]:
        """The samples, mono, at ``rate``, a block at a time."""
        if self.effect:
            yield self.effect(self.original, rate)
            return
        with self._decoder() as decoder:
            yield from resampled_blocks(self._mono(decoder), decoder.rate, rate)

    @contextmanager
    def _decoder(self) -> Iterator[Decoder]:
        """Any fault in the block is given the audio's name."""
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
        blocks = self._span(decoder)
        if self.channel is None and decoder.channels > 1:
            return mix_down(blocks, decoder.rate)
        return (np.ascontiguousarray(block[:, (self.channel or 1) - 1]) for block in blocks)

    def _span(self, decoder: Decoder) -> Iterator[Floats]:
        longest = MOST_HOURS * 3600
        start = min(self.start or 0, longest)
        end = longest + 1 if self.end is None else min(self.end, longest + 1)
        count = 0
        for block in decoder.read(round(start * decoder.rate), round(end * decoder.rate)):
            if not len(block):
                continue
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
    if source_rate == rate:
        yield from blocks
        return
    import soxr

    stream = soxr.ResampleStream(source_rate, rate, 1, dtype="float32")
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.empty(0, np.float32), last=True)
