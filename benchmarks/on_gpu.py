"""Train and score on a GPU and on the same machine's cores, and compare the times and the scores.

    python benchmarks/on_gpu.py SPEECH [baseline] [paper] [jfa] [--train MANIFEST] [--device cuda]

A small training on each device comes first, so that no row pays for compiling loops or for starting CUDA. The time of
each stage goes to standard error.
"""

import argparse
import logging
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import earwitness as ew
from earwitness.augmentation.voices import simulate
from earwitness.runtime.threads import thread_count

SYSTEMS = {
    "baseline": {},
    "paper": {"ubm.components": 2048, "extractor.rank": 400},
    "jfa": {"extractor.session_rank": 100},
}


def timed[Result](function: Callable[..., Result], *arguments: object, **options: object) -> tuple[Result, float]:
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def warm_up(device: str) -> None:
    voices = simulate(20, sessions=3, files=1, seconds=3, seed=1)
    settings = {"ubm.components": 16, "extractor.rank": 10, "calibration.folds": 0}
    for name in ("cpu", device):
        ew.train(voices, recipe="baseline", settings=settings, device=name)


def compare(name: str, corpus: Path, speech: Path, device: str) -> None:
    """Print a row for each device, and how far their scores are apart."""
    lists = speech / "eval/5s.tsv", speech / "eval/trials.txt", speech / "eval/enroll.txt"
    scores = {}
    for where in (device, "cpu"):
        if is_card := where.startswith("cuda"):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(where)
        system, training = timed(ew.train, corpus, recipe="baseline", settings=SYSTEMS[name], device=where)
        scores[where], scoring = timed(system.score, *lists, device=where)
        peaks = (torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved)
        memory = " / ".join(f"{peak(where) / 1e9:.1f}" for peak in peaks) + " GB" if is_card else ""
        eer = ew.evaluate(scores[where]).eer
        print(f"| {name} | {where} | {training:.1f} s | {scoring:.1f} s | {eer:.3%} | {memory} |", flush=True)
    others = {"the CPU's model on the device": system.score(*lists, device=device), "the two models": scores[device]}
    for title, other in others.items():
        gaps = np.abs(other.values - scores["cpu"].values)
        print(f"{name}, {title}: LLRs differ by {gaps.mean():.1e} on average and {gaps.max():.1e} at most", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("systems", nargs="*", metavar="SYSTEM", help=", ".join(SYSTEMS))
    parser.add_argument("--train", type=Path, help="the corpus to train on, in place of SPEECH/train.tsv")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    if unknown := set(arguments.systems) - set(SYSTEMS):
        parser.error(f"no such system: {', '.join(sorted(unknown))}")
    warm_up(arguments.device)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("earwitness").setLevel(logging.INFO)
    card = torch.cuda.get_device_name(arguments.device) if arguments.device.startswith("cuda") else "No GPU"
    print(f"{card}, PyTorch {torch.__version__}, {thread_count()} threads")
    print("| System | Device | Training | Scoring | EER | Peak on the card, used / reserved |", flush=True)
    for name in arguments.systems or SYSTEMS:
        compare(name, arguments.train or arguments.speech / "train.tsv", arguments.speech, arguments.device)
