"""Decode a file or an array into blocks of samples, keeping every channel."""

import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError

BLOCK = 1 << 20  # samples a channel: about a minute at 16 kHz

# Only containers that hold their own audio. Playlists and scripts (hls, concat) would open other files.
FFMPEG_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,flac,matroska,mov,mp3,mpegts,nistsphere,ogg,shn,w64,wav,wv"
INDEXED_FORMATS = ("mov", "matroska", "mp3")  # where a seek lands at a known time
PRE_ROLL_SECONDS = 2  # decoded before a span, so that the codec has settled


@dataclass(frozen=True)
class Decoder:
    """A decoder is an open source of audio.

    `read(first, stop)` yields that range of samples as float32 blocks of shape (n, channels). `seconds` is the length
    that the header claims, or 0 if it gives none.
    """

    rate: int
    channels: int
    read: Callable[[int, int], Iterator[Floats]]
    seconds: float = 0


def to_float(samples: NDArray[Any]) -> Floats:
    """Convert samples to float32, scaling integers to ±1. Unsigned integers are offset binary, as in 8-bit WAV."""
    if samples.dtype.kind == "f":
        if samples.size and not -1e10 < float(samples.min()) <= float(samples.max()) < 1e10:
            raise AudioError("has samples that are NaN, infinite or absurdly large")
        return samples.astype(np.float32, copy=False)
    scaled = samples.astype(np.float32)
    scaled *= 2.0 ** (1 - 8 * samples.itemsize)
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def array_decoder(samples: NDArray[Any], rate: int) -> Decoder:
    """Return a decoder for samples of shape (n,), (n, channels) or (channels, n). The longer axis is time."""
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu":
        raise AudioError(f"expected numbers in one or two dimensions, not {samples.dtype} {samples.shape}")
    if samples.dtype.kind != "f" and samples.itemsize > 4:
        raise AudioError("64-bit integers have no known full scale; pass int16, int32, or floats within ±1")
    if samples.dtype == np.int32 and 0 < np.abs(samples).max(initial=0) <= 1 << 15:
        raise AudioError("its int32 samples are within 16 bits, far below their full scale; pass them as int16")
    columns = samples[:, None] if samples.ndim == 1 else samples
    if 0 < columns.shape[0] < columns.shape[1]:
        columns = columns.T

    def read(first: int, stop: int) -> Iterator[Floats]:
        span = columns[first:stop]
        return (to_float(span[at : at + BLOCK]) for at in range(0, len(span), BLOCK))

    return Decoder(rate, columns.shape[1], read)


@contextmanager
def file_decoder(source: Path | bytes) -> Iterator[Decoder]:
    """Open a file according to its content, with libsndfile if possible and otherwise with FFmpeg.

    Both libraries get a bare descriptor, because from a file name they would guess at headerless formats.
    """
    import soundfile

    sound = None
    with suppress(soundfile.LibsndfileError):
        sound = soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else _descriptor(source))
    if sound is not None and sound.format == "MP3":  # libsndfile stops at a length that it may only have guessed
        sound = sound.close()
    if sound is None:
        file = io.BytesIO(source) if isinstance(source, bytes) else os.fdopen(_descriptor(source), "rb")
        with file, _ffmpeg_decoder(file) as decoder:
            yield decoder
        return

    def read(first: int, stop: int) -> Iterator[Floats]:
        # NumPy converts 16-bit samples several times as fast as libsndfile does.
        dtype = "int16" if sound.subtype == "PCM_16" else "float32"
        stop = min(stop, sound.frames)
        if first >= stop:
            return
        position = sound.seek(first) if first and sound.seekable() else 0
        while position < stop and len(block := sound.read(min(BLOCK, stop - position), dtype, always_2d=True)):
            yield to_float(block[max(first - position, 0) :])
            position += len(block)

    with sound:
        try:
            seconds = sound.frames / sound.samplerate if sound.frames < 1 << 62 else 0
            yield Decoder(sound.samplerate, sound.channels, read, seconds)
        except soundfile.LibsndfileError as error:
            raise AudioError(f"is damaged ({error.error_string})") from error


def _descriptor(path: Path) -> int:
    """Open a regular file and return a descriptor that the caller must close."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise AudioError(
                "is a folder, a pipe or a device; give a file, or - for standard input where that is taken"
            )
        with path.open("rb", buffering=0) as file:
            return os.dup(file.fileno())
    except OSError as error:
        raise AudioError(str(error.strerror).lower()) from error


@contextmanager
def _ffmpeg_decoder(file: BinaryIO) -> Iterator[Decoder]:
    """Open the first audio track of a file with FFmpeg."""
    import av

    try:
        head = file.read(1024)
        file.seek(0)
        container = av.open(file, "r", options={"format_whitelist": FFMPEG_FORMATS})
    except (av.FFmpegError, OSError) as error:
        raise AudioError("is not audio in a known format, or its header is damaged") from error

    def decoded_frames() -> Iterator[Any]:
        # An MP3 stream may have tags between its frames, which players step over.
        tolerated = [av.InvalidDataError] if container.format.name == "mp3" else []
        for packet in container.demux(stream):
            with suppress(*tolerated):
                yield from packet.decode()

    def read(first: int, stop: int) -> Iterator[Floats]:
        frames, position = decoded_frames(), 0
        if first > 2 * PRE_ROLL_SECONDS * rate and container.format.name.startswith(INDEXED_FORMATS):
            origin, tick = stream.start_time or 0, stream.time_base or Fraction(1, rate)
            container.seek(origin + int((first / rate - PRE_ROLL_SECONDS) / tick), stream=stream)
            if (landing := next(frames, None)) is None:
                return
            frames, position = chain([landing], frames), round(((landing.pts or 0) - origin) * tick * rate)
        planar = av.AudioResampler(format="fltp", rate=rate, layout=codec.layout, frame_size=1 << 16)
        for decoded in chain(frames, [None]):
            for frame in planar.resample(decoded):
                if position >= stop:
                    return
                yield to_float(frame.to_ndarray().T[max(first - position, 0) : stop - position])
                position += frame.samples

    with container:
        if head.startswith(b"NIST_1A") and b"law,embedded-shorten" in head:
            raise AudioError("is mu-law SPHERE compressed with shorten; convert it with `sph2pipe -f wav`")
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise AudioError("has no audio track that can be decoded")
        stream = container.streams.audio[0]
        rate = (codec := stream.codec_context).sample_rate
        try:
            yield Decoder(rate, codec.channels, read, (container.duration or 0) / av.time_base)
        except (av.FFmpegError, OSError, ValueError) as error:
            if isinstance(error, AudioError):
                raise
            raise AudioError(f"is damaged ({getattr(error, 'strerror', error)})") from error
