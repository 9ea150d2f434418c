"""How long a verdict takes: as a whole process, and in a warm one among many voiceprints.

python benchmarks/latency.py SPEECH [--model MODEL] [--voiceprints 100000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from every_command import drawn_like

import earwitness as ew

RATE = 16_000


def seconds(work: Callable[[int], object], repeats: int = 1) -> float:
    """Return the median time of `work(0)`, `work(1)`, ..."""
    times = []
    for at in range(repeats):
        start = time.perf_counter()
        work(at)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def main(speech: Path, model: Path | None, voiceprints: int, folder: Path) -> None:
    windows = [recording for recording in ew.read_corpus(speech / "eval/10s.tsv") if recording.audio.end][::50]
    for at, window in enumerate(windows):
        soundfile.write(folder / f"{at}.wav", samples := window.audio.read(RATE), RATE)
        soundfile.write(folder / f"short{at}.wav", samples[: 5 * RATE], RATE)

    def command(*arguments: object, **environment: str) -> None:
        words = [sys.executable, "-m", "earwitness", *map(str, arguments), *(["--model", str(model)] if model else [])]
        assert subprocess.run(words, capture_output=True, env=os.environ | environment).returncode != 2

    def compare(at: int, **environment: str) -> None:
        command("compare", folder / f"{at}.wav", folder / f"{at + 1}.wav", **environment)

    print(f"compare, first run: {seconds(lambda at: compare(at, NUMBA_CACHE_DIR=str(folder / 'numba'))):.1f} s")
    print(f"compare: {seconds(compare, 9):.2f} s")

    store, rng = ew.Voiceprints(folder / "store", system := ew.load(model)), np.random.default_rng(0)
    store.enroll_embeddings(drawn_like(system.embed(windows), voiceprints, rng))
    print(f"the store: {store.path.stat().st_size / 1e6:.0f} MB")
    print(
        f"enroll: {1000 * seconds(lambda at: store.enroll(f'real {at}', folder / f'{at}.wav', force=True), 30):.1f} ms"
    )
    print(
        f"verify 5 s: {1000 * seconds(lambda at: store.verify(f'real {at}', folder / f'short{at + 1}.wav'), 30):.1f} ms"
    )
    print(f"identify 5 s: {1000 * seconds(lambda at: store.identify(folder / f'short{at}.wav'), 30):.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--voiceprints", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as temporary:
        main(**vars(parser.parse_args()), folder=Path(temporary))
