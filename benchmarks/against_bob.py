"""Time JFA's training beside bob.learn.em's, on the same statistics, in one run.

    python3 -m venv BOB && BOB/bin/pip install "scikit-learn<1.6" bob.learn.em
    python benchmarks/against_bob.py SPOOF_TRAIN.tsv BOB/bin/python

The statistics are of real recordings, and each (speaker, attack) is a class. Both sides are timed from statistics in
memory to trained subspaces, for the same number of iterations, with every core free to them. Bob trains V, then U,
and then a diagonal term that earwitness's model lacks; that last part is timed apart and left out of the ratio.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def time_bob(path: str) -> None:
    """Print the seconds that Bob takes for V and U, and for the whole fit. This runs in Bob's environment."""
    from bob.learn.em import GMMMachine, GMMStats, JFAMachine

    saved = dict(np.load(path))
    ubm = GMMMachine(len(saved["weights"]), weights=saved["weights"])
    ubm.means, ubm.variances = saved["means"], saved["variances"]
    statistics = []
    for counts, first in zip(saved["counts"].astype(float), saved["first"], strict=True):
        recording = GMMStats(*ubm.means.shape)
        recording.n, recording.t = counts, round(counts.sum())
        recording.sum_px = first * np.sqrt(ubm.variances) + counts[:, None] * ubm.means
        statistics.append(recording)

    class Timed(JFAMachine):
        def finalize_u(self, *arguments, **options):
            self.subspaces_trained = time.perf_counter()
            return super().finalize_u(*arguments, **options)

    rank, session_rank, iterations = map(int, saved["sizes"])
    machine, start = Timed(ubm=ubm, r_U=session_rank, r_V=rank, em_iterations=iterations), time.perf_counter()
    machine.fit(statistics, saved["classes"])
    print(machine.subspaces_trained - start, time.perf_counter() - start)


def main() -> None:
    from dataclasses import replace

    import earwitness as ew
    from earwitness.extractors.settings import ExtractorSettings, UbmSettings
    from earwitness.extractors.statistics import Statistics
    from earwitness.extractors.subspace_training import train_subspace
    from earwitness.extractors.ubm import train_gmm
    from earwitness.runtime.threads import map_shards

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("bob", help="the Python of Bob's environment")
    for name, value in {"speakers": 8, "components": 512, "rank": 150, "session-rank": 100, "iterations": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    arguments = parser.parse_args()

    corpus = ew.read_corpus(arguments.manifest)
    speakers = sorted({recording.speaker for recording in corpus})[: arguments.speakers]
    corpus = sorted(
        (recording for recording in corpus if recording.speaker in speakers), key=lambda recording: recording.speaker
    )
    frames = list(map_shards(ew.load_recipe("dhanush-jfa").features, [recording.audio for recording in corpus]))
    ubm = train_gmm(np.concatenate(frames), UbmSettings(components=arguments.components))
    classes = np.unique([f"{recording.speaker} {recording.attack}" for recording in corpus], return_inverse=True)[1]
    statistics = replace(Statistics.of(frames, ubm, 0.01), groups=classes[:, None])
    shards = [statistics[np.isin([recording.speaker for recording in corpus], speakers[at::4])] for at in range(4)]

    sizes = {name: getattr(arguments, name) for name in ("rank", "session_rank", "iterations")}
    start = time.perf_counter()
    train_subspace(shards, ubm, ExtractorSettings(**sizes, ridge=0))
    ours = time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/statistics.npz"
        model = {"weights": ubm.weights, "means": ubm.means, "variances": ubm.covariances, "sizes": [*sizes.values()]}
        np.savez(path, counts=statistics.counts, first=statistics.first, classes=classes, **model)
        printed = subprocess.check_output([arguments.bob, __file__, "--bob", path], text=True)
    subspaces, whole = map(float, printed.split()[-2:])
    print(f"{len(corpus):,} recordings in {classes.max() + 1} classes, {len(ubm.weights)} Gaussians, {sizes}")
    print(f"earwitness {ours:.2f} s, Bob {subspaces:.1f} s ({whole:.1f} s in all): {subspaces / ours:.1f} times")


if __name__ == "__main__":
    time_bob(sys.argv[2]) if sys.argv[1:2] == ["--bob"] else main()
