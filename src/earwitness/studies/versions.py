"""A study's tests in each of its conditions: embedded from degraded audio, or picked out of stored embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from earwitness.backend.back_end import ScoringSettings
from earwitness.data.embeddings import Embeddings
from earwitness.data.recording import Recording
from earwitness.features.clip import Clip
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.errors import DataError
from earwitness.runtime.progress import Advance, log, stage
from earwitness.runtime.threads import even_slices, map_shards
from earwitness.runtime.workers import workers
from earwitness.studies.conditions import Conditions
from earwitness.studies.protocol import Protocol
from earwitness.system.acceptance import accepted
from earwitness.system.embedding import embed_clips, embed_recordings, front_ends_of, note_no_speech
from earwitness.system.model import System
from earwitness.system.stream import Embedder

_TESTS_AT_A_TIME = 48
_NEAR = 1.25  # times a duration, within which a stored copy stands for it


class Versions(NamedTuple):
    """Of T tests in K conditions.

    enrolment   (E,)     the row of each enrolment recording among the ``embeddings``
    tests       (K, T)   the row of each test in each condition, or −1 where it is left out
    ideal                for each row, the vector of its whole and clean recording, if that is known
    """

    labels: list[str]
    embeddings: Embeddings
    enrolment: Integers
    tests: Integers
    ideal: Floats | None


def versions_of(system: System, protocol: Protocol, conditions: Conditions) -> Versions:
    if protocol.embeddings is None:
        return _from_audio(system, protocol, conditions)
    embeddings, tests = accepted(system, protocol.embeddings, ScoringSettings()), protocol.pairing.tests
    originals, where = embeddings.original_rows, embeddings.origin
    is_version = (originals != np.arange(len(originals))) & np.isin(originals, tests) & embeddings.has_speech
    if not is_version.any():
        if not conditions.durations:
            raise DataError(f"{where}: has no noisy versions of its tests; mark them with originals and conditions")
        return _by_length(embeddings, protocol, conditions.durations)

    if embeddings.conditions is not None and embeddings.conditions[is_version].all():
        labels = list(dict.fromkeys(embeddings.conditions[is_version].tolist()))
        misfits = [np.where(embeddings.conditions == label, 0, np.inf) for label in labels]
    elif conditions.durations and protocol.embeddings.seconds is not None:
        labels, seconds = conditions.labels[:-1], np.maximum(protocol.embeddings.seconds, 1e-9)
        misfits = [np.abs(np.log(seconds / each)) for each in conditions.durations]
    else:
        raise DataError(f"{where}: has versions of its tests, but no conditions or seconds to sort them by")
    rows = np.stack([*(_nearest(own, is_version, originals)[tests] for own in misfits), tests])
    shortfall = f"lack a version for one of {', '.join(labels)}"
    rows[:, _left_out(rows.min(axis=0) < 0, protocol, shortfall)] = -1
    return Versions(
        [*labels, conditions.labels[-1]], embeddings, protocol.pairing.enrolment, rows, embeddings.vectors[originals]
    )


def _nearest(misfits: Floats, is_version: Flags, originals: Integers) -> Integers:
    """For each row, its version that fits best, or −1 if none is near."""
    found, rows = np.full(len(originals), -1), np.flatnonzero(is_version & (misfits <= np.log(_NEAR)))
    rows = rows[np.argsort(misfits[rows], kind="stable")]
    model_index, firsts = np.unique(originals[rows], return_index=True)
    found[model_index] = rows[firsts]
    return found


def _by_length(embeddings: Embeddings, protocol: Protocol, durations: Sequence[float]) -> Versions:
    """With no copies there is no oracle, and each condition has tests of its own."""
    pairing, labels, rows = protocol.pairing, [], []
    assert protocol.embeddings
    if (seconds := protocol.embeddings.seconds) is None:
        return Versions(["all"], embeddings, pairing.enrolment, pairing.tests[None], None)
    places = np.searchsorted(durations, seconds[pairing.tests] - 1e-6)
    for at, label in enumerate([*(f"to {each:g} s" for each in durations), f"over {durations[-1]:g} s"]):
        if len(np.unique(protocol.is_target[(places == at)[pairing.pairs.tests]])) == 2:
            labels.append(label)
            rows.append(np.where(places == at, pairing.tests, -1))
    if not rows:
        raise DataError(f"{embeddings.origin}: no band of durations has both targets and non-targets")
    log.warning(f"{embeddings.origin}: has no truncated copies, so its tests are grouped by length, with no oracle")
    return Versions(labels, embeddings, pairing.enrolment, np.stack(rows), None)


def _from_audio(system: System, protocol: Protocol, conditions: Conditions) -> Versions:
    recordings, count = protocol.recordings, len(conditions.labels)
    enrolled_rows, places = np.unique(protocol.pairing.enrolment, return_inverse=True)
    enrolled = embed_recordings(system, [recordings[row] for row in enrolled_rows])
    note_no_speech([recordings[row] for row in enrolled_rows[~enrolled.has_speech]], "not used as evidence")

    tests = list(enumerate(recordings[row] for row in protocol.pairing.tests))
    batches = [tests[part] for part in even_slices(len(tests), _TESTS_AT_A_TIME)]
    with stage("Embedding the tests", len(tests) * count) as advance:
        embed = partial(_embed_versions, system.embedders, conditions, system.recipe.seed)
        parts = list(workers().map(embed, batches, advance=advance))
    embeddings = Embeddings.joined([replace(enrolled, ids=np.char.add("enrolment ", enrolled.ids)), *parts])
    rows = len(enrolled) + np.arange(len(tests) * count).reshape(-1, count).T
    ideal = embeddings.vectors[np.r_[np.arange(len(enrolled)), np.repeat(rows[-1], count)]]

    assert embeddings.seconds is not None
    seconds, least = embeddings.seconds[rows[-1]], conditions.least_seconds
    shortfall = f"have under {least:g} s of speech (the longest has {seconds.max():.1f} s)"
    rows[:, _left_out(seconds + 1e-6 < least, protocol, shortfall)] = -1
    return Versions(conditions.labels, embeddings, places, rows, ideal)


def _embed_versions(
    embedders: Sequence[Embedder],
    conditions: Conditions,
    seed: int,
    tests: Sequence[tuple[int, Recording]],
    advance: Advance,
) -> Embeddings:
    """Each test is decoded once, and its versions follow one another."""
    front_ends = front_ends_of(embedders)

    def versions(test: tuple[int, Recording]) -> list[Clip]:
        audio = test[1].audio.held(front_ends[0].sample_rate)
        return conditions.clips(audio, front_ends, np.random.default_rng([seed, test[0]]))

    clips = [version for each in map_shards(versions, tests) for version in each]
    ids = [f"test {each.id}, {label}" for _, each in tests for label in conditions.labels]
    return embed_clips(embedders, ids, clips.__getitem__, advance=advance)


def _left_out(lacking: Flags, protocol: Protocol, cause: str) -> Flags:
    """The tests that cannot be in every condition are in none."""
    shortfall = f"{lacking.sum():,} of {len(lacking):,} tests {cause}"
    if len(np.unique(protocol.is_target[~lacking[protocol.pairing.pairs.tests]])) < 2:
        raise DataError(f"{shortfall}, which leaves too few trials")
    if lacking.any():
        log.warning(f"{shortfall}, and are left out")
    return lacking
