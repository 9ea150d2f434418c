"""A spoof detector's figures on generators and corpora that it never met, on partial fakes, and its speed.

    python benchmarks/countermeasure.py SETS SPOOF [MODEL] [--part test]

SETS is what `scripts/countermeasure_corpus.py` wrote, and SPOOF holds eval.tsv, trials.txt and enroll.txt. Settings
may be chosen by `--part held-out`, and never by the test part.
"""

import argparse
import logging
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

import earwitness as ew
from earwitness.augmentation.channels import match_level
from earwitness.runtime.threads import run_task

RATE = 16_000
DOUBT = -1.2  # below which the default spoof share allows no accept
RELATIVES = ["Mimi", "StyleTTS2", "VITS"]  # training has this codec, and Kokoro and Piper are networks of these kinds
KNOWN_ATTACKS = ["S1", "S2", "S3", "S4", "S5"]


def separation(bona_fide: np.ndarray, spoofs: np.ndarray, veto: float) -> str:
    cllr = (np.logaddexp(0, -bona_fide).mean() + np.logaddexp(0, spoofs).mean()) / (2 * np.log(2))
    figures = f"{ew.Roc(bona_fide, spoofs).eer():.1%} | {cllr:.2f}"
    return f"{len(spoofs)} | {figures} | {np.mean(spoofs < veto):.0%} | {np.mean(spoofs < DOUBT):.0%}"


def generators(system: ew.System, manifest: Path) -> None:
    """Print the figures of all the pages' fakes, and of each page's and each common generator's, against all real."""
    table = pl.read_csv(manifest, separator="\t").with_columns(llr=system.detect(manifest).values)
    real, fakes = table.filter(attack="bonafide")["llr"].to_numpy(), table.filter(pl.col("attack") != "bonafide")
    left_out, veto = fakes.filter(~pl.col("attack").is_in(RELATIVES)), system.recipe.decision.veto
    parts = {"All": fakes, "Left out": left_out}
    parts |= {f"Page {name}": part for (name,), part in sorted(left_out.partition_by("corpus", as_dict=True).items())}
    parts |= {
        name: part for (name,), part in sorted(fakes.partition_by("attack", as_dict=True).items()) if len(part) > 20
    }
    print("| Fakes | Clips | EER | Cllr | Vetoed | Below −1.2 |\n" + "|---" * 6 + "|")
    for name, part in parts.items():
        print(f"| {name} | {separation(real, part['llr'].to_numpy(), veto)} |")
    print(f"\nThe highest ratio of a fake is {fakes['llr'].max():+.1f}.\n")
    print("| Real speech | Clips | Vetoed | Below −1.2 | Median ratio |\n" + "|---" * 5 + "|")
    real_row("the pages", real, veto)


def real_row(name: str, llrs: np.ndarray, veto: float) -> None:
    shares = f"{np.mean(llrs < veto):.1%} | {np.mean(llrs < DOUBT):.1%}"
    print(f"| {name} | {len(llrs)} | {shares} | {np.median(llrs):+.1f} |", flush=True)


def spliced(system: ew.System, spoof: Path, trials: int = 100) -> None:
    """Put 3 s of a known attack on a speaker into 9 s of their own speech, and compare that with their enrolment."""
    recordings, clips = {r.id: r for r in ew.read_corpus(spoof / "eval.tsv")}, defaultdict(list)
    for model, test, key, attack in map(str.split, (spoof / "trials.txt").read_text("utf-8").splitlines()):
        if key == "target" or attack in KNOWN_ATTACKS:
            clips[model, key].append(recordings[test].audio)
    enrolment = {line.split()[0]: line.split()[1] for line in (spoof / "enroll.txt").read_text("utf-8").splitlines()}
    models = [model for model in enrolment if len(clips[model, "target"]) >= 4 and clips[model, "spoof"]]
    rng, outcomes = np.random.default_rng(0), []
    for model in np.resize(rng.permutation(models), trials):
        real = [clips[model, "target"][at].head(RATE, 3) for at in rng.permutation(len(clips[model, "target"]))[:4]]
        fake = clips[model, "spoof"][rng.integers(len(clips[model, "spoof"]))].head(RATE, 3)
        mixed, known = list(real), recordings[enrolment[model]].audio.head(RATE, 30)
        place = rng.integers(4)
        mixed[place] = match_level(fake, real[place])
        verdicts = [system.compare((known, RATE), (np.concatenate(parts), RATE)) for parts in (real, mixed)]
        is_found = any(s.start < 3 * place + 3 and s.end > 3 * place for s in verdicts[1].suspect)
        outcomes.append([*map(bool, verdicts), is_found])
    unspliced, accepted, found = np.mean(outcomes, axis=0)
    print(
        f"\nOf {trials} spliced tests, {accepted:.0%} are accepted and {found:.0%} vetoed with the right stretch named."
    )
    print(f"With real speech in the fake's place, {unspliced:.0%} are accepted.")


def speed(system: ew.System, manifest: Path) -> None:
    """Time `detect` on one core, from samples in memory to ratios."""
    clips = [recording.audio.read(RATE) for recording in ew.read_corpus(manifest)[:100]]
    for name, signals in {"clips": clips, "one long recording": [np.concatenate(clips)]}.items():
        corpus = [ew.Recording(str(at), ew.Audio((signal, RATE))) for at, signal in enumerate(signals)]
        with threadpool_limits(1):
            start = time.perf_counter()
            run_task(1, lambda: False, system.detect, corpus)
        print(f"{name}: {sum(map(len, clips)) / RATE / (time.perf_counter() - start):.0f} times real time on one core")


def main(sets: Path, spoof: Path, model: Path | None, part: str) -> None:
    system = ew.load(model)
    generators(system, fakes := sets / f"{part}-fakes.tsv")
    for manifest in sorted(set(sets.glob(f"{part}-*.tsv")) - {fakes}):
        real_row(manifest.stem.removeprefix(f"{part}-"), system.detect(manifest).values, system.recipe.decision.veto)
    if part == "test":
        spliced(system, spoof)
    speed(system, fakes)


if __name__ == "__main__":
    logging.getLogger("earwitness").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("spoof", type=Path)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--part", choices=["held-out", "test"], default="test")
    main(**vars(parser.parse_args()))
