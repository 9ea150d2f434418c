"""What may be enrolled: a name that prints as itself, and real speech of one person."""

import unicodedata
from collections.abc import Sequence
from itertools import compress

import numpy as np

from earwitness.backend.scoring import Pairs
from earwitness.data.embeddings import Embeddings
from earwitness.runtime.errors import DataError, StoreError, first_few
from earwitness.runtime.progress import log
from earwitness.system.embedding import no_speech_in
from earwitness.system.evidence import weigh
from earwitness.system.model import System
from earwitness.system.routing import Gallery
from earwitness.verdicts import CLEARLY_AGAINST, LEAST_SECONDS, LEAST_TO_ACCEPT

MOST_NAME_LENGTH = 256
MOST_RECORDINGS = 1000  # of one speaker


def plain_name(name: str) -> str:
    """An accent is the same however it was typed, and blanks at the ends do not count."""
    plain = unicodedata.normalize("NFC", name).strip() if isinstance(name, str) else ""
    if not 0 < len(plain) <= MOST_NAME_LENGTH or {"Cc", "Cs", "Zl", "Zp"} & set(map(unicodedata.category, plain)):
        raise StoreError(f"a name is 1 to {MOST_NAME_LENGTH} characters of text on one line, not {name!r:.80}")
    return plain


def check_speech(embeddings: Embeddings, labels: Sequence[str], force: bool) -> None:
    """Each recording must have speech, and not plainly be a spoof."""
    if silent := list(compress(labels, ~embeddings.has_speech)):
        raise DataError(f"{no_speech_in(silent)}, so nothing was enrolled")
    if embeddings.attacks is not None and (spoofs := list(compress(labels, embeddings.attacks != ""))):
        _object(f"{first_few(spoofs)}: are marked as spoofs", force)
    if embeddings.genuine is not None and (fakes := list(compress(labels, embeddings.genuine < CLEARLY_AGAINST))):
        _object(f"{first_few(fakes)}: is likely synthetic", force)


def check_enough(label: str, seconds: float) -> None:
    if seconds < LEAST_SECONDS:
        raise DataError(f"{label}: has {seconds:.2f} s of speech, and enrolment needs {LEAST_SECONDS:g} s")
    if seconds < LEAST_TO_ACCEPT:
        log.warning(f"{label}: has {seconds:.2f} s of speech, and can accept nobody until it has {LEAST_TO_ACCEPT:g} s")


def check_one_person(system: System, name: str, embeddings: Embeddings, labels: Sequence[str], force: bool) -> None:
    """A voiceprint of two people would accept either. Each recording must agree with most of the others."""
    assert embeddings.seconds is not None
    check_enough(first_few(labels), embeddings.seconds.sum())
    if (count := len(embeddings)) == 1:
        return
    rows, pairs = np.arange(count), Pairs.every(count, count)
    gallery = Gallery.of(system, embeddings, rows, rows, system.recipe.scoring)
    evidence = weigh(gallery, embeddings, rows, pairs, gallery.scores(embeddings, rows, pairs), spoof_check=False)
    llrs = np.where(evidence.held_down, 0, evidence.speaker).reshape(count, count)
    others = np.sort((llrs + llrs.T)[~np.eye(count, dtype=bool)].reshape(count, -1) / 2)
    agreement = others[:, (count - 1) // 2]
    if odd := list(compress(labels, agreement < 0)):
        fault = f"the recordings for {name} seem to be of different people: {first_few(odd)}"
        _object(fault, force or agreement.min() > CLEARLY_AGAINST)


def _object(fault: str, lets_pass: bool) -> None:
    if not lets_pass:
        raise DataError(f"{fault}; nothing was enrolled, and --force would enrol anyway")
    log.warning(fault)
