"""Accuracy and calibration of a model on the evaluation speakers, beside its scorers that have no uncertainty.

    python benchmarks/accuracy.py SPEECH MODEL

Each rival keeps the model's extractor and s-norm, and is scored raw. Choose nothing by these figures:
development.py is for that.
"""

import argparse
import logging
from pathlib import Path

import earwitness as ew


def main(speech: Path, model: Path) -> None:
    system, lists = ew.load(model), (speech / "eval/trials.txt", speech / "eval/enroll.txt")
    print("| Test | Scorer | EER | minDCF | actDCF | Cllr | minCllr |\n" + "|---" * 7 + "|")
    for length in ("2s", "5s", "10s"):
        embeddings = system.embed(speech / f"eval/{length}.tsv")
        own = ew.evaluate(system.score(embeddings, *lists))
        figures = (f"{value:.3f}" for value in (own.min_dcf, own.act_dcf, own.cllr, own.min_cllr))
        print(f"| {length} | calibrated | {own.eer:.2%} | {' | '.join(figures)} |")
        for method in dict.fromkeys([system.recipe.scoring.method, "plda", "plda-average", "cosine"]):
            raw = ew.evaluate(system.score(embeddings, *lists, method=method, calibrated=False))
            print(f"| {length} | {method} | {raw.eer:.2%} | {raw.min_dcf:.3f} | | | |")


if __name__ == "__main__":
    logging.getLogger("earwitness").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("model", type=Path)
    main(**vars(parser.parse_args()))
