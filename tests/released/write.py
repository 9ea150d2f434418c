"""Write the files in this folder, with the public API of earwitness 0.1.0 (commit 2c4d806).

    cd tests && PYTHONPATH=RELEASE/src python -m released.write

The files stand for what users already have on disk, so never write them again with a later version. All voices are
the demo's simulated ones.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import soundfile
import soxr

import earwitness as ew
from released import observations as observe
from released.observations import AUDIO, ENROLMENT, EXTRACTORS, FOLDER

RATE = 16_000
TINY = {"ubm.components": 8, "extractor.rank": 12, "extractor.iterations": 3, "copies.seconds": [1, 2]}
LIGHT = {"augmentation.recordings": 1, "augmentation.sounds": 0}
PAPER = TINY | {"backend.lda": 8}
JFA = PAPER | {"extractor.session_rank": 4}
ENCODER = LIGHT | {"copies.seconds": [1, 2]}

# The recipe and settings of each model that is trained on audio.
RECIPES = {
    "baseline": ("baseline", TINY),
    "default": ("default", TINY | {"augmentation.vocoded": 2, "augmentation.recordings": 2, "augmentation.sounds": 60}),
    "per-gender": ("saeidi-alku-ud", PAPER),
    "full-covariance": ("baseline", TINY | {"ubm.covariance": "full", "ubm.components": 4, "features.deltas": 0}),
    "jfa": ("dhanush-jfa", JFA),
    "jfa3": ("dhanush-jfa3", JFA | {"extractor.spoof_rank": 4}),
    "svm-sum": ("dhanush-fusion", PAPER),
    "gmm-detector": ("lfcc-gmm", {"ubm.components": 8}),
    "full-gmm-detector": ("dhanush-gmm-full", {"ubm.components": 2}),
    "callable": ("neural", ENCODER),
    "encoder-and-ivectors": ("neural-ivector", TINY | LIGHT | {"augmentation.speeds": []}),
    "onnx": ("neural", ENCODER | {"encoder.source": "encoder.onnx"}),
}


def write_manifest(path, folder, speakers):
    """List the first file of each session, for the first `speakers` of one of the demo's corpora."""
    rows = [
        f"{file}\t{speaker.name}\t{file.parent.name}\t{'fm'[number % 2]}\n"
        for number, speaker in enumerate(sorted(Path(folder).iterdir())[:speakers])
        for file in sorted(speaker.glob("*/0.wav"))
    ]
    Path(path).write_text("".join(["path\tspeaker\tsession\tgender\n", *rows]))


def write_spoofs(path, manifest):
    """List distorted copies of a corpus as an attack, which is crude enough for tiny cepstral models to learn."""
    rows = ["path\tspeaker\tsession\tattack\n"]
    for number, recording in enumerate(ew.read_corpus(manifest)):
        samples = recording.audio.read(RATE)
        soundfile.write(f"spoofs/{number}.wav", 0.1 * np.tanh(2 * samples / samples.std()), RATE)
        rows.append(f"spoofs/{number}.wav\t{recording.speaker}\t{recording.session}\tdistorted\n")
    Path(path).write_text("".join(rows))


