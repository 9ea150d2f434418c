"""Check the default threshold on a corpus that the model was not trained on.

    python benchmarks/unseen_corpus.py SPEECH_TRAIN.tsv SPOOF_TRAIN.tsv CORPUS [--model MODEL]

CORPUS is a value of the speech manifest's corpus column. The default recipe trains on everything else, unless
MODEL has done so already. Then every clip of the corpus is compared with every other of the same gender, as
`earwitness compare` would, and again with voiceprints made of each speaker's first three clips.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

import earwitness as ew

ENROLLED = 3


def split(speech: Path, spoof: Path, corpus: str) -> tuple[list[ew.Recording], list[ew.Recording]]:
    speakers = set(pl.read_csv(speech, separator="\t", infer_schema=False).filter(corpus=corpus)["speaker"])
    everything = ew.read_corpus(speech) + ew.read_corpus(spoof)
    return [r for r in everything if r.speaker not in speakers], [r for r in everything if r.speaker in speakers]


def report(system: ew.System, clips: list[ew.Recording]) -> None:
    embeddings = system.embed(clips)
    ids, speakers, genders, seconds = embeddings.ids, embeddings.speakers, embeddings.genders, embeddings.seconds
    print(
        f"{len(clips):,} clips: {np.mean(seconds == 0):.1%} no speech, {np.mean(embeddings.genuine < 0):.1%} synthetic"
    )
    firsts = [np.flatnonzero(speakers == name)[:ENROLLED] for name in np.unique(speakers)]
    for title, models in (("one clip", np.arange(len(ids))[:, None]), (f"{ENROLLED} clips", firsts)):
        pairs = [
            (model, test)
            for model, rows in enumerate(models)
            for test in np.setdiff1d(np.flatnonzero(genders == genders[rows[0]]), rows)
        ]
        enrolment = {str(model): ids[rows] for model, rows in enumerate(models)}
        llrs = system.score(embeddings, [(model, ids[test]) for model, test in pairs], enrolment).values
        model, test = np.transpose(pairs)
        shorter = np.minimum(np.array([seconds[rows].sum() for rows in models])[model], seconds[test])
        accepted = (llrs >= ew.Costs().threshold) & (shorter >= system.recipe.decision.least_seconds_to_accept)
        is_target = speakers[[rows[0] for rows in models]][model] == speakers[test]
        impostors, targets = accepted[~is_target], accepted[is_target & (shorter >= 2)]
        print(f"Impostors whose ratio alone passes: {np.mean(llrs[~is_target] >= ew.Costs().threshold):.2%}")
        print(
            f"Enrolled with {title}: accepted {impostors.mean():.2%} of {len(impostors):,} impostors "
            f"({accepted[~is_target & (shorter >= 2)].mean():.2%} of those with 2 s or more), "
            f"and {targets.mean():.1%} of {len(targets):,} targets with 2 s or more"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("spoof", type=Path)
    parser.add_argument("corpus")
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    training, clips = split(arguments.speech, arguments.spoof, arguments.corpus)
    report(ew.load(arguments.model) if arguments.model else ew.train(training), clips)


if __name__ == "__main__":
    main()
