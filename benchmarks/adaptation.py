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

RECORDINGS, SECONDS, SPEAKERS, EACH = 1500, 5, 30, 20


def domain(speech: Path, work: Path, rng: np.random.Generator) -> Path:
    corpus, rows = ew.read_corpus(speech / "train.tsv"), []
    for each in (corpus[at] for at in rng.permutation(len(corpus))):
        if len(rows) < RECORDINGS and len(each.audio.head(16_000, SECONDS)) == 16_000 * SECONDS:
            rows.append(f"{each.id}\t{Path(str(each.audio.source)).absolute()}\t{each.speaker}\t0\t{SECONDS}\n")
    (work / "domain.tsv").write_text("id\tpath\tspeaker\tstart\tend\n" + "".join(rows))
    other_channel.main(work / "domain.tsv", work / "domain")
    return work / "domain/mismatch.tsv"


def main(speech: Path, work: Path, model: Path | None) -> None:
    work.mkdir(parents=True, exist_ok=True)
    system, rng = ew.load(model), np.random.default_rng(0)
    other_channel.main(speech / "eval/5s.tsv", work / "eval")
    heard, tests = system.embed(domain(speech, work, rng)), [work / "eval/mismatch.tsv", speech / "eval/5s.tsv"]
    names, counts = np.unique(heard.speakers, return_counts=True)
    chosen = rng.permutation(names[counts >= 5])[:SPEAKERS]
    known = heard.take(np.concatenate([np.flatnonzero(heard.speakers == name)[:EACH] for name in chosen]))
    systems = {
        "Nothing": system,
        f"{len(heard):,} unlabelled recordings": system.adapt(heard),
        f"{len(chosen)} labelled speakers, in {len(known)} of them": system.adapt(labelled=known),
        "Both": system.adapt(heard.take(np.flatnonzero(~np.isin(heard.ids, known.ids))), labelled=known),
    }
    embeddings, lists = list(map(system.embed, tests)), (speech / "eval/trials.txt", speech / "eval/enroll.txt")
    print("| Adapted on | Other channel: EER / minDCF / Cllr | Original channel |\n|---|---|---|")
    for name, each in systems.items():
        figures = (ew.evaluate(each.score(own, *lists, spoof_check=False)) for own in embeddings)
        print(f"| {name} |", *(f"{e.eer:.2%} / {e.min_dcf:.3f} / {e.cllr:.3f} |" for e in figures))


if __name__ == "__main__":
    logging.getLogger("earwitness").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("model", type=Path, nargs="?")
    main(**vars(parser.parse_args()))
