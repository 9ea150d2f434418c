"""Check the default threshold on corpora that the model was neither trained nor calibrated on.

    python benchmarks/unseen_corpus.py CORPUS.tsv... [--model MODEL]

Every recording of a corpus is compared with every other of the same gender, or with every other if it has no genders,
as `earwitness compare` would. That is repeated with voiceprints made of each speaker's first two recordings.
"""

import argparse
import logging
from pathlib import Path

import numpy as np

import earwitness as ew

ENROLLED = 2


def report(system: ew.System, corpus: Path) -> None:
    embeddings = system.embed(corpus)
    ids, speakers, genders = embeddings.ids, embeddings.speakers, embeddings.labels("genders")
    seconds, policy = embeddings.seconds, system.recipe.decision
    shares = f"{np.mean(seconds == 0):.1%} | {np.mean(embeddings.genuine < policy.veto):.1%}"
    firsts = [np.flatnonzero(speakers == name)[:ENROLLED] for name in np.unique(speakers)]
    for count, models in ((1, np.arange(len(ids))[:, None]), (ENROLLED, firsts)):
        pairs = [
            (model, test)
            for model, rows in enumerate(models)
            for test in np.setdiff1d(np.flatnonzero(genders == genders[rows[0]]), rows)
        ]
        enrolment = {str(model): ids[rows] for model, rows in enumerate(models)}
        llrs = system.score(embeddings, [(model, ids[test]) for model, test in pairs], enrolment).values
        model, test = np.transpose(pairs)
        shorter = np.minimum(np.array([seconds[rows].sum() for rows in models])[model], seconds[test])
        is_target = speakers[[rows[0] for rows in models]][model] == speakers[test]
        accepted, enough = llrs >= ew.Costs().threshold, shorter >= policy.least_seconds_to_accept
        rates = f"{accepted[enough & ~is_target].mean():.2%} | {accepted[enough & is_target].mean():.0%}"
        print(f"| {corpus.stem} | {count} | {shares} | {rates} |", flush=True)


if __name__ == "__main__":
    logging.getLogger("earwitness").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    print("Rates of acceptance are among the trials that have enough speech for an accept.\n")
    print("| Corpus | Recordings enrolled | No speech | Called synthetic | Impostors | Targets |\n" + "|---" * 6 + "|")
    for path in arguments.corpora:
        report(ew.load(arguments.model), path)
