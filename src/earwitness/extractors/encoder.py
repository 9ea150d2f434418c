"""Neural encoders: anything that turns samples into a vector, whether an ONNX graph or a Python callable."""

import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np

from earwitness.augmentation.corpus import speed_of
from earwitness.extractors.base import EmbeddingBatch, Encode, EncoderLike, Extractor
from earwitness.extractors.crops import JoinedSegment
from earwitness.extractors.onnx_graph import open_graph
from earwitness.extractors.settings import EncoderSettings, ExtractorRecipe, Precision
from earwitness.features.front_end import FrontEnd
from earwitness.features.pauses import Waveform, with_short_pauses
from earwitness.features.segments import Segment
from earwitness.features.shards import FeatureShard, rows_by_original
from earwitness.runtime.arrays import Floats
from earwitness.runtime.devices import to_host
from earwitness.runtime.errors import EarwitnessError, ModelError
from earwitness.runtime.parts import NamedArrays
from earwitness.runtime.progress import Advance, log
from earwitness.runtime.threads import check_not_cancelled

CALLABLE = "python"  # the source of an encoder that the caller hands over
MOST_DIMENSIONS = 4096
# Two runs of one encoder may differ by this share of a vector's length. Unrelated encoders differ by about 1.4.
_TOLERANCES = {"float32": 0.02, "int8": 0.5}

_one_at_a_time = threading.RLock()


@dataclass(frozen=True, eq=False)
class Encoder(Extractor):
    """A pretrained function from samples to a vector. It gives no uncertainty of its own.

    Attributes:
        front_end: The front end, which only finds the speech and sets the sample rate.
        settings: Where the function comes from, and how it may be called.
        signature: Its vector for a fixed synthetic voice, by which a model recognises it.
        find: Returns the function. It is called only once there is audio to embed.
    """

    front_end: FrontEnd
    settings: EncoderSettings
    signature: Floats
    find: Callable[[], Encode]

    kind = "encoder"
    needs_samples = True

    @classmethod
    def of(cls, function: Encode, settings: EncoderSettings, front_end: FrontEnd) -> Self:
        """Wrap a function, once it has given the same vector twice for the same sound."""
        rate = front_end.sample_rate
        call, voice = _at_rate(function, rate), _test_voice(rate)
        signature = _vector(call, voice, rate, settings)
        if not _alike(signature, _vector(call, voice, rate, settings), "float32"):
            raise ModelError("the extractor gives different vectors for the same sound; is its dropout still on?")
        return cls(front_end, settings, signature, lambda: function)

    @classmethod
    def restore(cls, arrays: NamedArrays, recipe: ExtractorRecipe, given: EncoderLike | None, model: Path) -> Self:
        settings = recipe.encoder
        if callable(given) and settings.source != CALLABLE:
            settings = settings.model_copy(update={"thread_safe": False})
        find = partial(_find, settings, recipe.features.sample_rate, given, model.absolute())
        return cls(recipe.features, settings, arrays["encoder/vector"], find)

    def arrays(self) -> NamedArrays:
        return {"encoder/vector": self.signature}

    def describe(self) -> str:
        return f"an encoder of {self.size} dimensions"

    @property
    def size(self) -> int:
        return len(self.signature)

    @cached_property
    def function(self) -> Encode:
        """The function, once it has been found and has given the signature."""
        function, rate = self.find(), self.front_end.sample_rate
        vector = _vector(_at_rate(function, rate), _test_voice(rate), rate, self.settings)
        if not _alike(self.signature, vector, self.settings.precision):
            raise ModelError("the extractor is not the one that the model was trained with: its vectors differ")
        return function

    @cached_property
    def _call(self) -> Callable[[Floats], object]:
        return _at_rate(self.function, self.front_end.sample_rate)

    def prepare(self) -> None:
        """Find the function, so that several threads do not each load or quantise its graph."""
        _ = self._call

    def __reduce__(self) -> tuple[object, ...]:
        """Send the function itself, so that a worker needs neither its file nor a network."""
        return Encoder.of, (self.function, self.settings, self.front_end)

    def embed(self, segments: Sequence[Segment]) -> EmbeddingBatch:
        return EmbeddingBatch.of(np.stack(list(map(self._encode_segment, segments))))

    def embed_examples(self, shard: FeatureShard, joined: Sequence[JoinedSegment], advance: Advance) -> EmbeddingBatch:
        """Pool a joined segment's vector from those of its recordings, and cut its crops from their samples.

        Augmentations at other speeds serve only to train an extractor, so they are left as zeros.
        """
        recordings, rate, hop = shard.usable, self.front_end.sample_rate, self.front_end.hop
        vectors, further = np.zeros((len(recordings), self.size), np.float32), []
        for rows in rows_by_original(recordings):
            original = recordings[rows[0]].audio.original.held(rate)
            for row, segment in zip(rows, shard.segments(rows), strict=True):
                if speed_of(recordings[row]) == 1:
                    audio = replace(original, effect=segment.audio.effect)
                    vectors[row] = self._encode_segment(replace(segment, audio=audio))
            advance(len(rows))
        for rows, crops in joined:
            further.append(pooled(zip(vectors[rows], shard.lengths[rows], strict=True)))
            if crops:
                speech_samples = hop * max(crop.stop for crop in crops)
                waveform = _opening(shard.segments(rows), speech_samples, self.settings.pause_seconds)
                spans = (waveform.speech_between(hop * crop.start, hop * crop.stop) for crop in crops)
                further += [self._encode(samples, str(recordings[rows[0]].audio)) for samples in spans]
        return EmbeddingBatch.of(np.vstack([vectors, *further]))

    def _encode_segment(self, segment: Segment) -> Floats:
        """Embed a long segment in pieces, and weight each by its amount of speech."""
        parts = with_short_pauses(segment, self.settings.seconds, self.settings.pause_seconds)
        pieces = (piece for piece in parts if piece.speech.any())
        return pooled(
            (self._encode(samples, segment.name), int(np.count_nonzero(speech))) for samples, speech in pieces
        )

    def _encode(self, samples: Floats, name: str) -> Floats:
        check_not_cancelled()
        call = self._call
        try:
            if len(vector := _vector(call, samples, self.front_end.sample_rate, self.settings)) != self.size:
                raise ModelError(f"the extractor gave {len(vector)} numbers, and {self.size} before")
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from error.__cause__
        return vector


