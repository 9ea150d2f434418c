"""Read the part of a recording that the neural countermeasure trains on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from earwitness.audio.source import Audio
from earwitness.data.recording import Recording
from earwitness.features.frames import SpeechActivity, analyse_together
from earwitness.features.segments import note_no_speech
from earwitness.features.shards import note_unreadable
from earwitness.features.skipped import Skipped
from earwitness.features.speech_activity import HOP, SpeechLogOdds, speech_flags
from earwitness.runtime.arrays import Flags, Integers
from earwitness.runtime.errors import AudioError
from earwitness.spoofing.network.analysers import speech_steps
from earwitness.spoofing.network.grid import RATE, STEP

CLIP_SECONDS = 8  # that are used of each recording
_LEAST_STEPS = 4  # of speech


class Clip(NamedTuple):
    """The opening of a recording: 16-bit `samples` (S STEP,), and which of its steps (S,) are `speech`."""

    samples: Integers
    speech: Flags


def read_clip(audio: Audio) -> Clip | str:
    """Return a recording's opening from its first step of speech to its last, or else why it cannot be used.

    Trimming both classes so leaves the length of their silences no clue.
    """
    try:
        samples = audio.head(RATE, CLIP_SECONDS)
    except AudioError as error:
        return str(error)
    flags = speech_flags(analyse_together(iter([samples]), [SpeechLogOdds(RATE)])[0])
    speech = speech_steps(SpeechActivity(flags, HOP / RATE), len(samples) // STEP)
    if len(steps := np.flatnonzero(speech)) < _LEAST_STEPS:
        return no_speech(audio)
    samples = samples[steps[0] * STEP : (steps[-1] + 1) * STEP]
    return Clip((samples * (32_767 / np.abs(samples).max())).round().astype(np.int16), speech[steps[0] : steps[-1] + 1])


def no_speech(audio: Audio) -> str:
    return f"{audio}: has no speech"


def without_skipped[Result](
    recordings: Sequence[Recording], results: Sequence[Result | str], skipped: Skipped | None
) -> list[tuple[Recording, Result]]:
    """Pair each recording with its result. Those that have a cause in its place are named, counted and left out."""
    outcomes = list(zip(recordings, results, strict=True))
    causes = [(recording, result if isinstance(result, str) else None) for recording, result in outcomes]
    note_unreadable([cause for r, cause in causes if cause and cause != no_speech(r.audio)], len(causes))
    note_no_speech([r for r, cause in causes if cause == no_speech(r.audio)], "skipped")
    if skipped is not None:
        skipped.add(causes)
    return [(recording, result) for recording, result in outcomes if not isinstance(result, str)]
