"""Training a spoof detector, and calibrating it on speakers that each half of it never heard."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from earwitness.audio.source import Audio
from earwitness.augmentation import channels
from earwitness.backend.calibration import Calibrator, LabelledScores, train_calibrator
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.projection import Projection, length_normalise
from earwitness.backend.svm import train_one_class, train_svm
from earwitness.data.recording import Recording
from earwitness.extractors.ubm import train_gmm
from earwitness.features.clip import Clip
from earwitness.model.recipe import Recipe
from earwitness.runtime.arrays import Flags, Floats, Integers, indices_by_label
from earwitness.runtime.errors import AudioError, DataError
from earwitness.runtime.progress import Advance, captured_notes, log, no_progress, stage
from earwitness.runtime.threads import check_not_cancelled, even_slices
from earwitness.runtime.workers import workers
from earwitness.spoofing.detector import Detector, EmbeddingSvm, ExcitationExperts, GmmPair, log_probabilities
from earwitness.spoofing.excitation_features import FRAME_SECONDS, STEADY, STRETCH_FRAMES, cues_of, loud, summarise
from earwitness.system.material import note_unreadable, sample_frames
from earwitness.system.shards import FeatureShard

Fitted = TypeVar("Fitted")

LEAST_RECORDINGS = 20  # of each kind
_RATE = 16_000  # at which channels are simulated
_HEAD_SECONDS = 4.5
_LEAST_FRAMES = 10
_RECORDINGS_A_TASK = 32
_DEGRADED_SPOOFS = 0.15  # of those put through a channel, the share that calibration sees; most spoofs are injected


class Rows(NamedTuple):
    """What a detector trains on. Each field is (N,)."""

    is_bona_fide: Flags
    people: Integers

    @classmethod
    def of(cls, recordings: Sequence[Recording]) -> "Rows":
        people = np.unique([each.speaker or each.id for each in recordings], return_inverse=True)[1]
        return cls(np.array([each.attack is None for each in recordings], bool), people)

    def take(self, rows: Flags | Integers) -> "Rows":
        return Rows(self.is_bona_fide[rows], self.people[rows])

    def check(self) -> None:
        if min(real := self.is_bona_fide.sum(), len(self.people) - real) < LEAST_RECORDINGS:
            raise DataError(
                f"a spoof detector needs {LEAST_RECORDINGS} bona fide and {LEAST_RECORDINGS} spoofed recordings with "
                f"speech, not {real:,} and {len(self.people) - real:,}"
            )

    def chosen(self, most: int, seed: int) -> Integers:
        """Up to half are spoofs. Of the rest, the spoofs' own speakers give half, so that a voice is no clue."""
        rng, imitated = np.random.default_rng(seed), np.isin(self.people, self.people[~self.is_bona_fide])
        spoofs = rng.permutation(np.flatnonzero(~self.is_bona_fide))[: most // 2]
        real = [rng.permutation(np.flatnonzero(self.is_bona_fide & (imitated == side))) for side in (True, False)]
        in_turn = np.argsort(np.concatenate([np.arange(len(rows)) for rows in real]), kind="stable")
        return np.sort(np.concatenate([spoofs, np.concatenate(real)[in_turn][: most // 2]]))

    def halves(self) -> Flags:
        """People are dealt in turn, the most imitated first. If that leaves a half with one kind, rows are."""
        spoofs = np.bincount(self.people, ~self.is_bona_fide)
        first = np.argsort(np.argsort(-spoofs, kind="stable"))[self.people] % 2 == 0
        if np.bincount(2 * first + self.is_bona_fide, minlength=4).min() < LEAST_RECORDINGS // 4:
            for rows in indices_by_label(self.is_bona_fide.astype(int)):
                first[rows] = np.arange(len(rows)) < len(rows) / 2
        return first


def train_gmm_detector(shards: Sequence[FeatureShard], recipe: Recipe) -> tuple[Detector, Floats]:
    """Returns the detector, and its held-out log-likelihood ratios."""
    rows, front_end = Rows.of([each for shard in shards for each in shard.usable]), shards[0].front_end
    rows.check()
    edges = np.cumsum([len(shard.usable) for shard in shards])[:-1]

    def fit(used: Flags) -> GmmPair:
        kinds = (np.split(used & (rows.is_bona_fide == kind), edges) for kind in (True, False))
        return GmmPair(
            front_end,
            *(train_gmm(sample_frames(shards, own, recipe.ubm.frames), recipe.ubm, recipe.seed) for own in kinds),
        )

    def judge(pair: GmmPair, tested: Flags) -> Floats:
        parts = workers().map(partial(listen_to_shard, pair), shards, np.split(tested, edges), advance=no_progress)
        return np.array([scores for part in parts for scores in part])

    pair, scores = _cross_validated(fit, judge, rows)
    return _calibrated(Detector(pair, (), recipe.spoofing.unseen_share), scores, rows)


def listen_to_shard(pair: GmmPair, shard: FeatureShard, rows: Flags, _: Advance) -> list[Floats]:
    return [pair.listen(Clip({pair.front_end: each})) for each in shard.speech_frames(np.flatnonzero(rows))]


def train_svm_detector(examples: TrainingExamples, joint: Projection | None, recipe: Recipe) -> tuple[Detector, Floats]:
    """On the embeddings as they are, or through the ``joint`` back end's LDA."""
    recordings = examples[examples.is_recording]
    rows = Rows(~recordings.is_spoof, np.unique(recordings.people, return_inverse=True)[1])
    rows.check()
    chosen = rows.chosen(recipe.spoofing.recordings, recipe.seed)
    vectors, rows = recordings.vectors[chosen], rows.take(chosen)
    projection = joint or Projection(vectors.mean(axis=0, dtype=np.float64), np.eye(vectors.shape[1]))
    inputs = length_normalise(projection(vectors))
    experts, scores = _cross_validated(
        lambda used: EmbeddingSvm(projection, train_svm(inputs[used], rows.is_bona_fide[used])),
        lambda svm, tested: svm(vectors[tested]),
        rows,
    )
    return _calibrated(Detector(experts, (), recipe.spoofing.unseen_share), scores, rows)


def train_excitation_detector(recordings: Sequence[Recording], recipe: Recipe) -> tuple[Detector, Floats]:
    """Both kinds go through the same simulated channels, and are cut to the same spread of lengths."""
    every = Rows.of(recordings)
    every.check()
    chosen = every.chosen(recipe.spoofing.recordings, recipe.seed)
    with stage("Excitation cues", len(chosen)) as advance:
        batches = [[recordings[row] for row in chosen[part]] for part in even_slices(len(chosen), _RECORDINGS_A_TASK)]
        heard = [each for part in workers().map(partial(_cues, recipe), batches, advance=advance) for each in part]
    note_unreadable([each for each in heard if isinstance(each, str)], len(chosen))
    cues = [
        (row, altered, frames)
        for row, own in zip(chosen, heard, strict=True)
        for altered, frames in enumerate(() if isinstance(own, str) else own)
    ]
    every.take(np.unique([row for row, _, _ in cues]).astype(int)).check()

    # Each stretch is no longer than one of the other kind, and some are cut much shorter still.
    rng, rows = np.random.default_rng(recipe.seed), every.take(np.array([row for row, _, _ in cues]))
    lengths = np.array([len(frames) for _, _, frames in cues])
    others = [rng.choice(lengths[rows.is_bona_fide == kind], len(cues)) for kind in (False, True)]
    lengths = np.minimum(lengths, np.where(rows.is_bona_fide, *others))
    lengths = np.where(rng.random(len(cues)) < 0.3, lengths * rng.uniform(0.2, 0.7, len(cues)), lengths).astype(int)
    lengths = np.maximum(lengths, _LEAST_FRAMES)
    summaries = np.stack([summarise(frames[:length]) for (_, _, frames), length in zip(cues, lengths, strict=True)])

    def fit(used: Flags) -> ExcitationExperts:
        kinds = (summaries[used & (rows.is_bona_fide == kind)][:, STEADY] for kind in (True, False))
        return ExcitationExperts(train_svm(summaries[used], rows.is_bona_fide[used]), train_one_class(*kinds))

    def judge(experts: ExcitationExperts, tested: Flags) -> Floats:
        """An unseen attack is taken to lie as far from bona fide speech as the known ones do, some other way."""
        scores, spoofs = experts(summaries[tested]), ~rows.is_bona_fide[tested]
        scores[spoofs, 1] = experts.one_class(summaries[tested][spoofs][:, STEADY], every_way=True)
        return scores

    experts, scores = _cross_validated(fit, judge, rows)
    plain = rows.is_bona_fide | ~np.array([altered for _, altered, _ in cues], bool)
    weighed = np.column_stack([plain | (rng.random(len(plain)) < _DEGRADED_SPOOFS), plain])
    return _calibrated(
        Detector(experts, (), recipe.spoofing.unseen_share), scores, rows, lengths * FRAME_SECONDS, weighed
    )


def do_without(cause: DataError, recipe: Recipe, where: str) -> None:
    """A verifier that never heard the spoofs is sound without one. Any other recipe has lost its point."""
    if recipe.spoofing.verifier != "bona-fide":
        raise DataError(f"{where}: {cause}") from None
    log.warning(f"{where}: {cause}, so this model has no spoof check")


def with_sum_scale(detector: Detector, held_out_llrs: Floats, trials: LabelledScores | None) -> Detector:
    """The factor that gives log P(bona fide) the spread of the verifier's raw scores."""
    spread = log_probabilities(held_out_llrs).std()
    return detector if trials is None else replace(detector, sum_scale=float(trials.scores.std() / spread))


def _cues(recipe: Recipe, recordings: Sequence[Recording], advance: Advance) -> list[list[Floats] | str]:
    heard = [_versions(each, recipe) for each in recordings]
    advance(len(heard))
    return heard


def _versions(recording: Recording, recipe: Recipe) -> list[Floats] | str:
    """The cues of its start, and for half of all recordings those through a channel too. An error comes as text."""
    check_not_cancelled()
    try:
        samples = recording.audio.head(_RATE, _HEAD_SECONDS)
    except AudioError as error:
        return str(error)
    if not len(recipe.features.speech_frames((samples, _RATE))):
        return []
    rng = np.random.default_rng([recipe.seed, zlib.crc32(recording.id.encode(errors="replace"))])
    versions = [samples, channels.any_channel(samples, _RATE, rng)] if rng.random() < 0.5 else [samples]
    cues = [loud(cues_of(Audio((each, _RATE)).blocks(_RATE), _RATE))[:STRETCH_FRAMES] for each in versions]
    return cues if min(map(len, cues)) >= _LEAST_FRAMES else []


def _cross_validated(
    fit: Callable[[Flags], Fitted], judge: Callable[[Fitted, Flags], Floats], rows: Rows
) -> tuple[Fitted, Floats]:
    """What is fitted to every row, and each row's scores (N, columns) from what was fitted to the other half."""
    first = rows.halves()
    with stage("Detector", 3) as advance:
        with captured_notes():
            parts = [judge(fit(~half), half) for half in (first, ~first)]
        advance(2)
        scores = np.empty((len(first), parts[0].shape[1]))
        scores[first], scores[~first] = parts
        return fit(np.ones(len(first), bool)), scores


def _calibrated(
    detector: Detector, scores: Floats, rows: Rows, seconds: Floats | None = None, weighed: Flags | None = None
) -> tuple[Detector, Floats]:
    """Length counts only where it was made alike for both kinds, since it would otherwise be a clue.

    ``weighed`` (N, columns) marks the rows on which to fit each calibrator.
    """
    seconds, calibrators = np.ones(len(scores)) if seconds is None else seconds, list[Calibrator]()
    for column, own in enumerate(scores.T):
        trials = LabelledScores(own, rows.is_bona_fide, np.ones(len(own)), seconds)
        try:
            calibrators.append(train_calibrator(trials if weighed is None else trials.take(weighed[:, column])))
        except DataError:
            if not column:
                raise DataError("the detector cannot tell these spoofs from the bona fide speech") from None
    detector = replace(detector, calibrators=tuple(calibrators))
    return detector, detector.llrs(scores, seconds)
