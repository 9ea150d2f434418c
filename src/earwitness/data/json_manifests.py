"""Read NeMo's and Lhotse's JSON manifests as tables, so that their columns mean what any manifest's do.

No URL is opened. A command is treated as it is in a Kaldi `wav.scp`.
"""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from earwitness.audio.source import Audio
from earwitness.audio.stored_features import source_of
from earwitness.data.kaldi.archives import locator
from earwitness.data.kaldi.pipes import audio_from_command
from earwitness.data.labels import canonical_name, spoof_label
from earwitness.data.tables import Table, numbered_lines
from earwitness.runtime.errors import EarwitnessError, ListError
from earwitness.runtime.files import PathLike

JSON_SUFFIXES = (".json", ".jsonl")
_MOST_FIELDS = 200
_FULL_RATE = 16_000  # resampling to a lower rate would remove part of the speech band

type Item = dict[str, Any]


class _Row(NamedTuple):
    """A row has the fields of one recording, and the audio in which its `start` and `duration` count."""

    fields: Item
    audio: Audio


def read_json_manifest(path: PathLike, allow_commands: bool) -> tuple[Table, list[Audio]]:
    """Return a manifest's table, and for each row the audio of which it describes a span.

    The manifest is NeMo's, or holds Lhotse's cuts, recordings or supervisions. The last two find each other by name.
    """
    items, reader = _read_items(path), _Reader(Path(path), allow_commands)
    first = items[0][1]
    is_nemo = not first.keys() & {"sources", "recording_id", "supervisions", "tracks"}
    lines, rows = list[int](), list[_Row]()
    for line, item in items:
        with _checking(where := f"{path}, line {line}"):
            found = [reader.nemo(item, where)] if is_nemo else reader.lhotse(item, where)
        lines += [line] * len(found)
        rows += found
    if is_nemo:
        listings = Counter(row.fields["path"] for row in rows)
        for fields, _ in rows:
            if fields.get("id") is None and listings[fields["path"]] == 1:
                fields["id"] = fields["path"]
    headings = dict.fromkeys(chain.from_iterable(row.fields for row in rows))
    if len(headings) > _MOST_FIELDS:
        raise ListError(f"{path}: has {len(headings):,} different fields; the limit is {_MOST_FIELDS}")
    with _checking(str(path)):
        columns = {name: [_as_text(row.fields.get(name)) for row in rows] for name in headings}
        return Table.of(path, lines, columns), [row.audio for row in rows]


def _as_text(value: object) -> str | None:
    return None if value is None else str(value).strip() or None


@contextmanager
def _checking(where: str) -> Iterator[None]:
    """Turn the errors that a missing or mistyped field causes within the block into a `ListError`."""
    try:
        yield
    except EarwitnessError:
        raise
    except KeyError as error:
        raise ListError(f"{where}: lacks the field {error}, which NeMo's or Lhotse's manifests have") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise ListError(f"{where}: has a field of the wrong kind for NeMo or Lhotse ({error})") from None


