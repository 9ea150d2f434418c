"""What is pinned of each released file, as plain data. Both the writer and the tests call these functions."""

from pathlib import Path

import numpy as np

import earwitness as ew

FOLDER = Path(__file__).parent
AUDIO = {
    name: FOLDER / "audio" / f"{name}.flac"
    for name in "ann1 ann2 ann3 bob1 bob2 eve1 spoof short narrow1 narrow2 tune silence".split()
}
ENROLMENT = {"ann": ["ann1", "ann2"], "bob": ["bob1"], "narrow": ["narrow1"]}
TESTS = "ann3 bob2 eve1 spoof short narrow2 tune silence".split()
TRIALS = [(model, test) for model in ENROLMENT for test in TESTS]
PAIRS = [("ann1", test) for test in TESTS] + [("bob1", "bob2"), ("narrow1", "narrow2")]

EMBEDDING_ARRAYS = (
    "ids vectors seconds speakers sessions genders attacks genuine narrow covariances variances originals conditions "
    "counts fit extractor"
).split()
VERDICT_FIELDS = (
    "decision llr reason threshold speaker_llr spoof_llr speech_seconds enrolment_seconds test_seconds model_sha256 "
    "model_fingerprint audio_sha256"
).split()
METHODS = "cosine plda plda-average plda-kaldi rs ud ud-exact ud-average rs-ud rs-mi rs-sd".split()


def spectrum_encoder(samples):
    """Return the mean log energy of the louder frames in 16 bands, as a stand-in for a neural encoder."""
    frames = samples[: len(samples) // 256 * 256].astype(float).reshape(-1, 256) * np.hanning(256)
    bands = (np.abs(np.fft.rfft(frames)[:, 1:97]) ** 2).reshape(len(frames), 16, 6).sum(axis=2) + 1e-12
    energies = np.average(np.log(bands), axis=0, weights=np.sqrt(bands.sum(axis=1)))
    return energies - energies.mean()


EXTRACTORS = {"callable": spectrum_encoder, "encoder-and-ivectors": {"neural": spectrum_encoder}}
DETECTOR_ONLY = ["gmm-detector", "full-gmm-detector"]
AUDIO_MODELS = [
    *"baseline default per-gender full-covariance jfa jfa3 svm-sum callable encoder-and-ivectors onnx".split(),
    *["adapted", "recalibrated", *DETECTOR_ONLY],
]
# The file that each of the other models scores, since it takes no audio.
INPUT_FILES = {
    "stored-embeddings": "embeddings/foreign.npz",
    "kaldi-plda": "embeddings/foreign.npz",
    "stored-features": "features.ark",
}
WITH_DETECTOR = ["default", "jfa", "jfa3", "svm-sum", "adapted", "stored-embeddings", *DETECTOR_ONLY]
# The model that scores each file of embeddings.
EMBEDDING_FILES = {
    "default.npz": "default",
    "default.parquet": "default",
    "covariances.npz": "per-gender",
    "covariances.parquet": "per-gender",
    "counts.npz": "per-gender",
    "binary.ark": "baseline",
    "binary.scp": "baseline",
    "text.ark": "baseline",
    "compressed.ark": "baseline",
    "foreign.npz": "stored-embeddings",
    "foreign.parquet": "stored-embeddings",
}
STORES = ["default", "per-gender", "stored-embeddings"]


def load_model(kind, path=None):
    return ew.load(path or FOLDER / "models" / f"{kind}.safetensors", extractor=EXTRACTORS.get(kind))


def speech_for(kind):
    """Return the test recordings by name, in the form that the verdicts of this kind of model take."""
    if kind not in INPUT_FILES:
        return AUDIO
    return {name: f"{FOLDER / INPUT_FILES[kind]}#{name}" for name in AUDIO}


def of_embeddings(embeddings):
    arrays = {name: getattr(embeddings, name) for name in EMBEDDING_ARRAYS}
    return {name: np.asarray(array).tolist() for name, array in arrays.items() if array is not None}


def of_verdict(verdict):
    return {name: getattr(verdict, name) for name in VERDICT_FIELDS} | {"has_detail": verdict.detail is not None}


def of_scores(system, data, **options):
    is_kaldi = isinstance(data, Path) and data.suffix in (".ark", ".scp")  # these leave out the silent recording
    trials = [(model, test) for model, test in TRIALS if not (is_kaldi and test == "silence")]
    return system.score(data, trials, ENROLMENT, **options).values.tolist()


def of_scoring(kind, system):
    """Return the fingerprint, scores and detections of a model."""
    data = FOLDER / INPUT_FILES[kind] if kind in INPUT_FILES else AUDIO
    observed = {"fingerprint": system.fingerprint}
    if kind in (*WITH_DETECTOR, "bundled"):
        observed["detections"] = system.detect(data).values.tolist()
    if kind not in DETECTOR_ONLY:
        observed["scores"] = of_scores(system, data)
    return observed


def of_model(kind, system):
    """Return all that is pinned of a model: `of_scoring`, and its raw scores, embeddings and verdicts."""
    observed = of_scoring(kind, system)
    if kind in DETECTOR_ONLY:
        return observed
    data = FOLDER / INPUT_FILES[kind] if kind in INPUT_FILES else AUDIO
    if kind == "baseline":
        observed["gmm-ubm"] = of_scores(system, data, method="gmm-ubm")
    if kind not in ("stored-embeddings", "kaldi-plda"):
        embeddings = system.embed(data)
        observed["embeddings"] = of_embeddings(embeddings)
        data = embeddings if data is AUDIO else data  # the scores below need not decode the audio again
    observed["raw scores"] = of_scores(system, data, calibrated=False)
    observed["scores with no spoof check"] = of_scores(system, data, spoof_check=False)
    if kind in ("default", "per-gender"):
        observed["methods"] = {method: of_scores(system, data, method=method, calibrated=False) for method in METHODS}
    if kind not in ("kaldi-plda", "stored-features"):
        speech = speech_for(kind)
        observed["verdicts"] = {f"{a} {b}": of_verdict(system.compare(speech[a], speech[b])) for a, b in PAIRS}
    return observed


def of_embeddings_file(name, system):
    path = FOLDER / "embeddings" / name
    return {"embeddings": of_embeddings(ew.read_embeddings(path)), "scores": of_scores(system, path)}


def of_store(kind, voiceprints):
    speech, observed = speech_for(kind), {"speakers": [list(speaker) for speaker in voiceprints.speakers()]}
    for test in ("ann3", "bob2", "spoof"):
        found = voiceprints.identify(speech[test])
        ranking = {"name": found.name, "candidates": list(map(list, found.candidates)), "enrolled": found.enrolled}
        observed[f"identify {test}"] = of_verdict(found) | ranking
        observed[f"verify {test}"] = of_verdict(voiceprints.verify("ann", speech[test]))
    return observed
