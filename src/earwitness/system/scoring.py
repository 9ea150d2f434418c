"""Scoring trials on audio or embeddings, and refitting the calibration on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from earwitness.arrays import Flags, Floats
from earwitness.backend.calibration import Labelled, train_calibrator
from earwitness.backend.chain import ScoringSettings
from earwitness.errors import DataError, EarwitnessError, first_few
from earwitness.io.corpus import CorpusLike, describe_source, read_corpus
from earwitness.io.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.io.recording import Recording
from earwitness.io.scores import Scores
from earwitness.io.trials import EnrolmentLike, Trials, TrialsLike, read_enrolment, read_trials
from earwitness.progress import log, stage
from earwitness.recipe import load_recipe
from earwitness.system.embedding import embed_recordings, note_no_speech
from earwitness.system.gmm_ubm import score_frames
from earwitness.system.model import System
from earwitness.system.pairing import Pairing, pair_up
from earwitness.system.routing import score_embeddings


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


@dataclass(frozen=True, eq=False)
class _Outcome:
    """Raw ``scores`` (N,), which trials were ``heard`` (N,) and ``both_narrow`` (N,), and each row's ``seconds``."""

    pairing: Pairing
    scores: Floats
    heard: Flags
    both_narrow: Flags
    seconds: Floats

    @property
    def sides_seconds(self) -> tuple[Floats, Floats]:
        pairing = self.pairing
        return np.bincount(pairing.owners, self.seconds[pairing.enrolment]).astype(float), self.seconds[pairing.tests]


def score_trials(system: System, request: Request, calibrated: bool) -> Scores:
    scoring, trials = _chosen(system, request), read_trials(request.trials)
    outcome = _score(system, request, trials, scoring)
    values = outcome.scores
    if calibrated and system.calibrator and scoring == system.recipe.scoring:
        values = system.calibrator(values, outcome.pairing.pairs, *outcome.sides_seconds)
        if not system.provenance.narrow_band and (unsafe := outcome.both_narrow).any():
            # To a wide-band model any two such recordings sound alike. Keep their order, but below zero.
            values[unsafe] = -np.logaddexp(0, -values[unsafe] / 2)
            log.warning(
                f"{unsafe.sum():,} trials are narrow-band on both sides, where {system.origin} cannot vouch for a "
                "match, so they stay below 0; calibrate it on such speech, or train with features.sample_rate=8000"
            )
    elif calibrated:
        cause = "is calibrated for its own scoring settings only" if system.calibrator else "has no calibration"
        log.warning(f"these scores are raw, not likelihood ratios: {system.origin} {cause}")
    if not outcome.heard.all():
        values[~outcome.heard] = 0
        pairs = trials.table.filter(~outcome.heard).select(pl.concat_str("model", "test", separator=" "))
        log.warning(
            f"{len(pairs):,} of the trials score 0 for lack of speech: {first_few(pairs.to_series().to_list())}"
        )
    return Scores(trials.table.with_columns(score=pl.Series(values)))


def calibrate(system: System, request: Request) -> System:
    scoring, trials = _chosen(system, request), read_trials(request.trials).bona_fide()
    if scoring is None:
        raise EarwitnessError("gmm-ubm scores cannot be calibrated; choose a method that scores embeddings")
    outcome = _score(system, request, trials, scoring)
    (enrolled, tested), pairs = outcome.sides_seconds, outcome.pairing.pairs
    labelled = Labelled(outcome.scores, trials.is_target, enrolled[pairs.models], tested[pairs.tests])
    labelled = labelled.take(outcome.heard)
    try:
        calibrator = train_calibrator(labelled, system.recipe.calibration.prior)
    except DataError as error:
        raise DataError(f"{trials.origin}: {error}") from None
    facts = {"calibration": labelled.describe("given"), "narrow_band": bool(outcome.both_narrow.mean() > 0.5)}
    return replace(
        system,
        recipe=system.recipe.model_copy(update={"scoring": scoring}),
        calibrator=calibrator,
        provenance=system.provenance.model_copy(update=facts),
    )


def _chosen(system: System, request: Request) -> ScoringSettings | None:
    """The recipe's scoring settings with the request's changes, or None for GMM-UBM."""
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
    narrow = None
    if isinstance(data, Embeddings) or is_embeddings_file(data):
        embeddings = read_embeddings(data)
        if scoring is None:
            raise EarwitnessError(f"{embeddings.origin}: gmm-ubm scores audio, not embeddings")
        embeddings = system.accept(embeddings, scoring)
        names = ids = embeddings.ids.tolist()
        pairing = pair_up(ids, trials, enrolment, embeddings.origin)
    else:
        corpus = read_corpus(data, request.channel)
        pairing = pair_up([recording.id for recording in corpus], trials, enrolment, describe_source(data))
        names = recordings = [corpus[row] for row in pairing.rows]
        pairing = pairing.compacted()
        if scoring is None:
            scores, seconds = score_frames(system, recordings, pairing, request.skip_unreadable)
        else:
            embeddings = embed_recordings(system.embedders, recordings, None, skip_unreadable=request.skip_unreadable)

    if scoring is not None:
        assert embeddings.seconds is not None
        narrow = embeddings.narrow
        with stage("Scoring", len(trials)) as advance:
            scores, seconds = (
                score_embeddings(system, embeddings, pairing, scoring, advance=advance),
                embeddings.seconds,
            )
    silent = pairing.rows[seconds[pairing.rows] == 0]
    note_no_speech([names[row] for row in silent], "not used as evidence")
    both_narrow = np.zeros(len(scores), bool) if narrow is None else pairing.on_both_sides(narrow > 0)
    return _Outcome(pairing, scores, pairing.on_both_sides(seconds > 0), both_narrow, seconds)
