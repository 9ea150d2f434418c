"""The voiceprint file: SQLite, readable by its owner alone, and holding embeddings but no audio.

Each change is one transaction under a rollback journal, so writers take turns and a kill loses nothing committed.
"""

import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness.data.embeddings import Embeddings
from earwitness.model.model import Model
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import StoreError

SCHEMA_VERSION = 1
_APPLICATION = int.from_bytes(b"EarW")
_WAIT_SECONDS = 60
_NUMBERS = "<f4"
_BLOB_COLUMNS = ("vector", "fit", "counts", "variances")
_SCHEMA = (
    "CREATE TABLE store (model TEXT NOT NULL, revision TEXT NOT NULL)",
    "CREATE TABLE speakers (name TEXT PRIMARY KEY, changed TEXT NOT NULL, moments BLOB NOT NULL)",
    "CREATE TABLE recordings (name TEXT NOT NULL REFERENCES speakers ON DELETE CASCADE, seconds REAL NOT NULL,"
    " narrow INTEGER NOT NULL, genuine REAL, vector BLOB NOT NULL, fit BLOB NOT NULL, counts BLOB, variances BLOB)",
    "CREATE INDEX recordings_by_name ON recordings (name)",
    "INSERT INTO store VALUES ('', '')",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)


class Speaker(NamedTuple):
    """One speaker's line of a store's listing. `changed` is the time of the last change, in ISO 8601 and UTC."""

    name: str
    recordings: int
    speech_seconds: float
    changed: str


class Enrolments(NamedTuple):
    """The voiceprints of M speakers.

    Row i of the `embeddings` belongs to `names[model_index[i]]`. The `moments` (M, S, 2) are each speaker's against
    each subsystem's cohort, for s-norm.
    """

    names: list[str]
    embeddings: Embeddings
    model_index: Integers
    moments: Floats


@dataclass(frozen=True)
class Transaction:
    """An open store. Its changes take effect together, or not at all."""

    path: Path
    connection: sqlite3.Connection

    def check_model(self, model: Model) -> str:
        """Refuse voiceprints of another model. Returns the revision, which every change replaces."""
        stored, revision = self.connection.execute("SELECT model, revision FROM store").fetchone()
        if stored != model.fingerprint and self.connection.execute("SELECT 1 FROM speakers LIMIT 1").fetchone():
            raise StoreError(
                f"{self.path}: its voiceprints were made by the model {stored}, but {model.origin} is "
                f"{model.fingerprint}; use that model, or enrol again into another store"
            )
        return str(revision)

    def listing(self, name: str | None = None) -> list[Speaker]:
        """List one speaker, or everyone."""
        where, values = _only(name)
        query = f"SELECT name, count(*), sum(seconds), changed FROM speakers JOIN recordings USING (name) {where}"
        return [Speaker(*row) for row in self.connection.execute(f"{query} GROUP BY name ORDER BY name", values)]

    def read(self, name: str | None = None) -> Enrolments | None:
        """Read one speaker's voiceprint or everyone's. Returns None if there is none."""
        where, values = _only(name)
        speakers = self.connection.execute(f"SELECT name, moments FROM speakers {where}", values).fetchall()
        if not speakers:
            return None
        rows = self.connection.execute(f"SELECT * FROM recordings {where} ORDER BY rowid", values)
        names, seconds, narrow, genuine, vectors, fit, counts, variances = zip(*rows, strict=True)
        embeddings = Embeddings(
            np.arange(len(names)).astype(str),
            _stacked(vectors),
            np.array(seconds),
            counts=None if counts[0] is None else _stacked(counts),
            variances=None if variances[0] is None else _stacked(variances),
            fit=_stacked(fit),
            narrow=np.array(narrow, bool),
            genuine=None if genuine[0] is None else np.array(genuine),
            origin=str(self.path),
        )
        places = {name: place for place, (name, _) in enumerate(speakers)}
        moments = _stacked([blob for _, blob in speakers]).reshape(len(speakers), -1, 2)
        return Enrolments(list(places), embeddings, np.array([places[name] for name in names]), moments)

    def write(self, enrolments: Enrolments, model: Model) -> None:
        """Put these voiceprints in place of any under the same names."""
        names, embeddings, model_index, moments = enrolments
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.connection.executemany("DELETE FROM speakers WHERE name = ?", [[name] for name in names])
        speakers = ((name, now, blob) for name, blob in zip(names, _blobs(moments), strict=True))
        self.connection.executemany("INSERT INTO speakers VALUES (?, ?, ?)", speakers)
        arrays, absent = {"vector": embeddings.vectors} | embeddings.arrays, [None] * len(embeddings)
        columns: list[Iterable[object]] = [[names[speaker] for speaker in model_index]]
        columns += [arrays[name].tolist() if name in arrays else absent for name in ("seconds", "narrow", "genuine")]
        columns += [_blobs(arrays[name]) if name in arrays else absent for name in _BLOB_COLUMNS]
        self.connection.executemany(
            "INSERT INTO recordings VALUES (?, ?, ?, ?, ?, ?, ?, ?)", zip(*columns, strict=True)
        )
        self.connection.execute("UPDATE store SET model = ?, revision = ?", [model.fingerprint, secrets.token_hex(8)])

    def delete(self, name: str) -> bool:
        """Delete a speaker, and return True if there was one of that name."""
        self.connection.execute("UPDATE store SET revision = ?", [secrets.token_hex(8)])
        return self.connection.execute("DELETE FROM speakers WHERE name = ?", [name]).rowcount > 0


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
            _check_schema(connection, path, writes)
            yield Transaction(path, connection)
            connection.execute("COMMIT" if writes else "ROLLBACK")
            if rebuilds:
                connection.execute("VACUUM")
    except sqlite3.Error as error:
        raise StoreError(f"{path}: cannot be used as a voiceprint store ({error})") from error
    except OSError as error:
        raise StoreError(f"{path}: {str(error.strerror or error).lower()}") from error


def _check_schema(connection: sqlite3.Connection, path: Path, writes: bool) -> None:
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, tables = connection.execute(query).fetchone()
    if application != _APPLICATION and (application or version or tables):
        raise StoreError(f"{path}: is a database, but not a voiceprint store")
    if version > SCHEMA_VERSION:
        raise StoreError(f"{path}: has schema version {version}, which needs a newer earwitness")
    if writes and path.stat().st_mode & 0o077:
        path.chmod(0o600)
    if not tables:
        for statement in _SCHEMA:
            connection.execute(statement)


def _only(name: str | None) -> tuple[str, list[str]]:
    return ("", []) if name is None else ("WHERE name = ?", [name])


def _blobs(rows: Floats) -> Iterator[bytes]:
    return (row.tobytes() for row in rows.astype(_NUMBERS))


def _stacked(blobs: Sequence[bytes]) -> Floats:
    if {type(blob) for blob in blobs} != {bytes} or len(sizes := set(map(len, blobs))) > 1 or sizes.pop() % 4:
        raise sqlite3.DatabaseError("a voiceprint is damaged")
    return np.frombuffer(b"".join(blobs), _NUMBERS).reshape(len(blobs), -1)
