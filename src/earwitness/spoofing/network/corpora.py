"""Divide the countermeasure's corpora, and compute what its discriminants and its fusion are fitted to."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain, compress
from typing import NamedTuple, Self

import numpy as np

from earwitness.audio.source import Audio
from earwitness.augmentation.conditions import Condition
from earwitness.augmentation.library import SoundLibrary
from earwitness.data.recording import Recording
from earwitness.features.frames import Analyser
from earwitness.features.segments import Segment
from earwitness.features.skipped import no_speech, without_skipped
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import AudioError
from earwitness.runtime.progress import stage
from earwitness.runtime.threads import map_shards
from earwitness.spoofing.base import LEAST_RECORDINGS, CountermeasureRecipe, SpoofLabels, SpoofTrainingSet
from earwitness.spoofing.network.clips import read_clip
from earwitness.spoofing.network.coherence import coherence_cues
from earwitness.spoofing.network.discriminant import Discriminants, train_discriminants
from earwitness.spoofing.network.fusion import BONA_FIDE, HELD_OUT, OTHER, VOCODED
from earwitness.spoofing.network.grid import RATE

type CuesOf = Callable[[Segment], tuple[Floats, Floats]]  # the cues (W, C) and the seconds (W,) of its windows

_SET_ASIDE = 10  # one speaker in this many
_DEGRADED_CLIPS = 0.3  # the share of the discriminants' clips that are also put through a condition
_REVERBERANT_CLIPS = 0.07  # the share of their real clips that are also put in a room, and still count as clean
_CALIBRATION_SECONDS = 15  # that are read of each recording


class Stretches(NamedTuple):
    """The mean `cues` (N, C) of N stretches, their `seconds`, their `families`, and the number of their corpus."""

    cues: Floats
    seconds: Floats
    families: Integers
    corpora: Integers


@dataclass(frozen=True, eq=False)
class Corpora:
    """The recordings that the countermeasure learns from, and those that it only calibrates on.

    Attributes:
        training: What the network, the discriminants and the SVM learn from.
        calibration: The recordings of the speakers who were set aside, and then those of each held-out corpus.
        library: The recorded sounds for conditions.
        recipe: The recipe.
    """

    training: SpoofTrainingSet
    calibration: Sequence[Sequence[Recording]]
    library: SoundLibrary
    recipe: CountermeasureRecipe

    @classmethod
    def of(cls, data: SpoofTrainingSet, recipe: CountermeasureRecipe) -> Self:
        """Set aside a tenth of the speakers or, if that leaves either part too few recordings, half of them.

        The tenth depends on the speakers' names alone, so a network that is trained further has still not heard them.
        """
        held_out = [[r for r in data.recordings if str(r.speaker) in speakers] for speakers in data.held_out]
        unheard = set[str]().union(*data.held_out)
        others = [recording for recording in data.recordings if str(recording.speaker) not in unheard]
        (labels := SpoofLabels.of(others)).check()
        is_aside = np.array([_number_of(r.speaker or r.id) % _SET_ASIDE == 0 for r in others])
        if np.bincount(2 * is_aside + labels.is_bona_fide, minlength=4).min() < LEAST_RECORDINGS:
            is_aside = labels.halves()
        aside, learnt = ([others[row] for row in np.flatnonzero(flags)] for flags in (is_aside, ~is_aside))
        library = SoundLibrary.of(data.augmentation.sounds_from, learnt)
        return cls(data._replace(recordings=learnt), [aside, *held_out], library, recipe)

    def vocoded(self) -> SpoofTrainingSet:
        """Select the bona fide speech and the attacks that the excitation's SVM is to learn."""
        patterns = self.recipe.network.vocoders
        kept = [r for r in self.training.recordings if r.attack is None or _matches(r.attack, patterns)]
        return self.training._replace(recordings=kept)

    def discriminants(self) -> Discriminants:
        """Fit the coherence discriminants. No clip is longer than a random one of each class, so length is no clue.

        Long reverberation blurs speech much as synthesis does, so some real clips show what it looks like.
        """
        is_coded = [_matches(recording.id, self.recipe.network.coded) for recording in self.training.recordings]
        clean, coded = (list(compress(self.training.recordings, np.equal(is_coded, flag))) for flag in (False, True))
        SpoofLabels.of(clean).check()
        most, rng = self.recipe.spoofing.recordings, np.random.default_rng(self.recipe.seed)
        clean, coded = self._sample(clean, most), self._sample(coded, most // 3)
        clips = self._map("Coherence clips", lambda recording: read_clip(recording.audio), clean + coded)
        is_bona_fide = np.array([recording.attack is None for recording, _ in clips])
        lengths = np.array([len(clip.samples) for _, clip in clips])
        lengths = np.min([rng.choice(lengths[is_bona_fide == flag], len(clips)) for flag in (True, False)], axis=0)
        coded_ids = {recording.id for recording in coded}

        def rows_of(row: int) -> list[tuple[Floats, str, bool]]:
            recording, clip = clips[row]
            samples: Floats = clip.samples[: lengths[row]] / np.float32(32_768)
            signals = [(samples, recording.id in coded_ids)]
            if (rng := self._rng(recording)).random() < _DEGRADED_CLIPS:
                signals.append((self._degraded(samples, rng), True))
            if is_bona_fide[row] and rng.random() < _REVERBERANT_CLIPS:
                signals.append((Condition.draw(rng, self.library, ["room"])(samples, RATE, rng), False))
            return [(coherence_cues(signal), recording.attack or "", is_degraded) for signal, is_degraded in signals]

        rows = chain.from_iterable(_with_progress("Coherence cues", rows_of, range(len(clips))))
        return train_discriminants(*map(np.array, zip(*rows, strict=True)))

    def stretches(self, analysers: Sequence[Analyser], cues_of: CuesOf) -> Stretches:
        """Cut stretches from the calibration recordings: each whole and one window, as it is and in a condition."""

        def rows_of(recording: Recording) -> list[tuple[Floats, float, bool]] | str:
            try:
                samples, rng, rows = recording.audio.head(RATE, _CALIBRATION_SECONDS), self._rng(recording), []
            except AudioError as error:
                return str(error)
            for signal, is_degraded in ((samples, False), (self._degraded(samples, rng), True)):
                if (segment := Segment.of(Audio((signal, RATE)), self.recipe.features, analysers)).seconds:
                    cues, seconds = cues_of(segment)
                    at = rng.integers(len(cues))
                    rows += [(cues.mean(axis=0), segment.seconds, is_degraded), (cues[at], seconds[at], is_degraded)]
            return rows or no_speech(recording.audio)

        table = []
        for corpus, recordings in enumerate(self.calibration):
            results = self._map("Calibration", rows_of, self._sample(recordings, self.recipe.spoofing.recordings // 4))
            table += [
                (cues, seconds, self._family(recording, corpus > 0, is_degraded), corpus)
                for recording, rows in results
                for cues, seconds, is_degraded in rows
            ]
        return Stretches(*map(np.array, zip(*table, strict=True)))

    def _family(self, recording: Recording, is_held_out: bool, is_degraded: bool) -> int:
        if recording.attack is None:
            return BONA_FIDE
        if is_held_out:
            return HELD_OUT
        return VOCODED if not is_degraded and _matches(recording.attack, self.recipe.network.vocoders) else OTHER

    def _sample(self, recordings: Sequence[Recording], most: int) -> list[Recording]:
        return [recordings[row] for row in SpoofLabels.of(recordings).sample(most, self.recipe.seed)]

    def _rng(self, recording: Recording) -> np.random.Generator:
        return np.random.default_rng([self.recipe.seed, _number_of(recording.id)])

    def _degraded(self, samples: Floats, rng: np.random.Generator) -> Floats:
        return Condition.draw(rng, self.library, self.training.augmentation.kinds)(samples, RATE, rng)

    def _map[Result](
        self, label: str, function: Callable[[Recording], Result | str], recordings: Sequence[Recording]
    ) -> list[tuple[Recording, Result]]:
        return without_skipped(recordings, _with_progress(label, function, recordings), self.training.skipped)


def _with_progress[Item, Result](label: str, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    results = []
    with stage(label, len(items)) as advance:
        for result in map_shards(function, items, ahead=32):
            results.append(result)
            advance(1)
    return results


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _number_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))
