"""Bring scores and their labels together, from files, tables or arrays."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from earwitness.data.scores import Scores, check_repeated_trials, read_scores
from earwitness.data.spoof_keys import read_labels
from earwitness.data.trials import KEY, Trials, TrialsLike, keys_of, read_trials
from earwitness.runtime.errors import ListError, first_few
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import log

type ScoresLike = Scores | PathLike | ArrayLike
type KeyLike = TrialsLike | ArrayLike


def labelled_scores(scores: ScoresLike, key: KeyLike | None, column: str | None, subset: str | None = None) -> Scores:
    """Return the scores with their labels, each trial having one of each. Only one subset of the key is kept."""
    labels: Any = list(key) if isinstance(key, Iterator) else key
    if isinstance(scores, str | os.PathLike):
        scores = read_scores(scores, column)
    elif not isinstance(scores, Scores):
        scores = _from_array(scores)
        if labels is not None and not _is_array(labels):
            labels = read_trials(labels)
            scores = _in_order(scores, labels.table.drop("model", "test", strict=False), labels.origin)
            labels = None

    if labels is None or _is_array(labels):
        scores = scores if labels is None else _in_order(scores, _key_column(labels), "the labels")
        if "key" not in scores.table.columns:
            raise ListError(f"{scores.origin}: nothing says which trials are targets; give a trial list as the key")
        check_repeated_trials(scores, scores.origin)
        return Scores(_of_subset(scores.table, subset, scores.origin), scores.origin)

    listed = read_labels(labels) if scores.ids == ["test"] else read_trials(labels)
    chosen = _of_subset(listed.table, subset, listed.origin)
    if len(chosen) < len(listed) and (ids := scores.ids):  # the other subsets may have been scored, or not
        others = listed.table.filter(pl.col("subset") != _chosen_subset(listed.table, subset)).select(ids)
        scores = Scores(scores.table.join(others, on=ids, how="anti", maintain_order="left"), scores.origin)
    return scores.with_key(Trials(chosen, listed.origin))


def _chosen_subset(table: pl.DataFrame, subset: str | None) -> str:
    """Return the subset that was asked for, or else the only one that the table has, or else `eval`."""
    names = table["subset"].unique()
    return subset or (names[0] if len(names) == 1 else "eval")


def _of_subset(table: pl.DataFrame, subset: str | None, origin: str) -> pl.DataFrame:
    """Select the rows of one of ASVspoof 2021's subsets, without the column that names them."""
    if "subset" not in table.columns:
        if subset not in (None, "eval", "all"):
            raise ListError(f"{origin}: has no subset named {subset}")
        return table
    if subset == "all":
        return table.drop("subset")
    name, names = _chosen_subset(table, subset), table["subset"].drop_nulls().unique().sort().to_list()
    if name not in names:
        raise ListError(f"{origin}: has no subset named {name}; choose {first_few(names)} or all, with --subset")
    chosen = table.filter(pl.col("subset") == name).drop("subset")
    if subset is None and len(chosen) < len(table):
        counts = f"{len(chosen):,} of {len(table):,} trials"
        log.warning(f"{origin}: only the subset {name} is evaluated, {counts}; --subset chooses another")
    return chosen


def _is_array(labels: Any) -> bool:
    """Return True for an array or a sequence of single labels, and False for a path or for trials."""
    if isinstance(labels, Trials | pl.DataFrame | str | os.PathLike):
        return False
    if hasattr(labels, "shape"):
        return len(labels.shape) < 2 or labels.shape[1] == 1
    return np.ndim(next(iter(labels), ())) == 0


def _vector(values: Any, what: str) -> NDArray[Any]:
    """Convert a sequence, a column or a tensor to an array of shape (N,)."""
    values = values.detach().cpu().double() if hasattr(values, "detach") else values
    try:
        array = np.asarray(list(values) if isinstance(values, Iterator) else values)
    except ValueError:
        raise ListError(f"{what}: must have one value for each trial") from None
    if array.shape not in ((array.size,), (array.size, 1)):
        raise ListError(f"{what}: must have one value for each trial, not the shape {array.shape}")
    return array.ravel()


def _from_array(scores: Any) -> Scores:
    """Return scores that have no ids."""
    if (array := _vector(scores, "the scores")).dtype.kind not in "fiu":
        raise ListError("the scores: must be numbers, and come before the labels")
    return Scores(pl.DataFrame({"score": array.astype(np.float64, copy=False)}))


def _key_column(labels: Any) -> pl.DataFrame:
    """Return a table with the `key` that each label of an array stands for."""
    array = _vector(labels, "the labels")
    if array.dtype.kind in "fiub":
        is_target = array == 1
        if (is_target | (array == 0)).all() or (is_target | (array == -1)).all():
            return pl.Series("key", ["nontarget", "target"], KEY).gather(is_target.astype(np.uint32)).to_frame()
        unknown = np.unique(array).tolist()
    else:
        words = pl.Series("key", array.astype(str))
        if not (keys := keys_of(words)).has_nulls():
            return keys.to_frame("key")
        unknown = words.filter(keys.is_null()).unique().sort().to_list()
    expected = "1 and 0, True and False, or words such as target and nontarget, and come after the scores"
    raise ListError(f"the labels: must be {expected}; they have {first_few(unknown)}")


def _in_order(scores: Scores, labels: pl.DataFrame, origin: str) -> Scores:
    """Give each score the labels in the same place."""
    if len(labels) != len(scores):
        raise ListError(f"{origin}: there are {len(labels):,} labels for {len(scores):,} scores")
    return Scores(scores.table.drop("key", "attack", strict=False).with_columns(labels), scores.origin)
