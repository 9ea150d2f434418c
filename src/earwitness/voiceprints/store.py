"""The voiceprint file: SQLite, readable by its owner alone, and holding embeddings, with audio only on request.

Each change is one transaction under a rollback journal, so writers take turns and a kill loses nothing committed.
A file with an older schema is read as it stands, and is migrated within the first transaction that changes it. It
reaches version 3 only once it keeps audio, so that until then an earlier release can still open it.
"""

import os
import secrets
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness.features.hashes import Hashes
from earwitness.model.model import Model
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import StoreError
from earwitness.voiceprints.names import matching_spelling, new_spelling
from earwitness.voiceprints.rows import Fingerprints, Row, from_blobs, hashes_from, to_blobs

SCHEMA_VERSION = 3
_WITHOUT_AUDIO = 2  # the version that suffices while no audio is kept
_APPLICATION = int.from_bytes(b"EarW")
_WAIT_SECONDS = 60
_VERSION_1 = (
    "CREATE TABLE store (model TEXT NOT NULL, revision TEXT NOT NULL)",
    "CREATE TABLE speakers (name TEXT PRIMARY KEY, changed TEXT NOT NULL, moments BLOB NOT NULL)",
    "CREATE TABLE recordings (name TEXT NOT NULL REFERENCES speakers ON DELETE CASCADE, seconds REAL NOT NULL,"
    " narrow INTEGER NOT NULL, genuine REAL, vector BLOB NOT NULL, fit BLOB NOT NULL, counts BLOB, variances BLOB)",
    "CREATE INDEX recordings_by_name ON recordings (name)",
    "INSERT INTO store VALUES ('', '')",
    f"PRAGMA application_id = {_APPLICATION}",
)
_VERSION_2 = (
    "ALTER TABLE store ADD COLUMN extractor TEXT",
    "ALTER TABLE speakers ADD COLUMN model TEXT",
    "UPDATE speakers SET model = (SELECT model FROM store)",
    "ALTER TABLE recordings ADD COLUMN hashes BLOB",
)
_VERSION_3 = ("ALTER TABLE recordings ADD COLUMN audio BLOB",)
_MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3)  # each leads from the version before, or from an empty file


class Speaker(NamedTuple):
    """One speaker's line of a store's listing. `changed` is the time of the last change, in ISO 8601 and UTC."""

    name: str
    recordings: int
    speech_seconds: float
    changed: str


