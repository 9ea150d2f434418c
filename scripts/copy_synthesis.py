"""Write the spoofs that the countermeasure trains on, each delivered as some real speech was.

    python scripts/copy_synthesis.py REAL.tsv SYNTHETIC.tsv OUT [--device cuda]

REAL.tsv is from `countermeasure_corpus.py`, and SYNTHETIC.tsv from `synthesise_speech.py`. Every real clip is
resynthesised by the neural codec Mimi, and some by other vocoders too. Such a copy has its original's voice, words,
room, length and level, and then passes through the codec that its original's corpus was stored in, so that only the
synthesis tells the two apart. Text-to-speech has no original, so it gets the codec of a random real clip, and most
often a microphone, a room and a noise floor. OUT gets FLAC files and `manifest.tsv`. This needs transformers.
"""

import argparse
import csv
import itertools
import multiprocessing
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import soundfile
import torch
from torch import Tensor

from earwitness.audio.source import Audio
from earwitness.augmentation import channels
from earwitness.augmentation.attacks import vocoded
from earwitness.augmentation.codecs import Codec
from earwitness.features.spectrum import mel_filters
from earwitness.spoofing.network.clips import Clip, read_clip

RATE, SECONDS = 16_000, 3.2
TAKES = 3  # of each text-to-speech clip
LENGTH = round(SECONDS * RATE)
COLUMNS = ["id", "path", "speaker", "session", "attack", "corpus"]
MIMI = os.environ.get("MIMI", "kyutai/mimi")  # or a folder with a copy
DELIVERY = {
    "librispeech": [Codec("opus", "libopus", RATE, 16_000, (("application", use),)) for use in ("voip", "audio")],
    "common-voice": [Codec("mp3", "libmp3lame", 48_000, bit_rate) for bit_rate in (48_000, 64_000)],
    "asterisk": [Codec("g722", "g722", RATE)],
}

Generator = np.random.Generator
Row = dict[str, str]


@cache
def mimi_network(device: torch.device) -> torch.nn.Module:
    from transformers import MimiModel

    return MimiModel.from_pretrained(MIMI, dtype=torch.float32).to(device).eval()


def at_length(clips: Tensor, length: int) -> Tensor:
    """Resample clips (B, N) to (B, length) through their spectra."""
    return torch.fft.irfft(torch.fft.rfft(clips), length) * length / clips.shape[1]


def mimi(clips: Tensor, rng: Generator) -> Tensor:
    """Encode and decode with 8 to 32 codebooks. Most batches are stretched first, which moves the artefacts."""
    stretch = rng.uniform(0.85, 1.35) if rng.random() < 0.6 else 1
    stretched = at_length(clips, 1920 * round(12.5 * SECONDS * stretch))  # Mimi has 12.5 frames a second at 24 kHz
    network, codebooks = mimi_network(clips.device), int(rng.choice([8, 12, 16, 24, 32, 32, 32]))
    codes = network.encode(stretched[:, None], num_quantizers=codebooks).audio_codes
    return at_length(network.decode(codes).audio_values[:, 0], clips.shape[1])


class Transform:
    """A short-time Fourier transform of a random size, with a quarter of that as its hop."""

    def __init__(self, clips: Tensor, rng: Generator) -> None:
        self.size, self.length = int(rng.choice([512, 640, 680, 744, 1024])), clips.shape[1]
        self.window = torch.hann_window(self.size, device=clips.device)

    def __call__(self, clips: Tensor) -> Tensor:
        return torch.stft(clips, self.size, window=self.window, return_complex=True)

    def inverse(self, spectra: Tensor) -> Tensor:
        return torch.istft(spectra, self.size, window=self.window, length=self.length)

    def with_magnitudes(self, magnitudes: Tensor, spectra: Tensor, iterations: int) -> Tensor:
        """Seek a signal with these magnitudes, from the phases of `spectra`, by Griffin-Lim with momentum."""
        previous = torch.zeros_like(spectra)
        for _ in range(iterations):
            consistent = self(self.inverse(magnitudes * spectra.sgn()))
            spectra, previous = consistent - 0.49 * previous, consistent
        return self.inverse(magnitudes * spectra.sgn())


def griffin_lim(clips: Tensor, rng: Generator) -> Tensor:
    """Invent the phases of a spectrogram, which most often has been through mel filters."""
    magnitudes = (transform := Transform(clips, rng))(clips).abs()
    if rng.random() < 0.6:
        filters = torch.tensor(mel_filters(int(rng.integers(64, 110)), transform.size, RATE, 0, RATE / 2).T).to(clips)
        mels, magnitudes = filters.T @ magnitudes, torch.ones_like(magnitudes)
        for _ in range(20):  # multiplicative updates, which keep the magnitudes positive
            magnitudes *= filters @ (mels / (filters.T @ magnitudes + 1e-9)) / (filters.sum(1, keepdim=True) + 1e-9)
    return transform.with_magnitudes(magnitudes, torch.randn_like(magnitudes, dtype=torch.cfloat), rng.integers(20, 80))


