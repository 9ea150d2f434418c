"""Enrol a store's speakers again under another model, from the audio that it keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from earwitness.audio.source import Audio
from earwitness.inference.sources import embed_sources
from earwitness.model.model import Model
from earwitness.runtime.errors import AudioError, StoreError, first_few
from earwitness.runtime.progress import log, stage
from earwitness.voiceprints.enrolment import Entry, Refusals, check_one_person, check_speech, shortfall
from earwitness.voiceprints.galleries import for_storage, gallery_of
from earwitness.voiceprints.rows import Row, rows_of, speakers_of, table_of
from earwitness.voiceprints.store import Speaker, Transaction, transaction

_RECORDINGS_A_BATCH = 64  # whose audio is in memory at a time


@dataclass(frozen=True)
class Migration:
    """The outcome of `Voiceprints.migrate`. Printing it gives a summary.

    Attributes:
        speakers: The listing of the store afterwards.
        forgotten: The names of the speakers who were erased for lack of usable audio.
        dropped_recordings: The number of recordings that were erased for that reason, theirs included.
    """

    speakers: tuple[Speaker, ...]
    forgotten: tuple[str, ...] = ()
    dropped_recordings: int = 0

    def as_dict(self) -> dict[str, object]:
        """Return the fields as a dictionary, which is what `--json` prints."""
        return vars(self) | {"speakers": [speaker._asdict() for speaker in self.speakers]}

    def __str__(self) -> str:
        lines = [f"migrated {len(self.speakers):,} voiceprint{'s' * (len(self.speakers) > 1)}"]
        if self.dropped_recordings:
            lines.append(f"dropped {self.dropped_recordings:,} recording{'s' * (self.dropped_recordings > 1)}")
        return "\n".join(lines + [f"forgot {name}" for name in self.forgotten])


def refresh(store: Transaction, model: Model) -> Migration:
    """Store the cohort moments for a model that can score the voiceprints as they are, which needs no audio."""
    names, model_index = speakers_of(rows := store.read(hashes=False))
    store.write_moments(names, gallery_of(model, table_of(rows, str(store.path)), model_index).moments, model)
    return Migration(tuple(store.listing()))


def enrol_again(path: Path, model: Model, drop_missing: bool) -> Migration:
    """Embed all the kept audio with this model, and then replace every voiceprint in one transaction.

    The store is not locked while the audio is embedded, so it goes on giving verdicts. If it is changed meanwhile, the
    migration fails.
    """
    with transaction(path) as store:
        revision, before, kept = store.revision(), store.listing(), store.kept_audio()
    if not kept:
        raise StoreError(
            f"{path}: keeps no audio of {first_few([speaker.name for speaker in before])}, so nothing was migrated; "
            "enrol their recordings again with --keep-audio, or into a new store"
        )
    lacking = [speaker.name for speaker in before if kept.get(speaker.name, 0) < speaker.recordings]
    _check_losses(path, lacking, "were enrolled without --keep-audio", drop_missing)

    embedded: dict[str, dict[int, Row]] = {}
    with stage("Embedding", sum(kept.values())) as advance:
        for names in _batches(kept):
            with transaction(path) as store:
                _check_unchanged(store, revision)
                recordings = {name: store.read(name, audio=True) for name in names}
            embedded |= _embedded(model, recordings, path)
            advance(sum(kept[name] for name in names))
    lacking = [name for name, count in kept.items() if len(embedded.get(name, ())) < count]
    _check_losses(path, lacking, f"hold too little speech for {model.origin}", drop_missing)
    if not embedded:
        raise StoreError(f"{path}: none of its audio has enough speech for {model.origin}, so nothing was migrated")

    names, model_index = speakers_of(rows := [row for voiceprint in embedded.values() for row in voiceprint.values()])
    moments = gallery_of(model, table_of(rows, str(path)), model_index).moments
    forgotten = tuple(speaker.name for speaker in before if speaker.name not in embedded)
    with transaction(path, writes=True) as store:
        _check_unchanged(store, revision)
        for name in forgotten:
            store.delete(name)
        for name in names:
            old = store.read(name, audio=True)
            store.put([name], [row._replace(audio=old[at].audio) for at, row in embedded[name].items()])
        store.write_moments(names, moments, model)
        store.must_rebuild = True
        return Migration(tuple(store.listing()), forgotten, sum(speaker.recordings for speaker in before) - len(rows))


def _batches(counts: dict[str, int]) -> list[list[str]]:
    """Group speakers, given the number of recordings of each, so that a group has about a batch of recordings."""
    batches, size = list[list[str]](), _RECORDINGS_A_BATCH
    for name, count in counts.items():
        if size >= _RECORDINGS_A_BATCH:
            batches.append([])
            size = 0
        batches[-1].append(name)
        size += count
    return batches


def _embedded(model: Model, recordings: dict[str, list[Row]], path: Path) -> dict[str, dict[int, Row]]:
    """Return the new rows of each speaker who has enough speech, under their positions among the speaker's old rows.

    These recordings were admitted once, so the new model's doubts about them are only noted.
    """
    audio = {(name, at): row.audio for name, rows in recordings.items() for at, row in enumerate(rows) if row.audio}
    try:
        table = embed_sources(model, list(map(Audio.of, audio.values())), spoof_check=True)
    except AudioError as error:
        raise StoreError(f"{path}: the audio of one of {', '.join(recordings)} is damaged ({error})") from error
    if not (places := list(compress(audio, table.has_speech))):
        return {}
    table, policy, notes = table.take(table.has_speech.nonzero()[0]), model.recipe.decision, Refusals(force=True)
    names, labels = [name for name, _ in places], [f"{name}'s recording {at + 1}" for name, at in places]
    rows = list(rows_of(names, for_storage(model, table)))
    check_speech(names, table, labels, policy, notes)
    check_one_person(model, list(map(Entry, rows, labels, strict=True)), notes, str(path))
    voiceprints: dict[str, dict[int, Row]] = {}
    for (name, at), row in zip(places, rows, strict=True):
        voiceprints.setdefault(name, {})[at] = row
    return {
        name: voiceprint
        for name, voiceprint in voiceprints.items()
        if not shortfall(name, sum(row.seconds for row in voiceprint.values()), policy)
    }


def _check_losses(path: Path, names: Sequence[str], cause: str, drop_missing: bool) -> None:
    """Raise `StoreError` if these speakers would lose recordings, or name them in a note if that is allowed."""
    if not names:
        return
    fault = f"{path}: some or all of the recordings of {first_few(names, 20)} {cause}"
    if not drop_missing:
        raise StoreError(
            f"{fault}, so nothing was migrated; enrol these speakers again with --keep-audio, or let --drop-missing "
            "erase those recordings, and any speaker who has no others"
        )
    log.warning(fault)


def _check_unchanged(store: Transaction, revision: str) -> None:
    if store.revision() != revision:
        raise StoreError(f"{store.path}: was changed during the migration, so nothing was migrated; run it again")
