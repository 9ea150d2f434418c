"""Scoring trials on audio or embeddings, and refitting the calibration on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from earwitness.backend.back_end import ScoringSettings
from earwitness.backend.calibration import LabelledScores, train_calibrator
from earwitness.data.corpus import CorpusLike, describe_source, read_corpus
from earwitness.data.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.data.recording import Recording
from earwitness.data.scores import Scores
from earwitness.data.trials import EnrolmentLike, Trials, TrialsLike, read_enrolment, read_trials
from earwitness.model.recipe import load_recipe
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import DataError, EarwitnessError, first_few
from earwitness.runtime.progress import log, stage
from earwitness.system.acceptance import accepted
from earwitness.system.embedding import embed_recordings, note_no_speech
from earwitness.system.evidence import narrow_band_sides, weigh
from earwitness.system.gmm_ubm import score_frames
from earwitness.system.model import System
from earwitness.system.pairing import Pairing, pair_up
from earwitness.system.routing import Gallery


@dataclass(frozen=True)
class Request:
    """The arguments of ``System.score``."""

    data: CorpusLike | Embeddings
    trials: TrialsLike
    enroll: EnrolmentLike | None
    method: str | None
    settings: Mapping[str, object] | None
    channel: int | None
    skip_unreadable: bool
    spoof_check: bool = False


class _Outcome(NamedTuple):
    """Raw ``scores`` (N,), and which trials were ``heard`` (N,). GMM-UBM scoring has no gallery or embeddings."""

    pairing: Pairing
    scores: Floats
    heard: Flags
    gallery: Gallery | None = None
    embeddings: Embeddings | None = None


def score_trials(system: System, request: Request, calibrated: bool) -> Scores:
    scoring, trials = _chosen(system, request), read_trials(request.trials)
    is_own, fusion = scoring == system.recipe.scoring, system.recipe.spoofing.fusion
    finishes = calibrated and is_own and (bool(system.calibrators) or fusion == "sum")
    guarded = request.spoof_check and system.checks_spoofs
    outcome = _score(system, replace(request, spoof_check=guarded and finishes), trials, scoring)
    pairing, values, heard, gallery, embeddings = outcome
    parts: dict[str, Floats] = {}
    if finishes and guarded and fusion == "sum":
        assert system.detector and embeddings and embeddings.genuine is not None
        values = system.detector.summed(values, embeddings.genuine[pairing.tests][pairing.pairs.tests])
        log.warning(f"these scores are raw, not likelihood ratios: {system.origin} adds a detector's to a verifier's")
    elif finishes and system.calibrators:
        assert gallery and embeddings
        evidence = weigh(gallery, embeddings, pairing.tests, pairing.pairs, values, guarded)
        values = evidence.joint(system.recipe.spoofing.spoof_share)
        parts = {} if evidence.genuine is None else {"speaker_llr": evidence.speaker, "spoof_llr": evidence.genuine}
        if evidence.held_down.any():
            log.warning(
                f"{evidence.held_down.sum():,} trials are narrow-band on both sides, where {system.origin} cannot "
                "vouch for a match, so they stay below 0; calibrate it on such speech, or train the default recipe"
            )
    elif calibrated and not (scoring and scoring.method == "plda-kaldi" and is_own):
        cause = "is calibrated for its own scoring settings only" if system.calibrators else "has no calibration"
        unguarded = " and with no spoof check" if guarded else ""
        log.warning(f"these scores are raw{unguarded}, not likelihood ratios: {system.origin} {cause}")
    if not heard.all():
        for each in (values, *parts.values()):
            each[~heard] = 0
        pairs = trials.table.filter(~heard).select(pl.concat_str("model", "test", separator=" "))
        log.warning(
            f"{len(pairs):,} of the trials score 0 for lack of speech: {first_few(pairs.to_series().to_list())}"
        )
    return Scores(trials.table.with_columns(score=pl.Series(values), **parts))


def calibrate(system: System, request: Request) -> System:
    """The new calibration serves every band. The detector's stays as it is."""
    from earwitness.evaluation.resampling import number_speaker_pairs

    scoring, trials = _chosen(system, request), read_trials(request.trials).bona_fide()
    if scoring is None:
        raise EarwitnessError("gmm-ubm scores cannot be calibrated; choose a method that scores embeddings")
    pairing, scores, heard, gallery, embeddings = _score(system, request, trials, scoring)
    assert gallery and embeddings and embeddings.seconds is not None
    pairs, sides = pairing.pairs, narrow_band_sides(gallery, embeddings, pairing.tests, pairing.pairs)
    seconds = gallery.seconds[pairs.models], embeddings.seconds[pairing.tests][pairs.tests]
    speaker_pairs = number_speaker_pairs(*pairing.trial_rows(), trials.is_target)[0]
    labelled = LabelledScores(scores, trials.is_target, *seconds, speaker_pairs).take(heard)
    try:
        calibrator = train_calibrator(labelled, system.recipe.calibration.prior)
    except DataError as error:
        raise DataError(f"{trials.origin}: {error}") from None
    facts = {"calibration": labelled.describe("given"), "narrow_band": bool(np.mean(sides == 2) > 0.5)}
    return replace(
        system,
        recipe=system.recipe.model_copy(update={"scoring": scoring}),
        calibrators={0: calibrator},
        sha256=None,
        provenance=system.provenance.model_copy(update=facts),
    )


