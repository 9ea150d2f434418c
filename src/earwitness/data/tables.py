"""Read text tables as programs, spreadsheets and people write them.

Every field stays text until the caller asks for numbers.
"""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from earwitness.runtime.errors import ListError
from earwitness.runtime.files import PathLike
from earwitness.runtime.threads import map_shards

MAX_BYTES = 8 << 30
MAX_COLUMNS = 10_000
MAX_PACKING, ANY_PACKING_BYTES = 200, 256 << 20  # gzip packs more tightly only what repeats itself line after line
SEPARATORS = "\t;, "
COMMENT = r"#+(\s|$)"  # an id may start with the mark, so a blank must follow it
LINE = "line"  # the column that holds each row's line number
# A spreadsheet runs a cell that starts with one of these signs, and reading would drop a blank or a comment.
_UNSAFE_START = rf"'*(?:[=+\-@＝＋－＠\s]|{COMMENT})"
_QUOTED_FIELD = re.compile(r'(?<![^\t;,\n])"(?:[^"]|"")*+"(?![^\t;,\r\n])')
_MALFORMED = "is not a well-formed table; look for a stray quotation mark"
_CHUNK_BYTES = 1 << 24
_SAMPLED_BYTES, _SAMPLED_LINES = 1 << 16, 50


def read_bytes(path: PathLike) -> bytes:
    """Return the content of a list, decompressed if its name ends in `.gz`, within the limits on size and lines."""
    return b"".join(_chunks(path))


def numbered_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """Yield each line of a list, with its line break, after its number."""
    for first, chunk in _numbered(_chunks(path)):
        yield from enumerate(io.StringIO(decode(chunk, path, first), newline=None), first)


def format_suffix(path: PathLike) -> str:
    """Return the suffix that tells a list's format, such as `.csv` for `scores.CSV.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def _blocks(path: PathLike) -> Iterator[bytes]:
    """Yield a file's content in blocks that usually end at a line break, up to the size limit.

    As soon as a gzip file looks as if it will pass a limit, it is measured, before more of it fills the memory.
    """
    try:
        size, is_packed = Path(path).stat().st_size, Path(path).suffix.lower() == ".gz"
        with Path(path).open("rb") as stored:
            file = gzip.GzipFile(fileobj=stored) if is_packed else stored
            read, position, may_measure = 0, 0, is_packed and stored.seekable()
            while max(size, read) <= MAX_BYTES and (block := file.read(_CHUNK_BYTES)):
                block += file.readline(_SAMPLED_BYTES)  # finish the line, to save a second cut
                read += len(block)
                if may_measure and len(block) >= _CHUNK_BYTES:
                    packing, position = len(block) / max(stored.tell() - position, 1), stored.tell()
                    if packing > MAX_PACKING / 2 or read + packing * (size - position) > MAX_BYTES:
                        _check_unpacked_size(path)
                        may_measure = False
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise ListError(f"{path}: {str(getattr(error, 'strerror', None) or error).lower()}") from error
    if max(size, read) > MAX_BYTES:
        raise ListError(f"{path}: is larger than the limit of {MAX_BYTES >> 30} GB")


def _check_unpacked_size(path: PathLike) -> None:
    """Unpack a gzip file without keeping its content, and raise a `ListError` once it passes a limit."""
    with Path(path).open("rb") as stored, gzip.GzipFile(fileobj=stored) as file:
        while file.read(1 << 20):
            if file.tell() > min(MAX_BYTES, max(ANY_PACKING_BYTES, MAX_PACKING * stored.tell())):
                limit = f"{MAX_BYTES >> 30} GB, or {MAX_PACKING} times the packed size if that is less"
                raise ListError(f"{path}: is larger when unpacked than the limit of {limit}")


def _chunks(path: PathLike) -> Iterator[bytes]:
    """Yield a file's content in chunks of whole lines, cut outside quotation marks where possible."""
    rest, ends_in_cr = b"", None
    for block in _blocks(path):
        ends_in_cr = b"\n" not in block[:_SAMPLED_BYTES] if ends_in_cr is None else ends_in_cr
        text, is_last = rest + (block.replace(b"\r", b"\n") if ends_in_cr else block), len(block) < _CHUNK_BYTES
        end = len(text) if is_last else text.rfind(b"\n") + 1
        if not end or len(rest) > 2 * _CHUNK_BYTES:
            raise ListError(f"{path}: has a line longer than the limit of {_CHUNK_BYTES >> 20} MB")
        if not is_last and b'"' in text and text.count(b'"', 0, end) % 2:
            end = text.rfind(b"\n", 0, text.rfind(b'"', 0, end)) + 1 or end
        rest = text[end:]
        yield text[:end]
    if rest:
        yield rest


