"""Bring labels that people spell in several ways to one spelling."""

import re
import unicodedata

_BONA_FIDE = "bonafide real genuine human authentic original natural live"
_SPOOF = "spoof spoofed spoofing fake faked deepfake synthetic synthesized synthesised generated cloned replay tts vc"
_SPOOF_LABELS = dict.fromkeys(_BONA_FIDE.split(), "bonafide") | dict.fromkeys(_SPOOF.split(), "spoof")

# The soft hyphen, zero-width spaces, word joiners, the byte order mark, and marks of writing direction.
_INVISIBLE = re.compile("[\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]")
# Fixed-width and no-break spaces, ligatures, Arabic presentation forms, and full-width and half-width forms.
_PRESENTATION_FORMS = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000\ufb00-\ufdff\ufe70-\uffef]+")
# Joiners at the start, or after a Latin, Greek, Cyrillic, Armenian, Chinese, Japanese or Korean character.
_IDLE_JOINERS = re.compile("(^|[\0-\u058f\u1100-\u11ff\u1e00-\u1fff\u3040-\u9fff\uac00-\ud7af])[\u200c\u200d]+")


def spoof_label(text: str) -> str | None:
    """Return `"bonafide"` or `"spoof"` for a label such as `Bona-fide` or `fake`, or None if it is not one of those."""
    return _SPOOF_LABELS.get(re.sub(r"[\s_\-‐–]", "", canonical_name(text).lower()))


def canonical_name(text: str) -> str:
    """Return the one spelling shared by all the ways of encoding a speaker's name that read the same.

    The result is in Unicode's composed form (NFC), with no invisible characters, and with plain characters in place
    of no-break spaces, ligatures and full-width letters. Case and accents still tell names apart. So do the zero-width
    joiner and non-joiner in the scripts whose spelling they change, such as Persian and the Indic scripts.

    This is for labels only. A path, or a recording's id, must stay as it is written in order to find its file.
    """
    if text.isascii():
        return text
    plain = _PRESENTATION_FORMS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), _INVISIBLE.sub("", text))
    return unicodedata.normalize("NFC", _IDLE_JOINERS.sub(r"\1", plain))
