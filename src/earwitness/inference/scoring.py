"""Scoring a list of trials, on audio or on stored embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from earwitness.backend.back_end import ScoringSettings
from earwitness.backend.scoring import Pairs
from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.embeddings import Embeddings, as_embeddings
from earwitness.data.recording import Recording
from earwitness.data.scores import Scores
from earwitness.data.trials import EnrolmentLike, Trials, read_enrolment
from earwitness.features.hashes import Hashes
from earwitness.features.segments import note_no_speech
from earwitness.inference.embedding import embed_recordings
from earwitness.inference.evidence import evidence_of
from earwitness.inference.gallery import Gallery
from earwitness.inference.gmm_ubm import score_frames
from earwitness.inference.pairing import Pairing, pair_up
from earwitness.inference.preparation import PreparedEmbeddings, prepare
from earwitness.inference.repeats import trials_with_shared_audio
from earwitness.model.model import Model
from earwitness.model.recipe import load_recipe
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import EarwitnessError, first_few
from earwitness.runtime.progress import log, stage


class EnrolledTrials(NamedTuple):
    """Trials that are ready to be scored.

    `has_speech` (N,) marks those with speech on both sides. `hashes` are each embedding's, if the table has any.
    """

    gallery: Gallery
    embeddings: PreparedEmbeddings
    pairing: Pairing
    has_speech: Flags
    hashes: Sequence[Hashes] | None = None

    def raw_scores(self) -> Floats:
        with stage("Scoring", len(self.has_speech)) as advance:
            return self.gallery.scores(self.embeddings, self.pairing.tests, self.pairing.pairs, advance)


@dataclass(frozen=True)
class TrialData:
    """Trials, and the data and the options with which `System.score` is to read their two sides."""

    data: CorpusLike | Embeddings
    trials: Trials
    enroll: EnrolmentLike | None
    channel: int | None
    skip_unreadable: bool

    def enrolled(self, model: Model, scoring: ScoringSettings, spoof_check: bool = False) -> EnrolledTrials:
        """Embed whatever is audio, and enrol the models."""
        names: Sequence[Recording | str]
        if table := as_embeddings(self.data):
            names = ids = table.ids.tolist()
            embeddings = prepare(model, table, spoof_check=spoof_check, needs_posteriors=scoring.needs_posteriors)
            pairing = self._pair_up(ids, table.origin)
        else:
            names, pairing = self.recordings()
            table = embed_recordings(model, names, spoof_check, skip_unreadable=self.skip_unreadable)
            embeddings = prepare(model, table, spoof_check=spoof_check)
        gallery = Gallery.of(model, embeddings, pairing.enrolment, pairing.model_index, scoring)
        has_speech = _with_speech(pairing, names, embeddings.seconds)
        return EnrolledTrials(gallery, embeddings, pairing, has_speech, table.hashes)

    def recordings(self) -> tuple[list[Recording], Pairing]:
        """Return the recordings that any trial needs, and the trials as indices among them."""
        corpus = read_corpus(self.data, self.channel)
        pairing = self._pair_up([recording.id for recording in corpus], corpus.origin)
        return [corpus[row] for row in pairing.rows], pairing.compacted()

    def _pair_up(self, ids: Sequence[str], origin: str) -> Pairing:
        return pair_up(ids, self.trials, None if self.enroll is None else read_enrolment(self.enroll), origin)


def scoring_settings(model: Model, method: str | None, settings: Mapping[str, object] | None) -> ScoringSettings | None:
    """Return the recipe's scoring settings with the caller's changes, or None for GMM-UBM."""
    model.check_verifies()
    changes = dict(settings or {})
    if others := [key for key in changes if not key.startswith("scoring.")]:
        raise EarwitnessError(f"only scoring.* settings can change after training, not {first_few(others)}")
    if method == "gmm-ubm":
        return None
    changes |= {} if method is None else {"scoring.method": method}
    return load_recipe(model.recipe, changes).scoring if changes else model.recipe.scoring


def score_trials(
    model: Model,
    data: TrialData,
    scoring: ScoringSettings | None,
    calibrated: bool,
    spoof_check: bool,
    spoof_share: float | None = None,
) -> Scores:
    """Score trials as log-likelihood ratios where the model can, and otherwise raw, with a note that says so."""
    share = model.spoof_share(spoof_share, spoof_check)
    as_trained, spoof_check = scoring == model.recipe.scoring, spoof_check and model.checks_spoofs
    is_summed = spoof_check and model.recipe.spoofing.fusion == "sum"
    if spoof_share is not None and (is_summed or not (calibrated and as_trained and model.calibration)):
        raise EarwitnessError("a spoof share applies to likelihood ratios, and these scores would be raw")
    if scoring and calibrated and as_trained and is_summed:
        columns, has_speech = _summed(trials := data.enrolled(model, scoring, spoof_check)), trials.has_speech
    elif scoring and calibrated and as_trained and model.calibration:
        trials = data.enrolled(model, scoring, spoof_check)
        columns, has_speech = _calibrated(trials, share), trials.has_speech
        if model.recipe.decision.repeats and (shares := _cap_shared_audio(trials, columns)).any():
            log.warning(
                f"{shares.sum():,} of the trials score at most 0, since their two sides share audio, such as a "
                f"recorded prompt: {_named(data.trials, shares)}"
            )
    else:
        columns, has_speech = _raw(model, data, scoring)
        if calibrated and not (as_trained and model.recipe.scoring.method == "plda-kaldi"):
            cause = "is calibrated for its own scoring settings only" if model.calibration else "has no calibration"
            unguarded = " and with no spoof check" if spoof_check else ""
            log.warning(f"these scores are raw{unguarded}, not likelihood ratios: {model.origin} {cause}")
    if not has_speech.all():
        for column in columns.values():
            column[~has_speech] = 0
        silent = ~has_speech
        log.warning(f"{silent.sum():,} of the trials score 0 for lack of speech: {_named(data.trials, silent)}")
    return Scores(data.trials.table.with_columns(**columns))


def _named(trials: Trials, chosen: Flags) -> str:
    """Name the first few of the chosen trials."""
    return first_few(
        trials.table.filter(chosen).select(pl.concat_str("model", "test", separator=" ")).to_series().to_list()
    )


def _cap_shared_audio(trials: EnrolledTrials, columns: dict[str, Floats]) -> Flags:
    """Lower to 0 the ratios in favour of trials whose two sides share audio, and mark those trials."""
    pairing, ratios = trials.pairing, [columns[name] for name in ("score", "speaker_llr") if name in columns]
    if trials.hashes is None:
        return np.zeros(len(trials.has_speech), bool)
    shares = np.any([ratio > 0 for ratio in ratios], axis=0) & trials.has_speech
    in_favour = Pairs(pairing.pairs.models[shares], pairing.tests[pairing.pairs.tests[shares]])
    shares[shares.nonzero()] = trials_with_shared_audio(
        trials.hashes, pairing.enrolment, pairing.model_index, in_favour
    )
    for ratio in ratios:
        ratio[shares] = np.minimum(ratio[shares], 0)
    return np.asarray(shares)


def summed_scores(trials: EnrolledTrials) -> Floats:
    """Return the verifier's raw scores plus, if there is a spoof check, the detector's scaled log probabilities."""
    scores, detector, llrs = trials.raw_scores(), trials.gallery.model.detector, trials.embeddings.countermeasure_llrs
    if detector is None or llrs is None:
        return scores
    return detector.added_to(scores, llrs[trials.pairing.tests][trials.pairing.pairs.tests])


def _summed(trials: EnrolledTrials) -> dict[str, Floats]:
    origin = trials.gallery.model.origin
    log.warning(f"these scores are raw, not likelihood ratios: {origin} adds a detector's to a verifier's")
    return {"score": summed_scores(trials)}


def _calibrated(trials: EnrolledTrials, spoof_share: float) -> dict[str, Floats]:
    model = trials.gallery.model
    with stage("Scoring", len(trials.has_speech)) as advance:
        evidence = evidence_of(trials.gallery, trials.embeddings, trials.pairing.tests, trials.pairing.pairs, advance)
    if unfamiliar := np.count_nonzero(evidence.is_unfamiliar & trials.has_speech):
        log.warning(
            f"{unfamiliar:,} trials have audio unlike any that {model.origin} was calibrated on, so their ratios "
            "claim little; calibrate it on such audio"
        )
    columns = {"score": evidence.joint_llrs(spoof_share)}
    if evidence.countermeasure_llrs is None:
        return columns
    return columns | {"speaker_llr": evidence.speaker_llrs, "spoof_llr": evidence.countermeasure_llrs}


def _raw(model: Model, data: TrialData, scoring: ScoringSettings | None) -> tuple[dict[str, Floats], Flags]:
    if scoring:
        return {"score": (trials := data.enrolled(model, scoring)).raw_scores()}, trials.has_speech
    if table := as_embeddings(data.data):
        raise EarwitnessError(f"{table.origin}: gmm-ubm scores audio, not embeddings")
    recordings, pairing = data.recordings()
    scores, seconds = score_frames(model, recordings, pairing, data.skip_unreadable)
    return {"score": scores}, _with_speech(pairing, recordings, seconds)


def _with_speech(pairing: Pairing, names: Sequence[Recording | str], seconds: Floats) -> Flags:
    note_no_speech([names[row] for row in pairing.rows[seconds[pairing.rows] == 0]], "not used as evidence")
    return pairing.on_both_sides(seconds > 0)
