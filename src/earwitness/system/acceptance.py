"""Checking that stored embeddings fit a system, and filling in what they lack."""

from dataclasses import replace

import numpy as np

from earwitness.backend.back_end import ScoringSettings
from earwitness.data.embeddings import Embeddings
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import ModelError
from earwitness.runtime.progress import log
from earwitness.spoofing.detector import EmbeddingSvm
from earwitness.system.model import System
from earwitness.system.stream import group_name

_UNKNOWN_SECONDS = 10.0  # for a model that has never seen a duration, and so weighs none


def accepted(system: System, embeddings: Embeddings, scoring: ScoringSettings, spoof_check: bool = False) -> Embeddings:
    """What comes back has seconds, and with ``spoof_check`` the detector's ratios."""
    where, model, own = embeddings.origin, system.origin, system.provenance.extractor
    if (given := embeddings.vectors.shape[1]) != system.size:
        raise ModelError(f"{where}: has {given} dimensions, but {model} takes {system.size}")
    if own and embeddings.extractor and embeddings.extractor != own:
        raise ModelError(f"{where}: was not made by {model}; embed the audio again with it")
    if len(set(map(group_name, system.streams))) > 1 and (embeddings.fit is None or embeddings.seconds is None):
        raise ModelError(f"{where}: lacks the fit and seconds by which {model} picks a gender")
    only_encoders = all(stream.embedder and not stream.components for stream in system.streams.values())
    if scoring.needs_posteriors and not only_encoders and not has_posteriors(system, embeddings):
        raise ModelError(f"{where}: has neither the counts nor the covariances or variances for posterior uncertainty")

    seconds = embeddings.seconds
    if seconds is None and embeddings.variances is not None and system.provenance.variance:
        seconds = seconds_by_variance(embeddings.variances, system.provenance.variance)
    elif seconds is None:
        typical = system.provenance.speech_seconds / max(system.provenance.recordings, 1)
        if typical:
            log.warning(f"{where}: has no seconds, so each is taken as {typical:.1f} s, as in training")
        seconds = np.full(len(embeddings), typical or _UNKNOWN_SECONDS)
    seconds, genuine, detector = seconds * embeddings.has_speech, embeddings.genuine, system.detector
    if spoof_check and detector and isinstance(detector.experts, EmbeddingSvm):
        genuine = detector.llrs(detector.experts(embeddings.vectors), seconds)
    elif spoof_check and genuine is None:
        raise ModelError(
            f"{where}: lacks the spoof detector's scores; embed the audio with {model} as .npz or .parquet, "
            "or do without the spoof check"
        )
    if genuine is embeddings.genuine and embeddings.seconds is not None and np.array_equal(seconds, embeddings.seconds):
        return embeddings
    return replace(embeddings, seconds=seconds, genuine=genuine)


def seconds_by_variance(variances: Floats, typical: float) -> Floats:
    """Where no durations are known, an embedding of twice the typical variance counts as half as long."""
    return _UNKNOWN_SECONDS / np.clip(variances.sum(axis=1, dtype=np.float64) / typical, 0.01, 100)


def has_posteriors(system: System, embeddings: Embeddings) -> bool:
    components = sum(stream.components for stream in system.streams.values())
    has_counts = embeddings.counts is not None and 0 < components == embeddings.counts.shape[1]
    return has_counts or embeddings.covariances is not None or embeddings.variances is not None
