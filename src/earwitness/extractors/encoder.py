"""Neural encoders: anything that turns samples into a vector, whether an ONNX graph or a Python callable."""

import inspect
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field

from earwitness.audio.source import Audio
from earwitness.features.front_end import FrontEnd
from earwitness.features.spoken import spoken_pieces
from earwitness.runtime.arrays import Floats
from earwitness.runtime.devices import to_host
from earwitness.runtime.errors import EarwitnessError, ModelError
from earwitness.runtime.settings import Settings
from earwitness.runtime.threads import check_not_cancelled

Encode: TypeAlias = Callable[..., Any]

CALLABLE = "python"  # the source of an encoder that the caller hands over
MOST_DIMENSIONS = 4096
_TOLERANCE = 0.02  # of a vector's length, between two runs of one encoder

_one_at_a_time = threading.RLock()


class EncoderSettings(Settings):
    source: str = ""
    file: str = ""
    revision: str = ""
    sha256: str = Field(default="", pattern=r"^([0-9a-f]{64})?$")
    convention: Literal["auto", "wespeaker", "3d-speaker"] = "auto"
    seconds: float = Field(default=30, ge=1, le=600)
    thread_safe: bool = False


@dataclass(frozen=True, eq=False)
class Encoder:
    """``signature`` is its vector for a fixed synthetic voice, by which a model knows its own encoder again.

    ``find`` gives the function. It is called only once there is audio to embed.
    """

    find: Callable[[], Encode]
    settings: EncoderSettings
    rate: int
    signature: Floats

    @classmethod
    def of(cls, function: Encode, settings: EncoderSettings, rate: int) -> Self:
        signature = _vector(function, _test_voice(rate), rate, settings)
        if not _alike(signature, _vector(function, _test_voice(rate), rate, settings)):
            raise ModelError("the extractor gives different vectors for the same sound; is its dropout still on?")
        return cls(lambda: function, settings, rate, signature)

    @property
    def size(self) -> int:
        return len(self.signature)

    @cached_property
    def function(self) -> Encode:
        function = self.find()
        if not _alike(self.signature, _vector(function, _test_voice(self.rate), self.rate, self.settings)):
            raise ModelError("the extractor is not the one that the model was trained with: its vectors differ")
        return function

    def __reduce__(self) -> tuple[object, ...]:
        """It is found here, so that a worker needs neither the file nor a network."""
        return Encoder.of, (self.function, self.settings, self.rate)

    def __call__(self, samples: Floats, name: object = "a recording") -> Floats:
        check_not_cancelled()
        function = self.function
        try:
            if len(vector := _vector(function, samples, self.rate, self.settings)) != self.size:
                raise ModelError(f"the extractor gave {len(vector)} numbers, and {self.size} before")
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from error.__cause__
        return vector

    def embed(self, audio: Audio, front_end: FrontEnd, name: object = "a recording") -> Floats:
        """A long recording is embedded in pieces, each of which weighs as its speech does."""
        pieces = spoken_pieces(audio, front_end, self.settings.seconds)
        return pooled((self(samples, name), float(speech.sum())) for samples, speech in pieces if speech.any())


def pooled(parts: Iterable[tuple[Floats, float]]) -> Floats:
    """The weighted mean of some vectors, at their mean length, since a plain mean would be shorter than any."""
    vectors, weights = map(np.array, zip(*parts, strict=True))
    mean, length = (np.average(each, 0, weights) for each in (vectors, np.linalg.norm(vectors, axis=1)))
    return (mean * (length / (np.linalg.norm(mean) or 1))).astype(np.float32)


def _vector(function: Encode, samples: Floats, rate: int, settings: EncoderSettings) -> Floats:
    """The function gets samples of its own, since it may change them."""
    arguments = (samples.copy(), rate) if _takes_rate(function) else (samples.copy(),)
    with nullcontext() if settings.thread_safe else _one_at_a_time:
        try:
            vector = np.atleast_1d(np.array(to_host(function(*arguments)), np.float32).squeeze())
        except EarwitnessError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
            raise ModelError(f"the extractor failed on {len(samples) / rate:.2f} s of sound ({cause})") from error
    if vector.ndim != 1 or not 2 <= len(vector) <= MOST_DIMENSIONS:
        raise ModelError(f"the extractor gave shape {vector.shape}, not a vector of 2 to {MOST_DIMENSIONS:,} numbers")
    if not (np.isfinite(vector).all() and vector.any()):
        raise ModelError(f"the extractor gave NaN, infinity or only zeros for {len(samples) / rate:.2f} s of sound")
    return vector


def _takes_rate(function: Encode) -> bool:
    with suppress(ValueError):  # a built-in may have no signature
        try:
            inspect.signature(function).bind("samples")
        except TypeError:
            return True
    return False


def _alike(first: Floats, second: Floats) -> bool:
    return first.shape == second.shape and bool(np.linalg.norm(first - second) <= _TOLERANCE * np.linalg.norm(first))


def _test_voice(rate: int) -> Floats:
    """Three seconds of a gliding pitch under moving resonances. Stored signatures depend on it never changing."""
    times = np.arange(3 * rate) / rate
    pitch, samples = 120 + 25 * np.sin(4 * times), np.zeros(len(times))
    resonances = [centre * (1 + 0.3 * np.sin((7 + 4 * at) * times)) for at, centre in enumerate((550, 1500, 2600))]
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    for harmonic in range(1, rate // 300):
        samples += np.sin(harmonic * phase) * sum(1 / (1 + ((harmonic * pitch - at) / 120) ** 2) for at in resonances)
    return (0.05 * samples * (1.2 + np.sin(25 * times))).astype(np.float32)