def _chosen(system: System, request: Request) -> ScoringSettings | None:
    """The recipe's scoring settings with the request's changes, or None for GMM-UBM."""
    system.check_verifies()
    changes = dict(request.settings or {})
    if others := [key for key in changes if not key.startswith("scoring.")]:
        raise EarwitnessError(f"only scoring.* settings can change after training, not {first_few(others)}")
    if request.method == "gmm-ubm":
        return None
    if request.method is not None:
        changes["scoring.method"] = request.method
    return load_recipe(system.recipe, changes).scoring if changes else system.recipe.scoring


def _score(system: System, request: Request, trials: Trials, scoring: ScoringSettings | None) -> _Outcome:
    data, enrolment = request.data, None if request.enroll is None else read_enrolment(request.enroll)
    names: Sequence[Recording | str]
    if isinstance(data, Embeddings) or is_embeddings_file(data):
        embeddings = read_embeddings(data)
        if scoring is None:
            raise EarwitnessError(f"{embeddings.origin}: gmm-ubm scores audio, not embeddings")
        embeddings = accepted(system, embeddings, scoring, request.spoof_check)
        names = ids = embeddings.ids.tolist()
        pairing = pair_up(ids, trials, enrolment, embeddings.origin)
    else:
        corpus = read_corpus(data, request.channel)
        pairing = pair_up([recording.id for recording in corpus], trials, enrolment, describe_source(data))
        names = recordings = [corpus[row] for row in pairing.rows]
        pairing = pairing.compacted()
        if scoring is None:
            scores, seconds = score_frames(system, recordings, pairing, request.skip_unreadable)
            return _Outcome(pairing, scores, _heard(pairing, names, seconds > 0))
        embeddings = embed_recordings(system, recordings, request.spoof_check, skip_unreadable=request.skip_unreadable)

    with stage("Scoring", len(trials)) as advance:
        gallery = Gallery.of(system, embeddings, pairing.enrolment, pairing.model_index, scoring)
        scores = gallery.scores(embeddings, pairing.tests, pairing.pairs, advance=advance)
    return _Outcome(pairing, scores, _heard(pairing, names, embeddings.has_speech), gallery, embeddings)


def _heard(pairing: Pairing, names: Sequence[Recording | str], has_speech: Flags) -> Flags:
    note_no_speech([names[row] for row in pairing.rows[~has_speech[pairing.rows]]], "not used as evidence")
    return pairing.on_both_sides(has_speech)
