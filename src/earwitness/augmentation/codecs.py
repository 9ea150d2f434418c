"""This module passes speech through real lossy codecs, by way of PyAV and libsndfile.

PyAV's wheels have no AMR encoder. G.723.1 and Opus at low bit rates stand for such linear-prediction codecs.
"""

import io
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from earwitness.augmentation.channels import TELEPHONE_RATE, match_length, resampled
from earwitness.augmentation.degradation import log_uniform, one_of, uniform, weighted
from earwitness.runtime.arrays import Floats

Options = tuple[tuple[str, str], ...]


class Family(NamedTuple):
    """A family lists the ways in which one codec is used.

    Attributes:
        weight: How often it is drawn, relative to the others. Slow codecs have low weights.
        line_weight: The same, on a telephone line, where the codec runs at 8 kHz.
        encoders: FFmpeg's names for its encoders, or libsndfile's as "CONTAINER/SUBTYPE".
        rates: The sample rates to draw from. One that is listed twice is drawn twice as often.
        bit_rates: The range of kbit/s at 16 kHz, which scales with the square root of the sample rate.
        bit_rate_steps: The bit rates in bit/s, for a codec that has only a few.
        options: The sets of encoder options to draw from.
    """

    weight: float
    line_weight: float
    encoders: tuple[str, ...]
    rates: tuple[int, ...] = (TELEPHONE_RATE,)
    bit_rates: tuple[float, float] | None = None
    bit_rate_steps: tuple[int, ...] = (0,)
    options: tuple[Options, ...] = ((),)


_MPEG_RATES = (11_025, 12_000, 16_000, 16_000, 16_000, 16_000, 22_050, 24_000, 32_000)
# The fastest settings of MP3 and AAC shape their noise differently from the default ones, so both are drawn.
_MP3_OPTIONS = ((("compression_level", "7"),), ())
_FAST_AAC = (("aac_coder", "fast"),)
_AAC_OPTIONS = (
    (),
    _FAST_AAC,
    *[(*_FAST_AAC, ("aac_pns", "0"))] * 2,
)  # without noise substitution, bands are left empty
_OPUS_OPTIONS = tuple((("compression_level", "0"), ("application", use)) for use in ("voip", "audio", "lowdelay"))
FAMILIES = {
    "mp3": Family(5, 1, ("libmp3lame",), _MPEG_RATES, (12, 48), options=_MP3_OPTIONS),
    "aac": Family(4, 0.5, ("aac",), _MPEG_RATES, (10, 40), options=_AAC_OPTIONS),
    "opus": Family(4, 2, ("libopus",), (12_000, 16_000, 16_000), (7, 32), options=_OPUS_OPTIONS),
    "vorbis": Family(1, 0, ("OGG/VORBIS",), (11_025, 16_000, 22_050)),
    "mp2": Family(1, 0, ("mp2",), (16_000, 22_050, 24_000), bit_rate_steps=(16_000, 24_000, 32_000)),
    "g722": Family(1, 0, ("g722",), (16_000,)),
    "adpcm": Family(1, 1, ("WAV/IMA_ADPCM", "WAV/MS_ADPCM"), (11_025, 16_000)),
    "g711": Family(0, 4, ("pcm_mulaw", "pcm_alaw")),
    "g726": Family(0, 1.5, ("g726",), bit_rate_steps=(16_000, 24_000, 32_000, 40_000)),
    "gsm": Family(0, 2, ("WAV/GSM610",)),
    "g723.1": Family(0, 1.5, ("g723_1",), bit_rate_steps=(6300,)),
}
_DELAYS = {"mp2": 481, "g722": 22, "g723_1": 60}  # in samples, for the decoders that do not remove theirs


