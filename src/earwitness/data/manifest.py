"""Read manifests, which are tables with one row per recording."""

import re
from pathlib import Path

import polars as pl

from earwitness.audio.source import Audio
from earwitness.audio.stored_features import source_of
from earwitness.data.recording import BONA_FIDE_WORDS, Recording
from earwitness.data.tables import Table, read_table
from earwitness.runtime.errors import ListError
from earwitness.runtime.files import PathLike

PATH_HEADINGS = ("path", "file", "filename", "filepath", "audio", "audiopath", "wav", "wavpath")
ID_HEADINGS = ("id", "utterance", "utteranceid", "utt", "uttid")
_OTHER_UNITS = r"(start|begin|offset|end|stop)(time)?(ms|msec|milliseconds|min|minutes|samples?|frames?)"
_NO_ATTACK = (*BONA_FIDE_WORDS, "none", "no", "real", "original", "natural", "na", "n/a", "nan", "null", "false", "0")
_GENDERS = {"male": "m", "female": "f"}


def read_manifest(path: PathLike) -> list[Recording]:
    """Read the recordings that a manifest lists.

    Only the `path` column is required, and paths are relative to the manifest. Unknown columns are ignored.
    """
    table = read_table(path, PATH_HEADINGS)
    if (paths := table.named(*PATH_HEADINGS)) is None:
        raise ListError(f"{path}: a manifest needs a header row with a column named path")
    table.required(paths, "path")
    table.raise_for(paths.str.contains("://", literal=True), paths, "{} is a URL; only local files are read")

    def text(*headings: str) -> pl.Series:
        column = table.named(*headings)
        return pl.Series([None] * len(paths), dtype=pl.String) if column is None else column

    if unclear := [name for name in table.names or [] if re.fullmatch(_OTHER_UNITS, name)]:
        raise ListError(f"{path}: the column {unclear[0]} is not in seconds; give start and end in seconds")
    starts = table.numbers(text(*_time_headings("start", "begin", "offset")), "start")
    ends = table.numbers(text(*_time_headings("end", "stop")), "end")
    if table.named(*_time_headings("end", "stop")) is None:
        ends = starts + table.numbers(text(*_time_headings("duration")).set(starts.is_null(), None), "duration")
    table.raise_for((starts < 0) | starts.is_infinite(), starts, "the start {} is not a time in the recording")
    table.raise_for(ends <= starts.fill_null(0), ends, "the end {} is not after the start")
    table.raise_for(paths.str.contains("\0", literal=True), paths, "{} is not a file's name")
    attacks = text("attack")
    columns = (
        text(*ID_HEADINGS),
        paths.str.replace_all("\\", "/", literal=True),
        starts,
        ends,
        _channels(table, text("channel")),
        text("speaker", "speakerid", "spk", "spkid"),
        text("session", "sessionid"),
        text("gender", "sex").str.to_lowercase().replace(_GENDERS),
        attacks.set(attacks.str.to_lowercase().is_in(_NO_ATTACK), None),
    )
    recordings, folder = [], Path(path).parent
    for name, file, start, end, channel, *labels in zip(*(column.to_list() for column in columns), strict=True):
        span = "" if start is None and end is None else f"@{start or 0:.10g}-{'' if end is None else f'{end:.10g}'}"
        name = name or file + span + ("" if channel is None else f":{channel}")
        recordings.append(Recording(name, Audio(source_of(folder / file), start, end, channel), *labels))
    return recordings


def _time_headings(*names: str) -> list[str]:
    """Return the headings that a column of seconds may have, such as `start` and `starttimesecs`."""
    return [
        name + word + unit for name in names for word in ("", "time") for unit in ("", "s", "sec", "secs", "seconds")
    ]


def _channels(table: Table, column: pl.Series) -> pl.Series:
    """Parse the channel column: 1, 2, ..., A, B, left and right. Other words, such as "telephone", give null."""
    channels = column.str.to_lowercase().replace({"a": "1", "b": "2", "left": "1", "right": "2"})
    numbers = channels.cast(pl.Float64, strict=False)
    table.raise_for((numbers < 1) | (numbers % 1 != 0), column, "there is no channel {}; channels count from 1")
    return numbers.cast(pl.Int64, strict=False)
