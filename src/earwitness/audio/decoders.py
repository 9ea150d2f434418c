"""Define the decoder, which gives blocks of samples with every channel, and decode arrays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError

BLOCK = 1 << 20  # samples a channel: about a minute at 16 kHz
MOST_LOST_SECONDS = 0.5  # a few bad frames are common in broadcasts, and do not change a score
LEAST_GAP_SECONDS = 0.2  # the timestamps of live recordings jitter by less
LOWEST_RATE, HIGHEST_RATE = 4_000, 384_000
MOST_CHANNELS = 32


@dataclass(frozen=True)
class Decoder:
    """A decoder is an open track of audio.

    `read(first, stop)` yields that range of samples as float32 blocks of shape (n, channels). `seconds` is the length
    that the header claims, or 0 if it gives none. Reading adds to `notes` any loss that is not an error.
    """

    rate: int
    channels: int
    read: Callable[[int, int], Iterator[Floats]]
    seconds: float = 0
    notes: list[str] = field(default_factory=list)


def check_layout(rate: int, channels: int) -> None:
    """Raise `AudioError` if the sample rate or the number of channels is out of range."""
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise AudioError(f"its rate of {rate} Hz is outside {LOWEST_RATE} to {HIGHEST_RATE} Hz")
    if not 1 <= channels <= MOST_CHANNELS:
        raise AudioError(f"has {channels} channels; the limit is {MOST_CHANNELS}")


def report_loss(notes: list[str], at: float, seconds: float | None) -> None:
    """Note that `seconds` of audio are lost from the time `at`. Raise `AudioError` if they are many, or unknown."""
    if seconds is not None and seconds <= MOST_LOST_SECONDS:
        notes.append(f"is damaged at {at:.1f} s, and about {seconds:.2f} s of audio are lost")
        return
    amount = "audio is" if seconds is None else f"about {seconds:.1f} s of audio are"
    remedy = f"; FILE@0-{int(at - 0.1)} reads what comes before" if at >= 1.1 else ""
    raise AudioError(f"is damaged at {at:.1f} s, and {amount} lost{remedy}")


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


def resampled_blocks(blocks: Iterator[Floats], source_rate: int, rate: int, channels: int = 0) -> Iterator[Floats]:
    """Resample consecutive blocks as one continuous signal. They have shape (n,), or (n, `channels`) if it is given."""
    if source_rate == rate:
        yield from blocks
        return
    import soxr

    resampler = soxr.ResampleStream(source_rate, rate, channels or 1, dtype="float32")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty((0, channels) if channels else 0, np.float32), last=True)
