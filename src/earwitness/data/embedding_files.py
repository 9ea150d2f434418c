"""Read and write embeddings as .npz files, Parquet files and Kaldi archives.

Every reader returns a mapping of named arrays, and every writer accepts one. `hashes` has a list of any length for
each recording. An .npz file holds those lists end to end, with their lengths in `hash_counts`.
"""

import io
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from earwitness.runtime.errors import ModelError
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.runtime.progress import log

if TYPE_CHECKING:
    from earwitness.data.kaldi.matrices import Encoding

MAX_BYTES = 64 << 30
MAX_ROWS = 100_000_000
_DAMAGED_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_SCALARS = ("extractor", "detector", "format_version")
TEXT = ("ids", "speakers", "sessions", "genders", "attacks", "originals", "conditions")
_COLUMNS = {name: name.removesuffix("s") for name in (*TEXT, "embeddings", "durations", "variances")}


def read_npz(path: PathLike, known: Collection[str]) -> dict[str, Any]:
    """Read the arrays named in `known` from an .npz file, without unpickling anything."""
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            assert archive.zip
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GB")
            return {name: archive[name] for name in known if name in archive}
    except OSError as error:
        raise ModelError(f"{path}: {str(error.strerror or error).lower()}") from error
    except (*_DAMAGED_ZIP, ValueError, TypeError, MemoryError, OverflowError) as error:
        raise ModelError(f"{path}: is not a whole .npz file of numbers and text ({error})") from error


def read_npz_table(path: PathLike, known: Collection[str]) -> dict[str, Any]:
    """Read embeddings as `read_npz` does, and give each recording its hashes."""
    arrays = read_npz(path, [*known, "hash_counts"])
    counts = np.asarray(arrays.pop("hash_counts", []))
    if "hashes" in arrays:
        hashes = np.atleast_1d(arrays["hashes"])
        if counts.ndim != 1 or counts.dtype.kind not in "iu" or (counts < 0).any() or counts.sum() != len(hashes):
            raise ModelError(f"{path}: its hash_counts do not add up to its hashes")
        arrays["hashes"] = _split(hashes, counts)
    return arrays


def _split(hashes: Any, counts: Any) -> list[Any]:
    """Cut the hashes of all recordings into those of each one."""
    return [hashes[stop - count : stop] for count, stop in zip(counts.tolist(), counts.cumsum().tolist(), strict=True)]


def write_npz(path: PathLike, arrays: Mapping[str, Any]) -> None:
    """Write the arrays to an .npz file, in which nothing is pickled."""
    if (hashes := arrays.get("hashes")) is not None:
        arrays = {**arrays, "hashes": np.concatenate(hashes), "hash_counts": [len(row) for row in hashes]}
    with atomic_write(path, private=True) as file:
        np.savez(file, **arrays)


def read_parquet(path: PathLike, known: Collection[str]) -> dict[str, Any]:
    """Read the arrays named in `known` from a Parquet file that has one row per recording.

    A column may have the array's name or its singular. The scalars are stored in the file's metadata.
    """
    import polars as pl

    try:
        with Path(path).open("rb") as file:
            metadata = pl.read_parquet_metadata(file)
        rows = pl.scan_parquet(Path(path).absolute(), glob=False, hive_partitioning=False)
        if rows.select(pl.len()).collect().item() > MAX_ROWS:
            raise ModelError(f"{path}: claims more than the limit of {MAX_ROWS:,} rows")
        table = rows.collect().rename(str.lower)
        arrays: dict[str, Any] = {name: metadata[name] for name in _SCALARS if name in metadata}
        for name in set(known) - set(_SCALARS):
            if (heading := next((word for word in (name, _COLUMNS.get(name)) if word in table.columns), None)) is None:
                continue
            column = table[heading]
            if name == "hashes":
                lists = column.cast(pl.List(pl.UInt32)).fill_null([])
                counts = lists.list.len().to_numpy()
                arrays[name] = _split(lists.filter(counts > 0).explode().to_numpy(), counts)
                continue
            if column.dtype == pl.List:
                column = column.list.to_array(column.list.len().max())  # type: ignore[arg-type]
            if name == "ids" and column.has_nulls():
                raise ModelError(f"{path}: some rows have no id")
            arrays[name] = (column.cast(pl.String).fill_null("") if name in TEXT else column).to_numpy()
        return arrays
    except OSError as error:
        raise ModelError(f"{path}: {str(error.strerror or error).lower()}") from error
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ModelError(f"{path}: is not a whole Parquet file with vectors of one length ({cause})") from error


def write_parquet(path: PathLike, arrays: Mapping[str, Any]) -> None:
    """Write one row per recording, with the scalars in the file's metadata."""
    import polars as pl

    if (hashes := arrays.get("hashes")) is not None:
        arrays = {**arrays, "hashes": pl.Series([pl.Series(row) for row in hashes], dtype=pl.List(pl.UInt32))}
    table = pl.DataFrame(
        [pl.Series(_COLUMNS.get(name, name), array) for name, array in arrays.items() if name not in _SCALARS]
    )
    whole = io.BytesIO()  # writing to a full disk, Polars would blame the format
    table.write_parquet(whole, metadata={name: str(arrays[name]) for name in _SCALARS if name in arrays})
    with atomic_write(path, private=True) as file:
        file.write(whole.getbuffer())


def read_kaldi(path: PathLike) -> dict[str, Any]:
    """Read vectors from a Kaldi ark or scp.

    Speakers, genders and durations come from `utt2spk`, `spk2gender` and `utt2dur`, if they are in the same folder.
    """
    from earwitness.data.kaldi.archives import entries_of, read_entries
    from earwitness.data.kaldi.directory import genders_in, read_mapping, speakers_in

    entries, folder = list(entries_of(path)), Path(path).parent
    ids, vectors = [key for key, _ in entries], list(read_entries(entry for _, entry in entries))
    if len({vector.shape for vector in vectors}) != 1 or vectors[0].ndim != 1:
        raise ModelError(f"{path}: does not hold vectors of one length")
    arrays: dict[str, Any] = {"ids": ids, "embeddings": np.stack(vectors)}
    speakers, genders, seconds = (speakers_in(folder), genders_in(folder), read_mapping(folder / "utt2dur"))
    if speakers.keys() & ids:
        arrays["speakers"] = [speakers.get(key, "") for key in ids]
        arrays["genders"] = [genders.get(speaker, "") for speaker in arrays["speakers"]]
    if seconds.keys() >= set(ids):
        try:
            arrays["seconds"] = np.array([seconds[key] for key in ids], float)
        except ValueError:
            raise ModelError(f"{folder / 'utt2dur'}: has a duration that is not a number") from None
    return arrays


def write_kaldi(path: PathLike, arrays: Mapping[str, Any], encoding: Encoding) -> None:
    """Write the vectors, and nothing else, to a Kaldi archive.

    The format cannot mark recordings that have no speech, so those are left out with a warning.
    """
    from earwitness.data.kaldi.archives import write_archive

    has_speech = arrays.get("seconds", np.ones(len(arrays["ids"]))) > 0
    if not has_speech.all():
        log.warning(f"{path}: leaves out {np.sum(~has_speech):,} recordings that have no speech")
    write_archive(
        path, zip(arrays["ids"][has_speech].tolist(), arrays["embeddings"][has_speech], strict=True), encoding
    )
