"""Verdicts: a decision on a pair of recordings, with its evidence and its reason in plain words."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from earwitness.backend.scoring import Pairs
from earwitness.data.embeddings import Embeddings
from earwitness.evaluation.metrics import DEFAULT_COSTS, Costs, checked_threshold
from earwitness.features.hashes import Hashes
from earwitness.inference.evidence import Evidence, evidence_of
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import PreparedEmbeddings, has_other_detectors_scores, prepare
from earwitness.inference.repeats import Repeat, Screened, describe, joined_hashes, screen
from earwitness.inference.sources import Source, Span, StoredEmbedding, embed_sources, span_of
from earwitness.inference.timeline import Stretch, has_windows, most_suspect, timeline
from earwitness.model.model import Model
from earwitness.model.recipe import NO_SIGN, SOME_SIGN, SYNTHETIC
from earwitness.runtime.errors import EarwitnessError
from earwitness.spoofing.joint import least_llr

type Decision = Literal["accept", "reject", "inconclusive"]
_CANDIDATES = 5
_STRETCHES = 3  # that a summary shows
_UNSURE = "the spoof check is too unsure for the share of spoofs expected"
_SHORT = "evidence in favour, but short of the threshold"


@dataclass(frozen=True)
class Verdict:
    """A decision on whether two recordings are of the same person, with the evidence for it.

    A verdict is true only if it is an accept, so `if system.compare(a, b):` is safe. Printing it gives a summary.
    All ratios are natural logarithms, and higher always speaks for acceptance.

    Attributes:
        decision: `accept`, `reject` or `inconclusive`.
        llr: The log-likelihood ratio of this speaker, bona fide, against someone else or a spoof.
        reason: The reason for the decision, in plain words.
        detail: What an inconclusive verdict lacks: speech on one side, a surer spoof check, or a threshold in reach.
        speech_seconds: The duration of the shorter side's speech.
        threshold: The least `llr` for an accept.
        speaker_llr: The ratio of this speaker against someone else.
        spoof_llr: The ratio of bona fide against spoof, or None if there was no spoof check.
        enrolment_seconds: The duration of the known speech.
        test_seconds: The duration of the questioned speech.
        model_sha256: The hash of the model's file, if it came from one.
        model_fingerprint: The model's fingerprint.
        audio_sha256: The hash of each recording.
        repeated_seconds: The speech, on both sides together, that is no evidence because it is shared or looped.
        repeats: The stretches that hold that speech.
        spans: The span and the channel that were read of each recording, in the order of `audio_sha256`.
        spoof_share: The prior share of spoofs among the trials to reject, or None if there was no spoof check.
        suspect: Where the questioned audio seems synthetic, if that is the reason for a reject.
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
    repeated_seconds: float
    repeats: tuple[Repeat, ...]
    spans: tuple[Span, ...]
    spoof_share: float | None
    suspect: tuple[Stretch, ...]

    def __bool__(self) -> bool:
        return self.decision == "accept"

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as a dictionary, which is what `--json` prints."""
        return asdict(self)

    def __str__(self) -> str:
        spoof = "no spoof check" if self.spoof_llr is None else f"spoof check {self.spoof_llr:+.1f}"
        shown = most_suspect(self.suspect, _STRETCHES)
        more = f", and {len(self.suspect) - len(shown):,} more" * (len(shown) < len(self.suspect))
        return (
            f"{self.decision}: {self.reason}\n"
            f"  log-likelihood ratio {self.llr:+.2f} (speaker {self.speaker_llr:+.1f}, {spoof}), "
            f"threshold {self.threshold:+.2f}\n"
            f"  speech: {self.enrolment_seconds:.1f} s and {self.test_seconds:.1f} s"
            + (f"\n  repeated audio, which is no evidence: {describe(self.repeats)}" if self.repeats else "")
            + (f"\n  suspect: {', '.join(map(str, shown))}{more}" if shown else "")
            + (f"\n  {self.detail}" if self.detail else "")
        )


class Terms(NamedTuple):
    """What a caller asks of a verdict. The `threshold` is for one speaker. No `spoof_share` means the recipe's."""

    threshold: float
    spoof_check: bool
    spoof_share: float | None

    def check(self, model: Model) -> None:
        """Raise `EarwitnessError` if a spoof share was given that is invalid, or that the model would not use."""
        model.spoof_share(self.spoof_share, self.spoof_check)


def decision_threshold(costs: Costs | None, threshold: float | None) -> float:
    """Return the threshold that was given, or else the Bayes threshold of the costs. Giving both is an error."""
    if threshold is None:
        return (costs or DEFAULT_COSTS).threshold
    if costs is not None:
        raise EarwitnessError("give a threshold, or a prior and costs from which it follows, but not both")
    return checked_threshold(threshold)


