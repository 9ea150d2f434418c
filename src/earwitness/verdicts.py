"""Verdicts: a decision on a pair of recordings, with its evidence and its reason in plain words."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from earwitness.backend.scoring import Pairs
from earwitness.data.embeddings import Embeddings
from earwitness.evaluation.metrics import Costs
from earwitness.system.evidence import Evidence, weigh
from earwitness.system.model import System
from earwitness.system.routing import Gallery
from earwitness.system.sources import Source, SpeechLike, hear, one_source

Decision: TypeAlias = Literal["accept", "reject", "inconclusive"]

LEAST_SECONDS = 1.0  # of speech on each side, for any decision
LEAST_TO_ACCEPT = 2.0  # with less, saying the same words is enough to sound alike
AMPLE_SECONDS = 4.0  # from here on, weak evidence is not for want of speech
CLEARLY_AGAINST = -math.log(3)


@dataclass(frozen=True)
class Verdict:
    """All ratios are natural logs, and higher always speaks for acceptance.

    ``llr`` is of this speaker, bona fide, against someone else or a spoof. ``speaker_llr`` and ``spoof_llr`` are
    its two parts; the second is None with no spoof check. ``speech_seconds`` is the shorter side's, which
    ``detail`` names if it is too short. ``model_sha256`` is that of the model's file, if it came from one.
    """

    decision: Decision
    llr: float
    reason: str
    detail: str | None
    speech_seconds: float
    threshold: float
    speaker_llr: float
    spoof_llr: float | None
    enrolment_seconds: float
    test_seconds: float
    model_sha256: str | None
    model_fingerprint: str
    audio_sha256: tuple[str, ...]

    def __bool__(self) -> bool:
        """True on accept alone, so that ``if system.compare(a, b):`` is safe."""
        return self.decision == "accept"

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        spoof = "no spoof check" if self.spoof_llr is None else f"bona fide {self.spoof_llr:+.1f}"
        return (
            f"{self.decision}: {self.reason}\n"
            f"  log-likelihood ratio {self.llr:+.2f} (speaker {self.speaker_llr:+.1f}, {spoof}), "
            f"threshold {self.threshold:+.2f}\n"
            f"  speech: {self.enrolment_seconds:.1f} s and {self.test_seconds:.1f} s"
            + (f"\n  {self.detail}" if self.detail else "")
        )


def compare(system: System, first: SpeechLike, second: SpeechLike, costs: Costs, spoof_check: bool) -> Verdict:
    audio = [one_source(first), one_source(second)]
    embeddings, zero = hear(system, audio, spoof_check), np.zeros(1, np.intp)
    gallery = Gallery.of(system, embeddings, zero, zero, system.recipe.scoring)
    evidence = against_all(gallery, embeddings, 1, spoof_check)
    return decide(gallery, evidence, 0, seconds_of(embeddings, 1), audio, costs)


def against_all(gallery: Gallery, embeddings: Embeddings, row: int, spoof_check: bool) -> Evidence:
    """One recording against every speaker of a gallery."""
    count, tests = len(gallery.seconds), np.array([row])
    pairs = Pairs(np.arange(count), np.zeros(count, np.intp))
    return weigh(gallery, embeddings, tests, pairs, gallery.scores(embeddings, tests, pairs), spoof_check)


def seconds_of(embeddings: Embeddings, row: int) -> float:
    assert embeddings.seconds is not None
    return float(embeddings.seconds[row])


def decide(
    gallery: Gallery,
    evidence: Evidence,
    speaker: int,
    test_seconds: float,
    audio: Sequence[Source],
    costs: Costs,
    among: int = 1,
) -> Verdict:
    """The verdict on one ``speaker`` of the gallery, who was picked from ``among`` that many.

    A stranger has that many chances to sound like someone, so "someone else" weighs that many times as much in the
    mixture and in the threshold. A spoof has no more chances than before.
    """
    system, enrolled = gallery.system, float(gallery.seconds[speaker])
    own = Evidence(*(None if part is None else part[speaker] for part in evidence))  # type: ignore[arg-type]
    share = 0 if own.genuine is None else system.recipe.spoofing.spoof_share
    chances, seconds = among * (1 - share) + share, min(enrolled, test_seconds)
    llr, threshold = float(own.joint(share / chances)), costs.threshold + math.log(chances)
    voice, genuine = float(own.speaker), None if own.genuine is None else float(own.genuine)

    shorter = audio[-1] if test_seconds <= enrolled else audio[0] if len(audio) > 1 else "the voiceprint"
    remedy = f"an accept needs {LEAST_TO_ACCEPT:g} s at the least" if seconds < LEAST_TO_ACCEPT else "more would help"
    detail = f"{shorter}: has {seconds:.2f} s of speech; {remedy}"

    decision: Decision
    if not seconds:
        decision, reason, llr, voice, genuine = "inconclusive", "no speech", 0, 0, None if genuine is None else 0
    elif seconds < LEAST_SECONDS:
        decision, reason, llr = "inconclusive", "too little speech", min(llr, 0)
    elif own.held_down:
        decision, reason = "inconclusive", "narrow-band speech, for which this model has no calibration"
    elif llr >= threshold and seconds >= LEAST_TO_ACCEPT:
        decision, reason = "accept", "the same speaker"
    elif genuine is not None and genuine < 0 and (genuine < CLEARLY_AGAINST or voice > 0):
        decision, reason = "reject", "likely synthetic"
    elif own.both_narrow and llr > 0:
        decision, reason = "inconclusive", "narrow-band speech on both sides, which holds too little of the voice"
    elif seconds < AMPLE_SECONDS and llr > min(CLEARLY_AGAINST, threshold):
        decision, reason = "inconclusive", "too little speech"
    elif among > 1 and own.joint(share) >= costs.threshold:
        decision, reason = "inconclusive", f"too little evidence to pick one of {among:,} speakers"
    elif voice < 0:
        decision, reason = "reject", "another speaker"
    elif genuine is not None and genuine + math.log((1 - share) * among / share) < voice:
        decision, reason = "reject", "may be synthetic"
    else:
        decision, reason = "reject", "may be another speaker"
    return Verdict(
        decision=decision,
        llr=float(llr),
        reason=reason,
        detail=detail if decision == "inconclusive" and seconds < AMPLE_SECONDS else None,
        speech_seconds=round(seconds, 3),
        threshold=threshold,
        speaker_llr=float(voice),
        spoof_llr=genuine,
        enrolment_seconds=round(enrolled, 3),
        test_seconds=round(test_seconds, 3),
        model_sha256=system.sha256,
        model_fingerprint=system.fingerprint,
        audio_sha256=tuple(each.sha256() for each in audio),
    )
