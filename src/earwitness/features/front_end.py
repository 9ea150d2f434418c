"""The front end: its settings, and the path from audio to normalised speech frames."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from earwitness.audio.source import HIGHEST_RATE, LOWEST_RATE, Audio, AudioLike
from earwitness.audio.stored_features import StoredFeatures
from earwitness.features.analysis import Analysis
from earwitness.features.deltas import kept_with_deltas
from earwitness.features.frames import Analyser, Frames, SpeechActivity, analyse_together
from earwitness.features.normalisation import normalise_moments, warp
from earwitness.features.spectrum import Taper, dct_matrix, linear_filters, log_energies, mel_filters, taper
from earwitness.features.speech import DB, articulation, detect_speech, within_range
from earwitness.features.speech_activity import HOP, RATE, SpeechLogOdds, speech_flags
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import AudioError
from earwitness.runtime.settings import Settings

LEAST_SPEECH_SECONDS = 0.1
_NARROW_DROP = 22 * DB  # above any wide-band training speech, and below nearly all of it at 8 kHz
_LEAST_ARTICULATION = 3
_FRAMES_AT_A_TIME = 1 << 16


class FrontEnd(Settings):
    """Turn audio into the frames that extractors take.

    Its keyword arguments are the settings of a recipe's `[features]` group, which the page on recipes explains.

    Example:
        `FrontEnd(normalisation="warp")("a.wav")` gives warped MFCCs with their deltas.
    """

    sample_rate: int = Field(default=16_000, ge=LOWEST_RATE, le=HIGHEST_RATE)
    window_ms: float = Field(default=25, ge=2, le=500)
    hop_ms: float = Field(default=10, ge=1, le=500)
    taper: Taper = "hamming"
    preemphasis: float = Field(default=0.97, ge=0, le=1)
    filters: int = Field(default=30, ge=2, le=256)
    low_hz: float = Field(default=20, ge=0)
    high_hz: float = Field(default=7600, gt=0)
    kind: Literal["mfcc", "lfcc", "logmel", "stored"] = "mfcc"
    columns: int = Field(default=0, ge=0, le=4096)
    cepstra: int = Field(default=19, ge=1)
    energy: bool = True
    deltas: int = Field(default=2, ge=0, le=2)
    delta_width: int = Field(default=2, ge=1, le=10)
    detect_speech: bool = True
    speech_detector: Literal["energy", "network", "confirmed-energy"] = "energy"
    speech_range_db: float = Field(default=40, gt=0)
    speech_margin_ms: float = Field(default=10, ge=0, le=1000)
    normalisation: Literal["none", "mean", "mean-variance", "warp"] = "mean"
    normalisation_seconds: float = Field(default=3, ge=0)
    mean_share: float = Field(default=1, ge=0, le=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.low_hz < self.high_hz <= self.sample_rate / 2:
            raise ValueError("high_hz must be above low_hz and at most half of sample_rate")
        if (self.kind == "stored") != bool(self.columns):
            raise ValueError("columns is the width of stored features, so it goes with that kind and no other")
        if self.hop_ms > self.window_ms:
            raise ValueError("hop_ms must be at most window_ms")
        if self.is_cepstral and self.cepstra >= self.filters:
            raise ValueError("cepstra must be fewer than filters")
        if 0 < self.normalisation_seconds * 1000 < 10 * self.hop_ms:
            raise ValueError("normalisation_seconds must span ten frames, or be 0 for the whole recording")
        if self.normalisation == "warp" and not 0 < self.normalisation_seconds <= 60:
            raise ValueError("warping needs normalisation_seconds above 0 and at most 60")
        if not _analysis(self)[0].filters.any(axis=1).all():
            raise ValueError("some filters are too narrow for the window; use fewer, or a longer window_ms")
        return self

    @property
    def is_cepstral(self) -> bool:
        """Whether the features are cepstra, and not filter outputs or stored features."""
        return self.kind in ("mfcc", "lfcc")

    @property
    def size(self) -> int:
        """The number of features in a frame, deltas included."""
        return (self.columns or (self.cepstra if self.is_cepstral else self.filters) + self.energy) * (self.deltas + 1)

    @property
    def hop(self) -> int:
        """The number of samples from one frame to the next."""
        return round(self.hop_ms * self.sample_rate / 1000)

    @property
    def frame_seconds(self) -> float:
        """The time from one frame to the next."""
        return self.hop / self.sample_rate

    @property
    def analysis_size(self) -> int:
        """The number of columns that `statics` gives."""
        return 1 + (self.cepstra if self.is_cepstral else self.filters)

    def __call__(self, audio: AudioLike) -> Floats:
        """Compute the normalised speech frames of a recording.

        Args:
            audio: A path, a file's bytes, an open binary file, `(samples, rate)` or an `Audio`.

        Returns:
            A float32 array of shape (T, `size`), which has no rows if there is no speech.

        Raises:
            AudioError: The audio cannot be read.
        """
        return self.normalise(self.frames(audio).values)

    def statics(self, audio: AudioLike) -> Floats:
        """Compute the static features of every frame, whether or not it is speech.

        Args:
            audio: A path, a file's bytes, an open binary file, `(samples, rate)` or an `Audio`.

        Returns:
            An array (T, 1 + D) of each frame's log energy, and then its cepstra c₁, c₂, ... or log mel energies.

        Raises:
            AudioError: The audio cannot be read.
        """
        return analyse_together(Audio.of(audio).blocks(self.sample_rate), [self])[0]

    def frames(self, audio: AudioLike) -> Frames:
        """Return the speech frames of a recording with their times, before normalisation."""
        return self.frames_with(Audio.of(audio), [])[self]

    def frames_with(self, audio: Audio, others: Sequence[Analyser]) -> dict[Analyser, Frames]:
        """Return this front end's frames and those of other analysers, from one pass over the samples."""
        if self.columns:
            return {self: self._stored_frames(audio)}
        analysers, activity = list(dict.fromkeys([self, *others])), None
        network = [] if self.speech_detector == "energy" else [SpeechLogOdds(self.sample_rate)]
        rows = analyse_together(audio.blocks(self.sample_rate), [*analysers, *network])
        if network:
            activity = SpeechActivity(speech_flags(rows.pop()), HOP / RATE)
            activity = None if self.speech_detector == "confirmed-energy" and activity.speech.any() else activity
        return {analyser: analyser.select(rows.pop(0), activity) for analyser in analysers}

    def analyse(self, blocks: Iterator[Floats]) -> Iterator[Floats]:
        """Yield the `statics` of each block of samples."""
        analysis, transform = _analysis(self)
        return (logs @ transform for logs in log_energies(blocks, analysis))

    def select(self, statics: Floats, activity: SpeechActivity | None = None) -> Frames:
        """Find the speech in `statics`, which are overwritten, and add deltas to the frames that are kept.

        With no `activity` from the network, speech is found by its energy, and there is none if it moves as noise does.
        Energies are made relative to the level of the loud speech, so no feature depends on the recording's gain.
        """
        if activity:
            speech, level = within_range(
                statics[:, 0], activity.on_grid(len(statics), self.frame_seconds), self.speech_range_db
            )
        else:
            speech, level = detect_speech(
                statics[:, 0], self.speech_range_db, round(self.speech_margin_ms / self.hop_ms)
            )
            speech &= (
                articulation(statics, speech, math.ceil(max(self.window_ms, 25) / self.hop_ms)) >= _LEAST_ARTICULATION
            )
        if np.count_nonzero(speech) * self.frame_seconds < LEAST_SPEECH_SECONDS:
            return Frames.empty(self.size, self.frame_seconds)
        statics[:, : 1 if self.is_cepstral else None] -= level
        return self._with_deltas(statics if self.energy else statics[:, 1:], speech | (not self.detect_speech), speech)

    def _stored_frames(self, audio: Audio) -> Frames:
        if not isinstance(audio.source, StoredFeatures):
            raise AudioError(f"{audio}: is not stored features, which this model takes; name a feats.scp or HTK files")
        statics, speech = audio.source.read()
        if len(statics) and statics.shape[1] != self.columns:
            raise AudioError(f"{audio}: has {statics.shape[1]} features a frame, but this model takes {self.columns}")
        times, start = np.arange(len(statics)) * self.frame_seconds, audio.start or 0
        kept = (speech | (not self.detect_speech)) & (times >= start) & (times < (audio.end or np.inf))
        if kept.sum() * self.frame_seconds < LEAST_SPEECH_SECONDS or not np.ptp(statics[kept], axis=0).any():
            return Frames.empty(self.size, self.frame_seconds)
        return self._with_deltas(statics, kept, speech, -start)

    def _with_deltas(self, statics: Floats, kept: Flags, speech: Flags, start: float = 0) -> Frames:
        values = kept_with_deltas(statics, kept, self.deltas, self.delta_width)
        return Frames(values, kept, speech, self.frame_seconds, start)

    def is_narrow_band(self, frames: Floats) -> bool:
        """Return True if speech frames, before normalisation, lack the band above the telephone's."""
        if self.columns or not len(frames) or (drop := _drop_above_telephone(self)) is None:
            return False
        return bool((frames[::8, int(self.energy) :][:, : len(drop)] @ drop).mean() > _NARROW_DROP)

    def normalise(self, frames: Floats) -> Floats:
        """Apply the chosen `normalisation` to the speech frames (T, `size`) of one segment."""
        window = round(self.normalisation_seconds / self.frame_seconds)
        if self.normalisation == "none":
            return frames
        if self.normalisation == "warp":
            return warp(frames, window)
        if self.normalisation == "mean":
            return normalise_moments(frames, window, share=self.mean_share)
        return normalise_moments(frames, window, variance=True)

    def normalised_blocks(self, frames: Floats) -> Iterable[Floats]:
        """Yield `normalise(frames)` in pieces, which spares a long recording a second copy."""
        window = round(self.normalisation_seconds / self.frame_seconds)
        if len(frames) <= _FRAMES_AT_A_TIME or (not window and self.normalisation != "mean"):
            return [self.normalise(frames)]
        shift = None if window else (self.mean_share * frames.mean(axis=0, dtype=np.float64)).astype(frames.dtype)

        def piece(start: int) -> Floats:
            first, stop = max(0, start - window), start + _FRAMES_AT_A_TIME
            block = frames[first : stop + window]
            return self.normalise(block)[start - first : stop - first] if shift is None else block - shift

        return map(piece, range(0, len(frames), _FRAMES_AT_A_TIME))


