"""Dhanush and others' experiment: five detectors and four verifiers under known and unknown attacks."""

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
from earwitness.features.clip import Clip
from earwitness.features.front_end import FrontEnd
from earwitness.model.recipe import Recipe, load_recipe
from earwitness.runtime.arrays import Floats
from earwitness.runtime.cache import Cache, open_cache
from earwitness.runtime.errors import AudioError, DataError, ListError
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import Advance, log, no_progress, stage
from earwitness.runtime.threads import even_slices
from earwitness.runtime.workers import ClusterLike, running_on, workers
from earwitness.spoofing.detector import EmbeddingSvm, GmmPair
from earwitness.studies.protocol import Protocol
from earwitness.studies.spoofing_results import (
    DETECTORS,
    FOR_EMBEDDINGS,
    NON_TARGETS,
    SCATTERS,
    VERIFIERS,
    SpoofingStudy,
)
from earwitness.system.acceptance import accepted
from earwitness.system.detector_training import listen_to_shard
from earwitness.system.embedding import embed_clips, note_no_speech
from earwitness.system.material import fitted_to, for_training
from earwitness.system.model import System
from earwitness.system.routing import score_embeddings
from earwitness.system.shards import FeatureShard, feature_shards
from earwitness.system.stored_training import train_on_embeddings
from earwitness.system.stream import Embedder
from earwitness.system.training import stored_among, train_on_recordings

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
) -> SpoofingStudy:
    """Train every system of the paper, and the three-subspace JFA. An attack is known if training has it.

    ``settings`` change every recipe, but JFA's ranks change only the recipes that have them. On stored embeddings,
    the systems are those that need no audio.
    """
    stored, protocol = stored_among(train), Protocol.read(test, trials, enroll, spoofs=True)
    if bool(stored) != bool(protocol.embeddings):
        raise DataError("a study's training and test data are either both audio or both embeddings")
    names = FOR_EMBEDDINGS if stored else dict.fromkeys([*DETECTORS, *VERIFIERS])
    recipes, (kinds, judged) = {name: _recipe(name, settings or {}) for name in names}, _labels(protocol)
    recordings, where = [] if stored else for_training(train), ", ".join(dict.fromkeys(map(describe_source, train)))  # type: ignore[arg-type]
    recipes = {name: fitted_to(recipe, recordings, where) for name, recipe in recipes.items()}
    trained = {each.speaker for each in recordings}.union(
        *(each.speakers for each in stored if each.speakers is not None)
    )
    if shared := ({each.speaker for each in protocol.recordings} - {None}) & trained:
        log.warning(f"{len(shared):,} speakers are in both the training and the test data, which flatters the figures")

    rates, points, known = [], [], set[str]()
    with running_on(cluster, device), open_cache(cache) as folder:
        folder = replace(folder, memory={})
        tests = _Tests(protocol, [each.features for each in recipes.values()], folder)
        for name, recipe in recipes.items():
            log.info(f"System {name}")
            system = (
                train_on_embeddings(stored, recipe)
                if stored
                else train_on_recordings(recordings, recipe, folder, where, {})
            )
            known |= set(system.provenance.attacks)
            if name in DETECTORS:
                scored = judged.with_columns(score=tests.detected(system)[judged["row"].to_numpy()])
                rates += [("detection", name, *row) for row in _rates(scored, pl.col("attack").is_null())]
            if name in VERIFIERS:
                scored = kinds.with_columns(score=tests.verified(system))
                rates += [("verification", name, *row) for row in _rates(scored, pl.col("key") == "target")]
            if name in SCATTERS:
                points.append(
                    _leading_dimensions(system, tests.embeddings(system), judged).with_columns(system=pl.lit(name))
                )
    return SpoofingStudy.of(rates, known, pl.concat(points))