@dataclass
class Transaction:
    """An open store. Its changes take effect together, or not at all.

    What is deleted is overwritten with zeros. If `must_rebuild` is set, the file is also written afresh after the
    commit, so that no page keeps a trace. Deleting a speaker or replacing kept audio sets it.
    """

    path: Path
    connection: sqlite3.Connection
    version: int
    must_rebuild: bool = False

    def revision(self) -> str:
        """Return the revision, which every change replaces."""
        return str(self.connection.execute("SELECT revision FROM store").fetchone()[0])

    def fingerprints(self) -> Fingerprints | None:
        """Return what made the voiceprints, or None if there are none."""
        query = f"SELECT {self._since(2, 'extractor')}, model FROM store WHERE EXISTS (SELECT 1 FROM speakers)"
        return Fingerprints(*found) if (found := self.connection.execute(query).fetchone()) else None

    def listing(self, name: str | None = None) -> list[Speaker]:
        """List one speaker, or everyone."""
        where, values = _only(name)
        query = f"SELECT name, count(*), sum(seconds), changed FROM speakers JOIN recordings USING (name) {where}"
        return [Speaker(*row) for row in self.connection.execute(f"{query} GROUP BY name ORDER BY name", values)]

    def kept_audio(self, name: str | None = None) -> dict[str, int]:
        """Count the recordings whose audio is kept, of one speaker or of everyone who has any."""
        if self.version < 3:
            return {}
        where, values = _only(name)
        query = f"SELECT name, count(length(audio)) AS kept FROM recordings {where}"
        return dict(self.connection.execute(f"{query} GROUP BY name HAVING kept ORDER BY name", values))

    def has(self, name: str) -> bool:
        """Return True if a speaker is stored under exactly this spelling."""
        return self.connection.execute("SELECT 1 FROM speakers WHERE name = ?", [name]).fetchone() is not None

    def spellings(self, names: Iterable[str]) -> dict[str, str]:
        """Map each name to the spelling under which that speaker is stored, or would be."""
        spellings, alike = {name: name for name in names}, defaultdict[str, list[str]](list)
        if absent := [name for name in spellings if not self.has(name)]:
            # A name in ASCII is canonical, so only the others need to be read.
            for (stored,) in self.connection.execute("SELECT name FROM speakers WHERE name GLOB '*[^ -~]*'").fetchall():
                alike[new_spelling(stored)].append(stored)
        for name in absent:
            canonical = new_spelling(name)
            matches = [canonical] if canonical != name and self.has(canonical) else alike.get(canonical, [])
            spellings[name] = matching_spelling(name, matches, self.path)
        return spellings

    def read(
        self, name: str | None = None, posteriors: bool = True, hashes: bool = True, audio: bool = False
    ) -> list[Row]:
        """Read one speaker's recordings or everyone's, with or without their counts and variances, hashes and audio."""
        where, values = _only(name)
        columns = [
            "name, seconds, narrow, genuine, vector, fit",
            "counts, variances" if posteriors else "NULL, NULL",
            self._since(2, "hashes") if hashes else "NULL",
            self._since(3, "audio") if audio else "NULL",
        ]
        query = f"SELECT {', '.join(columns)} FROM recordings {where} ORDER BY rowid"
        return list(map(Row._make, self.connection.execute(query, values)))

    def hashes(self, name: str) -> Hashes:
        """Return the hashes of a speaker's recordings, end to end."""
        rows = self.connection.execute(
            f"SELECT {self._since(2, 'hashes')} FROM recordings WHERE name = ? ORDER BY rowid", [name]
        )
        return hashes_from((blob for (blob,) in rows), str(self.path))

    def moments(self, names: list[str], model: Model) -> Floats:
        """Return the speakers' moments (M, S, 2) against each subsystem's cohort, for s-norm.

        They depend on the back end and its settings, so any that are not stored under this model's fingerprint are NaN.
        """
        where, values = _only(names[0] if len(names) == 1 else None)
        query = f"SELECT name, moments, {self._since(2, 'model')} FROM speakers {where}"
        rows = self.connection.execute(query, values)
        stored = {name: blob for name, blob, writer in rows if writer == model.fingerprint}
        unknown = next(to_blobs(np.full((1, len(model.subsystems), 2), np.nan)))
        moments = from_blobs([unknown, *(stored.get(name, unknown) for name in names)], str(self.path))
        return moments[1:].reshape(len(names), -1, 2).copy()

    def put(
        self,
        names: Sequence[str],
        rows: Sequence[Row],
        changed: Mapping[str, str] | None = None,
        is_addition: bool = False,
    ) -> None:
        """Put these speakers in place of any of the same names. They were `changed` now, unless times are given.

        In an addition, the rows include all the old ones, so no audio is erased. `write_moments` must follow, in the
        same transaction.
        """
        if any(row.audio for row in rows):
            self.version = _upgrade(self.connection, self.version, SCHEMA_VERSION)
        self.must_rebuild |= not is_addition and any(map(self.kept_audio, names))
        changed = changed or dict.fromkeys(names, datetime.now(UTC).isoformat(timespec="seconds"))
        execute_many, width = self.connection.executemany, len(Row._fields) - (self.version < 3)
        execute_many("DELETE FROM speakers WHERE name = ?", [[name] for name in names])
        execute_many("INSERT INTO speakers VALUES (?, ?, x'', NULL)", [[name, changed[name]] for name in names])
        execute_many(f"INSERT INTO recordings VALUES ({', '.join('?' * width)})", (row[:width] for row in rows))

    def write_moments(self, names: Sequence[str], moments: Floats, model: Model) -> None:
        """Store these speakers' cohort moments (M, S, 2), and record that the store now belongs to this model."""
        execute, blobs = self.connection.execute, zip(names, to_blobs(moments), strict=True)
        speakers = ((blob, model.fingerprint, name) for name, blob in blobs)
        self.connection.executemany("UPDATE speakers SET moments = ?, model = ? WHERE name = ?", speakers)
        sizes = "SELECT length(vector), length(fit) FROM recordings ORDER BY rowid {} LIMIT 1"
        if execute(sizes.format("ASC")).fetchone() != execute(sizes.format("DESC")).fetchone():
            raise StoreError(f"{self.path}: its voiceprints have arrays of other sizes than the new ones")
        facts = [*Fingerprints.of(model), secrets.token_hex(8)]
        execute("UPDATE store SET extractor = ?, model = ?, revision = ?", facts)

    def delete(self, name: str) -> bool:
        """Delete a speaker, and return True if there was one of that name."""
        self.connection.execute("UPDATE store SET revision = ?", [secrets.token_hex(8)])
        self.must_rebuild = True
        return self.connection.execute("DELETE FROM speakers WHERE name = ?", [name]).rowcount > 0

    def _since(self, version: int, column: str) -> str:
        """Return a column that this schema version added, or NULL in an older store."""
        return column if self.version >= version else "NULL"


