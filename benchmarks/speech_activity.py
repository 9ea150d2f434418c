"""Measure the speech activity model: its speed, the speech it misses, and the other sounds it accepts.

    python benchmarks/speech_activity.py SPEECH SOUNDS [--clips N] [--silero silero_vad_16k_sequence.onnx]

SPEECH is a folder of clean speech, of which N clips of up to 6 s are put through each condition. A clip's speech is
taken to be the frames within 25 dB of its loud ones, before it is degraded, and the clip is lost if less than half of
that is found. Each folder in SOUNDS is one kind of sound with no speech, cut into pieces of at most 30 s. Folders with
"music" in their names also serve as backgrounds. The conditions share no code with those of training.
"""

import argparse
import io
import time
from pathlib import Path

import av
import numpy as np
import soxr
from scipy import signal
from threadpoolctl import threadpool_limits

from earwitness.audio.source import Audio
from earwitness.features.speech_activity import HOP, RATE, WINDOW, SpeechActivityModel, speech_flags

LINE = signal.butter(8, [300, 3400], "band", fs=RATE, output="sos")


def earwitness_flags(samples):
    return speech_flags(np.concatenate([np.empty((0, 1)), *SpeechActivityModel.bundled().log_odds([samples])]))


def silero(path):
    """Return a function that flags the frames to which Silero VAD gives a probability above one half."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session, state = onnxruntime.InferenceSession(path, options), np.zeros((1, 1, 128), np.float32)

    def flags(samples):
        chunks = np.lib.stride_tricks.sliding_window_view(np.pad(samples, (64, 512)), 576)[::512].copy()
        probabilities = session.run(["speech_probs"], {"input": chunks, "h": state, "c": state})[0]
        return probabilities[(np.arange(0, len(samples) - WINDOW + 1, HOP) + WINDOW // 2) // 512] > 0.5

    return flags


def loud_frames(samples):
    powers = np.lib.stride_tricks.sliding_window_view(samples, WINDOW)[::HOP].var(axis=1)
    return powers > np.percentile(powers, 95) * 10**-2.5


def coded(samples, codec, container, rate, bits):
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        stream = file.add_stream(codec, rate=rate, layout="mono", bit_rate=bits)
        frame = av.AudioFrame.from_ndarray(soxr.resample(samples, RATE, rate).astype("f4")[None], "flt", "mono")
        frame.sample_rate = rate
        file.mux(stream.encode(frame) + stream.encode(None))
    return Audio.of(buffer.getvalue()).read(RATE)


def denoised(samples):
    spectra = signal.stft(samples, nperseg=1024)[2]
    kept = abs(spectra) > 2 * np.median(abs(spectra), axis=1, keepdims=True)
    return signal.istft(spectra * signal.convolve2d(kept, np.ones((5, 3)) / 15, "same"), nperseg=1024)[1]


def whispered(samples, rng):
    """Keep 1.5 ms of each frame's cepstrum, and excite that envelope with noise."""
    cepstra = np.fft.irfft(np.log(abs(signal.stft(samples, nperseg=400)[2]) + 1e-9), axis=0)
    cepstra[24:-23] = 0
    noise = signal.stft(rng.normal(size=len(samples)), nperseg=400)[2]
    hiss = signal.istft(np.exp(np.fft.rfft(cepstra, axis=0).real) * noise, nperseg=400)[1]
    return 50 * signal.lfilter([1, -0.9], [1], hiss)


def reverberant(samples, seconds, rng):
    """Add a tail that is as loud as the direct sound, and falls by 60 dB in so many seconds."""
    tail = rng.normal(size=round(seconds * RATE)) * np.logspace(0, -3, round(seconds * RATE))
    return samples + signal.fftconvolve(samples, tail / np.linalg.norm(tail))[: len(samples)]


def conditions(clips, music, rng):
    """Return functions of the samples, by name, that leave the speech where it was."""

    def mixed(samples, sounds, snr_db, count=1):
        chosen = [sounds[index] for index in rng.choice(len(sounds), count, replace=False)]
        sound = sum(np.resize(np.roll(part, rng.integers(len(part))), len(samples)) / part.std() for part in chosen)
        return samples + sound * samples.std() / sound.std() * 10 ** (-snr_db / 20)

    hiss = [rng.normal(size=10 * RATE)]
    return {
        "clean": lambda x: x,
        "30 dB quieter, 16 bits, offset": lambda x: np.round(x * 10**-1.5 * 32768) / 32768 + 0.1,
        "G.711": lambda x: coded(signal.sosfilt(LINE, x), "pcm_mulaw", "wav", 8000, 64_000),
        "telephone band, clipped": lambda x: np.clip(signal.sosfilt(LINE, x) / x.std(), -0.5, 0.5),
        "muffled at 1 kHz": lambda x: signal.sosfilt(signal.butter(4, 1000, fs=RATE, output="sos"), x),
        "aliased to 8 kHz and held": lambda x: np.repeat(x[::2], 2),
        "MP3, 8 kbit/s": lambda x: coded(x, "libmp3lame", "mp3", RATE, 8000),
        "AAC, 12 kbit/s": lambda x: coded(x, "aac", "mp4", RATE, 12_000),
        "denoised": lambda x: denoised(mixed(x, hiss, 15)),
        "whispered (simulated)": lambda x: whispered(x, rng),
        "reverberant, 1.2 s": lambda x: reverberant(x, 1.2, rng),
        "reverberant and clipped": lambda x: np.clip(reverberant(x, 0.8, rng) / x.std(), -0.5, 0.5),
        "white noise at 0 dB": lambda x: mixed(x, hiss, 0),
        "babble at 5 dB": lambda x: mixed(x, clips, 5, count=8),
        "music at 10 dB": lambda x: mixed(x, music, 10),
    }