def decode(content: bytes, path: PathLike, first_line: int = 1) -> str:
    """Decode UTF-8 text, or raise an error that names the line at fault."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + first_line
        raise ListError(f"{path}, line {line}: is not UTF-8 text; save the file as UTF-8") from error


def escape_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe in front of any text that a spreadsheet would run as a formula."""
    return _replace_in_text(table, f"^{_UNSAFE_START}", "'$0")


def unescape_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """Remove the apostrophes that `escape_formulas` added, and no others."""
    if not any(column.str.starts_with("'").any() for column in table if column.dtype == pl.String):
        return table
    return _replace_in_text(table, f"^'({_UNSAFE_START})", "$1")


def _replace_in_text(table: pl.DataFrame, pattern: str, replacement: str) -> pl.DataFrame:
    return table.with_columns(pl.col(pl.String).str.replace(pattern, replacement))


def plain_heading(heading: str) -> str:
    """Normalise a heading, so that `" Speaker ID "` and `"speaker_id"` both give `"speakerid"`."""
    return re.sub(r"[\W_]", "", heading.lower())


@dataclass(frozen=True)
class Table:
    """A table holds rows of text, with null for an empty field, and each row's line number.

    `names` has the normalised headings, or is None if the file has no header. `headings` has them as written.
    """

    path: PathLike
    rows: pl.DataFrame
    names: list[str] | None
    separator: str
    headings: Sequence[str] = ()

    @classmethod
    def of(cls, path: PathLike, lines: Sequence[int], columns: Mapping[str, Sequence[str | None]]) -> Table:
        """Build a table from columns of text under their headings, and each row's line number."""
        series = (pl.Series(str(at), column, pl.String) for at, column in enumerate(columns.values()))
        rows = pl.DataFrame([pl.Series(LINE, lines, pl.UInt32), *series])
        return cls(path, rows, list(map(plain_heading, columns)), "\t", list(columns))

    @property
    def columns(self) -> list[pl.Series]:
        return [column for column in self.rows.get_columns() if column.name != LINE]

    def named(self, *headings: str) -> pl.Series | None:
        """Return the column under the first of these headings that the table has, or None."""
        for heading in headings:
            if self.names and heading in self.names:
                if self.names.count(heading) > 1:
                    raise ListError(f"{self.path}: has two columns named {heading}")
                return self.columns[self.names.index(heading)]
        return None

    def raise_for(self, faulty: pl.Series, column: pl.Series, cause: str) -> None:
        """Raise a `ListError` for the first faulty row, if any. `{}` in `cause` stands for its value in `column`."""
        if faulty.any():
            row = faulty.arg_true()[0]
            raise ListError(f"{self.path}, line {self.rows[LINE][row]}: " + cause.format(repr(column[row] or "")))

    def required(self, column: pl.Series, what: str) -> pl.Series:
        """Return the column, after checking that none of its fields is empty."""
        self.raise_for(column.is_null(), column, f"has no {what}")
        return column

    def numbers(self, column: pl.Series, what: str) -> pl.Series:
        """Parse a column as float64, accepting a decimal point or a decimal comma."""
        values = column.cast(pl.Float64, strict=False)
        if values.null_count() > column.null_count():
            commas = column.str.contains(",", literal=True)
            grouped = column.str.contains(r"^[+-]?[1-9]\d{0,2},\d{3}$")
            if self.separator != ";" and (grouped == commas).all():
                self.raise_for(grouped, column, f"the comma in the {what} {{}} may mark decimals or thousands")
            values = column.str.replace(",", ".").str.replace("−", "-").cast(pl.Float64, strict=False)
            self.raise_for(values.is_null() & column.is_not_null(), column, f"the {what} {{}} is not a number")
        self.raise_for(values.is_nan(), column, f"the {what} {{}} is not a number")
        return values