def compare(model: Model, sources: Sequence[Source], terms: Terms) -> Verdict:
    """Enrol the first of two recordings, and decide whether the second is of the same person."""
    terms.check(model)
    spoof_check = terms.spoof_check
    table, zero = embed_sources(model, sources, spoof_check), np.zeros(1, np.intp)
    first, second = table.take(zero), table.take(zero + 1)
    known = screen(model, "enrolment", sources[0], first, joined_hashes(second), spoof_check)
    test = screen(model, "test", sources[1], second, joined_hashes(first), spoof_check)
    embeddings = prepare(model, Embeddings.joined([known.table, test.table]), spoof_check=spoof_check)
    gallery, is_same = Gallery.of(model, embeddings, zero, zero), known.is_same_recording or test.is_same_recording
    test = test._replace(repeats=known.repeats + test.repeats, is_same_recording=is_same)
    verdict = decide(gallery, against_everyone(gallery, embeddings, 1), 0, test, sources, terms)
    return located(model, verdict, sources[1])


def search(
    gallery: Gallery, source: Source, table: Embeddings, hashes_of: Callable[[int], Hashes], terms: Terms
) -> tuple[Verdict, dict[int, float]]:
    """Return the verdict on the speaker who best fits a test, and the speaker's ratio for each of the likeliest few.

    `table` is the embedding of the `source`, and `hashes_of(speaker)` gives those of the speaker's recordings. What the
    test shares with any of the likeliest is left out of it, until the one who then leads has been checked too.
    """
    model, test, checked, spoof_check = gallery.model, Screened(table), dict[int, Hashes](), terms.spoof_check
    while True:
        scored = test.table
        evidence = against_everyone(gallery, prepare(model, scored, spoof_check=spoof_check), 0)
        count = min(_CANDIDATES, len(llrs := evidence.speaker_llrs))
        best = np.argpartition(-llrs, np.arange(count))[:count].tolist()
        if best[0] not in checked:
            checked |= {speaker: hashes_of(speaker) for speaker in best if speaker not in checked}
            test = screen(model, "test", source, table, np.concatenate(list(checked.values())), spoof_check)
        if test.table is scored:
            break
    verdict, most = (
        decide(gallery, evidence, best[0], test, [source], terms),
        0 if test.holds_shared_audio else math.inf,
    )
    return verdict, {speaker: float(min(llrs[speaker], most)) for speaker in best if verdict.test_seconds}


def against_everyone(gallery: Gallery, embeddings: PreparedEmbeddings, row: int) -> Evidence:
    """Return the evidence in the trials of one recording against each speaker of a gallery."""
    return evidence_of(gallery, embeddings, np.array([row]), Pairs.every(len(gallery.seconds), 1))


def located(model: Model, verdict: Verdict, test: Source) -> Verdict:
    """Add the test's suspect stretches to a verdict that finds synthesis. Only such a verdict reads the audio again."""
    if verdict.reason != SYNTHETIC or isinstance(test, StoredEmbedding) or not has_windows(model):
        return verdict
    return replace(verdict, suspect=timeline(model, test).suspect)


