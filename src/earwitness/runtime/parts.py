"""Fitted models as named arrays, which is how they are stored and fingerprinted."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import fields

from earwitness.runtime.arrays import Fitted, Floats, Integers

type NamedArrays = Mapping[str, Floats]


def named_arrays(parts: Mapping[str, Fitted | None]) -> dict[str, Floats]:
    """Return the arrays of the parts that are not None, each under the name `part/field`."""
    return {f"{name}/{field}": array for name, part in parts.items() if part for field, array in part.arrays().items()}


def restore[Part: Fitted](kind: type[Part], arrays: NamedArrays, name: str) -> Part:
    """Rebuild the part that `named_arrays` stored as `name`. A missing array raises `KeyError`."""
    return kind(*(arrays[f"{name}/{field.name}"] for field in fields(kind)))


def below(arrays: NamedArrays, name: str) -> dict[str, Floats]:
    """Select the arrays whose names start with `name/`, and remove that prefix."""
    return {key.removeprefix(f"{name}/"): array for key, array in arrays.items() if key.startswith(f"{name}/")}


def fingerprint(*settings: object, arrays: Iterable[Floats | Integers] = ()) -> str:
    """Return a digest that changes with the `repr` of any setting, and with any number in the arrays."""
    digest = hashlib.sha256(repr(settings).encode())
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()[:32]
