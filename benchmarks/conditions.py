"""Write sets of trials in which both sides passed through the same line, codec, room or background.

    python benchmarks/conditions.py SPEECH OUT [--sounds SOUNDS.tsv]

Each OUT/<condition>/ gets `all.tsv`, `enroll.txt`, `trials.txt` and WAV files. Every speaker of SPEECH/eval enrols
with 16 s and is tested on up to four pieces of 8 s from other sessions, and impostors share a gender. The sets are
seeded and for testing only, and share no code with the conditions that training draws.

The AMR and GSM sets need SoX with its AMR-NB format. The real rooms and noise need SOUNDS.tsv, a manifest of ESC-10 and
the Reverb.js impulse responses whose `source` column has their original names. OUT/training-sounds.tsv then lists the
sounds that no set uses: give that to `augmentation.sounds_from`, so that these three sets stay unseen.
"""

import argparse
import csv
import io
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import soundfile as sf
import soxr
from scipy import signal

import earwitness as ew

RATE = 16_000
LINE = signal.butter(8, [300, 3400], "band", fs=RATE, output="sos")
MUFFLE = signal.butter(4, 1500, fs=RATE, output="sos")
TEST_SOUNDS = {"real-room": "DomesticLivingRoom", "real-hall": "StairwayUniversityOfYork", "real-noise": "Helicopter"}

Effects = dict[str, Callable[[np.ndarray], np.ndarray]]


def encoded(x, codec, container, rate, bit_rate):
    """Return the bytes of a file that FFmpeg writes with its default settings."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        stream = file.add_stream(codec, rate=rate, layout="mono", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(soxr.resample(x, RATE, rate).astype("f4")[None], "flt", "mono")
        frame.sample_rate = rate
        file.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()


def coded(x, codec, container, rate, bit_rate):
    content = encoded(x, codec, container, rate, bit_rate)
    if container in ("wav", "mp3"):
        return soxr.resample(sf.read(io.BytesIO(content))[0], rate, RATE)
    return ew.Audio.of(content).read(RATE)


def through_sox(x, *file_format):
    """Pass speech through a telephone band and one of SoX's 8 kHz codecs, without dither."""
    raw, line = ["-t", "f32", "-r", str(RATE), "-c", "1", "-"], signal.sosfilt(LINE, x)
    content = (0.5 * line / abs(line).max()).astype("f4").tobytes()
    for arguments in ([*raw, *file_format, "-r", "8000", "-"], [*file_format[:2], "-", *raw]):
        content = subprocess.run(["sox", "-D", *arguments], input=content, capture_output=True, check=True).stdout
    return np.frombuffer(content, "f4")


def through_rate(x, rate):
    return soxr.resample(soxr.resample(x, RATE, rate), rate, RATE)


