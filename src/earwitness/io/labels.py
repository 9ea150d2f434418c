"""Which recordings are spoofed, as the key to a detector's scores."""

import os
from collections.abc import Sequence

import polars as pl

from earwitness.errors import ListError
from earwitness.io.manifest import ID_HEADINGS, PATH_HEADINGS, read_manifest
from earwitness.io.tables import read_table
from earwitness.io.trials import KEY, KEY_HEADINGS, TEST_HEADINGS, Trials, TrialsLike, read_trials, split_labels


def labels_of(ids: Sequence[str], attacks: Sequence[str | None]) -> pl.DataFrame:
    """The column ``test`` and, if any of the recordings is a spoof, ``key`` and ``attack``."""
    if not any(attacks):
        return pl.DataFrame({"test": ids}, {"test": pl.String})
    rows = [
        (name, "spoof" if attack else "bonafide", attack or None) for name, attack in zip(ids, attacks, strict=True)
    ]
    return pl.DataFrame(rows, {"test": pl.String, "key": KEY, "attack": pl.String}, orient="row")


def read_labels(source: TrialsLike) -> Trials:
    """Read a manifest with an attack column, lines of ``id key``, or any trial list or ASVspoof protocol."""
    if not isinstance(source, str | os.PathLike):
        return read_trials(source)
    table = read_table(source, PATH_HEADINGS + ID_HEADINGS + TEST_HEADINGS + KEY_HEADINGS)
    if table.named(*PATH_HEADINGS) is not None and table.named(*KEY_HEADINGS) is None:
        recordings = read_manifest(source)
        if not any(attacks := [each.attack for each in recordings]):
            raise ListError(f"{source}: has no attack column that marks some recordings as spoofed")
        return Trials(labels_of([each.id for each in recordings], attacks), str(source))
    labels, others = split_labels(table)
    if (ids := table.named(*TEST_HEADINGS, *ID_HEADINGS, *PATH_HEADINGS)) is None:
        if not others:
            raise ListError(f"{source}: each line needs an id besides its key")
        ids = others[:2][-1]
    return Trials(pl.DataFrame({"test": table.filled(ids, "id")} | labels), str(source))
