"""Compare the front end's compiled FFT with `scipy.fft` and a matrix product, in CPU time on one thread.

    python benchmarks/front_end.py SPEECH [--recordings 200]

Both turn the same samples into filter outputs. The library version is given every advantage: float32, a compiled
loop for the windows, reused buffers, and the best of several block sizes. The times are set against that of embedding
the same recordings from WAV files with a `baseline` model, which is trained on them first.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numba
import numpy as np
import scipy.fft
import soundfile
from threadpoolctl import threadpool_limits

import earwitness as ew
from earwitness.features.analysis import POWER_FLOOR, Analysis, analyse
from earwitness.features.spectrum import framed, mel_filters, taper

RATE, WINDOW, HOP, FFT_SIZE = 16_000, 400, 160, 512
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
REPEATS = 5


@numba.njit(fastmath=True)
def cut_windows(samples: np.ndarray, analysis: Analysis, windows: np.ndarray, variances: np.ndarray) -> None:
    """Fill each row of `windows` with a centred, pre-emphasised and tapered frame, and measure its variance."""
    window, preemphasis = analysis.window, analysis.preemphasis
    for t in range(len(variances)):
        frame, row = samples[t * analysis.hop : t * analysis.hop + len(window)], windows[t]
        mean = squares = np.float32(0)
        for i in range(len(frame)):
            mean += frame[i]
        mean /= np.float32(len(frame))
        for i in range(len(frame)):
            squares += (frame[i] - mean) * (frame[i] - mean)
        row[0] = window[0] * (frame[0] - mean - preemphasis * (frame[0] - mean))
        for i in range(len(frame) - 1):
            row[i + 1] = window[i + 1] * (frame[i + 1] - mean - preemphasis * (frame[i] - mean))
        variances[t] = squares / len(frame)


@numba.njit(fastmath=True)
def square_magnitudes(spectra: np.ndarray, powers: np.ndarray) -> None:
    """Fill `powers` with |X|²."""
    for t in range(len(spectra)):
        for k in range(spectra.shape[1]):
            powers[t, k] = spectra[t, k].real * spectra[t, k].real + spectra[t, k].imag * spectra[t, k].imag


def analyse_with_scipy(samples: np.ndarray, analysis: Analysis, outputs: np.ndarray, block_size: int) -> None:
    """Do what `analyse` does, `block_size` frames at a time."""
    windows, powers = (np.zeros((block_size, width), np.float32) for width in (FFT_SIZE, FFT_SIZE // 2 + 1))
    filters = np.ascontiguousarray(analysis.filters.T)
    for first in range(0, len(outputs), block_size):
        block = outputs[first : first + block_size]
        cut_windows(samples[first * analysis.hop :], analysis, windows, block[:, 0])
        square_magnitudes(scipy.fft.rfft(windows[: len(block)]), powers)
        np.matmul(powers[: len(block)], filters, out=block[:, 1:])
    outputs += np.float32(POWER_FLOOR)


def least_cpu_seconds(jobs: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Run the jobs in turn, several times over, and return the least CPU time of each."""
    least = dict.fromkeys(jobs, np.inf)
    for _ in range(REPEATS):
        for name, job in jobs.items():
            start = time.process_time()
            job()
            least[name] = min(least[name], time.process_time() - start)
    return least


def main(speech: Path, recordings: int, folder: Path) -> None:
    corpus = ew.read_corpus(speech / "train.tsv")
    signals, files = [], []
    for number, recording in enumerate(corpus[:: max(1, len(corpus) // recordings)]):
        signals.append(recording.audio.read(RATE))
        soundfile.write(path := folder / f"{number}.wav", signals[-1], RATE)
        files.append(replace(recording, audio=ew.Audio.of(path)))
    system = ew.train(files, recipe="baseline", settings={"calibration.folds": 0, "extractor.iterations": 1})

    front_end = system.recipe.features
    filters = mel_filters(front_end.filters, FFT_SIZE, RATE, front_end.low_hz, front_end.high_hz)
    analysis = Analysis.of(HOP, front_end.preemphasis, taper(front_end.taper, WINDOW), filters)

    def filter_outputs(method: Callable[..., None]) -> list[np.ndarray]:
        outputs = []
        for signal in signals:
            samples, frames = next(framed([signal], WINDOW, HOP))
            outputs.append(np.empty((frames, 1 + len(filters)), np.float32))
            method(samples, analysis, outputs[-1])
        return outputs

    library = {
        f"scipy.fft, {size} frames a block": partial(analyse_with_scipy, block_size=size) for size in BLOCK_SIZES
    }
    methods = {"Compiled pass": analyse, **library}
    expected, found = (np.log(np.vstack(filter_outputs(method))) for method in list(methods.values())[:2])
    jobs = {name: partial(filter_outputs, method) for name, method in methods.items()}
    seconds = least_cpu_seconds(jobs | {"embedding": partial(system.embed, files)})
    embedding = seconds.pop("embedding")

    print(f"{len(files)} recordings, {sum(map(len, signals)) / RATE / 60:.0f} minutes, embedded in {embedding:.2f} s")
    print(f"The log outputs differ by {np.abs(found - expected).mean():.1e} on average.\n")
    print("| Analysis | CPU time | Share of embedding | Embedding would take |\n|---|---|---|---|")
    for name, cost in seconds.items():
        whole = embedding - seconds["Compiled pass"] + cost
        print(f"| {name} | {cost:.3f} s | {cost / whole:.0%} | {whole / embedding - 1:+.0%} |")


if __name__ == "__main__":
    os.environ["EARWITNESS_THREADS"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--recordings", type=int, default=200)
    with tempfile.TemporaryDirectory() as temporary, threadpool_limits(1):
        main(**vars(parser.parse_args()), folder=Path(temporary))