def write_test_audio():
    def session(voice, number, files=1):
        return np.concatenate(
            [soundfile.read(f"eval/voice2-{voice:03}/session{number}/{n}.wav")[0] for n in range(files)]
        )

    clips = {
        "ann1": session(0, 0, files=2),
        "ann2": session(0, 2),
        "ann3": session(0, 3, files=2),
        "bob1": session(1, 0),
        "bob2": session(1, 1),
        "eve1": session(2, 0, files=2),
        "spoof": soundfile.read("spoofs/voice2-000.wav")[0],
        "short": session(0, 1)[: RATE * 9 // 10],
        "narrow1": session(2, 1),
        "narrow2": session(2, 2),
    }
    bundled, rng = ew.load(), np.random.default_rng(0)
    for name, samples in clips.items():
        # The bundled model takes most simulated voices for music, so draw fricatives until it finds speech.
        rate = 8000 if name.startswith("narrow") else RATE
        for _ in range(300):
            soundfile.write(AUDIO[name], soxr.resample(with_fricatives(samples, rng), RATE, rate), rate)
            with contextlib.suppress(ew.EarwitnessError):
                bundled.embed(AUDIO[name])
                break
    soundfile.write(AUDIO["silence"], np.zeros(RATE), RATE)
    phases = 2 * np.pi * np.cumsum(np.repeat(220 * 2 ** (rng.integers(0, 18, 12) / 12), RATE // 4)) / RATE
    decay = np.tile(np.exp(-np.linspace(0, 5, RATE // 4)), 12)
    soundfile.write(AUDIO["tune"], 0.1 * decay * sum(np.sin(n * phases) / n for n in range(1, 6)), RATE)


def with_fricatives(samples, rng):
    tenths = np.arange(len(samples)) * 10 / RATE
    bursts = np.interp(tenths, np.arange(100), rng.random(100) < rng.uniform(0.1, 0.3))
    hiss = np.convolve(rng.standard_normal(len(samples)), [1, -rng.uniform(0.3, 1)], "same")
    return samples * (1 - rng.uniform(0, 1) * bursts) + rng.uniform(0.1, 0.6) * samples.std() * bursts * hiss


def write_graph(path):
    """Write an ONNX encoder that gives the root mean square of 16 rectified mixtures of the filter banks."""
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        encoder (float[B, T, 80] feats) => (float[B, 16] embs) {
            mixed = MatMul(feats, weights)
            kept = Relu(mixed)
            squares = Mul(kept, kept)
            mean = ReduceMean<axes = [1], keepdims = 0>(squares)
            embs = Sqrt(mean)
        }""")
    weights = np.random.default_rng(0).standard_normal((80, 16), np.float32)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights - weights.mean(axis=0), "weights"))
    Path(path).write_bytes(graph.SerializeToString())


def foreign_embeddings(ids, speakers, is_spoof, seconds, seed):
    """Draw embeddings as another tool might store them. Short ones are noisier, and spoofs are shifted."""
    rng, (names, voices) = np.random.default_rng(seed), np.unique(speakers, return_inverse=True)
    variances = rng.uniform(0.5, 1.5, (len(ids), 10)) / (1 + seconds[:, None])
    vectors = 2 + rng.standard_normal((len(names), 10))[voices] + rng.normal(0, np.sqrt(0.05 + variances))
    vectors[:, 0] += 5 * is_spoof
    return ew.Embeddings(
        ids=ids,
        vectors=(vectors * (seconds[:, None] > 0)).astype(np.float32),
        seconds=seconds,
        speakers=speakers,
        variances=variances.astype(np.float32),
        attacks=np.where(is_spoof, "A1", ""),
    )


def import_kaldi_plda():
    def text(array):
        return "[\n" * (array.ndim - 1) + "[ " * (2 - array.ndim) + "\n".join(map(row, np.atleast_2d(array))) + " ]\n"

    def row(values):
        return " ".join(f"{value:.5f}" for value in values)

    rng = np.random.default_rng(2)
    parts = rng.normal(0, 0.1, 6), np.eye(6) + rng.normal(0, 0.2, (6, 6)), np.array([9, 5, 3, 2, 1, 0.1])
    Path("plda").write_text(f"<Plda> {''.join(map(text, parts))}</Plda> ")
    Path("mean.vec").write_text(text(rng.normal(2, 0.1, 10)))
    Path("transform.mat").write_text(text(rng.standard_normal((6, 11))))
    return ew.import_plda("plda", "mean.vec", "transform.mat")


def train_models():
    models = {}
    for kind, (recipe, settings) in RECIPES.items():
        data = ["train.tsv", "spoofs.tsv"] if recipe.startswith(("dhanush", "lfcc")) else ["train.tsv"]
        models[kind] = ew.train(*data, recipe=recipe, settings=settings, extractor=EXTRACTORS.get(kind))
    models["adapted"] = models["default"].adapt("eval.tsv", labelled="eval.tsv")
    corpus = ew.read_corpus("eval.tsv")
    trials = [(a.id, b.id, "target" if a.speaker == b.speaker else "nontarget") for a in corpus[::4] for b in corpus]
    trials = [trial for trial in trials if trial[0] != trial[1]]
    models["recalibrated"] = models["baseline"].calibrate("eval.tsv", trials, method="cosine")

    rows, seconds = np.arange(600), np.random.default_rng(0).uniform(0.5, 20, 600)
    stored = foreign_embeddings(rows.astype(str), (rows // 6).astype(str), rows % 6 == 5, seconds, seed=0)
    models["stored-embeddings"] = ew.train(stored, settings={"scoring.uncertainty": "posterior"})
    models["kaldi-plda"] = import_kaldi_plda()

    front_end = ew.load_recipe("baseline", {"features.deltas": 0, "features.cepstra": 9}).features
    ew.write_features(AUDIO, FOLDER / "features.ark", front_end, "compressed")
    Path("features").mkdir()
    corpus = ew.read_corpus("train.tsv")
    ew.write_features(corpus, "features/feats.scp", front_end, "binary")
    Path("features/utt2spk").write_text("".join(f"{recording.id} {recording.speaker}\n" for recording in corpus))
    models["stored-features"] = ew.train("features", recipe="baseline", settings=TINY)
    return models


def write_embeddings(models):
    folder, names = FOLDER / "embeddings", np.array(list(AUDIO))
    speakers = [{"spoof": "ann", "short": "ann"}.get(name, name.rstrip("123")) for name in AUDIO]
    seconds = np.array([8, 3, 9, 5, 2.5, 12, 7, 0.8, 6, 4, 3, 0])
    foreign = foreign_embeddings(names, speakers, names == "spoof", seconds, seed=1)
    for suffix in ("npz", "parquet"):
        foreign.save(folder / f"foreign.{suffix}")
        models["default"].embed(AUDIO).save(folder / f"default.{suffix}")
        models["per-gender"].embed(AUDIO, covariances=True).save(folder / f"covariances.{suffix}")
    models["per-gender"].embed(AUDIO).save(folder / "counts.npz")
    ew.load().embed(AUDIO).save(folder / "bundled.npz")
    for name in ("binary.scp", "text.ark", "compressed.ark"):
        models["baseline"].embed(AUDIO).save(folder / name, Path(name).stem)
    index = folder / "binary.scp"
    index.write_text(index.read_text().replace(f"{folder.resolve()}/", ""))  # so that it serves in any checkout


def write_expected(name, observed):
    """Write one line for each key, with the nine digits that tell any two float32 values apart."""
    rounded = json.loads(json.dumps(observed), parse_float=lambda text: float(f"{float(text):.9g}"))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items())
    (FOLDER / "expected" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    for name in ("audio", "models", "embeddings", "stores", "expected"):
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        (FOLDER / name).mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        ew.run_demo(".")
        write_manifest("train.tsv", "train", speakers=40)
        write_manifest("eval.tsv", "eval", speakers=20)
        write_spoofs("spoofs.tsv", "train.tsv")
        write_test_audio()
        write_graph("encoder.onnx")
        shutil.copy("encoder.onnx", FOLDER / "models")
        models = train_models()
        for kind, system in models.items():
            system.save(FOLDER / "models" / f"{kind}.safetensors")
    write_from_models({kind: observe.load_model(kind) for kind in models} | {"bundled": ew.load()})


def write_from_models(models):
    write_embeddings(models)
    for kind, system in models.items():
        write_expected(f"model-{kind}", observe.of_model(kind, system))
    for name, kind in (observe.EMBEDDING_FILES | {"bundled.npz": "bundled"}).items():
        write_expected(f"embeddings-{name}", observe.of_embeddings_file(name, models[kind]))
    for kind in (*observe.STORES, "bundled"):
        voiceprints, speech = (
            ew.Voiceprints(FOLDER / "stores" / f"{kind}.sqlite", models[kind]),
            observe.speech_for(kind),
        )
        for name, recordings in ENROLMENT.items():
            voiceprints.enroll(name, *(speech[recording] for recording in recordings), force=True)
        write_expected(f"store-{kind}", observe.of_store(kind, voiceprints))


if __name__ == "__main__":
    main()
