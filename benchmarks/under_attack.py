"""A model's figures on a spoofing corpus, by attack.

    python benchmarks/under_attack.py SPOOF [MODEL]

SPOOF holds eval.tsv, trials.txt and enroll.txt. An attack is known if the model trained on it. Choose nothing by
these figures.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

import earwitness as ew


def main(spoof: Path, model: Path | None) -> None:
    system, lists = ew.load(model), (spoof / "trials.txt", spoof / "enroll.txt")
    embeddings = system.embed(spoof / "eval.tsv")
    joint, detected = system.score(embeddings, *lists), system.detect(embeddings)
    clips = ew.Scores(
        detected.table.filter(pl.col("test").is_in(joint.table["test"].implode()) | (pl.col("key") == "spoof"))
    )
    detector = ew.evaluate(clips).as_dict()
    defended, undefended = (
        ew.evaluate(scores, eer="hull").as_dict()
        for scores in (joint, system.score(embeddings, *lists, spoof_check=False))
    )
    accepted = joint.table.with_columns(pl.col("score") >= ew.Costs().threshold)
    rows = {
        name: [
            detection["eer"],
            *(figures["attacks"][name]["spoof_eer"] for figures in (undefended, defended)),
            accepted.filter(attack=name)["score"].mean(),
        ]
        for name, detection in detector["attacks"].items()
    }
    known = [name for name in rows if name in system.provenance.attacks]
    groups = {"known": known, "unknown": [name for name in rows if name not in known], "all": list(rows)}
    rows |= {
        f"Mean, {group}": np.mean([rows[name] for name in names], axis=0) for group, names in groups.items() if names
    }
    print("| Attack | Detection EER | Spoof EER, no check | Spoof EER | Accepted |\n" + "|---" * 5 + "|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.2%}' for value in row)} |")
    for name, figures in (("No check", undefended), ("Joint", defended)):
        print(f"{name}: EER against non-targets {figures['eer']:.2%}, min a-DCF {figures['min_adcf']:.3f}")
    print(
        ", ".join(f"{key} accepted: {accepted.filter(key=key)['score'].mean():.2%}" for key in ("target", "nontarget"))
    )
    vetoed = clips.table.filter(key="bonafide")["score"] < system.recipe.decision.veto
    print(f"Bona fide clips called synthetic: {vetoed.mean():.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("spoof", type=Path)
    parser.add_argument("model", type=Path, nargs="?")
    main(**vars(parser.parse_args()))
