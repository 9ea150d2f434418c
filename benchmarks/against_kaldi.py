"""Time earwitness beside Kaldi: whole processes, the same WAV files, the same sizes and cores.

    python benchmarks/against_kaldi.py SPEECH WORK [train] [embed] [large] [score] [accuracy]

SPEECH holds train.tsv, and eval/ with 2s.tsv, 5s.tsv, 10s.tsv, enroll.txt and trials.txt. With no row named,
all are run. `embed` and `accuracy` use the models that `train` left in WORK.
Audio is first copied to 16-bit WAV, outside the timings, since Kaldi reads nothing else.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
import soundfile
from kaldi import Kaldi
from processes import earwitness

import earwitness as ew
from earwitness.backend.plda import Plda
from earwitness.runtime.threads import for_each

RATE = 16_000
REPEATS = 3  # of each earwitness command; the median is reported


def as_wav(recordings: list[ew.Recording], manifest: Path) -> Path:
    """Write each recording as a WAV file, and read them once so that neither side waits for the disk."""
    folder = manifest.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)

    def write(recording: ew.Recording) -> None:
        if not (path := folder / f"{recording.id}.wav").exists():
            soundfile.write(path, recording.audio.read(RATE).clip(-1, 1), RATE, "PCM_16")
        path.read_bytes()

    for_each(write, recordings)
    rows = (f"{row.id}\t{folder.name}/{row.id}.wav\t{row.speaker}\t{row.session}\t{row.gender}\n" for row in recordings)
    manifest.write_text("id\tpath\tspeaker\tsession\tgender\n" + "".join(rows))
    return manifest


def report(work: str, kaldi: dict[str, float], *arguments: object) -> None:
    times, memory = zip(*(earwitness(*arguments) for _ in range(REPEATS)), strict=True)
    ours, theirs = statistics.median(times), sum(kaldi.values())
    stages = ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in kaldi.items())
    print(
        f"| {work} | {theirs:.1f} s ({stages}) | {ours:.2f} s ({min(times):.2f} to {max(times):.2f}) "
        f"| {theirs / ours:.1f} | {max(memory):.2f} GB |",
        flush=True,
    )


class Benchmark:
    def __init__(self, speech: Path, work: Path) -> None:
        self.speech, self.work = speech, work
        self.kaldi, self.model = Kaldi(work / "kaldi"), work / "baseline.safetensors"

    def wav(self, manifest: str) -> Path:
        return as_wav(ew.read_corpus(self.speech / manifest), self.work / "wav" / Path(manifest).name)

    def train(self) -> None:
        """Kaldi's training is timed once for each WORK folder."""
        data, record = self.wav("train.tsv"), self.kaldi.folder / "training.json"
        if not record.exists():
            self.kaldi.train(data)
            record.write_text(json.dumps(self.kaldi.lap()))
        timings = json.loads(record.read_text())
        report("Train `baseline`", timings, "train", data, "--recipe", "baseline", "--out", self.model)

    def embed(self) -> None:
        self.kaldi.embed(data := self.wav("eval/10s.tsv"))
        out = self.work / "10s.npz"
        report("WAV to i-vectors", self.kaldi.lap(), "embed", data, "--model", self.model, "--out", out)

    def large(self) -> None:
        """Both models are barely trained, since only their sizes affect the time."""
        windows = [row for row in ew.read_corpus(self.speech / "eval/10s.tsv") if row.audio.end][:1000]
        data = as_wav(windows, self.work / "wav/windows.tsv")
        sample = as_wav(ew.read_corpus(self.speech / "train.tsv")[::10], self.work / "wav/sample.tsv")
        kaldi, model = Kaldi(self.work / "kaldi-large"), self.work / "large.safetensors"
        if not (kaldi.folder / "extractor").exists():
            kaldi.features(sample)
            kaldi.start_ubm(2048, frames=100_000, iterations=4)
            kaldi.start_extractor(400)
            kaldi.lap()
        sizes = {"ubm.components": 2048, "ubm.iterations": 1, "extractor.rank": 400, "extractor.iterations": 1}
        earwitness("train", sample, "--recipe", "baseline", "--out", model, *(f"--set={k}={sizes[k]}" for k in sizes))
        assert ew.load(model).model.extractors[0].subspace.loadings.shape == (2048, 60, 400)
        kaldi.embed(data)
        report(
            "The same at 2,048 × 400", kaldi.lap(), "embed", data, "--model", model, "--out", self.work / "large.npz"
        )

    def score(self) -> None:
        """Score drawn embeddings, in the shape of Saeidi and Alku's trials: 680 models of 8, against 6,501 tests."""
        rng, kaldi = np.random.default_rng(0), Kaldi(self.work / "kaldi-score")
        truth, folder = Plda(np.zeros(200), rng.normal(0, 0.05, (200, 200)), np.eye(200)), kaldi.folder

        def draw(name: str, counts: np.ndarray) -> tuple[list[str], list[str]]:
            vectors, speakers = truth.sample(counts, rng)
            ids, names = ([f"{name}-{row:05}" for row in range(len(vectors))], [f"speaker-{s:04}" for s in speakers])
            np.savez(folder / f"{name}.npz", ids=ids, embeddings=vectors.astype(np.float32), speakers=names)
            lines = (f"{key} [ {' '.join(map(str, vector))} ]\n" for key, vector in zip(ids, vectors, strict=True))
            (folder / "text").write_text("".join(lines))
            kaldi.run("set-up", "copy-vector ark:text ark:ivectors")
            return ids, names

        kaldi.train_backend(dict(zip(*draw("train", np.full(1000, 8)), strict=True)), lda=200)
        earwitness("train", folder / "train.npz", "--recipe", "baseline", "--out", folder / "backend.safetensors")
        ids, speakers = draw("eval", np.r_[np.full(680, 8), np.ones(6501, int)])
        models, enroll, trials = speakers[: 680 * 8 : 8], folder / "enroll.txt", folder / "trials.txt"
        enroll.write_text("".join(f"{name} {' '.join(ids[8 * at : 8 * at + 8])}\n" for at, name in enumerate(models)))
        trials.write_text("".join(f"{name} {test}\n" for name in models for test in ids[680 * 8 :]))
        kaldi.lap()
        kaldi.score(enroll, trials)
        lists = "--trials", trials, "--enroll", enroll, "--model", folder / "backend.safetensors"
        report("Score 680 × 6,501", kaldi.lap(), "score", folder / "eval.npz", *lists, "--out", folder / "ours")

    def accuracy(self) -> None:
        enroll, trials = self.speech / "eval/enroll.txt", self.speech / "eval/trials.txt"
        for length in ("2s", "5s", "10s"):
            self.kaldi.embed(data := self.wav(f"eval/{length}.tsv"))
            both = self.kaldi.score(enroll, trials), ew.load(self.model).score(data, trials, enroll)
            figures = (ew.evaluate(scores, trials) for scores in both)
            print(
                f"| EER / minDCF, {length} |", *(f"{e.eer:.2%} / {e.min_dcf:.3f} |" for e in figures), "| |", flush=True
            )
        self.kaldi.lap()


if __name__ == "__main__":
    rows = ["train", "embed", "large", "score", "accuracy"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    benchmark = Benchmark(arguments.speech.resolve(), arguments.work.resolve())
    print("| Work | Kaldi | earwitness | Ratio | Peak memory |\n|---|---|---|---|---|")
    for row in arguments.rows or rows:
        getattr(benchmark, row)()