def _read_items(path: PathLike) -> list[tuple[int, Item]]:
    """Read an object on each line, or one array of objects. Each comes after its line, or its place in the array."""

    def parse(text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            line += getattr(error, "lineno", 1) - 1
            raise ListError(f"{path}, line {line}: is not JSON ({getattr(error, 'msg', 'too large')})") from None

    lines = numbered_lines(path)
    number, text = next(((number, text) for number, text in lines if text.strip()), (1, "[]"))
    if text.lstrip().startswith("["):
        items = list(enumerate(parse(text + "".join(text for _, text in lines), number), 1))
    else:
        items = [(at, parse(line.strip(), at)) for at, line in chain([(number, text)], lines) if line.strip()]
    if not items:
        raise ListError(f"{path}: is empty")
    if wrong := [at for at, item in items if not isinstance(item, dict)]:
        raise ListError(f"{path}, line {wrong[0]}: is not a JSON object")
    return items


class _Reader:
    """A reader turns the items of one manifest into rows."""

    def __init__(self, path: Path, allow_commands: bool) -> None:
        self._path, self._allow_commands, self._search = path, allow_commands, locator(path)
        self._companions: dict[str, dict[str, list[Item]]] = {}

    def nemo(self, item: Item, where: str) -> _Row:
        """Return the row for a line of NeMo's. Its `label` is the speaker, unless it says real or fake."""
        fields = dict(item)
        name = fields.pop("audio_filename" if "audio_filename" in item else "audio_filepath")
        audio, selector = self._file(name, where), fields.pop("channel_selector", None)
        if selector not in (None, "average"):
            (channel,) = selector if isinstance(selector, list) else [selector]
            fields["channel"] = channel + 1
        offset, duration = fields.pop("offset", None), fields.pop("duration", None) or None
        label = _as_text(fields.get("label"))
        if label in (None, "infer"):
            fields.pop("label", None)
        elif fields.get("speaker") is None and not spoof_label(str(label)):
            fields["speaker"] = fields.pop("label")
        return _Row(fields | {"path": name, "start": offset or (duration and 0), "duration": duration}, audio)

    def lhotse(self, item: Item, where: str) -> list[_Row]:
        """Return the rows for one of Lhotse's recordings, supervisions or cuts."""
        if "sources" in item:
            supervisions = self._companion("recordings", "supervisions", "recording_id").get(item["id"], [])
            labels = _shared_labels(supervisions)
            if labels is None:  # the labels may mark some parts as spoofs, so they must not be dropped
                return [self._supervised(item, supervision, where) for supervision in supervisions]
            return [_Row(labels | {"id": item["id"]}, self._audio(item, None, where))]
        if "recording_id" in item:
            recordings = self._companion("supervisions", "recordings", "id")
            if item["recording_id"] not in recordings:
                remedy = "keep it beside this file, with `recordings` in its name for `supervisions`"
                raise ListError(f"{where}: no manifest lists the recording {item['recording_id']!r}; {remedy}")
            return [self._supervised(recordings[item["recording_id"]][0], item, where)]
        if not item.get("recording"):
            raise ListError(f"{where}: a {item.get('type', 'cut')} with no recording of its own cannot be read")
        start, end, supervisions = item["start"], item["start"] + item["duration"], item.get("supervisions") or []
        custom = item.get("custom") or {}
        if (labels := _shared_labels(supervisions)) is None:
            rows = (self._supervised(item["recording"], part, where, start, end) for part in supervisions)
            return [_Row(_scalars(custom) | fields, audio) for fields, audio in rows]
        fields = _scalars(custom) | labels | {"id": item["id"], "start": start, "duration": item["duration"]}
        return [_Row(fields, self._audio(item["recording"], item.get("channel"), where))]

    def _supervised(
        self, recording: Item, supervision: Item, where: str, origin: float = 0, end: float = float("inf")
    ) -> _Row:
        """Return a supervision's row. Within a cut, its times count from `origin`, and it is clipped to the cut."""
        start = origin + max(supervision["start"], 0)
        duration = min(origin + supervision["start"] + supervision["duration"], end) - start
        fields = _labels(supervision) | {"id": supervision["id"], "start": start, "duration": round(duration, 8)}
        return _Row(fields, self._audio(recording, supervision.get("channel", 0), where))

    def _companion(self, kind: str, other_kind: str, key: str) -> dict[str, list[Item]]:
        """Return, by `key`, the items of the manifest whose name has `other_kind` in place of this one's `kind`."""
        if other_kind not in self._companions:
            grouped = self._companions[other_kind] = defaultdict[str, list[Item]](list)
            path = self._path.with_name(other_kind.join(self._path.name.rsplit(kind, 1)))
            for line, item in _read_items(path) if path != self._path and path.is_file() else ():
                with _checking(f"{path}, line {line}"):
                    grouped[item[key]].append(item)
        return self._companions[other_kind]

    def _audio(self, recording: Item, channels: int | list[int] | None, where: str) -> Audio:
        """Return the audio of these channels of a Lhotse recording, or of all of them. Lhotse counts them from 0."""
        for transform in recording.get("transforms") or ():
            if transform["name"] != "Resample" or transform["kwargs"]["target_sampling_rate"] < _FULL_RATE:
                raise ListError(f"{where}: the transform {transform['name']} is not applied here; save its audio first")
        wanted = [channels] if isinstance(channels, int) else channels or []
        sources = [source for source in recording["sources"] if not wanted or set(wanted) & set(source["channels"])]
        if len(sources) != 1 or (1 < len(wanted) < len(sources[0]["channels"])):
            raise ListError(f"{where}: needs one channel of {recording['id']!r}, or all the channels of one file")
        kind, place, held = (sources[0][name] for name in ("type", "source", "channels"))
        if kind == "command":
            audio = audio_from_command(f"{place} |", self._locate, self._allow_commands, where)
        elif kind == "file":
            audio = self._file(place, where)
        else:
            raise ListError(f"{where}: has a source of the type {kind!r}; only local files are read")
        return replace(audio, channel=held.index(wanted[0]) + 1) if len(wanted) == 1 < len(held) else audio

    def _file(self, name: str, where: str) -> Audio:
        if not isinstance(name, str) or not name or "\0" in name:
            raise ListError(f"{where}: {name!r} is not the name of one file")
        if "://" in name:
            raise ListError(f"{where}: {name!r} is a URL; only local files are read")
        return Audio(source_of(self._locate(name)))

    def _locate(self, name: str) -> Path:
        """Look for a file beside the manifest, and then where a Kaldi list's would be."""
        beside = self._path.parent / (name := os.path.expanduser(name))  # noqa: PTH111
        return beside if os.path.isfile(beside) or not os.path.isfile(found := self._search(name)) else found  # noqa: PTH113


def _scalars(custom: Item) -> Item:
    """Return the custom fields that may be labels. Those that would be taken for a span or a channel are left out."""
    wanted = ("speaker", "session", "gender", "attack", "label", "key", "class")
    return {name: value for name, value in custom.items() if name in wanted or spoof_label(name.removeprefix("is_"))}


def _labels(supervision: Item) -> Item:
    """Return a supervision's speaker and gender, and the labels among its custom fields."""
    named = {name: canonical_name(str(supervision[name])) for name in ("speaker", "gender") if supervision.get(name)}
    return _scalars(supervision.get("custom") or {}) | named


def _shared_labels(supervisions: Sequence[Item]) -> Item | None:
    """Return the labels that all these supervisions have, or None if they differ."""
    first, *rest = list(map(_labels, supervisions)) or [{}]
    return first if all(labels == first for labels in rest) else None
