"""Compute the pools of mel energies that `train_speech_activity.py` mixes its examples from.

    python scripts/prepare_speech_activity.py POOLS --speech FOLDER --synthetic FOLDER --music FOLDER
        --noises FOLDER --rooms FOLDER --soundfont FILE.sf2 --teacher silero_vad_16k_sequence.onnx

Every file under each folder is read. A pool is one array (T, 65): each frame's 64 mel energies, scaled so that every
clip is about as loud, and its label. Pools that exist are kept. Speech is model-labelled, before it is degraded, by
Silero VAD and by its energy. This needs ONNX Runtime and the `fluidsynth` program.
"""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage
from scipy.signal import istft, stft
from speech_activity_examples import frame_powers, mel_energies
from speech_activity_sounds import PIECE_SECONDS, log_uniform, rendered_music, signal

from earwitness.audio.source import Audio
from earwitness.augmentation import channels
from earwitness.augmentation.attacks import vocoded
from earwitness.augmentation.conditions import KINDS, Condition
from earwitness.augmentation.sounds import some_sounds
from earwitness.augmentation.voices import simulate
from earwitness.features.speech_activity import HOP, RATE, WINDOW, filter_bank
from earwitness.runtime.arrays import Flags, Floats

Clip = tuple[Floats, Flags]  # mel energies (T, 64) and labels (T,)
Generator = np.random.Generator


class Teacher:
    """Silero VAD, in the ONNX form that takes a whole sequence of 32 ms chunks."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options)

    def __call__(self, samples: Floats) -> Floats:
        """Return the probability of speech at each 10 ms frame."""
        chunks = np.ascontiguousarray(sliding_window_view(np.pad(samples, (64, 512)), 576)[::512])
        state = np.zeros((1, 1, 128), np.float32)
        probabilities = self._session.run(["speech_probs"], {"input": chunks, "h": state, "c": state})[0]
        centres = np.arange(0, len(samples) - WINDOW + 1, HOP) + WINDOW // 2
        return np.interp(centres, 512 * np.arange(len(chunks)) + 256, probabilities)


def speech_labels(samples: Floats, teacher: Teacher | None) -> Flags:
    """Mark the frames that are loud enough and that the teacher accepts, and pauses of under 0.15 s between them.

    The teacher is late at both ends of an utterance, so its decisions are widened and the energy sets the edges.
    """
    energies = mel_energies(samples)
    decibels = 10 * np.log10((energies / np.arange(4, 68)).sum(axis=1))
    loud = np.percentile(decibels, 95)
    background = np.percentile(decibels[decibels > loud - 80], 5)
    labels = decibels > np.clip(background + 6, loud - 36, loud - 15)
    if teacher:
        labels &= ndimage.maximum_filter1d(teacher(0.5 * samples / np.abs(samples).max()), 13, origin=-4) > 0.5
    labels = ndimage.binary_closing(np.pad(labels, 15), np.ones(15))[15:-15]
    return ndimage.binary_dilation(ndimage.binary_opening(labels, np.ones(4)))


def degraded(samples: Floats, rooms: list[Floats], rng: Generator) -> Floats:
    """Apply the degradations that cannot be imitated on mel energies, each with its own chance."""
    if rng.random() < 0.4:
        response = rooms[rng.integers(len(rooms))].copy() if rng.random() < 0.5 else channels.room(RATE, rng)
        response[40:] *= log_uniform(0.25, 1.5, rng)
        samples = channels.convolved(samples, response)
    if rng.random() < 0.25:
        hiss = rng.standard_normal(len(samples), np.float32) * samples.std() * log_uniform(0.003, 0.3, rng)
        samples = _spectrally_gated(samples + hiss * (rng.random() < 0.6), rng)
    line = rng.random()
    if line < 0.2:
        samples = channels.telephone(samples, RATE, rng)
    elif line < 0.32:
        samples = channels.coded(samples, RATE, rng)
    elif line < 0.42:
        rate = rng.uniform(5000, 12_000)
        places = np.arange(len(samples)) * rate / RATE
        low = channels.resampled(samples, RATE, rate)
        samples = np.interp(places if rng.random() < 0.5 else places.round(), np.arange(len(low)), low)
    if rng.random() < 0.2:
        limit = samples.std() * log_uniform(0.15, 2.5, rng)
        samples = samples.clip(-limit, limit)
    if rng.random() < 0.08:
        quantum = samples.std() * log_uniform(0.03, 1, rng) + 1e-12
        samples = (samples / quantum).round() * quantum
    return samples


def harshly_degraded(samples: Floats, rooms: list[Floats], rng: Generator) -> Floats:
    """Apply one of training's conditions, or overdrive a reverberant or narrow signal until little envelope is left."""
    samples = samples.astype(np.float32)
    if rng.random() < 0.45:
        return Condition.draw(rng, kinds=set(KINDS) - {"music", "noise"})(samples, RATE, rng)
    if rng.random() < 0.55:
        response = rooms[rng.integers(len(rooms))] if rng.random() < 0.5 else channels.room(RATE, rng)
        samples = channels.convolved(samples, response)
    if rng.random() < 0.5:
        samples = Condition.draw(rng, kinds=["telephone"])(samples, RATE, rng)
    limit = samples.std() * log_uniform(0.1, 1.2, rng) + 1e-12
    return samples.clip(-limit, limit) if rng.random() < 0.7 else np.tanh(samples / limit)


