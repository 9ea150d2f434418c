"""Checking that a table of embeddings fits a model, and turning it into all that scoring needs.

Stored embeddings may lack any optional array. After `prepare`, nothing is missing, whether the table came from a
file, from a voiceprint store or straight from audio.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from earwitness.backend.back_end import UncertainEmbeddings
from earwitness.backend.uncertainty import Covariances, diagonal_covariances
from earwitness.data.embeddings import Embeddings
from earwitness.inference.embedding import column_slices
from earwitness.model.model import Model
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import ModelError
from earwitness.runtime.progress import log

_UNKNOWN_SECONDS = 10.0  # for a model that has never seen a duration, and so makes no use of one


@dataclass(frozen=True, eq=False)
class PreparedEmbeddings:
    """The embeddings of N recordings, ready for one model to score.

    Attributes:
        subsystems: Each subsystem's vectors with their uncertainty.
        seconds: The duration (N,) of the speech, which is 0 where there is none.
        is_narrow_band: Which recordings (N,) are narrow-band.
        log_likelihoods: The mean log-likelihood (N, S) of a frame under each subsystem's UBM, which picks a gender.
        countermeasure_llrs: The ratios (N,) of bona fide against spoof, or None if there is no spoof check.
    """

    subsystems: list[UncertainEmbeddings]
    seconds: Floats
    is_narrow_band: Flags
    log_likelihoods: Floats
    countermeasure_llrs: Floats | None


def prepare(
    model: Model,
    table: Embeddings,
    *,
    spoof_check: bool = False,
    needs_posteriors: bool = False,
    is_enrolled: bool = False,
) -> PreparedEmbeddings:
    """Prepare a table for scoring, or raise `ModelError` if it is another model's or lacks what is asked for.

    The rows of a store are `is_enrolled`. They keep the spoof scores with which they were admitted, whichever detector
    gave them, since an enrolment's score can only count against a trial.
    """
    model.check_verifies()
    where, arrays, extractors = table.origin, table.arrays, model.extractors
    if (given := table.vectors.shape[1]) != (size := sum(extractor.size for extractor in extractors)):
        raise ModelError(f"{where}: has {given} dimensions, but {model.origin} takes {size}")
    if model.provenance.extractor and table.extractor and table.extractor != model.provenance.extractor:
        raise ModelError(f"{where}: was not made by {model.origin}; embed the audio again with it")
    if len(set(model.groups)) > 1 and not {"fit", "seconds"} <= arrays.keys():
        raise ModelError(f"{where}: lacks the fit and seconds by which {model.origin} picks a gender")
    seconds, posteriors = _seconds(model, table) * table.has_speech, list(_posteriors(model, table))
    could_have_posteriors = any(extractor.uncertainty_size or not extractor.takes_audio for extractor in extractors)
    if needs_posteriors and could_have_posteriors and not any(posteriors):
        raise ModelError(f"{where}: has neither the counts nor the covariances or variances for posterior uncertainty")

    fits = np.zeros((len(table), len(extractors)), np.float32)
    fits = arrays.get("fit", fits) if any(extractor.background_model for extractor in extractors) else fits
    if fits.shape[1] != len(extractors):
        raise ModelError(f"{where}: has a fit for {fits.shape[1]} subsystems, but {model.origin} has {len(extractors)}")
    blocks = zip(column_slices([extractor.size for extractor in extractors]), posteriors, fits.T, strict=True)
    return PreparedEmbeddings(
        [
            UncertainEmbeddings(table.vectors[:, block], seconds, posterior, None, fit)
            for block, posterior, fit in blocks
        ],
        seconds,
        arrays.get("narrow", np.zeros(len(table))) > 0,
        fits,
        _countermeasure_llrs(model, table, seconds, is_enrolled) if spoof_check else None,
    )


def has_other_detectors_scores(model: Model, table: Embeddings) -> bool:
    """Return True if the model would read the table's spoof scores, but another detector gave them."""
    reads_scores = model.detector is not None and not model.detector.countermeasure.reads_embeddings
    return reads_scores and "genuine" in table.arrays and table.detector != model.provenance.detector


def seconds_by_variance(variances: Floats, typical: float) -> Floats:
    """Guess durations that are unknown: an embedding of twice the typical variance counts as half as long."""
    return _UNKNOWN_SECONDS / np.clip(variances.sum(axis=1, dtype=np.float64) / typical, 0.01, 100)


def _seconds(model: Model, table: Embeddings) -> Floats:
    facts = model.provenance
    if "seconds" in table.arrays:
        return table.arrays["seconds"]
    if "variances" in table.arrays and facts.variance:
        return seconds_by_variance(table.arrays["variances"], facts.variance)
    if typical := facts.speech_seconds / max(facts.recordings, 1):
        log.warning(f"{table.origin}: has no seconds, so each is taken as {typical:.1f} s, as in training")
    return np.full(len(table), typical or _UNKNOWN_SECONDS)


def _countermeasure_llrs(model: Model, table: Embeddings, seconds: Floats, is_enrolled: bool) -> Floats | None:
    if model.detector is None:
        return None
    if model.detector.countermeasure.reads_embeddings:
        return model.detector.llrs([], table.vectors, seconds)
    if is_enrolled:
        return table.arrays.get("genuine", np.zeros(len(table)))
    if "genuine" not in table.arrays:
        raise ModelError(
            f"{table.origin}: lacks the spoof detector's scores; embed the audio with {model.origin} as .npz or "
            ".parquet, or do without the spoof check"
        )
    if has_other_detectors_scores(model, table):
        log.warning(
            f"{table.origin}: its spoof scores are not those of the detector in {model.origin}, so they count against "
            "a recording but never for it; embed the audio again to have this detector check it"
        )
        return np.minimum(table.arrays["genuine"], 0)
    return table.arrays["genuine"]


def _posteriors(model: Model, table: Embeddings) -> Iterator[Covariances | None]:
    """Yield each subsystem's posterior covariances, made again from the counts or else read as they are stored."""
    arrays, widths = table.arrays, [extractor.uncertainty_size for extractor in model.extractors]
    blocks = column_slices([extractor.size for extractor in model.extractors])
    for extractor, block, counts in zip(model.extractors, blocks, column_slices(widths), strict=True):
        if extractor.uncertainty_size and "counts" in arrays and arrays["counts"].shape[1] == sum(widths):
            yield on_rows_of(arrays["counts"][:, counts], extractor.covariances)
        elif "covariances" in arrays and (extractor.uncertainty_size or not extractor.takes_audio):
            yield on_rows_of(arrays["covariances"][:, block, block], lambda stored: stored.astype(np.float32))
        elif "variances" in arrays:
            yield diagonal_covariances(arrays["variances"][:, block].astype(np.float32, copy=False))
        else:
            yield None


def on_rows_of(array: Floats, function: Callable[[Floats], Floats]) -> Covariances:
    """Return a function that makes covariances from chosen rows of an array, so that all are never held at once."""
    return lambda rows: function(array[rows])