def guided(copies: Tensor, clips: Tensor, rng: Generator) -> Tensor:
    """Give copies their originals' energy in each mel band and frame, as a mel vocoder's output has."""
    transform = Transform(clips, rng)
    filters = torch.tensor(mel_filters(int(rng.integers(50, 100)), transform.size, RATE, 0, RATE / 2).T).to(clips)
    wanted = filters.T @ transform(clips).abs()
    for _ in range(rng.integers(1, 5)):
        spectra = transform(copies)
        gains = filters @ (wanted / (filters.T @ spectra.abs() + 1e-7)) / (filters.sum(1, keepdim=True) + 1e-9)
        copies = transform.inverse(spectra * gains)
    return copies


def resynthesised(clips: Tensor, rng: Generator) -> Iterator[tuple[str, Tensor]]:
    """Yield each kind of copy that a batch gets. The source-filter vocoder runs later, in `deliver`."""
    yield "mimi", (copies := mimi(clips, rng))
    yield "guided-mimi", guided(copies, clips, rng)
    if rng.random() < 0.4:
        yield "griffin-lim", griffin_lim(clips, rng)
    if rng.random() < 0.1:
        yield "source-filter", clips


def read(row: Row) -> np.ndarray | None:
    """Return a clip from where its speech starts, if it has any."""
    clip = read_clip(Audio(row["path"]))
    return clip.samples[:LENGTH] / np.float32(32_768) if isinstance(clip, Clip) else None


def recorded(samples: np.ndarray, rng: Generator) -> np.ndarray:
    """Give clean speech the microphone, the small room and the noise floor of an ordinary recording."""
    response = channels.microphone(RATE, rng)
    if rng.random() < 0.5:
        room = channels.room(RATE, rng)
        room[1:] *= rng.uniform(0.1, 0.6)
        response = channels.convolved(room, response)
    return channels.noisy(channels.convolved(samples, response), RATE, rng, rng.uniform(20, 50))


def deliver(job: tuple[Row, np.ndarray, Path, int]) -> Row:
    """Pass a spoof through its corpus's codec, write it, and return its row of the manifest."""
    row, samples, out, number = job
    rng = np.random.default_rng(number)
    if row["attack"] == "source-filter":
        samples = vocoded(samples, RATE, rng)
    elif "is_spoken" in row and rng.random() < 0.7:
        samples = recorded(samples, rng)
    if codecs := DELIVERY.get(row["corpus"]):
        samples = codecs[rng.integers(len(codecs))](samples, RATE, rng)
    name = f"{row['attack']}-{number:06}.flac"
    soundfile.write(out / name, samples * 0.7 / max(np.abs(samples).max(), 1e-9), RATE)
    return row | {"id": f"{row['corpus']}-{name}", "path": name}


def copies(rows: list[Row], clips: list[np.ndarray], device: str, rng: Generator) -> Iterator[tuple[Row, np.ndarray]]:
    order = rng.permutation([at for at, clip in enumerate(clips) if clip is not None])
    for batch in itertools.batched(order, 1 if device == "cpu" else 24, strict=False):
        padded = np.stack([np.pad(clips[at], (0, LENGTH - len(clips[at]))) for at in batch])
        padded *= rng.uniform(0.2, 0.9, (len(batch), 1)) / np.abs(padded).max(axis=1, keepdims=True).clip(1e-9)
        with torch.inference_mode():
            kinds = list(resynthesised(torch.from_numpy(padded).to(device), rng))
        for attack, made in kinds:
            for at, copy in zip(batch, made.cpu().numpy(), strict=True):
                yield rows[at] | {"attack": attack}, copy[: len(clips[at])]


def rows_of(manifest: Path) -> list[Row]:
    rows = pl.read_csv(manifest, separator="\t", infer_schema=False).to_dicts()
    return [row | {"path": str(manifest.parent / row["path"])} for row in rows]


def main(real: Path, synthetic: Path, out: Path, device: str) -> None:
    rng, originals = np.random.default_rng(0), rows_of(real)
    corpora = [row["corpus"] for row in originals]
    spoken = [row | {"corpus": rng.choice(corpora), "is_spoken": "yes"} for row in TAKES * rows_of(synthetic)]
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with multiprocessing.Pool() as pool, (out / "manifest.tsv").open("w", 1, "utf-8") as file:
        voices = [pair for pair in zip(spoken, pool.map(read, spoken), strict=True) if pair[1] is not None]
        spoofs = itertools.chain(voices, copies(originals, pool.map(read, originals), device, rng))
        writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore", delimiter="\t", lineterminator="\n")
        writer.writeheader()
        jobs = ((row, samples, out, number) for number, (row, samples) in enumerate(spoofs))
        writer.writerows(pool.imap(deliver, jobs, 8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("real", "synthetic", "out"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--device", default="cpu")
    main(**vars(parser.parse_args()))
