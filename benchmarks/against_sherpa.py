"""Time the embedding of a list of files beside sherpa-onnx, with the same graph, in one run.

    python3 -m venv SHERPA && SHERPA/bin/pip install sherpa-onnx soundfile
    python benchmarks/against_sherpa.py GRAPH.onnx MANIFEST SHERPA/bin/python [--trials TRIALS --enroll ENROLL]

Both sides are timed from 16 kHz WAV files to embeddings in memory, with their graphs loaded, and the best round counts.
Earwitness also finds the speech, as its `neural` recipe does. With --model, that model's `embed` is timed too, which
adds its spoof detector. Sherpa-onnx is timed with each number of its own threads, and also with one file on each core
from a pool of Python threads, which its users would have to write.

With trials, it also gives the cosine EER of each side on the whole manifest.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

RATE = 16_000
Side = Callable[[list[Path]], tuple[float, np.ndarray]]  # from files to the seconds taken and their vectors


def run_sherpa(graph: str, listing: str, threads: str, callers: str) -> None:
    """Embed the listed files, save the vectors beside the list and print the seconds. This runs in sherpa's Python."""
    import sherpa_onnx

    extractor = sherpa_onnx.SpeakerEmbeddingExtractor(
        sherpa_onnx.SpeakerEmbeddingExtractorConfig(model=graph, num_threads=int(threads))
    )

    def embed(path: str) -> list[float]:
        stream = extractor.create_stream()
        stream.accept_waveform(RATE, soundfile.read(path, dtype="float32")[0])
        stream.input_finished()
        return extractor.compute(stream)

    paths = Path(listing).read_text(encoding="utf-8").splitlines()
    embed(paths[0])
    with ThreadPoolExecutor(int(callers)) as pool:
        start = time.perf_counter()
        vectors = np.array(list(pool.map(embed, paths)))
        print(time.perf_counter() - start)
    np.save(f"{listing}.npy", vectors)


def with_metadata(graph: Path, convention: str, size: int, out: Path) -> Path:
    """Write the graph with any of the metadata that sherpa-onnx requires and it lacks."""
    import onnx

    model, within_one = onnx.load(graph), int(convention == "3d-speaker")
    needed = {"framework": convention, "normalize_samples": within_one, "feature_normalize_type": "global-mean"}
    needed |= {"sample_rate": RATE, "output_dim": size, "language": "any"}
    present = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in needed.items()} | present)
    onnx.save(model, out)
    return out


def cosine_eer(ids: list[str], vectors: np.ndarray, trials: Path, enroll: Path | None) -> float:
    """Return the EER of the cosines between tests and the means of enrolments."""
    import earwitness as ew
    from earwitness.backend.projection import length_normalise
    from earwitness.data.trials import read_enrolment

    units, table = dict(zip(ids, length_normalise(vectors), strict=True)), ew.read_trials(trials).table
    enrolled = read_enrolment(enroll) if enroll else {name: [name] for name in table["model"].unique()}
    models = {name: length_normalise(sum(map(units.get, names))) for name, names in enrolled.items()}
    scores = np.array([models[model] @ units[test] for model, test in table.select("model", "test").rows()], float)
    return ew.evaluate(ew.Scores(table.with_columns(score=scores))).eer


def main(work: Path) -> None:
    import earwitness as ew
    from earwitness.inference.embedding import Embedder
    from earwitness.model.encoders import open_encoders

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("graph", type=Path)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("sherpa", help="the Python of sherpa-onnx's environment")
    for name in ("trials", "enroll", "model"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--files", type=int, default=100, help="how many files to time, spread over the manifest")
    parser.add_argument("--rounds", type=int, default=3)
    options, cores = parser.parse_args(), len(os.sched_getaffinity(0))

    corpus = ew.read_corpus(options.manifest)
    paths = [work / f"{row}.wav" for row in range(len(corpus))]
    timed = [paths[row] for row in np.unique(np.linspace(0, len(paths) - 1, options.files).astype(int))]
    for path, recording in zip(paths, corpus, strict=True):
        if options.trials or path in timed:
            soundfile.write(path, recording.audio.read(RATE).clip(-1, 1), RATE, "PCM_16")

    def ours(embed: Callable[[list[Path]], np.ndarray]) -> Side:
        def run(files: list[Path]) -> tuple[float, np.ndarray]:
            embed(files[:1])
            start, vectors = time.perf_counter(), embed(files)
            return time.perf_counter() - start, vectors

        return run

    def theirs(threads: int, callers: int) -> Side:
        def run(files: list[Path]) -> tuple[float, np.ndarray]:
            (listing := work / "files.txt").write_text("\n".join(map(str, files)), encoding="utf-8")
            command = [options.sherpa, __file__, "--sherpa", graph, listing, str(threads), str(callers)]
            return float(subprocess.check_output(command)), np.load(f"{listing}.npy")

        return run

    sides = {}
    for precision in ("float32", "int8"):
        recipe, encoders = open_encoders(ew.load_recipe("neural", {"encoder.precision": precision}), options.graph)
        embedder = Embedder(recipe.features, [encoders["main"]], None)
        sides[f"earwitness, {recipe.encoder.precision}"] = ours(
            lambda files, embedder=embedder: embedder.run(ew.read_corpus(files))["vectors"]
        )
    graph = with_metadata(options.graph, recipe.encoder.convention, encoders["main"].size, work / "graph.onnx")
    pooled = f"sherpa-onnx, a pool of {cores} callers"
    scored = [*sides, pooled] if options.trials else []
    if options.model:
        system = ew.load(options.model)
        sides[f"earwitness, all of {options.model.name}"] = ours(lambda files: system.embed(files).vectors)
    threaded = {f"sherpa-onnx, num_threads={count}": theirs(count, 1) for count in range(1, cores + 1)}
    sides |= threaded | {pooled: theirs(1, cores)}

    rounds = [{name: run(timed)[0] for name, run in sides.items()} for _ in range(options.rounds)]
    seconds = {name: min(times[name] for times in rounds) for name in sides}
    audio, best = sum(soundfile.info(path).duration for path in timed), min(seconds[name] for name in threaded)
    print(f"{len(timed)} files, {audio:.0f} s of audio, {cores} cores\n")
    print("| | Times real time | Against its best num_threads | Against its pool | Cosine EER |\n|---|---|---|---|---|")
    for name, run in sides.items():
        ids, eer = [recording.id for recording in corpus], ""
        if name in scored:
            eer = f"{cosine_eer(ids, run(paths)[1], options.trials, options.enroll):.2%}"
        ratios = " | ".join(f"{other / seconds[name]:.2f}" for other in (best, seconds[pooled]))
        print(f"| {name} | {audio / seconds[name]:.0f} | {ratios} | {eer} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--sherpa"]:
        run_sherpa(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