def read_table(path: PathLike, headings: Collection[str], min_headings: int = 1) -> Table:
    """Read a table separated by tabs, semicolons, commas or spaces.

    The header is the first line that has at least `min_headings` of `headings`. Lines above it, empty rows and
    `# comments` are skipped.
    """
    chunks = _chunks(path)
    content = next(chunks, b"")
    header, separator, first, width = _layout_of(content, path, headings, min_headings)
    names = header and list(map(plain_heading, header))
    if width > MAX_COLUMNS:
        raise ListError(f"{path}: has more columns than the limit of {MAX_COLUMNS:,}")

    def rows_of(numbered: tuple[int, bytes]) -> pl.DataFrame:
        line, chunk = numbered
        try:
            rows = _parse(chunk, separator, first if line == 1 else 0, width, line)
        except (pl.exceptions.PolarsError, OSError) as error:
            decode(chunk, path, line)
            raise ListError(f"{path}: {_MALFORMED}") from error
        *columns, spare = rows.get_columns()
        Table(path, rows, names, separator).raise_for(
            spare.is_not_null(), spare, f"has more than {width} fields, from {{}} on"
        )
        return pl.DataFrame(list(map(_interned, columns)) if len(chunk) > _CHUNK_BYTES // 2 else columns)

    numbered, is_long = _numbered(chain([content], chunks)), len(content) > _CHUNK_BYTES // 2
    rows = pl.concat(map_shards(rows_of, numbered, ahead=1) if is_long else map(rows_of, numbered))
    if rows.is_empty():
        raise ListError(f"{path}: has a header but no rows")
    return Table(path, rows, names, separator, header or ())


class RaggedTable(NamedTuple):
    """A ragged table has normalised headings, and rows of any length, each after its line number."""

    names: list[str]
    separator: str
    rows: list[tuple[int, list[str]]]


def read_ragged(lines: Sequence[str], path: PathLike, headings: Collection[str]) -> RaggedTable | None:
    """Parse lines as `read_table` does, but let rows be longer than the header. Return None if there is no header."""
    try:
        header, separator, first = _layout(_sample("".join(lines[: 20 * _SAMPLED_LINES]), path), headings, 2)
        if header is None:
            return None
        if separator == " ":
            rows = list(enumerate(map(str.split, lines[first:]), first + 1))
        else:
            reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
            rows = [(first + reader.line_num, [field.strip() for field in row]) for row in reader]
    except csv.Error as error:
        raise ListError(f"{path}: {_MALFORMED}") from error
    kept = [(line, row) for line, row in rows if any(row) and not re.match(COMMENT, row[0])]
    return RaggedTable(list(map(plain_heading, header)), separator, kept)


def _numbered(chunks: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each chunk after the number of its first line."""
    line = 1
    for chunk in chunks:
        yield line, chunk
        line += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))


def _interned(column: pl.Series) -> pl.Series:
    """Return the column with each repeated long name stored only once, to save memory.

    Short names need no such care, because Polars stores them inside their 16-byte views.
    """
    if column.dtype != pl.String or (column.head(100).str.len_bytes() <= 12).all():
        return column
    coded = column.cast(pl.Categorical(names := pl.Categories.random()))
    distinct = names.to_series()
    return column if 2 * len(distinct) > len(column) else distinct.gather(coded.to_physical()).alias(column.name)


def _split(line: str, separator: str) -> list[str]:
    """Split a line into fields. It stops just past the limit on columns, so that an endless line costs little."""
    if line.count(separator) > MAX_COLUMNS or separator == " ":
        return line.split(None if separator == " " else separator, MAX_COLUMNS)
    return next(csv.reader([line.rstrip("\r\n")], delimiter=separator))


def _sample(text: str, path: PathLike) -> list[tuple[int, str]]:
    """Return the first rows that are neither empty nor comments, each after the index of its first line."""
    rows = [match[0] for match in re.finditer(rf"(?m)^(?:{_QUOTED_FIELD.pattern}|[^\n\"]++|\")*+", text)]
    starts = accumulate((1 + row.count("\n") for row in rows), initial=0)
    numbered = zip(starts, rows, strict=False)
    filled = ((at, row) for at, row in numbered if row.strip(SEPARATORS + '"\r\n') and not re.match(COMMENT, row))
    if not (sample := list(islice(filled, _SAMPLED_LINES))):
        raise ListError(f"{path}: is empty")
    return sample


def _layout_of(
    content: bytes, path: PathLike, headings: Collection[str], min_headings: int
) -> tuple[list[str] | None, str, int, int]:
    """Return the `_layout` of a file's first chunk, and its number of columns."""
    head = content[: content.find(b"\n", _SAMPLED_BYTES) + 1 or None]
    sample = _sample(decode(head, path), path)
    if b"\0" in head:
        raise ListError(f"{path}: is not UTF-8 text; save the file as UTF-8")
    try:
        header, separator, first = _layout(sample, headings, min_headings)
        return header, separator, first, len(header or _split(sample[0][1], separator))
    except csv.Error as error:
        raise ListError(f"{path}: {_MALFORMED}") from error


def _layout(
    sample: list[tuple[int, str]], headings: Collection[str], min_headings: int
) -> tuple[list[str] | None, str, int]:
    """Return the headings (None without a header), the separator, and the index of the first data line."""
    unquoted = [_QUOTED_FIELD.sub("_", line) for _, line in sample]
    for (at, line), bare in zip(sample, unquoted, strict=True):
        separator = next((mark for mark in SEPARATORS if mark in bare.strip(" \r\n")), "\t")
        fields = _split(line, separator)
        has_score = min_headings > 1 and any(re.fullmatch(r"-?\d+\.\d+", field) for field in fields)
        if sum(plain_heading(field) in headings for field in fields) >= min_headings and not has_score:
            return fields, separator, at + 1 + line.count("\n")
    # With no header, the separator is the first that every line has, decimal commas in a last field aside.
    lines = [re.sub(r" -?\d+,\d+$", " ", line.strip()) for line in unquoted]
    separator = next((mark for mark in SEPARATORS if all(mark in line for line in lines)), " ")
    return None, separator, sample[0][0]


def _parse(content: bytes, separator: str, first: int, width: int, line: int) -> pl.DataFrame:
    """Parse `width` fields and a spare one, which reveals rows that are too long. `content` starts at `line`."""
    names = [str(at) for at in range(width + 1)]

    def parse(text: bytes) -> pl.DataFrame:
        rows = pl.read_csv(
            text,
            has_header=False,
            separator=separator,
            quote_char=None if separator == " " else '"',
            schema=dict.fromkeys(names, pl.String),
            skip_lines=first,
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            row_index_name=LINE,
            row_index_offset=first + line,
        )
        if separator != " ":
            rows = rows.with_columns(pl.col(names).str.strip_chars().replace("", None))
        if b"#" in text:
            rows = rows.filter(~pl.col("0").str.contains(f"^{COMMENT}").fill_null(False))
        return rows.filter(pl.any_horizontal(pl.col(names).is_not_null())) if rows["0"].has_nulls() else rows

    rows = parse(content)
    if separator == " " and (any(rows[name].has_nulls() for name in names[:-1]) or b"\t" in content):
        # Columns lined up with runs of blanks. Rewriting costs more than parsing, so only these files pay.
        lines = content.removeprefix(codecs.BOM_UTF8).split(b"\n")
        rows = parse(b"\n".join(b" ".join(line.split()) for line in lines))
    return rows