def _find(settings: EncoderSettings, rate: int, given: EncoderLike | None, model: Path) -> Encode:
    """Return a loaded model's function: the one that the caller gave, or else its ONNX graph.

    A model that pins no `encoder.sample_rate` was trained on filter banks at its recipe's rate. Its back end and its
    voiceprints fit no others, so it keeps them even if they are not the graph's.
    """
    if callable(given):
        return given
    if settings.source == CALLABLE:
        raise ModelError(
            f"{model}: was trained with a Python callable, so it takes embeddings, "
            "or audio once loaded with ew.load(path, extractor=that_callable)"
        )
    changes = {"source": str(given or settings.source), "sample_rate": settings.sample_rate or rate}
    graph, _ = open_graph(settings.model_copy(update=changes), rate, [model.parent])
    if not settings.sample_rate and graph.trained_rate != rate:
        log.warning(
            f"{model}: was trained on filter banks at {rate:,} Hz, which makes it less accurate if its encoder "
            f"expects {graph.trained_rate:,} Hz; train it again"
        )
    return graph


def _opening(segments: Iterable[Segment], speech_samples: int, pause_seconds: float) -> Waveform:
    """Join the segments' samples, with short pauses, until they hold this many samples of speech."""
    pieces = []
    for piece in (piece for segment in segments for piece in with_short_pauses(segment, 60, pause_seconds)):
        pieces.append(piece)
        if (speech_samples := speech_samples - int(piece.speech.sum())) <= 0:
            break
    return Waveform.joined(pieces)


def pooled(parts: Iterable[tuple[Floats, float]]) -> Floats:
    """Return the weighted mean of some vectors, scaled to their mean length, which a plain mean falls short of."""
    vectors, weights = map(np.array, zip(*parts, strict=True))
    mean, length = (np.average(values, 0, weights) for values in (vectors, np.linalg.norm(vectors, axis=1)))
    return (mean * (length / (np.linalg.norm(mean) or 1))).astype(np.float32)


def _vector(call: Callable[[Floats], object], samples: Floats, rate: int, settings: EncoderSettings) -> Floats:
    """Call the function on a copy of the samples, which it may change, and check its result."""
    with nullcontext() if settings.thread_safe else _one_at_a_time:
        try:
            vector = np.atleast_1d(np.array(to_host(call(samples.copy())), np.float32).squeeze())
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


def _at_rate(function: Encode, rate: int) -> Callable[[Floats], object]:
    """Return a function of the samples alone, which passes the rate on if the encoder needs it."""
    with suppress(ValueError):  # a built-in may have no signature
        try:
            inspect.signature(function).bind("samples")
        except TypeError:
            return lambda samples: function(samples, rate)
    return function


def _alike(first: Floats, second: Floats, precision: Precision) -> bool:
    tolerance = _TOLERANCES[precision] * np.linalg.norm(first)
    return first.shape == second.shape and bool(np.linalg.norm(first - second) <= tolerance)


def _test_voice(rate: int) -> Floats:
    """Synthesise a gliding pitch under moving resonances. Stored signatures depend on this never changing."""
    times = np.arange(3 * rate) / rate
    pitch, samples = 120 + 25 * np.sin(4 * times), np.zeros(len(times))
    resonances = [centre * (1 + 0.3 * np.sin((7 + 4 * at) * times)) for at, centre in enumerate((550, 1500, 2600))]
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    for harmonic in range(1, rate // 300):
        samples += np.sin(harmonic * phase) * sum(1 / (1 + ((harmonic * pitch - at) / 120) ** 2) for at in resonances)
    return (0.05 * samples * (1.2 + np.sin(25 * times))).astype(np.float32)
