"""Dhanush and others' experiment: five detectors and four verifiers under known and unknown attacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from earwitness.data.corpus import CorpusLike, describe_source
from earwitness.data.embeddings import Embeddings
from earwitness.data.recording import BONA_FIDE
from earwitness.data.trials import EnrolmentLike, TrialsLike
from earwitness.evaluation.attacks import attack_names
from earwitness.evaluation.metrics import Roc
from earwitness.features.front_end import FrontEnd
from earwitness.features.segments import Segment, note_no_speech
from earwitness.features.shards import FeatureShard, feature_shards
from earwitness.inference.embedding import Columns, Embedder, as_table, joined_columns
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import prepare
from earwitness.inference.scoring import EnrolledTrials, summed_scores
from earwitness.model.model import Model
from earwitness.model.recipe import Recipe, load_recipe
from earwitness.runtime.arrays import Floats
from earwitness.runtime.cache import Cache, open_cache
from earwitness.runtime.errors import AudioError, DataError, ListError
from earwitness.runtime.files import PathLike
from earwitness.runtime.parts import fingerprint
from earwitness.runtime.progress import Advance, log, stage
from earwitness.runtime.threads import even_slices
from earwitness.runtime.workers import ClusterLike, running_on, workers
from earwitness.studies import spoofing_results as results
from earwitness.studies.protocol import Protocol
from earwitness.training.corpus import read_training_corpora, suited_to_features
from earwitness.training.from_audio import audio_training_data
from earwitness.training.from_embeddings import embedding_training_data, stored_among
from earwitness.training.pipeline import train_model

_RECORDINGS_A_SHARD = 128


def study_spoofing(
    *train: CorpusLike | Embeddings,
    test: CorpusLike | Embeddings,
    trials: TrialsLike,
    enroll: EnrolmentLike | None = None,
    settings: Mapping[str, object] | None = None,
    cache: PathLike | None = None,
    cluster: ClusterLike | None = None,
    device: str | None = None,
) -> results.SpoofingStudy:
    """Train every system of the spoofing paper, and the three-subspace JFA, and measure them under each attack.

    Args:
        *train: Corpora with bona fide and spoofed speech. An attack counts as known if they have it. On stored
            embeddings, only the systems that need no audio are run.
        test: The enrolment and test recordings, or their stored embeddings.
        trials: Trials that are labelled as target, non-target or spoof, with each spoof's attack.
        enroll: An enrolment list. Without one, a model is the recording that has its id.
        settings: Changes to every recipe. JFA's ranks change only the recipes that have them.
        cache: As for `train`.
        cluster: As for `train`.
        device: As for `train`.

    Returns:
        The EERs of detection and of verification, by system and attack.

    Raises:
        EarwitnessError: The data cannot be read, or lack targets or spoofs.
    """
    stored, protocol = stored_among(train), Protocol.read(test, trials, enroll, spoofs=True)
    if bool(stored) != bool(protocol.embeddings):
        raise DataError("a study's training and test data are either both audio or both embeddings")
    names = results.FOR_EMBEDDINGS if stored else results.DETECTORS | results.VERIFIERS
    recipes, (keys, labelled) = {name: _recipe(name, settings or {}) for name in names}, _labels(protocol)
    recordings = [] if stored else read_training_corpora(train)
    where = ", ".join(dict.fromkeys(map(describe_source, train)))
    recipes = {name: suited_to_features(recipe, recordings, where) for name, recipe in recipes.items()}
    speakers = {recording.speaker for recording in recordings}.union(*(table.labels("speakers") for table in stored))
    if shared := ({recording.speaker for recording in protocol.recordings} - {None}) & speakers:
        log.warning(f"{len(shared):,} speakers are in both the training and the test data, which flatters the figures")

    rates, points, known, rows = [], [], set[str](), labelled["row"].to_numpy()
    with running_on(cluster, device), open_cache(cache) as folder:
        folder = replace(folder, memory={})
        tests = _Tests(protocol, [recipe.features for recipe in recipes.values()], folder)
        for name, recipe in recipes.items():
            log.info(f"System {name}")
            if stored:
                data = embedding_training_data(stored, recipe)
            else:
                data = audio_training_data(recordings, recipe, folder, where, {})
            known.update((model := train_model(data)).provenance.attacks)
            if name in results.DETECTORS:
                scored = labelled.with_columns(score=pl.Series(tests.countermeasure_llrs(model)).gather(rows))
                rates += [("detection", name, *row) for row in _rates(scored, pl.col("attack").is_null())]
            if name in results.VERIFIERS:
                scored = keys.with_columns(score=tests.verifier_scores(model))
                rates += [("verification", name, *row) for row in _rates(scored, pl.col("key") == "target")]
            if name in results.SCATTERS:
                points.append(
                    _leading_dimensions(model, tests.table(model), labelled).with_columns(system=pl.lit(name))
                )
    return results.SpoofingStudy.of(rates, known, pl.concat(points))


class _Tests:
    """The test corpus, which is decoded once for all systems, and embedded once by each distinct extractor."""

    def __init__(self, protocol: Protocol, front_ends: Sequence[FrontEnd], cache: Cache) -> None:
        self._protocol, self._cache, recordings = protocol, cache, protocol.recordings
        if not protocol.embeddings:
            parts = [recordings[part] for part in even_slices(len(recordings), _RECORDINGS_A_SHARD)]
            self._shards = feature_shards(parts, front_ends, cache)
            entries = [entry for shard in self._shards[front_ends[0]] for entry in shard.entries]
            if errors := [entry.error for entry in entries if entry.error]:
                raise AudioError(errors[0])
            note_no_speech([recordings[row] for row, entry in enumerate(entries) if not entry.length], "scored 0")

    def table(self, model: Model) -> Embeddings:
        ids, extractor = [recording.id for recording in self._protocol.recordings], model.extractors[0]
        if self._protocol.embeddings:
            return self._protocol.embeddings
        key = fingerprint(extractor.front_end, arrays=extractor.arrays().values())
        return as_table(model, ids, self._cache.remembered(key, lambda: self._run(Embedder.of(model, detects=False))))

    def countermeasure_llrs(self, model: Model) -> Floats | None:
        if model.subsystems:
            return prepare(model, self.table(model), spoof_check=True).countermeasure_llrs
        return self._run(Embedder.of(model, detects=True))["genuine"]

    def verifier_scores(self, model: Model) -> Floats:
        """Return each trial's raw score, as in the paper."""
        pairing, embeddings = self._protocol.pairing, prepare(model, self.table(model), spoof_check=model.checks_spoofs)
        gallery = Gallery.of(model, embeddings, pairing.enrolment, pairing.model_index)
        has_speech = pairing.on_both_sides(embeddings.seconds > 0)
        return summed_scores(EnrolledTrials(gallery, embeddings, pairing, has_speech))

    def _run(self, embedder: Embedder) -> Columns:
        with stage("Embedding the tests", len(self._protocol.recordings)) as advance:
            shards = self._shards[embedder.front_end]
            return joined_columns(list(workers().map(partial(_embed_shard, embedder), shards, advance=advance)))


