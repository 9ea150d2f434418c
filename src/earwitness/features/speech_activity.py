"""A small causal network that gives each 10 ms frame its log-odds of being speech.

The network advances in steps of four frames. Each step sees the log mel energies X of its own frames and of the four
before, relative to their peak p, so that nothing depends on the recording's gain:

    u = relu(patches(X − p) A + a)                 15 patches of 8 frames by 8 filters, which share A
    h = relu(u B + levels(p) C + b)
    h ← h + relu([h(s − 2d), h(s − d), h(s)] W + w)    once for each dilation d
    z = h V + v                                    the log-odds of the four frames of step s − 5

A frame's log-odds thus depend on at most 4.5 s before it and 0.23 s after it. `scripts/train_speech_activity.py`
fits the weights.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

from earwitness.audio.source import resampled_blocks
from earwitness.features.analysis import POWER_FLOOR, Analysis
from earwitness.features.spectrum import log_energies, mel_filters, taper
from earwitness.runtime.arrays import Fitted, Flags, Floats

BUNDLED = Path(__file__).parents[1] / "models" / "speech-activity.safetensors"
RATE, WINDOW, HOP, FILTERS = 16_000, 400, 160, 64
STEP_FRAMES = 4
LOOK_AHEAD_FRAMES = 20
DILATIONS = (1, 2, 4, 8, 16, 1)
SILENCE = math.log(POWER_FLOOR)  # the log mel energy of digital silence, which is assumed outside the recording

_PATCH_FILTERS, _PATCH_STRIDE = 8, 4
_DEPTH = 16.0  # how far below a peak the network can see, in natural-log energy: about 70 dB
_PEAK_STEPS = 48  # how long a peak remains the reference for later levels
_FRAMES_AT_A_TIME = 2048  # few enough that the activations stay in the processor's cache
_LIKELY, _SURE = -0.5, 2.5  # thresholds on the log-odds, chosen on speakers and sounds left out of training
_SURE_FRAMES, _PAUSE_FRAMES = 10, 15


@cache
def filter_bank() -> Analysis:
    """Return the network's mel filter bank, whose frames are the front end's: 25 ms every 10 ms at 16 kHz."""
    return Analysis.of(HOP, 0.97, taper("hamming", WINDOW), mel_filters(FILTERS, 512, RATE, 60, 7600))


@dataclass
class History:
    """The last rows of each layer's input, which its causal convolution needs again for the next block."""

    rows: dict[str, Floats] = field(default_factory=dict)

    def prepend(self, layer: str, block: Floats, count: int, initial: float = 0) -> Floats:
        """Return `block` after the `count` rows that preceded it, which hold `initial` before the first block."""
        if layer not in self.rows:
            self.rows[layer] = np.full((count, *block.shape[1:]), initial, np.float32)
        extended = np.concatenate([self.rows[layer], block])
        self.rows[layer] = extended[-count:]
        return extended


def network_inputs(log_mels: Floats, history: History) -> tuple[Floats, Floats]:
    """Turn whole steps of log mel energies into inputs that do not depend on gain. Middle axes are a batch.

    The two levels are the step's peak less the highest peak of the last 2 s, and less the peak of the step before.

        log_mels    (4 S, ..., 64)
        patches     (S, ..., 15, 64)
        levels      (S, ..., 2)
    """
    frames = history.prepend("frames", log_mels, STEP_FRAMES, SILENCE)
    steps = frames.reshape(-1, STEP_FRAMES, *frames.shape[1:])
    step_peaks = steps.max(axis=1).max(axis=-1)
    peaks = np.maximum(step_peaks[:-1], step_peaks[1:])
    spectra = np.concatenate([steps[:-1], steps[1:]], axis=1)
    spectra -= peaks[:, None, ..., None]
    np.maximum(spectra, -_DEPTH, out=spectra)
    bands = sliding_window_view(spectra, _PATCH_FILTERS, axis=-1)[..., ::_PATCH_STRIDE, :]
    patches = np.moveaxis(bands, 1, -2).reshape(*peaks.shape, bands.shape[-2], -1)

    recent = sliding_window_view(history.prepend("peaks", peaks, _PEAK_STEPS, SILENCE), len(peaks), axis=0)
    references = np.moveaxis(np.stack([recent.max(axis=0), recent[-2]], axis=-1), -2, 0)
    return patches, np.clip(peaks[..., None] - references, -_DEPTH, _DEPTH)


