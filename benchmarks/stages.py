"""Each stage's share of the machine's float32 matrix-product rate.

    python benchmarks/stages.py MANIFEST MODEL

A stage's rate is the operations that its equations need, over the time it takes on all cores with everything
around it included. The machine's rate is that of one large product on the same cores, in the same run.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import earwitness as ew
from earwitness.backend.scoring import plda_sides
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace, maximise, rebased, standard_basis
from earwitness.extractors.ubm import em_step
from earwitness.runtime.threads import even_slices, map_shards, sum_shards, thread_count

RECORDINGS_A_SHARD = 256


def fastest(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def main(manifest: Path, model: Path) -> None:
    system, shards = ew.load(model), 2 * thread_count()
    main = next(iter(system.model.subsystems.values()))
    extractor, plda = main.extractor, main.backend.plda
    front_end, ubm, subspace = extractor.front_end, extractor.ubm, extractor.subspace.prepared()
    audio = [recording.audio for recording in ew.read_corpus(manifest)][-shards * RECORDINGS_A_SHARD :]
    parts = even_slices(len(audio), RECORDINGS_A_SHARD, shards)

    def features() -> list[list[np.ndarray]]:
        return list(map_shards(lambda part: list(map(front_end, audio[part])), parts))

    def statistics_of(shard: list[np.ndarray]) -> Statistics:
        return Statistics.of(shard, ubm, extractor.pruning)

    frames = features()
    speech = np.concatenate([recording for shard in frames for recording in shard])
    statistics = list(map_shards(statistics_of, frames))
    accumulators = sum_shards(subspace.accumulate, statistics)
    (components, size, rank), count, square = (subspace.loadings.shape, len(audio), np.ones((3000, 3000), np.float32))
    models, tests = np.ones((680, len(plda.mean))), np.ones((6501, len(plda.mean)))

    fft = 1 << (round(front_end.window_ms * front_end.sample_rate / 1000) - 1).bit_length()
    windows = sum(len(front_end.statics(recording)) for recording in audio)
    aligning = 2 * len(speech) * (2 * size + 1) * components
    products = components * rank * (rank + 1) + 2 * components * size * rank
    stages = {
        "Reading and features": (
            windows * (2.5 * fft * np.log2(fft) + 2 * fft + 2 * front_end.filters * front_end.cepstra),
            features,
        ),
        "UBM step": (
            aligning,
            lambda: em_step(ubm, speech, np.arange(len(speech)), np.full(size, 1e-6), extractor.pruning),
        ),
        "Statistics": (aligning, lambda: list(map_shards(statistics_of, frames))),
        "Subspace E-step": (count * (2 * products + rank**3), lambda: sum_shards(subspace.accumulate, statistics)),
        "Subspace M-step": (
            components * (rank**3 / 3 + 6 * size * rank**2),
            lambda: Subspace(
                rebased(
                    new := maximise(accumulators.weighted, accumulators.cross),
                    standard_basis(new, np.eye(rank), ubm.weights),
                )
            ).prepared(),
        ),
        "I-vectors": (count * (products + rank**3 / 3), lambda: list(map_shards(subspace.posterior, statistics))),
        "PLDA scores (float64)": (
            2 * 680 * 6501 * (2 * plda.loadings.shape[1] + 1),
            lambda: plda_sides(plda, models, tests).matrix(),
        ),
    }

    machine = 2 * len(square) ** 3 / fastest(lambda: square @ square, repeats=10)
    print(f"Machine: {machine / 1e9:.0f} GFLOP/s\n\n| Stage | Seconds | GFLOP/s | Share |\n|---|---|---|---|")
    for name, (operations, work) in stages.items():
        seconds = fastest(work)
        rate = operations / seconds
        print(f"| {name} | {seconds:.2f} | {rate / 1e9:.0f} | {rate / machine:.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("model", type=Path)
    main(**vars(parser.parse_args()))