def speech_cases(clips, music, rng):
    """Yield each condition's name, and its pairs of samples and reference flags."""
    references = [loud_frames(clip) for clip in clips]
    for name, effect in conditions(clips, music, rng).items():
        degraded = [np.resize(effect(clip), len(clip)).astype(np.float32) for clip in clips]
        yield name, list(zip(degraded, references, strict=True))
    cuts = []
    for clip, reference in zip(clips, references, strict=True):
        first = np.flatnonzero(reference)[reference.sum() // 4]
        cuts.append((clip[first * HOP : (first + 99) * HOP + WINDOW], reference[first : first + 100]))
    yield "1 s from mid-speech", cuts


def music_beside_speech(detector, clips, music, rng):
    """Return the shares of the speech, and of 2 s of music on either side of it, that are flagged."""
    found, accepted = [], []
    for clip in clips:
        piece = np.resize(music[rng.integers(len(music))][RATE:], 4 * RATE)
        piece *= clip.std() / piece.std()
        flags = detector(np.concatenate([piece[: 2 * RATE], clip, piece[2 * RATE :]]))
        found.append(flags[200:-200][loud_frames(clip)].mean())
        accepted.append(np.r_[flags[:200], flags[-200:]].mean())
    return np.mean(found), np.mean(accepted)


def times_real_time(detector, recordings):
    """Return the best of three runs, in processor time."""
    seconds = []
    for _ in range(3):
        began = time.process_time()
        for samples in recordings:
            detector(samples)
        seconds.append(time.process_time() - began)
    return sum(map(len, recordings)) / RATE / min(seconds)


def files_under(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def pieces(folder):
    recordings = (Audio.of(path).head(RATE, 120) for path in files_under(folder))
    return [piece for samples in recordings for piece in np.array_split(samples, -(-len(samples) // (30 * RATE)))]


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("sounds", type=Path)
    parser.add_argument("--clips", type=int, default=200)
    parser.add_argument("--silero", type=Path)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    detectors = {"earwitness": earwitness_flags} | ({"Silero": silero(arguments.silero)} if arguments.silero else {})
    clips = [Audio.of(path).head(RATE, 6) for path in rng.permutation(files_under(arguments.speech))[: arguments.clips]]
    sounds = {folder.name: pieces(folder) for folder in sorted(arguments.sounds.iterdir())}
    music = [piece for name in sounds if "music" in name for piece in sounds[name] if len(piece) > 10 * RATE]
    music = [piece for piece in music if piece[RATE : 5 * RATE].std() > 1e-3 and np.mean(piece == 0) < 0.1]

    print_row("Times real time", *detectors)
    for name, recordings in {"clips": clips[:50], "one recording": [np.concatenate(clips[:50])]}.items():
        print_row(name, *(f"{times_real_time(detector, recordings):,.0f}" for detector in detectors.values()))

    print_row(f"Speech missed; clips lost of {len(clips)}", *detectors)
    for name, cases in speech_cases(clips, music, rng):
        found = [np.array([detector(x)[speech].mean() for x, speech in cases]) for detector in detectors.values()]
        print_row(name, *(f"{1 - shares.mean():.1%}; {(shares < 0.5).sum()}" for shares in found))

    print_row("Speech missed; music accepted", *detectors)
    shares = [music_beside_speech(detector, clips, music, np.random.default_rng(1)) for detector in detectors.values()]
    print_row("music on both sides", *(f"{1 - found:.1%}; {accepted:.1%}" for found, accepted in shares))

    print_row("Frames accepted; pieces with 1 s accepted", *detectors)
    for name, kind in sounds.items():
        counts = [np.array([detector(piece).sum() for piece in kind]) for detector in detectors.values()]
        frames = sum(map(len, kind)) / HOP
        print_row(f"{name} ({len(kind)})", *(f"{row.sum() / frames:.2%}; {(row >= 100).sum()}" for row in counts))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
