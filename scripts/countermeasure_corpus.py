"""Choose the real speech that the countermeasure trains on, and the sets that calibrate it and test it.

    python scripts/countermeasure_corpus.py SPEECH CORPUS CLIPS.tsv FAKES.tsv DEBIAN OUT

SPEECH, CLIPS.tsv and CORPUS are the inputs and the output of `benchmarks/training_corpus.py`. FAKES.tsv lists clips
from papers' demonstration pages, with `repository` and `attack` columns. DEBIAN is a folder into which the packages
festvox-ru, asterisk-core-sounds-{en,es,fr,it,ru}-g722 and fillets-ng-data-{cs,nl} were unpacked. This needs the
program ffmpeg, to give Asterisk's files a header. OUT gets:

    real.tsv          what the detector trains on; each clip is a session, by which a copy names its original
    held-out-*.tsv    five pages of fakes and four corpora of real speech, on which to choose settings and calibrate
    test-*.tsv        the other four pages and three other corpora, on which to report
"""

import argparse
import subprocess
from pathlib import Path

import polars as pl

TEST_PAGES = ["e1tts", "styletts-zs", "Stability-AI", "bigvgan-demo"]
LEAST_BYTES = 20_000  # of a Debian package's file, which is then longer than a word or two
COLUMNS = ["path", "speaker", "corpus"]


def read(manifest: Path) -> pl.DataFrame:
    table = pl.read_csv(manifest, separator="\t", infer_schema=False)
    return table.with_columns(path=f"{manifest.parent.absolute()}/" + pl.col("path"))


def some(table: pl.DataFrame, count: int, each: int = 1000) -> pl.DataFrame:
    """Draw up to `count` rows, with at most `each` of one speaker, and speakers in turn."""
    table = table.sample(fraction=1, shuffle=True, seed=0).with_columns(turn=pl.int_range(pl.len()).over("speaker"))
    return table.filter(pl.col("turn") < each).sort("turn", maintain_order=True).head(count).select(COLUMNS)


def files(root: Path, pattern: str, corpus: str) -> pl.DataFrame:
    paths = [path for path in sorted(root.absolute().glob(pattern)) if path.stat().st_size > LEAST_BYTES]
    return pl.DataFrame([(str(path), f"{corpus}-{path.parent.name}", corpus) for path in paths], COLUMNS, orient="row")


def with_headers(table: pl.DataFrame, folder: Path) -> pl.DataFrame:
    """Put raw G.722 streams into WAV files, without coding them again."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [str(folder.absolute() / f"{number}.wav") for number in range(len(table))]
    for raw, path in zip(table["path"], paths, strict=True):
        subprocess.run(["ffmpeg", "-v", "error", "-y", "-i", raw, "-codec", "copy", path], check=True)
    return table.with_columns(path=pl.Series(paths))


def main(speech: Path, corpus: Path, clips: Path, fakes: Path, debian: Path, out: Path) -> None:
    books = read(speech / "train.tsv").filter(pl.col("speaker").str.starts_with("ls"))
    voices = read(clips).filter(pl.col("corpus") == "common-voice")
    is_aside = pl.col("language").is_in(voices["language"].unique().sort()[3::8].to_list()).any().over("speaker")
    real = [
        some(books.with_columns(corpus=pl.lit("librispeech")), 2200),
        some(voices.filter(~is_aside), 4000, each=3),
        some(read(corpus / "speech-commands.tsv"), 700),
        some(files(debian, "usr/share/festival/voices/russian/*/wav/*.wav", "festvox"), 200),
        with_headers(some(files(debian, "usr/share/asterisk/sounds/*/*.g722", "asterisk"), 450), out / "asterisk"),
    ]
    pages = read(fakes).with_columns(corpus=pl.col("repository").str.split("/").list.first())
    pages = pages.select("path", "attack", "corpus", speaker="corpus")
    parts = {
        "real": pl.concat(real).with_row_index("session").with_columns(id=pl.format("{}-{}", "corpus", "session")),
        "held-out-fakes": pages.filter(~pl.col("corpus").is_in(TEST_PAGES)),
        "held-out-common-voice": some(voices.filter(is_aside), 300),
        "held-out-an4": some(read(corpus / "an4.tsv"), 100),
        "held-out-speechocean": some(read(corpus / "speechocean.tsv"), 130),
        "held-out-acted": some(files(debian, "usr/share/games/fillets-ng/sound/*/nl/*.ogg", "acted"), 150),
        "test-fakes": pages.filter(pl.col("corpus").is_in(TEST_PAGES)),
        "test-arabic": some(read(corpus / "arabic.tsv"), 600),
        "test-alphanumeric": some(read(corpus / "alphanumeric.tsv"), 600),
        "test-acted": some(files(debian, "usr/share/games/fillets-ng/sound/*/cs/*.ogg", "acted"), 600),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, table in parts.items():
        table.write_csv(out / f"{name}.tsv", separator="\t")
        print(f"{name}: {len(table):,} recordings")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("speech", "corpus", "clips", "fakes", "debian", "out"):
        parser.add_argument(argument, type=Path)
    main(**vars(parser.parse_args()))
