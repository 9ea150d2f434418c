"""The countermeasure that looks at the shape and the regularity of the glottal pulses."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from earwitness.audio.source import Audio
from earwitness.augmentation.channels import any_channel
from earwitness.backend.svm import OneClass, Svm, train_one_class, train_svm
from earwitness.data.recording import Recording
from earwitness.features.frames import analyse_together
from earwitness.features.segments import Segment
from earwitness.features.shards import note_unreadable
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import AudioError
from earwitness.runtime.parts import NamedArrays, named_arrays, restore
from earwitness.runtime.progress import Advance, stage
from earwitness.runtime.threads import check_not_cancelled, even_slices
from earwitness.runtime.unreadable import report_unreadable
from earwitness.runtime.workers import workers
from earwitness.spoofing import base
from earwitness.spoofing.excitation_features import FRAME_SECONDS, STEADY, ExcitationAnalyser, summarise

WINDOW_FRAMES = 150  # three seconds, which is the most that a training row has
_LEAST_FRAMES = 10
_RATE = 16_000  # at which channels are simulated
_OPENING_SECONDS = 4.5  # that are read of each training recording
_RECORDINGS_A_TASK = 32
_DEGRADED_SPOOFS = 0.15  # of those put through a channel, the share that calibration sees; most spoofs are injected


@dataclass(frozen=True, eq=False)
class ExcitationCountermeasure(base.Countermeasure):
    """Score summaries of the excitation by an SVM for known attacks, and by a one-class model for any others.

    A close microphone also makes speech unusual, so the second score rises as the SVM's passes its margin.
    """

    analyser: ExcitationAnalyser
    svm: Svm
    one_class: OneClass

    kind = "excitation"
    columns = 2

    @property
    def analysers(self) -> list[ExcitationAnalyser]:
        return [self.analyser]

    @classmethod
    def train(cls, data: base.SpoofTrainingSet, recipe: base.CountermeasureRecipe) -> base.TrainedCountermeasure:
        """Put both classes through the same simulated channels, and cut them to the same spread of lengths."""
        labels = base.SpoofLabels.of(data.recordings)
        labels.check()
        chosen = labels.sample(recipe.spoofing.recordings, recipe.seed)
        recordings = [data.recordings[row] for row in chosen]
        tasks = [recordings[part] for part in even_slices(len(chosen), _RECORDINGS_A_TASK)]
        with stage("Excitation cues", len(chosen)) as advance:
            results = [r for part in workers().map(partial(_analyse_all, recipe), tasks, advance=advance) for r in part]
        note_unreadable([error for _, error in results if error], len(chosen))
        if data.skipped is not None:
            data.skipped.add(zip(recordings, (error for _, error in results), strict=True))
        cues = [frames for variants, _ in results for frames in variants]
        rows = chosen.repeat([len(variants) for variants, _ in results])
        labels.take(np.unique(rows)).check()
        rng, labels, is_degraded = np.random.default_rng(recipe.seed), labels.take(rows), np.diff(rows, prepend=-1) == 0
        lengths = _matched_lengths(np.array(list(map(len, cues))), is_bona_fide := labels.is_bona_fide, rng)
        summaries = np.stack([summarise(frames[:length]) for frames, length in zip(cues, lengths, strict=True)])

        def fit(used: Flags) -> ExcitationCountermeasure:
            classes = (summaries[used & members][:, STEADY] for members in (is_bona_fide, ~is_bona_fide))
            svm = train_svm(summaries[used], is_bona_fide[used])
            return cls(ExcitationAnalyser(recipe.features.sample_rate), svm, train_one_class(*classes))

        def score(fitted: ExcitationCountermeasure, tested: Flags) -> Floats:
            """Take an unseen attack to lie as far from bona fide speech as the known ones do, in another direction."""
            scores, spoofs = fitted._score_summaries(summaries[tested]), ~is_bona_fide[tested]
            scores[spoofs, 1] = fitted.one_class(summaries[tested][spoofs][:, STEADY], all_directions=True)
            return scores

        held_out, usual = labels.cross_validate(fit, score), is_bona_fide | ~is_degraded
        calibrates = np.column_stack([usual | (rng.random(len(usual)) < _DEGRADED_SPOOFS), usual])
        return base.TrainedCountermeasure(*held_out, lengths * FRAME_SECONDS, calibrates)

    @classmethod
    def restore(cls, arrays: NamedArrays, recipe: base.CountermeasureRecipe) -> Self:
        analyser = ExcitationAnalyser(recipe.features.sample_rate)
        return cls(analyser, restore(Svm, arrays, "svm"), restore(OneClass, arrays, "one_class"))

    def arrays(self) -> NamedArrays:
        return named_arrays({"svm": self.svm, "one_class": self.one_class})

    def windows(self, segment: Segment) -> list[Segment]:
        return loud_windows(segment, self.analyser, WINDOW_FRAMES)

    def score(self, segments: Sequence[Segment], embeddings: Floats) -> Floats:
        summaries = [summarise(segment.frames[self.analyser].values) for segment in segments]
        return self._score_summaries(np.array(summaries))

    def pool(self, scores: Floats) -> Floats:
        """Average the more suspect half of the windows, so that real speech added to a spoof cannot hide it."""
        return np.sort(scores, axis=0)[: max(2, -(-len(scores) // 2))].mean(axis=0)

    def _score_summaries(self, summaries: Floats) -> Floats:
        known = self.svm(summaries)
        return np.column_stack([known, self.one_class(summaries[:, STEADY]) + np.maximum(known - 1, 0) / 2])


def loud_windows(segment: Segment, analyser: ExcitationAnalyser, most_frames: int) -> list[Segment]:
    """Cut a recording into windows with near-equal numbers of loud frames."""
    parts = even_slices(len(cues := segment.frames[analyser]), most_frames)
    return [segment.between(*cues.span_of(part)) for part in parts] if len(parts) > 1 else [segment]


def _matched_lengths(lengths: Floats, is_bona_fide: Flags, rng: np.random.Generator) -> np.ndarray:
    """Cut each length to that of a random row of the other class, and make some much shorter still."""
    spoofs, real = (rng.choice(lengths[members], len(lengths)) for members in (~is_bona_fide, is_bona_fide))
    lengths = np.minimum(lengths, np.where(is_bona_fide, spoofs, real))
    lengths = np.where(rng.random(len(lengths)) < 0.3, lengths * rng.uniform(0.2, 0.7, len(lengths)), lengths)
    return np.maximum(lengths.astype(int), _LEAST_FRAMES)


def _analyse_all(
    recipe: base.CountermeasureRecipe, recordings: Sequence[Recording], advance: Advance
) -> list[tuple[list[Floats], str | None]]:
    results = [_analyse(recording, recipe) for recording in recordings]
    advance(len(results))
    return results


def _analyse(recording: Recording, recipe: base.CountermeasureRecipe) -> tuple[list[Floats], str | None]:
    """Return the cues of a recording's opening, for half of all recordings through a channel too, and any error."""
    check_not_cancelled()
    read = partial(recording.audio.head, _RATE, _OPENING_SECONDS)
    try:
        samples = read()
    except AudioError as error:
        report_unreadable(str(error), read)
        return [], str(error)
    if not recipe.features.frames((samples, _RATE)):
        return [], None
    rng = np.random.default_rng([recipe.seed, zlib.crc32(recording.id.encode(errors="replace"))])
    signals = [samples, any_channel(samples, _RATE, rng)] if rng.random() < 0.5 else [samples]
    analyser = ExcitationAnalyser(_RATE)
    rows = (analyse_together(Audio((signal, _RATE)).blocks(_RATE), [analyser])[0] for signal in signals)
    cues = [analyser.select(part).values[:WINDOW_FRAMES] for part in rows]
    return cues if min(map(len, cues)) >= _LEAST_FRAMES else [], None
