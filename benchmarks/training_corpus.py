"""Prepare the bundled model's training corpus as 16 kHz WAV files, with one manifest for each source corpus.

    python benchmarks/training_corpus.py SPEECH CLIPS.tsv OUT

SPEECH holds `train.tsv` and `eval/`, whose speakers are never included. CLIPS.tsv is a further manifest with `path`,
`speaker`, `corpus` and `language` columns. Duplicates and unreadable or silent clips are dropped, single words are
joined into recordings of 4 to 8 s, and a speaker with one session gives about three minutes at most. A speaker with no
session labels has one session. An interrupted run resumes at the next speaker, and OUT/DONE marks a finished one.
"""

import argparse
import csv
import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

import earwitness as ew

RATE = 16_000
SESSION_SECONDS = 180
JOINED_SECONDS, LEAST_JOINED_SECONDS = 6, 4
FADE = np.linspace(0, 1, RATE // 200, dtype=np.float32)
SHORT_NAMES = {"speechocean762": "speechocean", "arabic-commands": "arabic"}
SINGLE_WORDS = {"speech-commands", "arabic"}
MULTILINGUAL = {"common-voice"}
COLUMNS = ["id", "path", "speaker", "session", "gender", "corpus", "seconds"]

Row = dict[str, str]
Clip = tuple[Row, np.ndarray]


def read_rows(manifest: Path) -> list[Row]:
    with manifest.open(encoding="utf-8") as file:
        return [row | {"path": str(manifest.parent / row["path"])} for row in csv.DictReader(file, delimiter="\t")]


def group_by_speaker(rows: list[Row], excluded: set[str]) -> dict[tuple[str, str], list[Row]]:
    """Group the rows by corpus and speaker, keeping only the first of any files with the same bytes."""
    distinct: dict[bytes, Row] = {}
    for row in rows:
        distinct.setdefault(hashlib.sha256(Path(row["path"]).read_bytes()).digest(), row)
    groups = defaultdict(list)
    for row in distinct.values():
        if row["speaker"] not in excluded:
            groups[SHORT_NAMES.get(row["corpus"], row["corpus"]), row["speaker"]].append(row)
    return groups


def decode(rows: list[Row], most_seconds: float) -> Iterator[Clip]:
    """Decode clips until there is enough, skipping those that are unreadable, silent or decode to the same samples."""
    seen, seconds = set(), 0.0
    for row in rows:
        try:
            samples = ew.Audio.of(row["path"]).read(RATE)
        except ew.EarwitnessError as error:
            print(f"dropped {error}", flush=True)
            continue
        digest = hashlib.sha256(samples.tobytes()).digest()
        if digest in seen or len(samples) < RATE // 5 or not np.abs(samples).max() > 1e-4:
            continue
        seen.add(digest)
        yield row, samples
        if (seconds := seconds + len(samples) / RATE) >= most_seconds:
            return


def join_words(words: list[Clip], speaker: str) -> Iterator[Clip]:
    """Join single words into recordings of about equal length, with a 5 ms fade so that the joins do not click."""
    for _, samples in words:
        samples[: len(FADE)] *= FADE
        samples[-len(FADE) :] *= FADE[::-1]
    seconds = sum(len(samples) for _, samples in words) / RATE
    count = max(1, min(int(seconds // LEAST_JOINED_SECONDS), math.ceil(seconds / JOINED_SECONDS)))
    for number in range(min(count, len(words))):
        rows, pieces = zip(*words[number::count], strict=True)
        yield rows[0] | {"id": f"{speaker}-{number:03}"}, np.concatenate(pieces)


def write_speaker(corpus: str, speaker: str, rows: list[Row], out: Path) -> list[Row]:
    """Write one speaker's WAV files and return their manifest rows, which are also stored to resume from."""
    folder = out / corpus / speaker
    if (record := folder / "rows.json").exists():
        return json.loads(record.read_text())
    folder.mkdir(parents=True, exist_ok=True)
    order = np.random.default_rng(zlib.crc32(speaker.encode())).permutation(len(rows))
    has_sessions = len({row.get("session") for row in rows}) > 1
    clips = list(decode([rows[at] for at in order], math.inf if has_sessions else SESSION_SECONDS))
    written = []
    for row, samples in join_words(clips, speaker) if corpus in SINGLE_WORDS else clips:
        name = row["id"] if row["id"].startswith(speaker) else f"{speaker}-{row['id']}"
        path = f"{corpus}/{speaker}/{name}.wav"
        soundfile.write(out / path, samples / max(1, np.abs(samples).max()), RATE, "PCM_16")
        labels = {"id": name, "path": path, "corpus": corpus, "seconds": f"{len(samples) / RATE:.2f}"}
        written.append({"session": "1", "gender": ""} | row | labels)
    written.sort(key=lambda row: row["id"])
    (partial := folder / "rows.partial").write_text(json.dumps(written))
    partial.replace(record)
    return written


def main(speech: Path, clips: Path, out: Path) -> None:
    excluded = {row["speaker"] for row in read_rows(speech / "eval" / "long.tsv")}
    groups = group_by_speaker(read_rows(speech / "train.tsv") + read_rows(clips), excluded)
    for corpus in dict.fromkeys(corpus for corpus, _ in groups):
        speakers = {speaker: rows for (source, speaker), rows in groups.items() if source == corpus}
        written = [row for speaker, rows in speakers.items() for row in write_speaker(corpus, speaker, rows, out)]
        with (out / f"{corpus}.tsv").open("w", newline="", encoding="utf-8") as file:
            columns = COLUMNS + ["language"] * (corpus in MULTILINGUAL)
            writer = csv.DictWriter(file, columns, extrasaction="ignore", delimiter="\t", lineterminator="\n")
            writer.writeheader()
            writer.writerows(written)
        hours, voices = sum(float(row["seconds"]) for row in written) / 3600, {row["speaker"] for row in written}
        print(f"{corpus}: {len(written):,} recordings of {len(voices):,} speakers, {hours:.1f} h", flush=True)
    (out / "DONE").touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("speech", "clips", "out"):
        parser.add_argument(argument, type=Path)
    main(**vars(parser.parse_args()))
