"""Read which recordings are spoofed, as the key for a spoof detector's scores."""

import os
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from earwitness.data.corpus import read_corpus
from earwitness.data.manifest import ID_HEADINGS, PATH_HEADINGS, read_manifest
from earwitness.data.tables import read_table
from earwitness.data.trials import KEY, KEY_HEADINGS, TEST_HEADINGS, Trials, TrialsLike, read_trials, split_labels
from earwitness.runtime.errors import ListError
from earwitness.runtime.files import PathLike


def spoof_key_table(ids: Sequence[str], attacks: Sequence[str | None]) -> pl.DataFrame:
    """Return a table with the ids in `test` and, if any recording is a spoof, the columns `key` and `attack`."""
    if not any(attacks):
        return pl.DataFrame({"test": ids}, {"test": pl.String})
    rows = [
        (name, "spoof" if attack else "bonafide", attack or None) for name, attack in zip(ids, attacks, strict=True)
    ]
    return pl.DataFrame(rows, {"test": pl.String, "key": KEY, "attack": pl.String}, orient="row")


def read_labels(source: TrialsLike) -> Trials:
    """Read labels from a corpus with attacks, lines of `id key`, a trial list or an ASVspoof protocol."""
    if not isinstance(source, str | os.PathLike):
        return read_trials(source)
    if Path(source).is_dir():
        return _corpus_labels(source)
    table = read_table(source, PATH_HEADINGS + ID_HEADINGS + TEST_HEADINGS + KEY_HEADINGS)
    if table.named(*PATH_HEADINGS) is not None and table.named(*KEY_HEADINGS) is None:
        return _corpus_labels(source)
    labels, others = split_labels(table)
    if (ids := table.named(*TEST_HEADINGS, *ID_HEADINGS, *PATH_HEADINGS)) is None:
        if not others:
            raise ListError(f"{source}: each line needs an id besides its key")
        ids = others[:2][-1]
    return Trials(pl.DataFrame({"test": table.required(ids, "id")} | labels), str(source))


def _corpus_labels(source: PathLike) -> Trials:
    """Return the labels of a folder or manifest, which must mark some recordings as spoofed."""
    recordings = read_corpus(source) if Path(source).is_dir() else read_manifest(source)
    if not any(attacks := [recording.attack for recording in recordings]):
        raise ListError(f"{source}: has no attack column or list that marks some recordings as spoofed")
    return Trials(spoof_key_table([recording.id for recording in recordings], attacks), str(source))