def _spectrally_gated(samples: Floats, rng: Generator) -> Floats:
    """Imitate a denoiser, which keeps the bins that stand above their own median and leaves musical noise."""
    size = int(rng.choice([256, 512, 1024]))
    spectra = stft(samples, nperseg=size)[2]
    magnitudes = np.abs(spectra)
    kept = magnitudes > rng.uniform(1, 4) * np.median(magnitudes[:, ::3], axis=1, keepdims=True)
    mask = ndimage.uniform_filter(kept.astype(np.float32), (rng.integers(1, 8), rng.integers(1, 5)))
    return istft(spectra * (mask + log_uniform(0.001, 0.1, rng)), nperseg=size)[1][: len(samples)]


def revoiced(samples: Floats, rng: Generator) -> Floats:
    """Return the mel energies of the same words, whispered or at a raised pitch as in excited speech.

    Each frame keeps its spectral envelope. Its fine structure comes from noise, or from the speech played faster.
    """
    starts = np.arange(0, len(samples) - WINDOW + 1, HOP)
    hertz = fft.rfftfreq(512, 1 / RATE).astype(np.float32)

    def spectra(source: Floats, speed: float = 1) -> tuple[Floats, Floats]:
        padded = np.pad(np.r_[source[:1], source[1:] - 0.97 * source[:-1]], WINDOW)
        places = ((starts + WINDOW / 2) / speed + WINDOW / 2).astype(int)
        powers = np.abs(fft.rfft(sliding_window_view(padded, WINDOW)[places] * filter_bank().window, 512)) ** 2
        envelope = ndimage.convolve1d(powers, np.hanning(round(17 * speed) | 1), mode="mirror")
        return powers, envelope + 1e-14

    envelope = spectra(samples)[1]
    if rng.random() < 0.5:
        noise = np.abs(fft.rfft(rng.standard_normal((len(starts), WINDOW), np.float32) * filter_bank().window, 512))
        powers = envelope * noise**2 / (1 + (rng.uniform(300, 1000) / (hertz + 50)) ** 4)
    else:
        speed = rng.uniform(1.25, 2.1)
        powers = envelope * np.divide(*spectra(channels.resampled(samples, speed, 1), speed))
    return powers @ filter_bank().filters.T


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def labelled(recordings: Iterable[Floats], teacher: Teacher | None) -> Iterator[tuple[Floats, Flags]]:
    """Yield the recordings that hold a fair share of speech, with their labels."""
    for samples in recordings:
        if len(samples) >= RATE // 2 and samples.any() and (labels := speech_labels(samples, teacher)).mean() >= 0.15:
            yield samples, labels


def speech_clips(
    recordings: Iterable[Floats], teacher: Teacher | None, rooms: list[Floats], rng: Generator
) -> Iterator[Clip]:
    """Yield each recording as it is, degraded at another speed, and sometimes revoiced or vocoded."""
    for samples, labels in labelled(recordings, teacher):
        yield mel_energies(samples), labels
        speed = log_uniform(0.8, 1.3, rng)
        energies = mel_energies(degraded(channels.resampled(samples, speed, 1), rooms, rng))
        yield energies, labels[np.minimum(np.arange(len(energies)) * speed, len(labels) - 1).astype(int)]
        if teacher and (draw := rng.random()) < 0.3:
            yield (mel_energies(vocoded(samples, RATE, rng)) if draw < 0.03 else revoiced(samples, rng)), labels


