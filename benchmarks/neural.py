"""A real neural encoder with bare cosine scores, through the back end, and beside i-vectors.

    python benchmarks/neural.py SPEECH WORK [--lengths 2s 5s 10s]

The encoder is Resemblyzer's; see resemblyzer_encoder.py. Its vectors and the models are kept in WORK.
"stored" has only what anyone's embeddings would: a vector, a speaker, a session and a length for each recording.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
from resemblyzer_encoder import Resemblyzer

import earwitness as ew
from earwitness.backend.projection import length_normalise
from earwitness.data.trials import read_enrolment
from earwitness.runtime.threads import map_shards

RATE = 16_000


def bare(encoder: Resemblyzer, manifest: Path) -> ew.Embeddings:
    """Embed whole recordings with the encoder alone, as its users would."""

    def embed(recording: ew.Recording) -> tuple[np.ndarray, float]:
        return encoder(samples := recording.audio.read(RATE)), len(samples) / RATE

    corpus = ew.read_corpus(manifest)
    vectors, seconds = map(np.array, zip(*map_shards(embed, corpus), strict=True))
    labels = {
        f"{name}s": [getattr(recording, name) for recording in corpus]
        for name in ("id", "speaker", "session", "gender")
    }
    return ew.Embeddings(vectors=vectors, seconds=seconds, **labels)


def cosines(embeddings: ew.Embeddings, trials: Path, enroll: Path) -> ew.Scores:
    vectors, table = dict(zip(embeddings.ids, embeddings.vectors, strict=True)), ew.read_trials(trials).table
    models = {name: length_normalise(sum(map(vectors.get, ids))) for name, ids in read_enrolment(enroll).items()}
    scores = np.array([models[model] @ vectors[test] for model, test in table.select("model", "test").rows()], float)
    return ew.Scores(table.with_columns(score=scores))


def trained(recipe: str, encoder: Resemblyzer, speech: Path, work: Path) -> ew.System:
    if not (path := work / f"{recipe}.safetensors").exists():
        settings = {f"{'streams.neural.' if recipe == 'neural-ivector' else ''}encoder.thread_safe": True}
        ew.train(speech / "train.tsv", recipe=recipe, settings=settings, extractor=encoder).save(path)
    return ew.load(path, encoder)


def main(speech: Path, work: Path, lengths: list[str], recipes: list[str]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    encoder, lists = Resemblyzer(work / "vectors.sqlite"), (speech / "eval/trials.txt", speech / "eval/enroll.txt")
    stored = ew.train(bare(encoder, speech / "train.tsv"))
    systems = {recipe: trained(recipe, encoder, speech, work) for recipe in recipes}
    print("| Test | System | EER | minDCF | Cllr | minCllr |\n|---|---|---|---|---|---|")
    for length in lengths:
        tests = bare(encoder, manifest := speech / f"eval/{length}.tsv")
        scores = {"cosine": cosines(tests, *lists), "stored": stored.score(tests, *lists)}
        for name, scored in (
            scores | {name: system.score(manifest, *lists) for name, system in systems.items()}
        ).items():
            e = ew.evaluate(scored)
            print(
                f"| {length} | {name} | {e.eer:.2%} | {e.min_dcf:.3f} | {e.cllr:.3f} | {e.min_cllr:.3f} |", flush=True
            )


if __name__ == "__main__":
    logging.getLogger("earwitness").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--lengths", nargs="+", default=["2s"])
    parser.add_argument("--recipes", nargs="*", default=["callable", "neural", "neural-ivector"])
    main(**vars(parser.parse_args()))