class _Tests:
    """The test corpus, decoded once for every system, and embedded once by each extractor."""

    def __init__(self, protocol: Protocol, front_ends: Sequence[FrontEnd], cache: Cache) -> None:
        self._protocol, self._embedded, recordings = protocol, dict[object, Embeddings](), protocol.recordings
        if protocol.embeddings:
            return
        parts = [recordings[part] for part in even_slices(len(recordings), _RECORDINGS_A_SHARD)]
        with stage("Features of the tests", len(recordings)) as advance:
            self._shards = dict(zip(front_ends, feature_shards(parts, front_ends, cache, advance), strict=True))
        indexes = [shard.index for shard in self._shards[front_ends[0]]]
        if error := next((error for index in indexes for error in index.errors if error), None):
            raise AudioError(error)
        self._lengths = np.concatenate([index.lengths for index in indexes])
        note_no_speech([recordings[row] for row in np.flatnonzero(self._lengths == 0)], "scored 0")

    def embeddings(self, system: System) -> Embeddings:
        if self._protocol.embeddings:
            return accepted(system, self._protocol.embeddings, system.recipe.scoring)
        if (embedder := system.embedders[0]) not in self._embedded:
            with stage("Embedding the tests", len(self._lengths)) as advance:
                parts = workers().map(
                    partial(_embed_shard, embedder), self._shards[embedder.front_end], advance=advance
                )
                self._embedded[embedder] = Embeddings.joined(list(parts))
        return self._embedded[embedder]

    def detected(self, system: System) -> Floats:
        """Each recording's log-likelihood ratio of bona fide against spoof."""
        detector, front_end = system.detector, system.recipe.features
        assert detector
        if isinstance(detector.experts, EmbeddingSvm):
            embeddings = self.embeddings(system)
            assert embeddings.seconds is not None
            return detector.llrs(detector.experts(embeddings.vectors), embeddings.seconds)
        assert isinstance(detector.experts, GmmPair)
        shards, scores = self._shards[front_end], np.zeros((len(self._lengths), 1))
        every = [np.ones(len(shard.usable), bool) for shard in shards]
        parts = workers().map(partial(listen_to_shard, detector.experts), shards, every, advance=no_progress)
        scores[self._lengths > 0] = [own for part in parts for own in part]
        return detector.llrs(scores, self._lengths * front_end.frame_seconds)

    def verified(self, system: System) -> Floats:
        """Each trial's raw score, as in the paper."""
        pairing = self._protocol.pairing
        scores = score_embeddings(system, self.embeddings(system), pairing, system.recipe.scoring)
        if system.detector and system.checks_spoofs:
            return system.detector.summed(scores, self.detected(system)[pairing.trial_rows()[1]])
        return scores


def _embed_shard(embedder: Embedder, shard: FeatureShard, advance: Advance) -> Embeddings:
    clips = [Clip.empty([shard.front_end])] * len(shard.batch.recordings)
    for place, frames in zip(shard.places, shard.speech_frames(), strict=True):
        clips[place] = Clip({shard.front_end: frames})
    return embed_clips([embedder], [each.id for each in shard.batch.recordings], clips.__getitem__, advance=advance)


def _labels(protocol: Protocol) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each trial's ``key`` and ``attack``, and then each ``row`` to be detected with its ``attack``."""
    table = protocol.trials.table
    if "key" not in table.columns or not {"target", "spoof"} <= set(table["key"].unique()):
        raise ListError(f"{protocol.trials.origin}: needs trials marked target and trials marked spoof")
    rows, own = (
        protocol.pairing.trial_rows()[1],
        pl.Series([each.attack for each in protocol.recordings], dtype=pl.String),
    )
    named = table.get_column("attack", default=own.gather(rows)).fill_null("spoof")
    kinds = table.select("key", row=rows, attack=pl.when(pl.col("key") == "spoof").then(named))
    listed_spoofs = own.to_frame("attack").with_row_index("row").drop_nulls()
    judged = pl.concat([kinds.select("row", "attack"), listed_spoofs], how="vertical_relaxed")
    return kinds, judged.unique("row", keep="first", maintain_order=True)


def _recipe(name: str, settings: Mapping[str, object]) -> Recipe:
    sizes = load_recipe(name).extractor
    absent = [f"extractor.{key}" for key in ("session_rank", "spoof_rank") if not getattr(sizes, key)]
    recipe = load_recipe(name, {key: value for key, value in settings.items() if key not in absent})
    if recipe.streams or recipe.encoder.source:
        raise DataError("the spoofing study has one stream and no encoder; give it an encoder's stored embeddings")
    return recipe


def _rates(table: pl.DataFrame, is_accepted: pl.Expr) -> Iterator[tuple[str | None, int, float]]:
    """The number and the EER of each attack's trials, and then of any non-targets."""
    wanted, rejected = table.filter(is_accepted)["score"].to_numpy(), table.filter(~is_accepted)
    for attack in [*attack_names(rejected["attack"]), NON_TARGETS]:
        if len(own := rejected["score"].filter(rejected["attack"].eq_missing(attack))):
            yield attack, len(own), Roc(wanted, own.to_numpy()).eer()


def _leading_dimensions(system: System, embeddings: Embeddings, judged: pl.DataFrame) -> pl.DataFrame:
    rows = judged["row"].to_numpy()
    projected = np.pad(system.streams["main"].backend.projection(embeddings.vectors[rows])[:, :2], [(0, 0), (0, 1)])
    attacks = judged["attack"].fill_null(BONA_FIDE)
    return pl.DataFrame({"id": embeddings.ids[rows], "attack": attacks, "x": projected[:, 0], "y": projected[:, 1]})
