"""A study's tests in each of its conditions: embedded from degraded audio, or picked out of stored embeddings."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from earwitness.data.embeddings import Embeddings
from earwitness.data.recording import Recording
from earwitness.features.segments import Segment, note_no_speech
from earwitness.inference.embedding import Columns, Embedder, as_table, joined_columns
from earwitness.model.model import Model
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.errors import DataError
from earwitness.runtime.progress import Advance, log, stage
from earwitness.runtime.threads import even_slices, map_shards
from earwitness.runtime.workers import workers
from earwitness.studies.conditions import Conditions
from earwitness.studies.protocol import Protocol

_TESTS_AT_A_TIME = 48
_NEAR = 1.25  # times a duration, within which a stored crop stands for it


class DegradedTests(NamedTuple):
    """T tests in K conditions.

    Attributes:
        labels: The name of each condition.
        embeddings: The embeddings of the enrolment recordings, and of every test in every condition.
        enrolment: The row (E,) of each enrolment recording.
        tests: The row (K, T) of each test in each condition, or −1 where it is left out.
        oracle: For each row, the vector of its whole and clean recording, if that is known.
    """

    labels: list[str]
    embeddings: Embeddings
    enrolment: Integers
    tests: Integers
    oracle: Floats | None


def degraded_tests(model: Model, protocol: Protocol, conditions: Conditions) -> DegradedTests:
    """Degrade and embed the tests, or find the stored embeddings that name a test as their original."""
    if (table := protocol.embeddings) is None:
        return _from_audio(model, protocol, conditions)
    tests, originals, stated = protocol.pairing.tests, table.original_rows, table.labels("conditions")
    is_degraded = (originals != np.arange(len(table))) & np.isin(originals, tests) & table.has_speech
    if not is_degraded.any():
        if not conditions.durations:
            remedy = "mark them with originals and conditions"
            raise DataError(f"{table.origin}: has no noisy versions of its tests; {remedy}")
        return _by_length(table, protocol, conditions.durations)

    if (stated[is_degraded] != "").all():
        labels = list(dict.fromkeys(stated[is_degraded].tolist()))
        misfits = [np.where(stated == label, 0, np.inf) for label in labels]
    elif conditions.durations and table.seconds is not None:
        labels, seconds = conditions.labels[:-1], np.maximum(table.seconds, 1e-9)
        misfits = [np.abs(np.log(seconds / duration)) for duration in conditions.durations]
    else:
        raise DataError(f"{table.origin}: has versions of its tests, but no conditions or seconds to sort them by")
    rows = np.stack([*(_nearest(misfit, is_degraded, originals)[tests] for misfit in misfits), tests])
    rows[:, _left_out(rows.min(axis=0) < 0, protocol, f"lack a version for one of {', '.join(labels)}")] = -1
    labels = [*labels, conditions.labels[-1]]
    return DegradedTests(labels, table, protocol.pairing.enrolment, rows, table.vectors[originals])


def _nearest(misfits: Floats, is_degraded: Flags, originals: Integers) -> Integers:
    """For each row, find the degraded row made from it that fits best, or −1 if none is near."""
    found, rows = np.full(len(originals), -1), np.flatnonzero(is_degraded & (misfits <= np.log(_NEAR)))
    rows = rows[np.argsort(misfits[rows], kind="stable")]
    sources, firsts = np.unique(originals[rows], return_index=True)
    found[sources] = rows[firsts]
    return found


def _by_length(table: Embeddings, protocol: Protocol, durations: Sequence[float]) -> DegradedTests:
    """Sort the tests into bands of duration. With no crops there is no oracle, and no test is in two conditions."""
    pairing, labels, rows = protocol.pairing, [], []
    if table.seconds is None:
        return DegradedTests(["all"], table, pairing.enrolment, pairing.tests[None], None)
    places = np.searchsorted(durations, table.seconds[pairing.tests] - 1e-6)
    for at, label in enumerate([*(f"to {duration:g} s" for duration in durations), f"over {durations[-1]:g} s"]):
        if len(np.unique(protocol.is_target[(places == at)[pairing.pairs.tests]])) == 2:
            labels.append(label)
            rows.append(np.where(places == at, pairing.tests, -1))
    if not rows:
        raise DataError(f"{table.origin}: no band of durations has both targets and non-targets")
    log.warning(f"{table.origin}: has no truncated copies, so its tests are grouped by length, with no oracle")
    return DegradedTests(labels, table, pairing.enrolment, np.stack(rows), None)


def _from_audio(model: Model, protocol: Protocol, conditions: Conditions) -> DegradedTests:
    model.check_verifies()
    recordings, count, embedder = protocol.recordings, len(conditions.labels), Embedder.of(model, detects=False)
    enrolled_rows, places = np.unique(protocol.pairing.enrolment, return_inverse=True)
    enrolled = embedder.run([recordings[row] for row in enrolled_rows])
    note_no_speech([recordings[row] for row in enrolled_rows[enrolled["seconds"] == 0]], "not used as evidence")

    tests = list(enumerate(recordings[row] for row in protocol.pairing.tests))
    batches = [tests[part] for part in even_slices(len(tests), _TESTS_AT_A_TIME)]
    with stage("Embedding the tests", len(tests) * count) as advance:
        embed = partial(_embed_conditions, embedder, conditions, model.recipe.seed)
        columns = joined_columns([enrolled, *workers().map(embed, batches, advance=advance)])
    table = as_table(model, list(map(str, range(len(columns["seconds"])))), columns)
    rows = len(enrolled_rows) + np.arange(len(tests) * count).reshape(-1, count).T
    oracle = table.vectors[np.r_[np.arange(len(enrolled_rows)), np.repeat(rows[-1], count)]]

    seconds, least = table.seconds[rows[-1]], conditions.least_seconds
    shortfall = f"have under {least:g} s of speech (the longest has {seconds.max():.1f} s)"
    rows[:, _left_out(seconds + 1e-6 < least, protocol, shortfall)] = -1
    return DegradedTests(conditions.labels, table, places, rows, oracle)


def _embed_conditions(
    embedder: Embedder, conditions: Conditions, seed: int, tests: Sequence[tuple[int, Recording]], advance: Advance
) -> Columns:
    """Decode each test once, and embed it in every condition in turn."""
    front_ends = [extractor.front_end for extractor in embedder.extractors]
    analyse = partial(Segment.of, front_end=embedder.front_end, others=front_ends)

    def degrade(test: tuple[int, Recording]) -> list[Segment]:
        audio = test[1].audio.held(embedder.front_end.sample_rate)
        return conditions.segments(audio, analyse, np.random.default_rng([seed, test[0]]))

    segments = [segment for degraded in map_shards(degrade, tests) for segment in degraded]
    return embedder.embed(len(segments), segments.__getitem__, advance)


def _left_out(lacking: Flags, protocol: Protocol, cause: str) -> Flags:
    """Note the tests that cannot be in every condition, which are then in none."""
    shortfall = f"{lacking.sum():,} of {len(lacking):,} tests {cause}"
    if len(np.unique(protocol.is_target[~lacking[protocol.pairing.pairs.tests]])) < 2:
        raise DataError(f"{shortfall}, which leaves too few trials")
    if lacking.any():
        log.warning(f"{shortfall}, and are left out")
    return lacking
