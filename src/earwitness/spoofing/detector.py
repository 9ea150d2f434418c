"""Spoof detectors. An expert gives raw scores, and a detector turns those into one log-likelihood ratio."""

from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from earwitness.backend.calibration import Calibrator
from earwitness.backend.projection import Projection, length_normalise
from earwitness.backend.scoring import Pairs
from earwitness.backend.svm import OneClass, Svm
from earwitness.extractors.gmm import Gmm
from earwitness.features.clip import Clip
from earwitness.features.front_end import FrontEnd
from earwitness.runtime.arrays import Floats
from earwitness.runtime.settings import Settings
from earwitness.spoofing.excitation_features import STEADY
from earwitness.spoofing.joint import against_mixture


class SpoofingSettings(Settings):
    verifier: Literal["bona-fide", "shared", "joint", "none"] = "bona-fide"
    detector: Literal["none", "gmm", "svm", "excitation"] = "none"
    fusion: Literal["none", "sum", "llr"] = "llr"
    recordings: int = Field(default=6000, ge=40, le=50_000)
    spoof_share: float = Field(default=0.5, gt=0, lt=1)
    unseen_share: float = Field(default=0.2, gt=0, lt=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.detector == "svm" and self.verifier not in ("shared", "joint"):
            raise ValueError("the svm detector takes the verifier's embeddings, so verifier must be shared or joint")
        if self.detector == self.verifier == "none":
            raise ValueError("a model needs a verifier or a detector")
        return self


@dataclass(frozen=True, eq=False)
class GmmPair:
    """The mean over frames of log p(x | bona fide) − log p(x | spoof)."""

    front_end: FrontEnd
    bona_fide: Gmm
    spoof: Gmm

    def listen(self, clip: Clip) -> Floats:
        frames = self.front_end.normalise(clip.frames[self.front_end])
        return np.mean(self.bona_fide.log_likelihoods(frames) - self.spoof.log_likelihoods(frames), keepdims=True)


@dataclass(frozen=True, eq=False)
class EmbeddingSvm:
    """An SVM on the first stream's embeddings, projected and length-normalised."""

    projection: Projection
    svm: Svm

    def __call__(self, vectors: Floats) -> Floats:
        return self.svm(length_normalise(self.projection(vectors[:, : len(self.projection.centre)])))[:, None]


@dataclass(frozen=True, eq=False)
class ExcitationExperts:
    """On summaries of the glottal pulses: an SVM for the attacks that training saw, and one class for any other.

    A close microphone also makes speech unusual, so the one class gives way as the SVM's score passes its margin.
    """

    svm: Svm
    one_class: OneClass

    def __call__(self, summaries: Floats) -> Floats:
        known = self.svm(summaries)
        return np.column_stack([known, self.one_class(summaries[:, STEADY]) + np.maximum(known - 1, 0) / 2])

    def listen(self, clip: Clip) -> Floats:
        """The mean over the more suspect half of the stretches, so that real speech added to a spoof cannot hide it."""
        assert clip.summaries is not None
        scores = self(clip.summaries) if len(clip.summaries) else np.zeros((1, 2))
        return np.sort(scores, axis=0)[: max(2, -(-len(scores) // 2))].mean(axis=0)


Experts: TypeAlias = GmmPair | EmbeddingSvm | ExcitationExperts


@dataclass(frozen=True, eq=False)
class Detector:
    """Each column of the experts' scores has a calibrator. A second is for unseen attacks, with ``unseen_share``,
    and is left out if the one class could not find the known attacks.

    ``sum_scale`` is the paper's factor, which brings log P(bona fide) to the range of the verifier's raw scores.
    """

    experts: Experts
    calibrators: tuple[Calibrator, ...]
    unseen_share: float
    sum_scale: float = 1

    @property
    def columns(self) -> int:
        return 2 if isinstance(self.experts, ExcitationExperts) else 1

    def llrs(self, scores: Floats, seconds: Floats) -> Floats:
        """Bona fide against spoof (N,), from raw ``scores`` (N, columns). With no speech it is 0."""
        pairs = Pairs(np.zeros(len(scores), np.intp), np.arange(len(scores)))
        known, *unseen = (
            each(own, pairs, np.ones(1), seconds) for each, own in zip(self.calibrators, scores.T, strict=False)
        )
        return np.where(seconds > 0, against_mixture(known, unseen[0], self.unseen_share) if unseen else known, 0)

    def summed(self, scores: Floats, llrs: Floats) -> Floats:
        """The paper's fusion of a verifier's raw scores with this detector's ratios."""
        return scores + self.sum_scale * log_probabilities(llrs)


def log_probabilities(llrs: Floats) -> Floats:
    """log P(bona fide), at even priors."""
    return -np.logaddexp(0, -llrs)
