"""The protocol that every kind of spoof countermeasure follows, and the data that it is trained on."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
from pydantic import Field, model_validator

from earwitness.augmentation.corpus import AugmentationSettings
from earwitness.backend.back_end import Backend
from earwitness.backend.examples import TrainingExamples
from earwitness.data.recording import Recording
from earwitness.extractors.settings import ExtractorRecipe
from earwitness.features.frames import Analyser
from earwitness.features.front_end import FrontEnd
from earwitness.features.segments import Segment
from earwitness.features.shards import FeatureShard
from earwitness.features.skipped import Skipped
from earwitness.runtime.arrays import Flags, Floats, Integers, indices_by_label
from earwitness.runtime.cache import Cache
from earwitness.runtime.errors import DataError
from earwitness.runtime.parts import NamedArrays
from earwitness.runtime.progress import captured_notes, stage
from earwitness.runtime.settings import LISTED, Settings

LEAST_RECORDINGS = 20  # of each class


class SpoofingSettings(Settings):
    """How a model treats spoofs: a recipe's `[spoofing]` group."""

    verifier: Literal["bona-fide", "shared", "joint", "none"] = "bona-fide"
    detector: str = "none"
    fusion: Literal["none", "sum", "llr"] = "llr"
    recordings: int = Field(default=6000, ge=40, le=50_000)
    spoof_share: float = Field(default=0.5, gt=0, lt=1)
    unseen_share: float = Field(default=0.2, gt=0, lt=1)
    undetected_share: float = Field(default=0, ge=0, lt=1)
    partial_share: float = Field(default=0, ge=0, lt=1)


class NetworkSettings(Settings):
    """How the neural countermeasure is trained: a recipe's `[network]` group."""

    width: int = Field(default=16, ge=4, le=128)
    start: str = ""
    updates: int = Field(default=16_000, ge=0, le=10_000_000)
    pairs: int = Field(default=8, ge=1, le=2048)
    learning_rate: float = Field(default=0.015, gt=0, le=1)
    degraded_share: float = Field(default=0.35, ge=0, le=1)
    coded: Annotated[tuple[str, ...], LISTED] = ()
    vocoders: Annotated[tuple[str, ...], LISTED] = ("*",)
    precision: Literal["auto", "bfloat16", "float32"] = "auto"

    @model_validator(mode="after")
    def _has_weights(self) -> Self:
        if not (self.updates or self.start):
            raise ValueError("network.updates=0 only calibrates, so it needs a network.start")
        return self


class CountermeasureRecipe(ExtractorRecipe):
    """The part of a recipe that its countermeasure is given."""

    spoofing: SpoofingSettings = Field(default_factory=SpoofingSettings)
    network: NetworkSettings = Field(default_factory=NetworkSettings)


class SpoofTrainingSet(NamedTuple):
    """What a countermeasure may train on.

    Attributes:
        recordings: The bona fide and the spoofed recordings. There are none when training on stored embeddings.
        features: Computes and caches their features, and returns the shards of each front end that it is given.
        verifier: The training examples and the back end of each subsystem of the verifier.
        skipped: The tally of recordings that cannot be used, which `features` adds to by itself.
        held_out: The speakers of each corpus among the recordings that is meant for calibration alone.
        augmentation: The sounds and the kinds of degradation that training may use.
        cache: The folder for large files and checkpoints.
        start: The countermeasure of the model that `network.start` names, if it names one.
    """

    recordings: Sequence[Recording] = ()
    features: Callable[[list[FrontEnd]], list[list[FeatureShard]]] = lambda _: []
    verifier: Sequence[tuple[TrainingExamples, Backend]] = ()
    skipped: Skipped | None = None
    held_out: Sequence[Collection[str]] = ()
    augmentation: AugmentationSettings = AugmentationSettings()
    cache: Cache = Cache("spoofing")
    start: Countermeasure | None = None


