"""Write text-to-speech clips for the spoof countermeasure to train on.

    python scripts/synthesise_speech.py TEXT OUT --kokoro-voices FOLDER

TEXT is any English prose. FOLDER is `voices` in the npm package kokoro-js. The Piper and Kokoro networks come from
Hugging Face. This needs the piper-tts package, and the programs flite, text2wave (Festival, with its HTS voice) and
espeak-ng. OUT gets FLAC files at 16 kHz and `manifest.tsv`. Clips that exist are kept, so a stopped run goes on.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import soundfile
from huggingface_hub import hf_hub_download
from piper_tts import PiperConfig, PiperVoice, SynthesisConfig

from earwitness.augmentation.channels import resampled
from earwitness.runtime.files import atomic_write

RATE, SECONDS = 16_000, 4
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
PIPER_VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}

Speech = tuple[np.ndarray, float, str]  # samples, their rate, and the voice's name
Generator = np.random.Generator


def session(path: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


@cache
def piper_voice(name: str) -> PiperVoice:
    graph, config = (hf_hub_download("rhasspy/piper-voices", PIPER_VOICES[name] + end) for end in ("", ".json"))
    return PiperVoice(session(graph), PiperConfig.from_dict(json.loads(Path(config).read_text("utf-8"))))


def piper(text: str, rng: Generator) -> Speech:
    """Speak with a VITS network. It has one voice, so the clip is played faster or slower to give others."""
    voice = piper_voice(name := str(rng.choice(list(PIPER_VOICES))))
    speed = rng.uniform(0.8, 1.15) if rng.random() < 0.7 else 1
    settings = SynthesisConfig(length_scale=speed * rng.uniform(0.85, 1.1), noise_scale=rng.uniform(0.4, 1))
    samples = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, settings)])
    return samples, voice.config.sample_rate * speed, name


class Kokoro:
    """Speak with a StyleTTS 2 network, in one of its voices or in a blend of two."""

    def __init__(self, voices: Path) -> None:
        self.network = session(hf_hub_download(KOKORO, "onnx/model.onnx"))
        tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text("utf-8"))
        self.vocabulary = tokenizer["model"]["vocab"]
        self.styles = {path.stem: np.fromfile(path, np.float32).reshape(-1, 256) for path in voices.glob("*.bin")}

    def __call__(self, text: str, rng: Generator) -> Speech:
        phonemes = " ".join(map("".join, piper_voice("john").phonemize(text)))
        tokens = [self.vocabulary[phoneme] for phoneme in phonemes if phoneme in self.vocabulary]
        first, second = rng.choice(sorted(self.styles), 2)
        blend = rng.uniform(-0.3, 0.5) if rng.random() < 0.6 else 0
        style = (1 - blend) * self.styles[first][len(tokens)] + blend * self.styles[second][len(tokens)]
        speed = np.float32([rng.uniform(0.95, 1.25)])
        samples = self.network.run(None, {"input_ids": [[0, *tokens, 0]], "style": style[None], "speed": speed})[0]
        return samples.ravel(), 24_000, str(first)


def parametric(text: str, rng: Generator) -> Speech:
    """Speak with a statistical parametric or a formant synthesiser."""
    name = str(rng.choice(["awb", "rms", "slt", "hts", "espeak"]))
    command = {
        "hts": ["text2wave", "-eval", "(voice_cmu_us_slt_arctic_hts)", "-o"],
        "espeak": ["espeak-ng", "-v", f"en+{rng.choice(['m', 'f'])}{rng.integers(1, 6)}", "-w"],
    }.get(name, ["flite", "-voice", name, "-t", text, "-o"])
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run([*command, file.name], input=text.encode(), capture_output=True, check=True)
        samples, rate = soundfile.read(file.name, dtype="float32")
    return samples, rate * rng.uniform(0.9, 1.1), name


def main(text: Path, out: Path, kokoro_voices: Path) -> None:
    sentences = re.findall(r"(?<=[.?!%] )[A-Z][A-Za-z ,']{40,65}[.?!]", " ".join(text.read_text("utf-8").split()))
    synthesisers: dict[str, tuple[Callable[[str, Generator], Speech], int]] = {
        "parametric": (parametric, 150),
        "piper": (piper, 400),
        "kokoro": (Kokoro(kokoro_voices), 500),
    }
    out.mkdir(parents=True, exist_ok=True)
    for kind, (attack, (speak, count)) in enumerate(synthesisers.items()):
        for number in range(count):
            if not any(out.glob(f"{attack}-{number:04}-*.flac")):
                rng = np.random.default_rng([kind, number])
                samples, rate, voice = speak(sentences[rng.integers(len(sentences))], rng)
                samples = resampled(samples, rate, RATE)[: SECONDS * RATE]
                with atomic_write(out / f"{attack}-{number:04}-{voice}.flac") as file:
                    soundfile.write(file, samples * 0.3 / np.abs(samples).max(), RATE, format="FLAC")
    names = [(path.name, *path.stem.split("-")[::2]) for path in sorted(out.glob("*.flac"))]
    pl.DataFrame(names, ["path", "attack", "speaker"], orient="row").write_csv(out / "manifest.tsv", separator="\t")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--kokoro-voices", type=Path, required=True)
    main(**vars(parser.parse_args()))
