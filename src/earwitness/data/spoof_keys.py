"""Read which recordings are spoofed, as the key for a spoof detector's scores."""

import os
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from earwitness.data.corpus import read_corpus
from earwitness.data.json_manifests import JSON_SUFFIXES
from earwitness.data.manifest import ID_HEADINGS, PATH_HEADINGS, read_attacks, recording_ids, unclear_label
from earwitness.data.recording import Recording
from earwitness.data.tables import Table, format_suffix, read_table
from earwitness.data.trials import (
    KEY,
    KEY_HEADINGS,
    TEST_HEADINGS,
    Trials,
    TrialsLike,
    key_of,
    read_trials,
    split_labels,
    subset_column,
)
from earwitness.runtime.errors import ListError
from earwitness.runtime.files import PathLike


def spoof_key_table(ids: Sequence[str] | pl.Series, attacks: Sequence[str | None] | pl.Series) -> pl.DataFrame:
    """Return a table with the ids in `test` and, if any recording is a spoof, the columns `key` and `attack`."""
    table = pl.DataFrame({"test": ids, "attack": attacks}, {"test": pl.String, "attack": pl.String})
    attack = pl.col("attack").replace("", None)
    key = pl.when(attack.is_null()).then(pl.lit("bonafide", KEY)).otherwise(pl.lit("spoof", KEY))
    table = table.select("test", key=key, attack=attack)
    return table if table["attack"].is_not_null().any() else table.select("test")


def corpus_key_table(recordings: Sequence[Recording]) -> pl.DataFrame:
    """Return the `spoof_key_table` of recordings, with the column `subset` if any of them is in one."""
    table = spoof_key_table([recording.id for recording in recordings], [recording.attack for recording in recordings])
    subsets = pl.Series("subset", [recording.subset for recording in recordings], pl.String)
    return table.with_columns(subsets.fill_null("eval")) if subsets.is_not_null().any() else table


def read_labels(source: TrialsLike) -> Trials:
    """Read labels from a corpus with attacks, lines of `id key`, a trial list or an ASVspoof protocol."""
    if not isinstance(source, str | os.PathLike):
        rows = source if isinstance(source, Trials | pl.DataFrame) else list(source)
        if isinstance(rows, list) and rows and all(len(row) == 2 for row in rows):
            return read_trials([(name, name, key) for name, key in rows])
        return read_trials(rows)
    if Path(source).is_dir() or format_suffix(source) in JSON_SUFFIXES:
        return _with_spoofs(corpus_key_table(read_corpus(source)), source)
    table = read_table(source, PATH_HEADINGS + ID_HEADINGS + TEST_HEADINGS + KEY_HEADINGS)
    if _is_manifest(table):
        if doubt := unclear_label(table):
            raise ListError(doubt)
        key = spoof_key_table(recording_ids(table), attacks := read_attacks(table))
        is_unnamed = table.named("attack") is None or attacks.is_null().all()
        key = key.drop("attack", strict=False) if is_unnamed else key
        return _with_spoofs(key.with_columns(**subset_column(table)), source)
    labels, others = split_labels(table, of_recordings=True)
    if (ids := table.named(*TEST_HEADINGS, *ID_HEADINGS, *PATH_HEADINGS)) is None:
        if not others:
            raise ListError(f"{source}: each line needs an id besides its key")
        ids = others[:2][-1]
    return Trials(pl.DataFrame({"test": table.required(ids, "id")} | labels), str(source))


def _is_manifest(table: Table) -> bool:
    """Return True if a table lists files, and not trials with targets and non-targets."""
    if table.named(*PATH_HEADINGS) is None:
        return False
    keys = table.named(*KEY_HEADINGS)
    words = () if keys is None else (word for word in keys.drop_nulls().unique() if word.lower() != "genuine")
    return not any(key_of(word) in ("target", "nontarget") and not word.isdigit() for word in words)


def _with_spoofs(key: pl.DataFrame, source: PathLike) -> Trials:
    """Return the labels of a folder or manifest, which must mark some recordings as spoofed."""
    if "key" not in key.columns:
        raise ListError(f"{source}: has no attack column, label or list that marks some recordings as spoofed")
    return Trials(key, str(source))
