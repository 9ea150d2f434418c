"""Encode the recordings that a store keeps, so that speakers can be enrolled again under another model."""

import io

from earwitness.audio.source import Audio
from earwitness.inference.sources import Source
from earwitness.runtime.errors import DataError

MOST_SAMPLES = 1 << 27  # even as floats that do not compress, these fit SQLite's limit of 10⁹ bytes in a row


def audio_to_keep(source: Source) -> bytes:
    """Return a WavPack file of the samples that were enrolled: the span, as one channel, at the recording's rate.

    Unlike FLAC, WavPack holds floats exactly, which lossy decoders and mixing give. It compresses 16-bit audio about as
    well. None of the source's tags or other streams are kept.
    """
    import av

    if not isinstance(source, Audio):
        raise DataError(f"{source}: is a stored embedding, so it has no audio to keep")
    rate = source.layout[0]
    if len(samples := source.head(rate, (MOST_SAMPLES + 1) / rate)) > MOST_SAMPLES:
        raise DataError(f"{source}: is too long to keep; select at most {MOST_SAMPLES // rate:,} s of it")
    frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
    frame.sample_rate = rate
    with av.open(file := io.BytesIO(), "w", format="wv") as container:
        stream = container.add_stream("wavpack", rate=rate, layout="mono", format="fltp")
        assert isinstance(stream, av.AudioStream)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
