"""Read the part of a recording that the neural countermeasure trains on."""

from typing import NamedTuple

import numpy as np

from earwitness.audio.source import Audio
from earwitness.features.frames import SpeechActivity, analyse_together
from earwitness.features.skipped import no_speech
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