@dataclass(frozen=True, eq=False)
class SpeechActivityModel(Fitted):
    """The weights of the speech activity network, for K patch features and H channels.

    Attributes:
        patch_weights: A, (64, K).
        patch_bias: a, (K,).
        spectrum_weights: B, (15 K, H).
        level_weights: C, (2, H).
        input_bias: b, (H,).
        context_weights: W for each dilation, (6, 3 H, H).
        context_biases: w for each dilation, (6, H).
        output_weights: V, (H, 4).
        output_bias: v, (4,).
    """

    patch_weights: Floats
    patch_bias: Floats
    spectrum_weights: Floats
    level_weights: Floats
    input_bias: Floats
    context_weights: Floats
    context_biases: Floats
    output_weights: Floats
    output_bias: Floats

    @classmethod
    @cache
    def bundled(cls) -> Self:
        """Return the model that comes with the package, which is read only once."""
        return cls(**safetensors.numpy.load_file(BUNDLED))

    def log_odds(self, blocks: Iterable[Floats]) -> Iterator[Floats]:
        """Yield the log-odds of speech for every frame, in bounded memory.

        Args:
            blocks: Float32 samples at 16 kHz. Where they are cut changes the result only by rounding.

        Yields:
            Float32 arrays (T, 1), which together have one row for each 25 ms frame, every 10 ms, that lies wholly
            inside the recording. They lag the samples by 20 to 23 frames until the blocks end.
        """
        history, early_rows = History(), LOOK_AHEAD_FRAMES
        for log_mels, surplus in _whole_steps(blocks):
            rows = self._forward(log_mels, history)[early_rows : len(log_mels) - surplus]
            early_rows = max(0, early_rows - len(log_mels))
            if len(rows):
                yield rows

    def _forward(self, log_mels: Floats, history: History) -> Floats:
        """Run the network on (4 S, 64) log mel energies, and return (4 S, 1) log-odds, late by the look-ahead."""
        patches, levels = network_inputs(log_mels, history)
        steps = len(patches)
        local = _relu_layer(patches.reshape(-1, patches.shape[-1]), self.patch_weights, self.patch_bias)
        level_terms = levels @ self.level_weights + self.input_bias
        hidden = _relu_layer(local.reshape(steps, -1), self.spectrum_weights, level_terms)
        for layer, dilation in enumerate(DILATIONS):
            past = history.prepend(f"context {layer}", hidden, 2 * dilation)
            taps = np.concatenate([past[:steps], past[dilation : dilation + steps], hidden], axis=1)
            hidden += _relu_layer(taps, self.context_weights[layer], self.context_biases[layer])
        return (hidden @ self.output_weights + self.output_bias).reshape(-1, 1)


@dataclass(frozen=True)
class SpeechLogOdds:
    """The bundled network as a source of rows for `analyse_together`, for samples at `rate`."""

    rate: int
    analysis_size: int = 1

    def analyse(self, blocks: Iterator[Floats]) -> Iterator[Floats]:
        return SpeechActivityModel.bundled().log_odds(resampled_blocks(blocks, self.rate, RATE))


def speech_flags(log_odds: Floats) -> Flags:
    """Decide which frames are speech.

    A stretch is a run of frames with log-odds above −0.5, with any pauses of under 0.15 s between them. It is kept
    only if 0.1 s of it is above 2.5, which a note that resembles a vowel seldom reaches.

    Args:
        log_odds: A recording's rows from `SpeechActivityModel.log_odds`, as (T, 1) or (T,).

    Returns:
        One flag for each frame, (T,).
    """
    log_odds = log_odds.ravel()
    flags = np.zeros(len(log_odds), np.bool_)
    likely = np.flatnonzero(log_odds > _LIKELY)
    for frames in np.split(likely, np.flatnonzero(np.diff(likely) > _PAUSE_FRAMES) + 1):
        if np.count_nonzero(log_odds[frames] > _SURE) >= _SURE_FRAMES:
            flags[frames[0] : frames[-1] + 1] = True
    return flags


def _relu_layer(inputs: Floats, weights: Floats, bias: Floats) -> Floats:
    outputs = inputs @ weights
    outputs += bias
    return np.maximum(outputs, 0, out=outputs)


def _whole_steps(blocks: Iterable[Floats]) -> Iterator[tuple[Floats, int]]:
    """Yield log mel energies in whole steps, and at the end enough silence to cover the look-ahead.

    Each array comes with the number of its last frames that are there only to fill a step.
    """
    pending: Floats = np.empty((0, FILTERS), np.float32)
    size = _FRAMES_AT_A_TIME * HOP
    pieces = (block[start : start + size] for block in blocks for start in range(0, len(block), size))
    for logs in log_energies(pieces, filter_bank()):
        pending = np.concatenate([pending, logs[:, 1:]])
        if whole := len(pending) // STEP_FRAMES * STEP_FRAMES:
            yield pending[:whole], 0
            pending = pending[whole:]
    surplus = -len(pending) % STEP_FRAMES
    yield np.concatenate([pending, np.full((LOOK_AHEAD_FRAMES + surplus, FILTERS), SILENCE, np.float32)]), surplus