class SpoofLabels(NamedTuple):
    """Whether each of N training rows is bona fide, and the number of the speaker that it is of or imitates."""

    is_bona_fide: Flags
    speakers: Integers

    @classmethod
    def of(cls, recordings: Sequence[Recording]) -> SpoofLabels:
        speakers = np.unique([recording.speaker or recording.id for recording in recordings], return_inverse=True)[1]
        return cls(np.array([recording.attack is None for recording in recordings], bool), speakers)

    def take(self, rows: Flags | Integers) -> SpoofLabels:
        return SpoofLabels(self.is_bona_fide[rows], self.speakers[rows])

    def check(self) -> None:
        """Raise `DataError` unless there are enough rows of both classes."""
        if min(real := self.is_bona_fide.sum(), len(self.speakers) - real) < LEAST_RECORDINGS:
            raise DataError(
                f"a spoof detector needs {LEAST_RECORDINGS} bona fide and {LEAST_RECORDINGS} spoofed recordings with "
                f"speech, not {real:,} and {len(self.speakers) - real:,}"
            )

    def sample(self, most: int, seed: int) -> Integers:
        """Choose up to `most` rows, up to half of them spoofs.

        Half of the bona fide rows are of speakers whom the spoofs imitate, so that a voice is no clue to the class.
        """
        rng, imitated = np.random.default_rng(seed), np.isin(self.speakers, self.speakers[~self.is_bona_fide])
        spoofs = rng.permutation(np.flatnonzero(~self.is_bona_fide))[: most // 2]
        real = [rng.permutation(np.flatnonzero(self.is_bona_fide & (imitated == side))) for side in (True, False)]
        in_turn = np.argsort(np.concatenate([np.arange(len(rows)) for rows in real]), kind="stable")
        return np.sort(np.concatenate([spoofs, np.concatenate(real)[in_turn][: most // 2]]))

    def halves(self) -> Flags:
        """Mark the first of two folds of speakers, who are dealt in turn, the most imitated first.

        If that leaves a fold with too few rows of a class, each class's rows are halved instead.
        """
        spoofs = np.bincount(self.speakers, ~self.is_bona_fide)
        first = np.argsort(np.argsort(-spoofs, kind="stable"))[self.speakers] % 2 == 0
        if np.bincount(2 * first + self.is_bona_fide, minlength=4).min() < LEAST_RECORDINGS // 4:
            for rows in indices_by_label(self.is_bona_fide.astype(int)):
                first[rows] = np.arange(len(rows)) < len(rows) / 2
        return first

    def cross_validate[Kind](
        self, fit: Callable[[Flags], Kind], score: Callable[[Kind, Flags], Floats]
    ) -> tuple[Kind, Floats, Flags]:
        """Return the fit to all rows, each row's scores (N, columns) under a fit to the other fold, and its class."""
        first = self.halves()
        with stage("Detector", 3) as advance:
            with captured_notes():
                parts = [score(fit(~half), half) for half in (first, ~first)]
            advance(2)
            scores = np.empty((len(first), parts[0].shape[1]))
            scores[first], scores[~first] = parts
            return fit(np.ones(len(first), bool)), scores, self.is_bona_fide


class TrainedCountermeasure(NamedTuple):
    """A countermeasure, and the held-out scores on which it is to be calibrated.

    Attributes:
        countermeasure: The fit to all the data.
        scores: The scores (N, columns) of training rows, under fits that did not see their speakers.
        is_bona_fide: The class (N,) of each row.
        seconds: Their durations (N,). Give these only if both classes have the same spread of them, since
            calibration would otherwise take duration for a clue.
        calibrates: Which rows (N, columns) each column's calibrator is to see, if not all.
    """

    countermeasure: Countermeasure
    scores: Floats
    is_bona_fide: Flags
    seconds: Floats | None = None
    calibrates: Flags | None = None


class Countermeasure(Protocol):
    """Score segments, so that higher means bona fide.

    A new kind subclasses this, writes the abstract methods, and is passed to `register_countermeasure`. A recipe then
    selects it with `spoofing.detector`. It must be immutable, and picklable so that a cluster can run it.

    Attributes:
        kind: The name under which it is registered and stored.
        columns: The number of scores for a segment. The first is against the attacks that training saw, and a second
            is against any others.
        reads_embeddings: Whether it needs the verifier's embeddings and nothing else, so that it can score stored ones.
        leaves_held_out: Whether it only calibrates on the held-out corpora, so that their attacks remain unseen.
    """

    kind: ClassVar[str]
    columns: ClassVar[int] = 1
    reads_embeddings: ClassVar[bool] = False
    leaves_held_out: ClassVar[bool] = False

    @property
    def analysers(self) -> Sequence[Analyser]:
        """What it reads from each segment, besides the frames of the recipe's front end."""
        return ()

    @classmethod
    @abstractmethod
    def train(cls, data: SpoofTrainingSet, recipe: CountermeasureRecipe) -> TrainedCountermeasure:
        """Fit a countermeasure, or raise `DataError` if the data cannot support one."""

    @classmethod
    @abstractmethod
    def restore(cls, arrays: NamedArrays, recipe: CountermeasureRecipe) -> Self:
        """Rebuild it from its `arrays`."""

    @abstractmethod
    def arrays(self) -> NamedArrays:
        """Return all that the model file must hold of it, under names of the form `part/field`."""

    @abstractmethod
    def score(self, segments: Sequence[Segment], embeddings: Floats) -> Floats:
        """Return raw scores (N, `columns`) from the N segments or, if it `reads_embeddings`, from those (N, R)."""

    def windows(self, segment: Segment) -> list[Segment]:
        """Cut a recording into the segments that are scored separately."""
        return [segment]

    def pool(self, scores: Floats) -> Floats:
        """Combine the scores (W, `columns`) of a recording's windows into its own."""
        return scores.mean(axis=0)