@lru_cache(maxsize=32)
def _drop_above_telephone(settings: FrontEnd) -> Floats | None:
    """Return weights on the static features that give the mean level in the telephone band, less that above it."""
    analysis, transform = _analysis(settings)
    hertz = analysis.filters.argmax(axis=1) * settings.sample_rate / len(analysis.turns)
    above, within = hertz > 4500, (hertz > 300) & (hertz < 3400)
    if not (above.any() and within.any()):
        return None
    return transform[1:, 1:][within].mean(axis=0) - transform[1:, 1:][above].mean(axis=0)


@lru_cache(maxsize=32)
def _analysis(settings: FrontEnd) -> tuple[Analysis, Floats]:
    """Return the filter bank, and the matrix that takes its log outputs to the static features."""
    rate, filters = settings.sample_rate, settings.filters
    length = round(settings.window_ms * rate / 1000)
    bank = linear_filters if settings.kind == "lfcc" else mel_filters
    weights = bank(filters, 1 << (length - 1).bit_length(), rate, settings.low_hz, settings.high_hz)
    transform = np.eye(1 + filters, settings.analysis_size)
    if settings.is_cepstral:
        transform[1:, 1:] = dct_matrix(filters, 1 + settings.cepstra)[:, 1:]
    analysis = Analysis.of(settings.hop, settings.preemphasis, taper(settings.taper, length), weights)
    return analysis, transform.astype(np.float32)
