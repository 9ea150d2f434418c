"""Split the prepared corpus into what the bundled model's extractors learn from and what calibrates it.

    python benchmarks/training_split.py SPEECH CORPUS OUT

CORPUS is what `training_corpus.py` wrote. OUT gets `train.tsv` and four held-out manifests: half of the LibriSpeech
speakers who have several sessions, every eighth language of Common Voice, AN4 and speechocean762. The Arabic and the
alphanumeric corpora are in none of them, and serve to test on. LibriSpeech's rows name the files in SPEECH, so that
the spoofing corpus's excerpts of those files are known to be repeats.
"""

import argparse
from pathlib import Path

import polars as pl

COLUMNS = ["id", "path", "speaker", "session", "gender"]


def read(manifest: Path) -> pl.DataFrame:
    table = pl.read_csv(manifest, separator="\t", infer_schema=False)
    return table.with_columns(path=f"{manifest.parent.absolute()}/" + pl.col("path"))


def main(speech: Path, corpus: Path, out: Path) -> None:
    books = read(speech / "train.tsv").filter(pl.col("speaker").str.starts_with("ls"))
    sessions = books.group_by("gender", "speaker").agg(pl.col("session").n_unique()).sort("gender", "speaker")
    readers = pl.col("speaker").is_in(sessions.filter(pl.col("session") > 1)["speaker"][1::2].to_list())
    voices = read(corpus / "common-voice.tsv")
    languages = voices["language"].unique().sort()[3::8].to_list()
    speaks_one = pl.col("language").is_in(languages).any().over("speaker")
    parts = {
        "train": [books.filter(~readers), voices.filter(~speaks_one), read(corpus / "speech-commands.tsv")],
        "held-out-librispeech": [books.filter(readers)],
        "held-out-common-voice": [voices.filter(speaks_one)],
        "held-out-an4": [read(corpus / "an4.tsv")],
        "held-out-speechocean": [read(corpus / "speechocean.tsv")],
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, tables in parts.items():
        table = pl.concat([table.select(COLUMNS) for table in tables])
        table.write_csv(out / f"{name}.tsv", separator="\t")
        print(f"{name}: {len(table):,} recordings of {table['speaker'].n_unique():,} speakers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("speech", "corpus", "out"):
        parser.add_argument(argument, type=Path)
    main(**vars(parser.parse_args()))
