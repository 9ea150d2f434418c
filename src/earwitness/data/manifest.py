"""Read manifests, which are tables with one row per recording."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import polars as pl

from earwitness.audio.source import Audio
from earwitness.audio.stored_features import source_of
from earwitness.data.json_manifests import JSON_SUFFIXES, read_json_manifest
from earwitness.data.labels import spoof_label
from earwitness.data.recording import BONA_FIDE_WORDS, Recording
from earwitness.data.spans import read_spans
from earwitness.data.tables import LINE, Table, format_suffix, read_table
from earwitness.runtime.errors import ListError
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import log

PATH_HEADINGS = ("path", "file", "filename", "filepath", "audio", "audiopath", "audiofilepath", "wav", "wavpath")
ID_HEADINGS = ("id", "utterance", "utteranceid", "utt", "uttid")
SPEAKER_HEADINGS = ("speaker", "speakerid", "spk", "spkid")
_LABEL_HEADINGS = ("label", "labels", "cmlabel")
_LOOSER_HEADINGS = ("key", "class", "type", "category", "target", "truth", "groundtruth", "authenticity")
_QUESTIONS = ("spoof", "spoofed", "fake", "deepfake", "synthetic", "bonafide", "real", "genuine")
_QUESTION_HEADINGS = (*_QUESTIONS, *(f"is{word}" for word in _QUESTIONS))
_YES, _NO = ("1", "1.0", "true", "yes", "y"), ("0", "0.0", "false", "no", "n")
_NO_ATTACK = (*BONA_FIDE_WORDS, "none", "no", "real", "original", "natural", "na", "n/a", "nan", "null", "false", "0")
_GENDERS = {"male": "m", "female": "f"}


def read_manifest(path: PathLike, allow_commands: bool = False) -> list[Recording]:
    """Read the recordings that a manifest lists, as a table or in NeMo's or Lhotse's JSON.

    A table needs only the `path` column, whose paths are relative to the manifest. Unknown columns are ignored.
    `allow_commands` lets the sources in a Lhotse manifest run programs.
    """
    if format_suffix(path) in JSON_SUFFIXES:
        table, sources = read_json_manifest(path, allow_commands)
        return _recordings(table, (partial(_part_of, source) for source in sources))
    table, folder = read_table(path, PATH_HEADINGS), Path(path).parent
    return _recordings(table, (partial(Audio, source_of(folder / file)) for file in _paths(table).to_list()))


def _recordings(table: Table, sources: Iterable[Callable[..., Audio]]) -> list[Recording]:
    """Return a recording for each row, given for each a function that makes its audio from a span and a channel."""
    spans = read_spans(table)
    columns = (
        recording_ids(table, spans),
        *spans,
        _channels(table),
        _text(table, *SPEAKER_HEADINGS),
        _text(table, "session", "sessionid"),
        _text(table, "gender", "sex").str.to_lowercase().replace(_GENDERS),
        read_attacks(table),
    )
    rows = zip(sources, *(column.to_list() for column in columns), strict=True)
    if doubt := unclear_label(table):
        log.warning(doubt)
    return [
        Recording(name, part(start, end, channel), speaker, session, gender, attack, unclear_label=doubt)
        for part, name, start, end, channel, speaker, session, gender, attack in rows
    ]


def _part_of(audio: Audio, start: float | None, end: float | None, channel: int | None) -> Audio:
    """Select a span and a channel of audio that may itself be a span, as the output of `sph2pipe -t` is."""
    if origin := audio.start:
        start, end = origin + (start or 0), end and origin + end
    return Audio.of(audio, start, end, channel)


def recording_ids(table: Table, spans: tuple[pl.Series, pl.Series] | None = None) -> pl.Series:
    """Return the id of each row of a manifest: its `id` field, or else its path with any span and channel."""
    if not (ids := _text(table, *ID_HEADINGS)).has_nulls():
        return ids
    names, (starts, ends) = _paths(table), spans or read_spans(table)
    if starts.is_not_null().any() or ends.is_not_null().any():
        names += pl.Series(list(map(_span_suffix, starts.to_list(), ends.to_list(), strict=True)))
    return ids.fill_null(names + (":" + _channels(table).cast(pl.String)).fill_null(""))


def _span_suffix(start: float | None, end: float | None) -> str:
    return "" if start is None and end is None else f"@{start or 0:.10g}-{'' if end is None else f'{end:.10g}'}"


def read_attacks(table: Table) -> pl.Series:
    """Return each row's attack, or null for bona fide speech, from a manifest's `attack` and any column of labels.

    A spoof whose method is not named has the attack `spoof`.
    """
    attacks = _text(table, "attack")
    attacks = attacks.set(attacks.str.to_lowercase().is_in(_NO_ATTACK), None)
    if not (found := list(_spoof_flags(table))):
        return attacks
    for flags in found:
        table.raise_for(flags != found[0], attacks, "is labelled both as bona fide and as a spoof")
    table.raise_for(~found[0] & attacks.is_not_null(), attacks, "is labelled bona fide, but has the attack {}")
    return attacks.set(found[0] & attacks.is_null(), "spoof")


def _label_columns(table: Table) -> Iterator[tuple[str, pl.Series, dict[str, str | None]]]:
    """Yield each column that may say which rows are spoofs: its heading, its fields, and what each field means.

    It holds words such as `real` and `fake`, or answers a heading such as `is_fake` with yes or no.
    """
    for heading in _LABEL_HEADINGS + _QUESTION_HEADINGS + _LOOSER_HEADINGS:
        if (column := table.named(heading)) is not None:
            answers = {}
            if asked := spoof_label(heading.removeprefix("is")):
                answers = dict.fromkeys(_YES, asked) | dict.fromkeys(_NO, "bonafide" if asked == "spoof" else "spoof")
            words = column.drop_nulls().unique()
            yield heading, column, {word: answers.get(word.lower()) or spoof_label(word) for word in words}


def _spoof_flags(table: Table) -> Iterator[pl.Series]:
    """Yield which rows are spoofs, for each column that is plainly about that. All its fields must be understood."""
    for heading, column, meanings in _label_columns(table):
        if "spoof" in meanings.values() or (any(meanings.values()) and heading not in _LOOSER_HEADINGS):
            labels = table.required(column, "label").replace_strict(meanings, return_dtype=pl.String)
            table.raise_for(labels.is_null(), column, "the label {} is neither bonafide nor spoof")
            yield labels == "spoof"


def unclear_label(table: Table) -> str | None:
    """Return a message about a label that may mark a spoof, if nothing else in the manifest says which rows are.

    A column that only names the speakers again, or numbers three or more of them, is not in doubt.
    """
    if table.named("attack") is not None or list(_spoof_flags(table)):
        return None
    speakers = _text(table, *SPEAKER_HEADINGS)
    for heading, column, meanings in _label_columns(table):
        unknown = [word for word, meaning in meanings.items() if meaning is None]
        if not unknown or (heading in _LOOSER_HEADINGS and not any(meanings.values())) or column.equals(speakers):
            continue
        if not 2 < len(unknown) == speakers.n_unique() == pl.DataFrame({"a": column, "b": speakers}).n_unique():
            row = column.is_in(unknown).arg_true()[0]
            return (
                f"{table.path}, line {table.rows[LINE][row]}: the {heading} {column[row]!r} does not say whether the "
                "speech is real; write bonafide or spoof, or rename the column (to is_fake or is_real, for 0 and 1)"
            )
    return None


def _text(table: Table, *headings: str) -> pl.Series:
    """Return the column under one of these headings, or a column of nulls."""
    column = table.named(*headings)
    return pl.repeat(None, len(table.rows), dtype=pl.String, eager=True) if column is None else column


def _paths(table: Table) -> pl.Series:
    """Return the column of paths with forward slashes, after checking that each names a local file."""
    if (paths := table.named(*PATH_HEADINGS)) is None:
        raise ListError(f"{table.path}: a manifest needs a header row with a column named path")
    table.required(paths, "path")
    table.raise_for(paths.str.contains("://", literal=True), paths, "{} is a URL; only local files are read")
    table.raise_for(paths.str.contains("\0", literal=True), paths, "{} is not a file's name")
    return paths.str.replace_all("\\", "/", literal=True)


def _channels(table: Table) -> pl.Series:
    """Parse the channel column: 1, 2, ..., A, B, left and right. Other words, such as "telephone", give null."""
    column = _text(table, "channel")
    channels = column.str.to_lowercase().replace({"a": "1", "b": "2", "left": "1", "right": "2"})
    numbers = channels.cast(pl.Float64, strict=False)
    table.raise_for((numbers < 1) | (numbers % 1 != 0), column, "there is no channel {}; channels count from 1")
    return numbers.cast(pl.Int64, strict=False)