def badly_upsampled(x):
    return np.interp(np.arange(len(x)) / 2, np.arange(len(x) // 2), soxr.resample(x, RATE, 8000))


def mixed(x, sound, snr_db, rng):
    sound = np.resize(np.roll(sound, rng.integers(len(sound))), len(x))
    return x + sound * x.std() / sound.std() * 10 ** (-snr_db / 20)


def gated(x):
    spectrum = signal.stft(x, nperseg=1024)[2]
    keep = abs(spectrum) > 2 * np.median(abs(spectrum), axis=1, keepdims=True)
    return signal.istft(spectrum * signal.convolve2d(keep, np.ones((5, 3)) / 15, "same"), nperseg=1024)[1]


def reverberated(x, response):
    wet = signal.fftconvolve(x, response)[: len(x)]
    return wet * x.std() / wet.std()


def tune(seconds, rng):
    t = np.arange(RATE // 4) / RATE
    pitches = 220 * 2 ** (rng.choice([0, 2, 4, 5, 7, 9, 12], 4 * seconds) / 12)
    notes = [sum(np.sin(2 * np.pi * f * m * k * t) / k for k in range(1, 12) for m in (1, 1.5)) for f in pitches]
    return np.concatenate([note * np.exp(-6 * t) for note in notes])


def simulated_effects(voices, rng) -> Effects:
    """Return the effects that need nothing but nine other voices, for a prompt and for babble."""
    music, babble = tune(16, rng), sum(np.resize(x / x.std(), 12 * RATE) for x in voices[1:])
    prompt = np.resize(voices[0], 5 * RATE)
    return {
        "clean": lambda x: x,
        "g711": lambda x: coded(signal.sosfilt(LINE, x), "pcm_mulaw", "wav", 8000, 64_000),
        "line-hiss": lambda x: mixed(signal.sosfilt(LINE, x), rng.normal(size=len(x)), 30, rng),
        "line-clipped": lambda x: np.clip(signal.sosfilt(LINE, x) / x.std(), -1, 1),
        "interpolated": badly_upsampled,
        "11khz": lambda x: through_rate(x, 11_025),
        "mp3": lambda x: coded(x, "libmp3lame", "mp3", RATE, 24_000),
        "denoised": gated,
        "babble": lambda x: mixed(x, babble, 5, rng),
        "music-bed": lambda x: mixed(x, music, 10, rng),
        "hold-music": lambda x: np.r_[music[: 2 * RATE] * x.std() / music.std(), x],
        "prompt": lambda x: np.r_[prompt * x.std() / prompt.std(), x],
        "aac": lambda x: coded(x, "aac", "adts", RATE, 12_000),
        "opus": lambda x: coded(x, "libopus", "ogg", RATE, 6000),
        "12khz": lambda x: through_rate(x, 12_000),
        "muffled": lambda x: signal.sosfilt(MUFFLE, x),
    }


def sox_effects() -> Effects:
    """Return AMR at 7.4 kbit/s and GSM, or nothing if SoX is not installed."""
    if not shutil.which("sox"):
        print("SoX is not installed, so there are no AMR and GSM sets")
        return {}
    return {"amr": lambda x: through_sox(x, "-t", "amr-nb", "-C", "4"), "gsm": lambda x: through_sox(x, "-t", "gsm")}


def recorded_effects(manifest: Path, out: Path, rng) -> Effects:
    """Return two real rooms and a real noise, and list all the other sounds for training."""
    rows = read_rows(manifest)
    room, hall, noise = (
        np.concatenate([ew.Audio.of(row["path"]).read(RATE) for row in rows if name in row["source"]][:4])
        for name in TEST_SOUNDS.values()
    )
    unused = [row for row in rows if not any(name in row["source"] for name in TEST_SOUNDS.values())]
    lines = [f"{row['path'].resolve()}\t{row['kind']}\n" for row in unused]
    (out / "training-sounds.tsv").write_text("path\tkind\n" + "".join(lines))
    return {
        "real-room": lambda x: reverberated(x, room),
        "real-hall": lambda x: reverberated(x, hall),
        "real-noise": lambda x: mixed(x, noise, 10, rng),
    }


def read_rows(manifest: Path) -> list[dict]:
    with manifest.open() as file:
        return [row | {"path": manifest.parent / row["path"]} for row in csv.DictReader(file, delimiter="\t")]


def protocol(speech: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the clean clips by id, and the text of the lists that every set shares."""
    recordings = defaultdict(list)
    for row in read_rows(speech / "eval" / "long.tsv"):
        recordings[row["speaker"], row["gender"]].append(row)
    clips, tests = {}, []
    for (speaker, gender), (first, *rest) in recordings.items():
        clips[speaker] = sf.read(first["path"], 16 * RATE)[0]
        for number, row in enumerate([row for row in rest if row["session"] != first["session"]][:4]):
            clips[f"{speaker}-{number}"] = sf.read(row["path"], 8 * RATE)[0]
            tests.append((f"{speaker}-{number}", speaker, gender))
    trials = [
        f"{model} {test} {'target' if model == speaker else 'nontarget'}\n"
        for model, model_gender in recordings
        for test, speaker, gender in tests
        if gender == model_gender
    ]
    return clips, {
        "all.tsv": "id\tpath\n" + "".join(f"{key}\t{key}.wav\n" for key in clips),
        "enroll.txt": "".join(f"{model} {model}\n" for model, _ in recordings),
        "trials.txt": "".join(trials),
    }


def main(speech: Path, out: Path, sounds: Path | None) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (clips, lists), rng = protocol(speech), np.random.default_rng(0)
    readers = {row["speaker"]: row["path"] for row in read_rows(speech / "train.tsv") if row["corpus"] == "librispeech"}
    effects = simulated_effects([sf.read(path)[0] for path in list(readers.values())[:9]], rng) | sox_effects()
    for name, effect in (effects | (recorded_effects(sounds, out, rng) if sounds else {})).items():
        (folder := out / name).mkdir(exist_ok=True)
        for key, samples in clips.items():
            degraded = effect(samples)
            sf.write(folder / f"{key}.wav", degraded / max(1, abs(degraded).max()), RATE, "PCM_16")
        for file, text in lists.items():
            (folder / file).write_text(text)
        print(f"Wrote {folder}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sounds", type=Path)
    main(**vars(parser.parse_args()))
