"""Training at the paper's size, on ten times the corpus, and on a cluster.

    python benchmarks/scale.py SPEECH WORK [paper] [tenfold] [cluster]

`tenfold` writes 14 GB of WAV: the corpus, and nine augmentations of it at other speeds, which count as other speakers.
"""

import argparse
import logging
import os
import signal
import threading
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from against_kaldi import as_wav
from processes import earwitness

import earwitness as ew
from earwitness.augmentation.corpus import Augmentation

BASELINE = "--recipe", "baseline"


def report(title: str, *arguments: object) -> tuple[float, float]:
    seconds, gigabytes = earwitness("train", *arguments, *BASELINE, quiet=False)
    print(f"| {title} | {seconds:.0f} s | {gigabytes:.2f} GB |", flush=True)
    return seconds, gigabytes


def paper(speech: Path, work: Path) -> None:
    sizes = "--set", "ubm.components=2048", "--set", "extractor.rank=400"
    report("2,048 Gaussians, rank 400", speech / "train.tsv", *sizes, "--out", work / "paper.safetensors")


def tenfold(speech: Path, work: Path) -> None:
    plain = as_wav(ew.read_corpus(speech / "train.tsv"), work / "wav/train.tsv")
    recordings = list(originals := ew.read_corpus(plain))
    for recording, speed in product(originals, (0.84, 0.88, 0.92, 0.96, 1.02, 1.06, 1.1, 1.14, 1.18)):
        audio = replace(recording.audio, effect=Augmentation((0,), 3600, "none", speed))
        recordings.append(
            ew.Recording(
                f"{recording.id}-{speed}", audio, f"{recording.speaker}-{speed}", recording.session, recording.gender
            )
        )
    corpora = {"The corpus": plain, "Ten times as much": as_wav(recordings, work / "wav/tenfold.tsv")}
    once, ten = (report(title, data, "--out", work / "model.safetensors") for title, data in corpora.items())
    print(f"| Ratio | {ten[0] / once[0]:.1f} | {ten[1] / once[1]:.2f} |")


def cluster(speech: Path, work: Path) -> None:
    data = as_wav(ew.read_corpus(speech / "train.tsv"), work / "wav/train.tsv")
    models = {name: work / f"{name}.safetensors" for name in ("threads", "workers", "killed")}
    report("One process, two threads", data, "--out", models["threads"])
    report("Two workers of one thread", data, "--out", models["workers"], "--cluster", "local")
    train_through_a_kill(data).save(models["killed"])

    lists = speech / "eval/5s.tsv", speech / "eval/trials.txt", speech / "eval/enroll.txt"
    scores = {name: ew.load(path).score(*lists) for name, path in models.items()}
    print("EER:", *(f"{name} {ew.evaluate(scored).eer:.4%}" for name, scored in scores.items()))
    for first, second in [("threads", "workers"), ("workers", "killed")]:
        print(
            f"{first} and {second} differ by at most {np.abs(scores[first].values - scores[second].values).max():.1e}"
        )


def train_through_a_kill(data: Path) -> ew.System:
    """One of the two workers is killed two seconds into the subspace's iterations."""
    import distributed

    class Killer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage().startswith("Statistics"):
                threading.Timer(2, os.kill, [min(client.run(os.getpid).values()), signal.SIGKILL]).start()

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as client:
        (log := logging.getLogger("earwitness")).setLevel(logging.INFO)
        log.addHandler(killer := Killer())
        start, before = time.perf_counter(), set(client.run(os.getpid).values())
        system = ew.train(data, recipe="baseline", cluster=client)
        print(f"| The same, with one killed | {time.perf_counter() - start:.0f} s | |")
        assert before - set(client.run(os.getpid).values())
        log.removeHandler(killer)
    return system


if __name__ == "__main__":
    rows = {row.__name__: row for row in (paper, tenfold, cluster)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", type=rows.get, metavar="ROW")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for row in arguments.rows or rows.values():
        row(arguments.speech.resolve(), arguments.work.resolve())