@contextmanager
def transaction(path: Path, writes: bool = False) -> Iterator[Transaction]:
    """Open a store, and commit if the block succeeds. One that does not exist reads as empty, and writing makes it."""
    try:
        if writes:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):  # opening and closing it again would drop another thread's locks
                os.close(os.open(path.resolve(), os.O_CREAT | os.O_EXCL, 0o600))
        if path.exists() and not path.is_file():
            raise StoreError(f"{path}: is a folder or a device, not a voiceprint store")
        is_blank = not (writes or (path.exists() and path.stat().st_size))
        # SQLite takes a plain path on every system, whereas it refuses the URI of a Windows network path.
        place = ":memory:" if is_blank else path.resolve()
        with closing(sqlite3.connect(place, timeout=_WAIT_SECONDS, isolation_level=None)) as connection:
            for setting in ("foreign_keys = ON", "secure_delete = ON", "synchronous = EXTRA", "trusted_schema = OFF"):
                connection.execute(f"PRAGMA {setting}")
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield (store := Transaction(path, connection, _open_schema(connection, path, writes)))
            connection.execute("COMMIT" if writes else "ROLLBACK")
            if store.must_rebuild:
                _rebuild(connection, path)
    except sqlite3.Error as error:
        raise StoreError(f"{path}: cannot be used as a voiceprint store ({error})") from error
    except OSError as error:
        raise StoreError(f"{path}: {str(error.strerror or error).lower()}") from error


def _open_schema(connection: sqlite3.Connection, path: Path, writes: bool) -> int:
    """Check that this is a store, make or migrate its tables if need be, and return its schema version."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, tables = connection.execute(query).fetchone()
    if application != _APPLICATION and (application or version or tables):
        raise StoreError(f"{path}: is a database, but not a voiceprint store")
    if version > SCHEMA_VERSION:
        raise StoreError(f"{path}: has schema version {version}, which needs a newer earwitness")
    if writes and path.stat().st_mode & 0o077:
        path.chmod(0o600)
    if tables and version < 1:
        raise sqlite3.DatabaseError("it has no schema version")
    if tables and not writes:
        return int(version)
    return _upgrade(connection, version if tables else 0, _WITHOUT_AUDIO)


def _upgrade(connection: sqlite3.Connection, version: int, wanted: int) -> int:
    """Bring the tables from one schema version up to at least another, and return the version that they then have."""
    if version < wanted:
        for statement in chain(*_MIGRATIONS[version:wanted], [f"PRAGMA user_version = {wanted}"]):
            connection.execute(statement)
    return max(version, wanted)


def _rebuild(connection: sqlite3.Connection, path: Path) -> None:
    """Write the file afresh. The change is committed by now, so an error must not suggest that it failed."""
    try:
        connection.execute("VACUUM")
    except sqlite3.Error as error:
        raise StoreError(
            f"{path}: was changed, but could not be rebuilt, so it may keep traces of what was erased ({error})"
        ) from error


def _only(name: str | None) -> tuple[str, list[str]]:
    return ("", []) if name is None else ("WHERE name = ?", [name])