def sound_clips(
    recordings: Iterable[Floats], variants: int, octaves: float, rooms: list[Floats], rng: Generator
) -> Iterator[Clip]:
    """Yield each piece of each recording several times, mostly at another speed, and often degraded as speech is."""
    for samples in recordings:
        for piece in np.array_split(samples, max(1, len(samples) // (PIECE_SECONDS * RATE))):
            for variant in range(variants if piece.any() else 0):
                sound = channels.resampled(piece, 2 ** rng.uniform(-octaves, octaves), 1) if variant else piece
                sound = np.pad(sound, (0, max(0, RATE // 4 - len(sound))))
                energies = mel_energies(degraded(sound, rooms, rng) if rng.random() < 0.5 else sound)
                yield energies, np.zeros(len(energies), bool)


def harsh_speech_clips(
    recordings: Iterable[Floats], teacher: Teacher | None, rooms: list[Floats], rng: Generator
) -> Iterator[Clip]:
    """Yield each recording harshly degraded, and sometimes vocoded before that."""
    for samples, labels in labelled(recordings, teacher):
        source = vocoded(samples, RATE, rng) if rng.random() < (0.02 if teacher else 0.2) else samples
        yield mel_energies(harshly_degraded(source, rooms, rng)), labels


def harsh_sound_clips(recordings: Iterable[Floats], rooms: list[Floats], rng: Generator) -> Iterator[Clip]:
    """Yield each recording at a random speed, and harshly degraded, so that distortion is no sign of speech."""
    for samples in recordings:
        if len(samples) > RATE // 2 and samples.any():
            sound = channels.resampled(samples[-2 * PIECE_SECONDS * RATE :], log_uniform(0.6, 1.5, rng), 1)
            energies = mel_energies(harshly_degraded(sound, rooms, rng))
            yield energies, np.zeros(len(energies), bool)


def pool(clips: Iterable[Clip], rng: Generator) -> Floats:
    """Join the clips in random order, each with a mean power of 1 in its speech, or else in all its frames."""
    parts = []
    for energies, labels in clips:
        level = frame_powers(energies[labels] if labels.any() else energies).mean()
        parts.append(np.column_stack([energies / level, labels]).astype(np.float32))
    return np.concatenate([parts[index] for index in rng.permutation(len(parts))])


def read_room(path: Path) -> Floats:
    """Read the first 1.5 s of an impulse response, from its direct sound on, with unit energy."""
    response = Audio.of(path).head(RATE, 2.5)
    response = response[max(0, np.argmax(np.abs(response) > 0.5 * np.abs(response).max()) - 8) :][: 3 * RATE // 2]
    return response / np.linalg.norm(response)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pools", type=Path)
    for name in ("speech", "synthetic", "music", "noises", "rooms", "soundfont", "teacher"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    arguments = parser.parse_args()
    teacher, rooms = Teacher(arguments.teacher), [read_room(path) for path in files_under(arguments.rooms)]

    def read(folder: Path, seconds: float, every: int = 1) -> Iterator[Floats]:
        return (Audio.of(path).head(RATE, seconds) for path in files_under(folder)[::every])

    def simulated_voices(seed: int) -> Iterator[Floats]:
        return (recording.audio.read(RATE) for recording in simulate(150, sessions=1, files=1, seed=seed))

    def simulated_sounds(rng: Generator) -> Iterator[Floats]:
        yield from (signal(rng) for _ in range(1500))
        yield from (sound for _ in range(30) for sound in some_sounds(8, RATE, rng))

    def harsh_speech(rng: Generator) -> Iterator[Clip]:
        yield from harsh_speech_clips(read(arguments.speech, 8, every=3), teacher, rooms, rng)
        yield from harsh_speech_clips(simulated_voices(1001), None, rooms, rng)

    def harsh_sounds(rng: Generator) -> Iterator[Clip]:
        music = np.array_split(rendered_music(200, arguments.soundfont, rng), 200)
        signals = (signal(rng) for _ in range(200))
        for recordings in (read(arguments.noises, 10), read(arguments.music, 25), music, signals):
            yield from harsh_sound_clips(recordings, rooms, rng)

    sources: dict[str, Callable[[Generator], Iterable[Clip]]] = {
        "signals": lambda rng: sound_clips(simulated_sounds(rng), 1, 0, rooms, rng),
        "midi": lambda rng: sound_clips([rendered_music(1200, arguments.soundfont, rng)], 2, 0.5, rooms, rng),
        "music": lambda rng: sound_clips(read(arguments.music, 150), 3, 0.6, rooms, rng),
        "noises": lambda rng: sound_clips(read(arguments.noises, 20), 6, 1, rooms, rng),
        "simulated": lambda rng: speech_clips(simulated_voices(1000), None, rooms, rng),
        "synthetic": lambda rng: speech_clips(read(arguments.synthetic, 8), teacher, rooms, rng),
        "speech": lambda rng: speech_clips(read(arguments.speech, 8), teacher, rooms, rng),
        "harsh-speech": harsh_speech,
        "harsh-sounds": harsh_sounds,
    }
    arguments.pools.mkdir(parents=True, exist_ok=True)
    for seed, (name, source) in enumerate(sources.items()):
        if not (path := arguments.pools / f"{name}.npy").exists():
            rng, began = np.random.default_rng(seed), time.process_time()
            np.save(path, frames := pool(source(rng), rng))
            hours, seconds = len(frames) / 360_000, time.process_time() - began
            print(f"{name}: {hours:.1f} h, {frames[:, -1].mean():.0%} speech, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