def _embed_shard(embedder: Embedder, shard: FeatureShard, advance: Advance) -> Columns:
    segments = [Segment.silent(recording.audio, shard.front_end) for recording in shard.shard.recordings]
    for place, segment in zip(shard.places, shard.segments(range(len(shard.usable))), strict=True):
        segments[place] = segment
    return embedder.embed(len(segments), segments.__getitem__, advance)


def _labels(protocol: Protocol) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each trial's `key` and `attack`, and then the `row` and `attack` of each recording to be detected."""
    table, rows = protocol.trials.table, protocol.pairing.trial_rows()[1]
    if "key" not in table.columns or not {"target", "spoof"} <= set(table["key"].unique()):
        raise ListError(f"{protocol.trials.origin}: needs trials marked target and trials marked spoof")
    attacks = pl.Series([recording.attack for recording in protocol.recordings], dtype=pl.String)
    named = table.get_column("attack", default=attacks.gather(rows)).fill_null("spoof")
    keys = table.select("key", row=rows, attack=pl.when(pl.col("key") == "spoof").then(named))
    listed_spoofs = attacks.to_frame("attack").with_row_index("row").drop_nulls()
    labelled = pl.concat([keys.select("row", "attack"), listed_spoofs], how="vertical_relaxed")
    return keys, labelled.unique("row", keep="first", maintain_order=True)


def _recipe(name: str, settings: Mapping[str, object]) -> Recipe:
    sizes = load_recipe(name).extractor
    absent = [f"extractor.{key}" for key in ("session_rank", "spoof_rank") if not getattr(sizes, key)]
    recipe = load_recipe(name, {key: value for key, value in settings.items() if key not in absent})
    if recipe.streams or recipe.encoder.source:
        raise DataError("the spoofing study has one subsystem and no encoder; give it an encoder's stored embeddings")
    return recipe


def _rates(table: pl.DataFrame, is_accepted: pl.Expr) -> Iterator[tuple[str | None, int, float]]:
    """Yield the number and the EER of each attack's trials, and then of any non-targets."""
    wanted, rejected = table.filter(is_accepted)["score"].to_numpy(), table.filter(~is_accepted)
    for attack in [*attack_names(rejected["attack"]), results.NON_TARGETS]:
        if len(scores := rejected["score"].filter(rejected["attack"].eq_missing(attack))):
            yield attack, len(scores), Roc(wanted, scores.to_numpy()).eer()


def _leading_dimensions(model: Model, embeddings: Embeddings, labelled: pl.DataFrame) -> pl.DataFrame:
    rows = labelled["row"].to_numpy()
    projected = np.pad(model.subsystems["main"].backend.projection(embeddings.vectors[rows])[:, :2], [(0, 0), (0, 1)])
    attacks = labelled["attack"].fill_null(BONA_FIDE)
    return pl.DataFrame({"id": embeddings.ids[rows], "attack": attacks, "x": projected[:, 0], "y": projected[:, 1]})
