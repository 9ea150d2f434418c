"""Write manifests of local speech that stand in for the three corpora that `earwitness setup` downloads.

    python benchmarks/setup_corpora.py CORPUS OUT

CORPUS is what `training_corpus.py` wrote. OUT gets the 40 readers of LibriSpeech's dev-clean, the adults of
speechocean762, and 250 speakers of Speech Commands with as many words, on average, as those of its test set.
"""

import argparse
from pathlib import Path

import polars as pl

READERS = 40  # who come first in the benchmark's training list
COMMAND_SPEAKERS = 250


def main(corpus: Path, out: Path) -> None:
    books, learners, commands = (
        pl.read_csv(corpus / f"{name}.tsv", separator="\t", schema_overrides={"session": pl.String})
        for name in ("librispeech", "speechocean", "speech-commands")
    )
    readers = books["speaker"].unique(maintain_order=True)[:READERS]
    totals = commands.group_by("speaker").agg(pl.col("seconds").sum()).sort("seconds", "speaker")
    talkers = totals["speaker"][-2 * COMMAND_SPEAKERS :: 2]
    out.mkdir(parents=True, exist_ok=True)
    for name, table in {
        "librispeech": books.filter(pl.col("speaker").is_in(readers.to_list())),
        "speechocean": learners,
        "speech-commands": commands.filter(pl.col("speaker").is_in(talkers.to_list())),
    }.items():
        table.with_columns(path=f"{corpus.absolute()}/" + pl.col("path")).write_csv(out / f"{name}.tsv", separator="\t")
        speakers = table["speaker"].n_unique()
        print(f"{name}: {speakers} speakers, with {table['seconds'].sum() / speakers:.0f} s each")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("corpus", "out"):
        parser.add_argument(argument, type=Path)
    main(**vars(parser.parse_args()))
