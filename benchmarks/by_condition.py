"""Verdicts at the default threshold, on the sets of trials that `conditions.py` writes.

    python benchmarks/by_condition.py CONDITIONS [MODEL] [--compare prompt]

A trial counts as accepted as `earwitness verify` would have it: its ratio passes the threshold, and both sides have
enough speech. The last two columns leave the spoof check out. The sets named by --compare are also run through
`compare`, which can cut out a stretch that both sides share, with every target and every fifth impostor.
Choose nothing by these figures.
"""

import argparse
import logging
from pathlib import Path

import numpy as np

import earwitness as ew


def rates(accepted: np.ndarray, is_target: np.ndarray) -> str:
    return f"{accepted[~is_target].mean():.2%} | {accepted[is_target].mean():.0%}"


def main(conditions: Path, model: Path | None, compare: list[str]) -> None:
    system, threshold, medians = ew.load(model), ew.Costs().threshold, []
    print("| Condition | No speech | Called synthetic | EER | Impostors | Targets | Impostors | Targets |")
    print("|---" * 8 + "|")
    for folder in sorted(path.parent for path in conditions.glob("*/trials.txt")):
        embeddings = system.embed(folder / "all.tsv")
        scores = system.score(embeddings, folder / "trials.txt", folder / "enroll.txt")
        table, enough = (
            scores.table,
            embeddings.ids[embeddings.seconds >= system.recipe.decision.least_seconds_to_accept],
        )
        is_target = (table["key"] == "target").to_numpy()
        has_enough = (table["model"].is_in(enough.tolist()) & table["test"].is_in(enough.tolist())).to_numpy()
        voices = table["speaker_llr"].to_numpy()
        joint, speaker = ((llrs >= threshold) & has_enough for llrs in (scores.values, voices))
        synthetic = np.mean(embeddings.genuine < system.recipe.decision.veto)
        eer = ew.Roc(voices[is_target], voices[~is_target]).eer()
        figures = f"{np.mean(embeddings.seconds == 0):.1%} | {synthetic:.1%} | {eer:.1%}"
        print(f"| {folder.name} | {figures} | {rates(joint, is_target)} | {rates(speaker, is_target)} |", flush=True)
        medians.append(joint[is_target].mean())
        if folder.name in compare:
            tried = is_target | (np.cumsum(~is_target) % 5 == 0)
            pairs = table.filter(tried).select("model", "test").rows()
            accepted = np.array([bool(system.compare(*(folder / f"{name}.wav" for name in pair))) for pair in pairs])
            print(f"| {folder.name}, by `compare` | | | | {rates(accepted, is_target[tried])} | | |", flush=True)
    print(f"\nThe median condition accepts {np.median(medians):.0%} of targets.")


if __name__ == "__main__":
    logging.getLogger("earwitness").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("conditions", type=Path)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--compare", action="append", default=[], metavar="CONDITION")
    main(**vars(parser.parse_args()))
