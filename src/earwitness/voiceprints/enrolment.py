"""What may be enrolled: a name that prints as itself, and real speech of one person."""

import unicodedata
from collections.abc import Sequence
from itertools import compress

import numpy as np

from earwitness.backend.scoring import Pairs
from earwitness.data.embeddings import Embeddings
from earwitness.features.segments import no_speech_in
from earwitness.inference.evidence import evidence_of
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import prepare
from earwitness.model.model import Model
from earwitness.model.recipe import DecisionPolicy
from earwitness.runtime.errors import DataError, StoreError, first_few
from earwitness.runtime.progress import log

MOST_NAME_LENGTH = 256
MOST_RECORDINGS = 1000  # of one speaker


def plain_name(name: str) -> str:
    """Normalise a name, so that an accent is the same however it was typed and blanks at the ends do not count."""
    plain = unicodedata.normalize("NFC", name).strip() if isinstance(name, str) else ""
    if not 0 < len(plain) <= MOST_NAME_LENGTH or {"Cc", "Cs", "Zl", "Zp"} & set(map(unicodedata.category, plain)):
        raise StoreError(f"a name is 1 to {MOST_NAME_LENGTH} characters of text on one line, not {name!r:.80}")
    return plain


def check_speech(table: Embeddings, labels: Sequence[str], policy: DecisionPolicy, force: bool) -> None:
    """Refuse recordings that have no speech and, unless `force` is set, those that are plainly spoofs."""
    if silent := list(compress(labels, ~table.has_speech)):
        raise DataError(f"{no_speech_in(silent)}, so nothing was enrolled")
    if spoofs := list(compress(labels, table.labels("attacks") != "")):
        _refuse_or_note(f"{first_few(spoofs)}: are marked as spoofs", force)
    if fakes := list(compress(labels, table.arrays.get("genuine", np.zeros(0)) < policy.clearly_against)):
        _refuse_or_note(f"{first_few(fakes)}: is likely synthetic", force)


def check_enough(label: str, seconds: float, policy: DecisionPolicy) -> None:
    """Refuse a voiceprint with too little speech for any decision, and note one with too little to accept."""
    if seconds < policy.least_seconds:
        raise DataError(f"{label}: has {seconds:.2f} s of speech, and enrolment needs {policy.least_seconds:g} s")
    if seconds < (least := policy.least_seconds_to_accept):
        log.warning(f"{label}: has {seconds:.2f} s of speech, and can accept nobody until it has {least:g} s")


def check_one_person(model: Model, name: str, table: Embeddings, labels: Sequence[str], force: bool) -> None:
    """Require each recording to agree with most of the others, since a voiceprint of two people accepts either."""
    embeddings, count, rows = prepare(model, table), len(table), np.arange(len(table))
    check_enough(first_few(labels), embeddings.seconds.sum(), model.recipe.decision)
    if count == 1:
        return
    evidence = evidence_of(Gallery.of(model, embeddings, rows, rows), embeddings, rows, Pairs.every(count, count))
    llrs = np.where(evidence.is_unfamiliar, 0, evidence.speaker_llrs).reshape(count, count)
    others = np.sort((llrs + llrs.T)[~np.eye(count, dtype=bool)].reshape(count, -1) / 2)
    agreement = others[:, (count - 1) // 2]
    if odd := list(compress(labels, agreement < 0)):
        fault = f"the recordings for {name} seem to be of different people: {first_few(odd)}"
        _refuse_or_note(fault, force or agreement.min() > model.recipe.decision.clearly_against)


def _refuse_or_note(fault: str, lets_pass: bool) -> None:
    if not lets_pass:
        raise DataError(f"{fault}; nothing was enrolled, and --force would enrol anyway")
    log.warning(fault)
