"""Copy an evaluation manifest with every test window passed through another channel.

    python benchmarks/other_channel.py DATA.tsv OUT     writes OUT/mismatch.tsv and its WAV files

Rows with no end time, which are the enrolments, stay as they are. The others get a telephone line, a noisy room and
another microphone in turn. This is for testing only, and shares no code with the channels that training simulates.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import soundfile as sf
from scipy import signal

RATE = 16000


def telephone(x, rng):
    band = signal.butter(4, [300, 3400], "bandpass", fs=RATE, output="sos")
    x = signal.resample_poly(signal.sosfilt(band, x), 1, 2)
    x /= 2 * abs(x).max()
    level = np.round(np.log1p(255 * abs(x)) / np.log(256) * 127) / 127
    return signal.resample_poly(np.sign(x) * (256**level - 1) / 255, 2, 1)


def room(x, rng):
    times = np.arange(RATE // 2) / RATE
    tail = rng.normal(size=len(times)) * 10 ** (-3 * times / rng.uniform(0.2, 0.5)) * (times > 0.004)
    x = x + 0.6 * signal.fftconvolve(x, tail / np.linalg.norm(tail))[: len(x)]
    noise = signal.lfilter([1], [1, -0.9], rng.normal(size=len(x)))
    return x + noise * x.std() / noise.std() * 10 ** (-rng.uniform(12, 20) / 20)


def microphone(x, rng):
    gains = 10 ** (rng.uniform(-8, 8, 7) / 20)
    taps = signal.firwin2(257, [0, 200, 500, 1000, 2000, 4000, 8000], gains, fs=RATE)
    return signal.fftconvolve(x, taps, "same")


def main(manifest: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with manifest.open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for i, row in enumerate(rows):
        source = (manifest.parent / row["path"]).resolve()
        row["path"], row["channel"] = str(source), "original"
        if row["end"]:
            start, stop = (round(float(row[k]) * RATE) for k in ("start", "end"))
            channel = (telephone, room, microphone)[i % 3]
            x = channel(sf.read(source, start=start, stop=stop)[0], rng)
            row.update(path=row["id"] + ".wav", start="", end="", channel=channel.__name__)
            sf.write(out / row["path"], x / abs(x).max() * rng.uniform(0.1, 0.9), RATE, "PCM_16")
    with (out / "mismatch.tsv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="\t", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
