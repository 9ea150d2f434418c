"""Read the span of each recording from a manifest's columns of times, whatever their units."""

import re

import polars as pl

from earwitness.data.tables import Table
from earwitness.runtime.errors import ListError

_PER_SECOND = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "msecs", "milli", "millis", "millisecond", "milliseconds"], 1e3),
    **dict.fromkeys(["us", "µs", "μs", "usec", "microseconds"], 1e6),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], 1 / 60),
    **dict.fromkeys(["h", "hour", "hours"], 1 / 3600),
}
_SAMPLES = ("sample", "samples")
_RATE_HEADINGS = ("samplerate", "samplingrate", "sr")
_CLOCK = r"^(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)$"

# These match a heading in lower case, with a blank between its words.
_LIKE_AN_EDGE = (
    r"\b(t?start|t?beg(in|\b)|onset|offset|t?end(s|ing|ms|time\w*|frames?|pos)?\b|t?stop\b|finish|until)"
    rf"|^(from|to|t ?[012]|[tx] ?min|[tx] ?max|time ?(stamp|code)?|pos(ition)?)( ({'|'.join(_PER_SECOND)}|frames?))?$"
)
_LIKE_A_DURATION = r"\b(dur|len(gth)?\b|sec(ond)?s?\b|m(illi)?s(ec\w*)?\b|n?(frames|samples)\b)"
_NOT_A_TIME = r"\b(dc|date|year|day|age|pitch|gain|freq\w*|hz|db|text|char\w*|words?|tokens?)\b"


def read_spans(table: Table) -> tuple[pl.Series, pl.Series]:
    """Return each row's start and end in seconds, with null for the start or the end of the file.

    A duration counts only where there is a start, since alone it describes the whole file.

    Raises:
        ListError: If a time is impossible, or a column looks like part of the span but is not understood.
    """
    has_onset = _find(table, "onset") is not None  # after an onset, an offset is an end
    start = _find(table, "start", "begin", "onset" if has_onset else "offset")
    end = _find(table, "end", "stop", *["offset"] * has_onset)
    duration = _find(table, "duration", "dur", "length") if start and not end else None
    if not (start and (end or duration)):
        understood = {found[0] for found in (start, end) if found}
        _refuse_other_times(table, understood, f"{_LIKE_AN_EDGE}|{_LIKE_A_DURATION}" if start else _LIKE_AN_EDGE)

    nothing = pl.Series([None] * len(table.rows), dtype=pl.Float64)
    starts = _seconds(table, *start, "start") if start else nothing
    ends = _seconds(table, *end, "end") if end else nothing
    if duration:
        ends = starts + _seconds(table, *duration, "duration", starts.is_null())
    table.raise_for((starts < 0) | starts.is_infinite(), starts, "the start {} is not a time in the recording")
    table.raise_for(ends <= starts.fill_null(0), ends, "the end {} is not after the start")
    return starts, ends


def _find(table: Table, *words: str) -> tuple[str, str] | None:
    """Return the name and the unit of the first column such as `start` or `start_time_ms`. Seconds are preferred."""
    for unit in (*_PER_SECOND, *_SAMPLES):
        for word in words:
            pattern = re.compile(f"(seg|segment|t|time)?{word}(time)?(in)?{unit}")
            if name := min(filter(pattern.fullmatch, table.names or ()), key=len, default=None):
                return name, unit
    return None


def _seconds(table: Table, name: str, unit: str, what: str, unused: pl.Series | None = None) -> pl.Series:
    """Parse a column of times in `unit`, or as `h:mm:ss`, as seconds. The `unused` rows give null."""
    column = table.named(name)
    assert column is not None
    column = column if unused is None else column.set(unused, None)
    if _PER_SECOND.get(unit, 1e3) >= 1e3:  # such small units come in thousands, which spreadsheets group
        grouped = column.str.contains(r"^[1-9]\d{0,2}\.\d{3}$") & (table.separator == ";")
        table.raise_for(grouped, column, f"the point in the {what} {{}} may mark decimals or thousands")
    if unit in _SAMPLES:
        if (rates := table.named(*_RATE_HEADINGS)) is None:
            raise ListError(f"{table.path}: the column {name} is not in seconds, and there is no sample_rate column")
        per_second = table.numbers(table.required(rates, "sample rate"), "sample rate")
        table.raise_for((per_second <= 0) | per_second.is_infinite(), rates, "{} is not a sample rate")
        return table.numbers(column, what) / per_second
    hours, minutes, seconds = (
        part.str.replace(",", ".").cast(pl.Float64, strict=False)
        for part in column.str.extract_groups(_CLOCK).struct.unnest()
    )
    clock = 3600 * hours + 60 * minutes + seconds
    numbers = table.numbers(column.set(clock.is_not_null(), None), what)
    return clock.fill_null(numbers if _PER_SECOND[unit] == 1 else (numbers / _PER_SECOND[unit]).round(9))


def _refuse_other_times(table: Table, understood: set[str], pattern: str) -> None:
    """Raise a `ListError` for any other column whose heading matches `pattern` and whose values could be times.

    Numbers of ten digits or more are dates or telephone numbers. Under the heading `time`, a clock tells the hour.
    """
    for heading, name, column in zip(table.headings, table.names or (), table.columns, strict=True):
        words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))
        if name in understood or not re.search(pattern, words) or re.search(_NOT_A_TIME, words):
            continue
        clock = "" if name in ("time", "timestamp") else r"(:\d+)*"
        values = column.drop_nulls()
        if len(values) and values.str.contains(rf"^\d{{1,9}}{clock}([.,]\d+)? ?(m?s|sec|min)?$").all():
            raise ListError(
                f"{table.path}: the column {heading.strip()!r} looks like a time, but its meaning or unit is unclear; "
                "name it start, end or duration, with a unit such as _ms if it is not in seconds, or remove it"
            )