@dataclass(frozen=True)
class Codec:
    """This degradation scales speech to `peak`, encodes it at `codec_rate`, and decodes it in time with the original.

    A `bit_rate` of 0 leaves the choice to the encoder. Vorbis is set to its lowest quality.
    """

    kind: str
    encoder: str
    codec_rate: int
    bit_rate: int = 0
    options: Options = ()
    peak: float = 0.5

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        converted = resampled(samples, rate, self.codec_rate)
        gain = np.float32(self.peak / max(np.abs(converted).max(), 1e-10))
        round_trip = self._through_libsndfile if "/" in self.encoder else self._through_ffmpeg
        decoded, decoded_rate = round_trip(converted * gain)
        return match_length(resampled(decoded, decoded_rate, rate), samples) / gain

    def _through_libsndfile(self, samples: Floats) -> tuple[Floats, int]:
        """Write and read a file in memory, and return the decoded samples and their rate."""
        import soundfile

        (container, subtype), file = self.encoder.split("/"), io.BytesIO()
        level = 1.0 if subtype == "VORBIS" else None
        with soundfile.SoundFile(
            file, "w", self.codec_rate, 1, subtype, format=container, compression_level=level
        ) as out:
            for start in range(0, len(samples), 2**16):  # libvorbis puts all of one write on the stack
                out.write(samples[start : start + 2**16])
        file.seek(0)
        return soundfile.read(file, dtype="float32")

    def _through_ffmpeg(self, samples: Floats) -> tuple[Floats, int]:
        """Pass an encoder's packets straight to a decoder, and return the decoded samples and their rate."""
        import av

        encoder: Any = av.CodecContext.create(self.encoder, "w")
        encoder.sample_rate, encoder.layout, encoder.format = self.codec_rate, "mono", encoder.codec.audio_formats[0]
        encoder.bit_rate, encoder.options = self.bit_rate, dict(self.options)
        is_primed = self.encoder == "aac" and av.library_versions["libavcodec"][0] < 63  # later ones remove the priming
        delay = 1024 if is_primed else _DELAYS.get(self.encoder, 0)
        frame = av.AudioFrame.from_ndarray(np.pad(samples, (0, delay))[None], "flt", "mono")
        frame.sample_rate = self.codec_rate
        packets = encoder.encode(frame) + encoder.encode(None)

        decoder: Any = av.CodecContext.create(encoder.codec.canonical_name, "r")
        decoder.sample_rate, decoder.layout, decoder.extradata = self.codec_rate, "mono", encoder.extradata
        if self.encoder == "g726":
            decoder.options = {"bits_per_coded_sample": str(self.bit_rate // self.codec_rate)}
        frames = [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
        dtype, full_scale = (np.int16, 2**15) if decoder.format.name.startswith("s16") else (np.float32, 1)
        decoded = np.concatenate([np.frombuffer(frame.planes[0], dtype, frame.samples) for frame in frames])
        return decoded[delay:] / np.float32(full_scale), frames[0].sample_rate


def draw_codec(rng: np.random.Generator, kinds: Collection[str], on_line: bool) -> Codec:
    """Draw one of the codecs named in `kinds`, with its settings.

    On a telephone line it runs at 8 kHz. If none of the allowed codecs is usual for the case, any of them serves.
    """
    allowed = {kind: family for kind, family in FAMILIES.items() if kind in kinds}
    weights = {kind: family.line_weight if on_line else family.weight for kind, family in allowed.items()}
    kind = weighted(rng, weights) if any(weights.values()) else one_of(rng, list(allowed))
    family = FAMILIES[kind]
    codec_rate = TELEPHONE_RATE if on_line and family.line_weight else one_of(rng, family.rates)
    if family.bit_rates:
        bit_rate = 1000 * max(6, round(log_uniform(rng, *family.bit_rates) * (codec_rate / 16_000) ** 0.5))
    else:
        bit_rate = one_of(rng, family.bit_rate_steps)
    encoder, options = one_of(rng, family.encoders), one_of(rng, family.options)
    return Codec(kind, encoder, codec_rate, bit_rate, options, peak=uniform(rng, 0.1, 0.9))
