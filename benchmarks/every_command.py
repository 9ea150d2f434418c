"""Time every command and its Python twin as whole processes, on small inputs and on large ones.

    python benchmarks/every_command.py SPEECH WORK [PATTERN]

The audio is training speech, cut up or joined end to end. Lists have ids as long as VoxCeleb's, and scores that are
only evaluated or fused are random. PATTERN picks rows by their titles; some need the files that earlier ones write.
"""

import argparse
import re
import shlex
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import soundfile
import soxr
from processes import earwitness, python

import earwitness as ew
from earwitness.data.kaldi.matrices import encoded
from earwitness.runtime.threads import map_shards

RATE, FILES = 16_000, 50_000

STORE, LARGE_STORE = "ew.Voiceprints('one.sqlite')", "ew.Voiceprints('gallery.sqlite')"
SMALL = "--set ubm.components=64 --set extractor.rank=40", "settings={'ubm.components': 64, 'extractor.rank': 40}"


def embed(title: str, data: str, out: str = "out.npz") -> tuple[str, str, str]:
    return f"`embed` {title}", f"embed {data} --out {out}", f"ew.load().embed('{data}').save('{out}')"


def score(title: str, data: str, trials: str) -> tuple[str, str, str]:
    twin = f"ew.load().score('{data}', '{trials}').save('out.txt')"
    return f"`score` {title}", f"score {data} --trials {trials} --out out.txt", twin


def evaluate(title: str, scores: str, key: str) -> tuple[str, str, str]:
    return f"`evaluate` {title}", f"evaluate {scores} --key {key}", f"ew.evaluate('{scores}', '{key}')"


def study(kind: str) -> tuple[str, str, str]:
    command = f"study {kind} --model few.model --test long.tsv --trials long.trials --out study"
    twin = f"ew.study_{kind}(ew.load('few.model'), ew.Protocol.read('long.tsv', 'long.trials')).save('study')"
    return f"`study {kind}`, 100 one-minute files", command, twin


ROWS = [
    ("`info`", "info", "ew.load().describe()"),
    ("`demo`", "demo", "ew.run_demo('demo')"),
    ("`compare` two 5 s files", "compare a.wav b.wav", "ew.load().compare('a.wav', 'b.wav')"),
    (
        "`compare` an hour of MP3 with one of WAV",
        "compare hour.mp3 hour.wav",
        "ew.load().compare('hour.mp3', 'hour.wav')",
    ),
    embed("one 5 s file", "a.wav"),
    embed("three hours of WAV in one file", "three.wav"),
    embed("an hour of Opus", "hour.opus"),
    embed("an hour of MP3, 44.1 kHz stereo", "hour.mp3"),
    embed("50,000 one-second files", "many", "many.npz"),
    (
        "`embed --cluster local` those",
        "embed many --out out.npz --cluster local",
        "ew.load().embed('many', cluster='local').save('out.npz')",
    ),
    ("`detect` one 5 s file", "detect a.wav", "ew.load().detect('a.wav')"),
    ("`detect` 50,000 files", "detect many --out out.txt", "ew.load().detect('many').save('out.txt')"),
    ("`check` one file", "check a.wav", "ew.check('a.wav')"),
    ("`check` 50,000 files", "check many", "ew.check('many')"),
    ("`features` of one file", "features a.wav --out out.ark", "ew.write_features('a.wav', 'out.ark', ew.FrontEnd())"),
    (
        "`features` of 50,000 files",
        "features many --out out.ark",
        "ew.write_features('many', 'out.ark', ew.FrontEnd())",
    ),
    (
        "`convert` 50,000 to Parquet",
        "convert many.npz --out out.parquet",
        "ew.read_embeddings('many.npz').save('out.parquet')",
    ),
    ("`convert` 50,000 to Kaldi", "convert many.npz --out out.scp", "ew.read_embeddings('many.npz').save('out.scp')"),
    ("`import-plda`", "import-plda plda --out out.model", "ew.import_plda('plda').save('out.model')"),
    (
        "`train` a small `baseline` on 100 one-minute files",
        f"train long.tsv --recipe baseline {SMALL[0]} --out few.model",
        f"ew.train('long.tsv', recipe='baseline', {SMALL[1]}).save('few.model')",
    ),
    (
        "`train` the same on 50,000 files",
        f"train many --recipe baseline {SMALL[0]} --out out.model",
        f"ew.train('many', recipe='baseline', {SMALL[1]}).save('out.model')",
    ),
    ("`train` on 50,000 embeddings", "train many.npz --out out.model", "ew.train('many.npz').save('out.model')"),
    (
        "`adapt` on 100 one-minute files",
        "adapt long.tsv --out out.model",
        "ew.load().adapt('long.tsv').save('out.model')",
    ),
    ("`adapt` on 50,000 embeddings", "adapt many.npz --out out.model", "ew.load().adapt('many.npz').save('out.model')"),
    score("one trial of audio", "pair.tsv", "one.trials"),
    score("100,000 sparse trials of 50,000 embeddings", "many.npz", "sparse.trials"),
    score("5 million dense trials", "many.npz", "dense.trials"),
    (
        "`calibrate` on those 5 million",
        "calibrate many.npz --trials dense.trials --out out.model",
        "ew.load().calibrate('many.npz', 'dense.trials').save('out.model')",
    ),
    evaluate("1,000 trials", "few.scores", "few.key"),
    evaluate("ten million trials", "scores", "key"),
    evaluate("ten million, with the key shuffled", "scores", "shuffled"),
    (
        "`evaluate --report`, ten million",
        "evaluate scores --key key --report out.html",
        "ew.write_report('out.html', ew.evaluate('scores', 'key'))",
    ),
    (
        "`fuse` a million trials",
        "fuse both.tsv --train both.tsv --out out.txt",
        "ew.train_fusion('both.tsv')('both.tsv').save('out.txt')",
    ),
    study("duration"),
    study("noise"),
    ("`enroll` one file", "enroll ada a.wav --store one.sqlite", f"{STORE}.enroll('ada', 'a.wav')"),
    ("`verify`", "verify ada b.wav --store one.sqlite", f"{STORE}.verify('ada', 'b.wav')"),
    ("`identify` among one", "identify b.wav --store one.sqlite", f"{STORE}.identify('b.wav')"),
    (
        "`enroll-all` 100,000",
        "enroll-all gallery.npz --store gallery.sqlite",
        f"{LARGE_STORE}.enroll_embeddings('gallery.npz')",
    ),
    ("`identify` among 100,000", "identify b.wav --store gallery.sqlite", f"{LARGE_STORE}.identify('b.wav')"),
    ("`list` 100,000", "list --store gallery.sqlite", f"{LARGE_STORE}.speakers()"),
    ("`forget` one of 100,000", "forget 1 --store gallery.sqlite", f"{LARGE_STORE}.forget('2')"),
]


