"""The gain from adapting to other channels, with training speakers' speech alone.

    python benchmarks/adaptation.py SPEECH WORK [MODEL]

The domain is the first 5 s of 1,500 training recordings, through the channels of other_channel.py. The labelled
speakers are 30 of those, with up to 20 recordings each.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import other_channel

import earwitness as ew

RECORDINGS, SECONDS, SPEAKERS, PER_SPEAKER = 1500, 5, 30, 20


def domain(speech: Path, work: Path, rng: np.random.Generator) -> Path:
    corpus, rows = ew.read_corpus(speech / "train.tsv"), []
    for recording in (corpus[at] for at in rng.permutation(len(corpus))):
        if len(rows) < RECORDINGS and len(recording.audio.head(16_000, SECONDS)) == 16_000 * SECONDS:
            rows.append(
                f"{recording.id}\t{Path(str(recording.audio.source)).absolute()}\t{recording.speaker}\t0\t{SECONDS}\n"
            )
    (work / "domain.tsv").write_text("id\tpath\tspeaker\tstart\tend\n" + "".join(rows))
    other_channel.main(work / "domain.tsv", work / "domain")
    return work / "domain/mismatch.tsv"


def main(speech: Path, work: Path, model: Path | None) -> None:
    work.mkdir(parents=True, exist_ok=True)
    system, rng = ew.load(model), np.random.default_rng(0)
    other_channel.main(speech / "eval/5s.tsv", work / "eval")
    unlabelled, tests = system.embed(domain(speech, work, rng)), [work / "eval/mismatch.tsv", speech / "eval/5s.tsv"]
    names, counts = np.unique(unlabelled.speakers, return_counts=True)
    chosen = rng.permutation(names[counts >= 5])[:SPEAKERS]
    known = unlabelled.take(
        np.concatenate([np.flatnonzero(unlabelled.speakers == name)[:PER_SPEAKER] for name in chosen])
    )
    systems = {
        "Nothing": system,
        f"{len(unlabelled):,} unlabelled recordings": system.adapt(unlabelled),
        f"{len(chosen)} labelled speakers, in {len(known)} of them": system.adapt(labelled=known),
        "Both": system.adapt(unlabelled.take(np.flatnonzero(~np.isin(unlabelled.ids, known.ids))), labelled=known),
    }
    embeddings, lists = list(map(system.embed, tests)), (speech / "eval/trials.txt", speech / "eval/enroll.txt")
    print("| Adapted on | Other channel: EER / minDCF / Cllr | Original channel |\n|---|---|---|")
    for name, adapted in systems.items():
        figures = (ew.evaluate(adapted.score(table, *lists, spoof_check=False)) for table in embeddings)
        print(f"| {name} |", *(f"{e.eer:.2%} / {e.min_dcf:.3f} / {e.cllr:.3f} |" for e in figures))


if __name__ == "__main__":
    logging.getLogger("earwitness").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("model", type=Path, nargs="?")
    main(**vars(parser.parse_args()))
