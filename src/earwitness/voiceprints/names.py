"""Check speakers' names, and match them with the spellings that a store holds.

A new speaker is stored under the canonical spelling. An older store may hold other spellings, and even several that
read the same. Those may be different people, so they are never renamed or merged: an exact spelling finds its
voiceprint first.
"""

import unicodedata
from collections.abc import Sequence

from earwitness.data.labels import canonical_name
from earwitness.runtime.errors import StoreError, first_few

MOST_NAME_LENGTH = 256


def plain_name(name: str) -> str:
    """Return a name with composed accents and no blanks at its ends, or raise `StoreError` if it is not one line."""
    plain = unicodedata.normalize("NFC", name).strip() if isinstance(name, str) else ""
    if not 0 < len(plain) <= MOST_NAME_LENGTH or {"Cc", "Cs", "Zl", "Zp"} & set(map(unicodedata.category, plain)):
        raise StoreError(f"a name is 1 to {MOST_NAME_LENGTH} characters of text on one line, not {name!r:.80}")
    return plain


def new_spelling(name: str) -> str:
    """Return the spelling under which a new speaker is stored. A name of only invisible characters has none."""
    return canonical_name(name).strip()


def matching_spelling(name: str, alike: Sequence[str], origin: object) -> str:
    """Choose the spelling of a name that is not stored exactly, given the stored names that read the same."""
    if len(alike) > 1:
        spellings = first_few(list(map(ascii, alike)))
        raise StoreError(f"{origin}: has several names that read as {name}; give one of them exactly: {spellings}")
    return alike[0] if alike else plain_name(new_spelling(name))