def write_audio(speech: Path, work: Path) -> None:
    """One-second files overlap by a quarter, since the corpus is shorter than they are together."""
    corpus = ew.read_corpus(speech / "train.tsv")
    decoded = list(
        map_shards(lambda recording: (recording.audio.read(RATE).clip(-1, 1) * 32767).astype(np.int16), corpus)
    )
    seconds = (
        (work / "many" / recording.speaker / recording.session / f"{row}-{at}.wav", samples[at : at + RATE])
        for row, (recording, samples) in enumerate(zip(corpus, decoded, strict=True))
        for at in range(0, len(samples) - RATE, RATE * 3 // 4)
    )
    for path, samples in islice(seconds, FILES):
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples, RATE)

    speakers: dict[str, list[np.ndarray]] = {}
    for recording, samples in zip(corpus, decoded, strict=True):
        speakers.setdefault(recording.speaker, []).append(samples)
    voices = [voice for voice in map(np.concatenate, speakers.values()) if len(voice) > 120 * RATE][:50]
    names = [f"{speaker}-{half}" for speaker in range(len(voices)) for half in (0, 1)]
    for name, minute in zip(
        names, (voice[at * RATE :][: 60 * RATE] for voice in voices for at in (0, 60)), strict=True
    ):
        soundfile.write(work / f"{name}.wav", minute, RATE)
    (work / "long.tsv").write_text("id\tpath\tspeaker\n" + "".join(f"{x}\t{x}.wav\t{x[:-2]}\n" for x in names))
    (work / "long.trials").write_text("".join(f"{a} {b} {a[:-2] == b[:-2]}\n" for a in names[::2] for b in names[1::2]))
    (work / "pair.tsv").write_text("id\tpath\na\ta.wav\nb\tb.wav\n")
    (work / "one.trials").write_text("a b\n")

    joined = np.concatenate(decoded[::-1])
    for name, samples in {"a": voices[0][: 5 * RATE], "b": voices[0][-5 * RATE :]}.items():
        soundfile.write(work / f"{name}.wav", samples, RATE)
    soundfile.write(work / "three.wav", joined[: 3 * 3600 * RATE], RATE)
    soundfile.write(work / "hour.wav", hour := joined[: 3600 * RATE], RATE)
    with soundfile.SoundFile(work / "hour.opus", "w", RATE, 1, "OPUS", format="OGG") as file:
        for part in np.split(hour, 360):
            file.write(part)
    write_mp3(work / "hour.mp3", joined[3600 * RATE : 2 * 3600 * RATE])