def decide(
    gallery: Gallery, evidence: Evidence, speaker: int, test: Screened, sources: Sequence[Source], terms: Terms
) -> Verdict:
    """Apply the model's decision policy to the trial of one `speaker`, who is the likeliest of the gallery's.

    An impostor has a chance to sound like each of the N enrolled speakers, so "someone else" counts once for each of
    them, in the mixture of alternatives and in the threshold. A spoof has no more chances than it has against one
    speaker. So an accept needs mix(speaker − ln N, countermeasure; share) to reach the threshold of the `terms`, and
    the gallery's size asks nothing more of the spoof check.
    """
    model, enrolled, among = gallery.model, float(gallery.seconds[speaker]), len(gallery.seconds)
    test_seconds = float(test.table.seconds[0] * test.table.has_speech[0])
    trial = Evidence(*(None if column is None else column[speaker] for column in evidence))  # type: ignore[arg-type]
    voice, policy = float(trial.speaker_llrs), model.recipe.decision
    bona_fide = None if trial.countermeasure_llrs is None else float(trial.countermeasure_llrs)
    if bona_fide is not None and policy.synthetic_below and len(sources) > 1:  # no enrolment has vetted the known side
        known = 0 if gallery.countermeasure_llrs is None else float(gallery.countermeasure_llrs[speaker])
        bona_fide = min(bona_fide, known) if known < policy.veto else bona_fide
    share = 0 if bona_fide is None else model.spoof_share(terms.spoof_share, terms.spoof_check)
    chances, seconds = among * (1 - share) + share, min(enrolled, test_seconds)
    llr, threshold = float(trial.joint_llrs(share / chances)), terms.threshold + math.log(chances)

    shorter = sources[-1] if test_seconds <= enrolled else sources[0] if len(sources) > 1 else "the voiceprint"
    least = max(policy.least_seconds_to_accept, policy.least_seconds)
    remedy = f"an accept needs {least:g} s at the least" if seconds < least else "more would help"
    is_brief = seconds < max(policy.ample_seconds, least)
    detail = f"{shorter}: has {seconds:.2f} s of speech; {remedy}" if is_brief else None

    # A recipe with no veto of its own relies on its spoof share being large, which a caller's share need not be.
    has_veto = bona_fide is not None and (policy.synthetic_below < 0 or terms.spoof_share is not None)
    sign = None if bona_fide is None else policy.conclusion(bona_fide)
    voice_passes = voice >= threshold and seconds >= least

    decision: Decision
    if test.is_same_recording:
        decision, reason, llr, voice, detail = "inconclusive", "the same recording", 0, 0, None
    elif not seconds:
        decision, reason, llr, voice, bona_fide = "inconclusive", "no speech", 0, 0, None if bona_fide is None else 0
    elif test.holds_shared_audio and max(llr, voice) >= min(threshold, 0):
        decision, reason = "inconclusive", "shared audio, which cannot be taken out of a stored embedding"
        llr, voice, detail = min(llr, 0), min(voice, 0), None
    elif seconds < policy.least_seconds:
        decision, reason, llr = "inconclusive", "too little speech", min(llr, 0)
    elif trial.is_unfamiliar:
        decision, reason = "inconclusive", "audio unlike any that this model was calibrated on"
    elif llr >= threshold and seconds >= least and not (has_veto and sign == SYNTHETIC):
        decision, reason = "accept", _accepted(model, sign, sources[-1])
    elif sign == SYNTHETIC or (sign == SOME_SIGN and voice > 0 and not policy.synthetic_below):
        decision, reason = "reject", SYNTHETIC
    elif has_veto and (voice_passes or llr <= 0 < voice):
        decision, reason = "inconclusive", f"the voice {'matches' if voice_passes else 'may match'}, but {_UNSURE}"
        needed = least_llr(threshold, voice if voice_passes else math.inf, share / chances)
        detail = f"at a spoof share of {share:g}, an accept needs a spoof check of {needed:+.1f} or more"
    elif is_brief and llr > min(policy.clearly_against, threshold):
        decision, reason = "inconclusive", "too little speech"
    elif among > 1 and trial.joint_llrs(share) >= terms.threshold:
        decision, reason = "inconclusive", f"too little evidence to pick one of {among:,} speakers"
    elif llr <= 0:
        decision, reason = "reject", "another speaker"
    elif bona_fide is not None and bona_fide + math.log((1 - share) * among / share) < voice:
        decision, reason = "inconclusive", f"{_SHORT}; may be synthetic"
    else:
        decision, reason = "inconclusive", f"{_SHORT}; may be another speaker"
    if has_veto and bona_fide is not None and (reason.startswith(_SHORT) or reason == "too little speech"):
        detail = "; ".join(filter(None, [detail, _out_of_reach(gallery, bona_fide, share, terms.threshold)])) or None
    return Verdict(
        decision=decision,
        llr=float(llr),
        reason=reason,
        detail=detail if decision == "inconclusive" else None,
        speech_seconds=round(seconds, 3),
        threshold=threshold,
        speaker_llr=float(voice),
        spoof_llr=bona_fide,
        enrolment_seconds=round(enrolled, 3),
        test_seconds=round(test_seconds, 3),
        model_sha256=model.sha256,
        model_fingerprint=model.fingerprint,
        audio_sha256=tuple(source.sha256() for source in sources),
        repeated_seconds=round(math.fsum(repeat.speech_seconds for repeat in test.repeats), 2),
        repeats=test.repeats,
        spans=tuple(map(span_of, sources)),
        spoof_share=share or None,
        suspect=(),
    )


def _accepted(model: Model, sign: str | None, test: Source) -> str:
    """Give the reason for an accept, which claims no more than the spoof check found."""
    if sign is None:
        return "the same speaker"
    if sign != NO_SIGN:
        return f"the same voice, despite {SOME_SIGN}"
    is_others = isinstance(test, StoredEmbedding) and has_other_detectors_scores(model, test.table)
    return f"the same voice, with {NO_SIGN}" + " in another detector's stored score" * is_others


def _out_of_reach(gallery: Gallery, bona_fide: float, share: float, threshold: float) -> str | None:
    """Say why no match of the voice could reach the `threshold` for one speaker, if that is so."""
    if (most := bona_fide - math.log(share)) <= threshold:
        return f"at a spoof share of {share:g}, this spoof check keeps the ratio below {most:+.1f}, whatever the voice"
    calibration = gallery.model.calibration if len(gallery.seconds) == 1 else None  # a large gallery moves the bound
    if calibration and (most := calibration.calibrator.bounds[1] - math.log1p(-share)) <= threshold:
        return f"this model's ratios stop at {most:+.1f}, so the threshold is out of its reach"
    return None
