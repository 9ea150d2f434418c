"""Saeidi and Alku's experiment: every scorer, on tests made shorter or noisier, against whole enrolments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from earwitness.arrays import Flags, Floats
from earwitness.errors import DataError
from earwitness.evaluation.metrics import Costs, Roc
from earwitness.evaluation.resampling import Resampling
from earwitness.features.front_end import Clip
from earwitness.io.audio import AudioLike
from earwitness.io.corpus import CorpusLike, describe_source, read_corpus
from earwitness.io.embeddings import Embeddings
from earwitness.io.recording import Recording
from earwitness.io.trials import EnrolmentLike, TrialsLike, read_enrolment, read_trials
from earwitness.parallel import even_slices, map_shards
from earwitness.progress import log, stage
from earwitness.studies.conditions import Conditions, noise_levels, truncations
from earwitness.studies.results import Study
from earwitness.studies.systems import CONTENDERS
from earwitness.system.embedding import embed_clips, embed_recordings, front_ends_of, note_no_speech
from earwitness.system.model import System
from earwitness.system.pairing import Pairing, pair_up
from earwitness.system.routing import score_embeddings

PAPER_COSTS = Costs(prior=0.001)
_TESTS_AT_A_TIME = 48


@dataclass(frozen=True, eq=False)
class Protocol:
    """A test corpus and its labelled trials, read and checked before any long work."""

    recordings: list[Recording]
    pairing: Pairing
    is_target: Flags

    @classmethod
    def read(cls, test: CorpusLike, trials: TrialsLike, enroll: EnrolmentLike | None = None) -> "Protocol":
        listed, recordings = read_trials(trials).bona_fide(), read_corpus(test)
        enrolment = None if enroll is None else read_enrolment(enroll)
        pairing = pair_up([recording.id for recording in recordings], listed, enrolment, describe_source(test))
        return cls(recordings, pairing, listed.is_target)


def study_duration(
    system: System,
    protocol: Protocol,
    durations: Sequence[float] = (5, 10, 20, 40),
    *,
    costs: Costs = PAPER_COSTS,
    resamples: int = 500,
) -> Study:
    """Truncate each test to its first seconds of speech. The oracle knows the whole recording."""
    return run_study(system, protocol, truncations(durations), costs, resamples)


def study_noise(
    system: System,
    protocol: Protocol,
    snrs: Sequence[float] = (0, 5, 10, 20),
    *,
    noise: AudioLike | None = None,
    costs: Costs = PAPER_COSTS,
    resamples: int = 500,
) -> Study:
    """Add noise to each test at these ratios in decibels. The oracle knows the clean recording."""
    return run_study(system, protocol, noise_levels(snrs, noise, system.recipe.features.sample_rate), costs, resamples)


def run_study(system: System, protocol: Protocol, conditions: Conditions, costs: Costs, resamples: int) -> Study:
    recordings, pairing = protocol.recordings, protocol.pairing
    resampling = Resampling.of(*protocol.pairing.trial_rows(), protocol.is_target, resamples)
    enrolled_rows, places = np.unique(pairing.enrolment, return_inverse=True)
    enrolled = embed_recordings(system, [recordings[row] for row in enrolled_rows])
    note_no_speech([recordings[row] for row in enrolled_rows[~enrolled.has_speech]], "not used as evidence")
    enrolled = replace(
        enrolled, speakers=None, sessions=None, genders=None, attacks=None, ids=np.char.add("enrolment ", enrolled.ids)
    )
    versions = _embed_versions(system, [recordings[row] for row in pairing.tests], conditions)

    kept = _long_enough(protocol, versions[-1], conditions.least_seconds)
    test_rows = len(enrolled) + np.arange(len(pairing.tests))
    pairing = replace(pairing, enrolment=places, tests=test_rows, pairs=pairing.pairs.take(kept))
    resampling, ideal = resampling.take(kept), np.vstack([enrolled.vectors, versions[-1].vectors])
    is_target, genders = (
        resampling.is_target,
        np.array([each.gender for each in recordings])[protocol.pairing.trial_rows()[0][kept]],
    )
    groups = {"pooled": np.ones(len(genders), bool), "f": genders == "f", "m": genders == "m"}
    sizes = {name: (int(is_target[own].sum()), int((~is_target[own]).sum())) for name, own in groups.items()}
    sizes = {name: size for name, size in sizes.items() if all(size)}

    figures = np.empty((1 + resamples, len(sizes), len(versions), len(CONTENDERS), 2))
    with stage("Scoring and resampling", len(versions) * len(CONTENDERS)) as advance:
        for condition, tests in enumerate(versions):
            embeddings = Embeddings.joined([enrolled, tests])
            for at, contender in enumerate(CONTENDERS):
                known = ideal if contender.source == "oracle" else None
                scores = score_embeddings(system, embeddings, pairing, contender.settings, known)
                for group, trials in enumerate(groups[name] for name in sizes):
                    figures[:, group, condition, at] = _figures(scores[trials], resampling.take(trials), costs)
                advance(1)
    return Study.of(conditions, sizes, figures, costs)


def _long_enough(protocol: Protocol, whole: Embeddings, least: float) -> Flags:
    """The trials whose test has the speech that every condition needs."""
    assert whole.seconds is not None
    short = whole.seconds + 1e-6 < least
    kept = ~short[protocol.pairing.pairs.tests]
    shortfall = f"{short.sum():,} of {len(short):,} tests have under {least:g} s of speech"
    if len(np.unique(protocol.is_target[kept])) < 2:
        raise DataError(f"{shortfall}, which leaves too few trials; the longest has {whole.seconds.max():.1f} s")
    if short.any():
        log.warning(f"{shortfall}, and are left out")
    return kept


def _figures(scores: Floats, resampling: Resampling, costs: Costs) -> Floats:
    """EER and minDCF of the trials as they are, and then of each draw: (1 + R, 2)."""
    roc = Roc(scores[resampling.is_target], scores[~resampling.is_target])
    return np.vstack([[roc.eer(), roc.min_dcf(costs)], resampling.figures(scores, costs)[:, :2]])


def _embed_versions(system: System, tests: Sequence[Recording], conditions: Conditions) -> list[Embeddings]:
    """The tests' embeddings in each condition. Each test is decoded once."""
    count = len(conditions.labels)

    def versions(row: int) -> list[Clip]:
        front_ends, seed = front_ends_of(system.embedders), [system.recipe.seed, row]
        audio = tests[row].audio.held(front_ends[0].sample_rate)
        frames = [conditions.frames(audio, each, np.random.default_rng(seed)) for each in front_ends]
        return [Clip(dict(zip(front_ends, own, strict=True))) for own in zip(*frames, strict=True)]

    def embed(rows: range) -> Embeddings:
        clips = [version for each in map_shards(versions, rows) for version in each]
        ids = [f"test {row} {condition}" for row in rows for condition in range(count)]
        return embed_clips(system.embedders, ids, clips.__getitem__, advance=advance)

    with stage("Embedding the tests", len(tests) * count) as advance:
        every = Embeddings.joined(
            [embed(range(len(tests))[part]) for part in even_slices(len(tests), _TESTS_AT_A_TIME)]
        )
    return [every.take(slice(condition, None, count)) for condition in range(count)]
