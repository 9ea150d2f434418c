"""Time and peak memory of whole commands on a three-hour recording and on ten million trials.

    python benchmarks/large_inputs.py SPEECH WORK

The recording is training speech end to end. The trials have ids as long as VoxCeleb's, and random scores.
"""

import argparse
import os
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

RATE, HOURS, MODELS, TESTS = 16_000, 3, 2000, 5000


def make(speech: Path, work: Path) -> None:
    import numpy as np
    import polars as pl
    import soundfile

    import earwitness as ew

    with soundfile.SoundFile(work / "long.wav", "w", RATE, 1) as file:
        for samples in cycle(each.audio.read(RATE) for each in ew.read_corpus(speech / "train.tsv")[-500:]):
            file.write(samples[: HOURS * 3600 * RATE - file.frames])
            if file.frames == HOURS * 3600 * RATE:
                break
    rng, (models, tests) = np.random.default_rng(0), np.indices((MODELS, TESTS)).reshape(2, -1)
    names, is_target = (
        pl.Series([f"id{at:05}/x6uYqmx31kE/00001.wav" for at in range(MODELS + TESTS)]),
        rng.random(len(tests)) < 0.01,
    )
    pairs = pl.DataFrame({"model": names.gather(models), "test": names.gather(MODELS + tests)})
    key = pairs.with_columns(key=pl.Series(["nontarget", "target"]).gather(is_target.astype(int)))
    key.write_csv(work / "key", separator=" ", include_header=False)
    key[rng.permutation(len(key))].write_csv(work / "shuffled", separator=" ", include_header=False)
    ew.Scores(pairs.with_columns(score=rng.normal(4 * is_target, 1))).save(work / "scores")


def measure(title: str, *arguments: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "earwitness", "-q", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"| {title} | {time.perf_counter() - start:.1f} s | {usage.ru_maxrss * 1024 / 1e9:.2f} GB |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--make", action="store_true", help="only make the inputs")
    speech, work, only_make = vars(parser.parse_args()).values()
    work.mkdir(parents=True, exist_ok=True)
    if only_make:
        make(speech, work)
        sys.exit()
    if not (work / "scores").exists():  # in a process of its own, since a child starts with its parent's peak memory
        subprocess.run([sys.executable, __file__, speech, work, "--make"], check=True)
    measure("Embed three hours", "embed", work / "long.wav", "--out", work / "long.npz")
    measure("Evaluate, key in the same order", "evaluate", work / "scores", "--key", work / "key")
    measure("Evaluate, key shuffled", "evaluate", work / "scores", "--key", work / "shuffled")
