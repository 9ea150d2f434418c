"""The voiceprint file: SQLite, readable by its owner alone, and holding embeddings but no audio.

Each change is one transaction under a rollback journal, so writers take turns and a kill loses nothing committed.
A file with an older schema is read as it stands, and is migrated within the first transaction that changes it.
"""

import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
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
from earwitness.voiceprints.rows import Fingerprints, Row, from_blobs, hashes_from, to_blobs

SCHEMA_VERSION = 2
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
_MIGRATIONS = (_VERSION_1, _VERSION_2)  # each leads from the version before, and the first from an empty file


class Speaker(NamedTuple):
    """One speaker's line of a store's listing. `changed` is the time of the last change, in ISO 8601 and UTC."""

    name: str
    recordings: int
    speech_seconds: float
    changed: str


@dataclass(frozen=True)
class Transaction:
    """An open store. Its changes take effect together, or not at all."""

    path: Path
    connection: sqlite3.Connection
    version: int

    def revision(self) -> str:
        """Return the revision, which every change replaces."""
        return str(self.connection.execute("SELECT revision FROM store").fetchone()[0])

    def fingerprints(self) -> Fingerprints | None:
        """Return what made the voiceprints, or None if there are none."""
        query = f"SELECT {self._since_2('extractor')}, model FROM store WHERE EXISTS (SELECT 1 FROM speakers)"
        return Fingerprints(*found) if (found := self.connection.execute(query).fetchone()) else None

    def listing(self, name: str | None = None) -> list[Speaker]:
        """List one speaker, or everyone."""
        where, values = _only(name)
        query = f"SELECT name, count(*), sum(seconds), changed FROM speakers JOIN recordings USING (name) {where}"
        return [Speaker(*row) for row in self.connection.execute(f"{query} GROUP BY name ORDER BY name", values)]

    def read(self, name: str | None = None, posteriors: bool = True, hashes: bool = True) -> list[Row]:
        """Read one speaker's recordings or everyone's. `posteriors` (counts, variances) and `hashes` are optional."""
        where, values = _only(name)
        optional = (
            f"{'counts, variances' if posteriors else 'NULL, NULL'}, {self._since_2('hashes') if hashes else 'NULL'}"
        )
        query = f"SELECT name, seconds, narrow, genuine, vector, fit, {optional} FROM recordings {where} ORDER BY rowid"
        return list(map(Row._make, self.connection.execute(query, values)))

    def hashes(self, name: str) -> Hashes:
        """Return the hashes of a speaker's recordings, end to end."""
        rows = self.connection.execute(
            f"SELECT {self._since_2('hashes')} FROM recordings WHERE name = ? ORDER BY rowid", [name]
        )
        return hashes_from((blob for (blob,) in rows), str(self.path))

    def moments(self, names: list[str], model: Model) -> Floats:
        """Return the speakers' moments (M, S, 2) against each subsystem's cohort, for s-norm.

        They depend on the back end, so those that another model stored are NaN.
        """
        where, values = _only(names[0] if len(names) == 1 else None)
        query = f"SELECT name, moments, {self._since_2('model', '(SELECT model FROM store)')} FROM speakers {where}"
        rows = self.connection.execute(query, values)
        stored = {name: blob for name, blob, writer in rows if writer == model.fingerprint}
        unknown = next(to_blobs(np.full((1, len(model.subsystems), 2), np.nan)))
        moments = from_blobs([unknown, *(stored.get(name, unknown) for name in names)], str(self.path))
        return moments[1:].reshape(len(names), -1, 2).copy()

    def write(
        self,
        names: list[str],
        rows: Iterable[Row],
        moments: Floats,
        model: Model,
        changed: Mapping[str, str] | None = None,
    ) -> None:
        """Put these speakers in place of any of the same names. They were `changed` now, unless times are given."""
        execute, execute_many = self.connection.execute, self.connection.executemany
        changed = changed or dict.fromkeys(names, datetime.now(UTC).isoformat(timespec="seconds"))
        execute_many("DELETE FROM speakers WHERE name = ?", [[name] for name in names])
        blobs = zip(names, to_blobs(moments), strict=True)
        speakers = ((name, changed[name], blob, model.fingerprint) for name, blob in blobs)
        execute_many("INSERT INTO speakers VALUES (?, ?, ?, ?)", speakers)
        execute_many("INSERT INTO recordings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        sizes = "SELECT length(vector), length(fit) FROM recordings ORDER BY rowid {} LIMIT 1"
        if execute(sizes.format("ASC")).fetchone() != execute(sizes.format("DESC")).fetchone():
            raise StoreError(f"{self.path}: its voiceprints have arrays of other sizes than the new ones")
        facts = [*Fingerprints.of(model), secrets.token_hex(8)]
        execute("UPDATE store SET extractor = ?, model = ?, revision = ?", facts)

    def delete(self, name: str) -> bool:
        """Delete a speaker, and return True if there was one of that name."""
        self.connection.execute("UPDATE store SET revision = ?", [secrets.token_hex(8)])
        return self.connection.execute("DELETE FROM speakers WHERE name = ?", [name]).rowcount > 0

    def _since_2(self, column: str, before: str = "NULL") -> str:
        """Return a column that version 2 added or, in a version 1 store, the expression that stands for it."""
        return column if self.version >= 2 else before


@contextmanager
def transaction(path: Path, writes: bool = False, rebuilds: bool = False) -> Iterator[Transaction]:
    """Open a store, and commit if the block succeeds. One that does not exist reads as empty, and writing makes it.

    What is deleted is overwritten with zeros. `rebuilds` then writes the file afresh, so that no page keeps a trace.
    """
    try:
        if writes:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):  # opening and closing it again would drop another thread's locks
                os.close(os.open(path.resolve(), os.O_CREAT | os.O_EXCL, 0o600))
        if path.exists() and not path.is_file():
            raise StoreError(f"{path}: is a folder or a device, not a voiceprint store")
        is_blank = not (writes or (path.exists() and path.stat().st_size))
        place = ":memory:" if is_blank else f"{path.resolve().as_uri()}?mode=rw"
        with closing(sqlite3.connect(place, _WAIT_SECONDS, isolation_level=None, uri=True)) as connection:
            for setting in ("foreign_keys = ON", "secure_delete = ON", "synchronous = EXTRA", "trusted_schema = OFF"):
                connection.execute(f"PRAGMA {setting}")
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield Transaction(path, connection, _open_schema(connection, path, writes))
            connection.execute("COMMIT" if writes else "ROLLBACK")
            if rebuilds:
                connection.execute("VACUUM")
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
    if tables and (version == SCHEMA_VERSION or not writes):
        return int(version)
    for statement in chain(*_MIGRATIONS[version if tables else 0 :], [f"PRAGMA user_version = {SCHEMA_VERSION}"]):
        connection.execute(statement)
    return SCHEMA_VERSION


def _only(name: str | None) -> tuple[str, list[str]]:
    return ("", []) if name is None else ("WHERE name = ?", [name])
