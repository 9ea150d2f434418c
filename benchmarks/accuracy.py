"""A model's accuracy and calibration on the evaluation lists, beside the scorers that have no uncertainty.

    python benchmarks/accuracy.py SPEECH [MODEL] [--other-channel MISMATCH.tsv]

The first row of each test leaves out any spoof check, and so is what the recipe gives when trained with no spoofs.
Each rival keeps the model's extractors and s-norm, and is scored raw. other_channel.py makes the last test from
5s.tsv. Choose nothing by these figures: development.py is for that.
"""

import argparse
import logging
from pathlib import Path

import numpy as np

import earwitness as ew


def main(speech: Path, model: Path | None, other_channel: Path | None) -> None:
    system, lists = ew.load(model), (speech / "eval/trials.txt", speech / "eval/enroll.txt")
    least_seconds = system.recipe.decision.least_seconds_to_accept
    tests = {length: speech / f"eval/{length}.tsv" for length in ("2s", "5s", "10s")}
    print("| Test | Scorer | EER | minDCF | actDCF | Cllr | minCllr | Targets accepted | Others accepted |")
    print("|---" * 9 + "|")
    for name, manifest in (tests | ({"other channel": other_channel} if other_channel else {})).items():
        embeddings = system.embed(manifest)
        for scorer, check in {"speaker": False, **({"joint": True} if system.model.checks_spoofs else {})}.items():
            scores = system.score(embeddings, *lists, spoof_check=check)
            result, is_target = ew.evaluate(scores), (scores.table["key"] == "target").to_numpy()
            enough = scores.table["test"].is_in(embeddings.ids[embeddings.seconds >= least_seconds].tolist())
            accepted = (scores.values >= ew.Costs().threshold) & enough.to_numpy()
            figures = [f"{value:.3f}" for value in (result.min_dcf, result.act_dcf, result.cllr, result.min_cllr)]
            figures += [f"{np.mean(accepted[is_target == kind]):.2%}" for kind in (True, False)]
            print(f"| {name} | {scorer} | {result.eer:.2%} | {' | '.join(figures)} |")
        for method in dict.fromkeys([system.recipe.scoring.method, "plda", "cosine"]):
            raw = ew.evaluate(system.score(embeddings, *lists, method=method, calibrated=False))
            print(f"| {name} | {method}, raw | {raw.eer:.2%} | {raw.min_dcf:.3f} |" + " |" * 5)


if __name__ == "__main__":
    logging.getLogger("earwitness").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--other-channel", type=Path, metavar="MISMATCH.tsv")
    main(**vars(parser.parse_args()))