def write_mp3(path: Path, hour: np.ndarray) -> None:
    """Write five minutes twelve times over, since encoding is slow."""
    samples = soxr.resample(hour[: 300 * RATE] / 32768, RATE, 44_100)
    soundfile.write(path, np.column_stack([samples, samples]), 44_100)
    path.write_bytes(path.read_bytes() * 12)


def write_lists(work: Path, rng: np.random.Generator) -> None:
    def write(table: pl.DataFrame, name: str) -> None:
        table.write_csv(work / name, separator=" ", include_header=False)

    def pairs(names: pl.Series, models: np.ndarray, tests: np.ndarray, is_target: np.ndarray) -> pl.DataFrame:
        keys = pl.Series(["nontarget", "target"]).gather(is_target.astype(int))
        return pl.DataFrame({"model": names.gather(models), "test": names.gather(tests), "key": keys})

    files = ew.read_corpus(work / "many")
    names, speakers = pl.Series([file.id for file in files]), np.array([file.speaker for file in files])
    order, (models, tests) = rng.permutation(len(files)), np.indices((1000, 5000)).reshape(2, -1)
    for name, (first, second) in {
        "sparse": rng.integers(len(files), size=(2, 100_000)),
        "dense": (order[models], order[1000 + tests]),
    }.items():
        write(pairs(names, first, second, speakers[first] == speakers[second]), f"{name}.trials")

    names, (models, tests) = (
        pl.Series([f"id{at:05}/x6uYqmx31kE/00001.wav" for at in range(7000)]),
        np.indices((2000, 5000)),
    )
    key = pairs(names, models.ravel(), 2000 + tests.ravel(), is_target := rng.random(tests.size) < 0.01)
    scores = key.drop("key").with_columns(score=rng.normal(4 * is_target, 1))
    for name, table in {"key": key, "shuffled": key[rng.permutation(len(key))], "few.key": key[:1000]}.items():
        write(table, name)
    ew.Scores(scores[:1000]).save(work / "few.scores")
    kinds = rng.choice(["target", "nontarget", "spoof"], 1_000_000)
    both = {"asv": rng.normal(3 * (kinds != "nontarget")), "cm": rng.normal(3 * (kinds != "spoof"))}
    key[: len(kinds)].with_columns(key=kinds, **both).write_csv(work / "both.tsv", separator="\t")
    parts = (encoded(array, "binary")[2:] for array in (np.zeros(200), np.eye(200), np.ones(200)))
    (work / "plda").write_bytes(b"\0B<Plda> " + b"".join(parts) + b"</Plda> ")
    ew.Scores(scores).save(work / "scores")


def drawn_like(real: ew.Embeddings, count: int, rng: np.random.Generator) -> ew.Embeddings:
    """Draw embeddings from a Gaussian fitted to real ones, with lengths from 3 to 60 s. Only sizes affect the time."""
    vectors = rng.normal(real.vectors.mean(0), real.vectors.std(0), (count, real.vectors.shape[1])).astype(np.float32)
    rows = {name: np.repeat(getattr(real, name)[:1], count, axis=0) for name in ("fit", "narrow")}
    rows |= {} if real.genuine is None else {"genuine": np.full(count, 5.0), "detector": real.detector}
    return ew.Embeddings(np.arange(count), vectors, 3 * 20 ** rng.random(count), extractor=real.extractor, **rows)


def main(speech: Path, work: Path, pattern: str) -> None:
    work.mkdir(parents=True, exist_ok=True)
    if not (work / "gallery.npz").exists():
        write_audio(speech, work)
        write_lists(work, rng := np.random.default_rng(0))
        drawn_like(ew.load().embed(work / "long.tsv"), 100_000, rng).save(work / "gallery.npz")
    print("| Work | Command | Python | Peak memory |\n|---|---|---|---|")
    for title, command, twin in ROWS:
        if re.search(pattern, title):
            seconds, memory = earwitness(*shlex.split(command), folder=work)
            twin_seconds, _ = python("-c", f"import earwitness as ew; {twin}", folder=work)
            print(f"| {title} | {seconds:.1f} s | {twin_seconds:.1f} s | {memory:.2f} GB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("pattern", nargs="?", default="")
    main(**vars(parser.parse_args()))
