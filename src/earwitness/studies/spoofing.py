"""Dhanush and others' experiment: five detectors and four verifiers under known and unknown attacks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from earwitness.arrays import Floats
from earwitness.errors import AudioError, ListError
from earwitness.evaluation.attacks import attack_names
from earwitness.evaluation.metrics import Roc
from earwitness.features.front_end import Clip, FrontEnd
from earwitness.io.atomic import PathLike
from earwitness.io.corpus import CorpusLike, describe_source, read_corpus
from earwitness.io.embeddings import Embeddings
from earwitness.io.recording import BONA_FIDE, Recording
from earwitness.io.trials import EnrolmentLike, TrialsLike, read_enrolment, read_trials
from earwitness.parallel import even_slices, map_shards
from earwitness.progress import log, stage
from earwitness.recipe import Recipe, load_recipe
from earwitness.spoofing.detector import EmbeddingSvm
from earwitness.studies.spoofing_results import DETECTORS, NON_TARGETS, SCATTERS, VERIFIERS, SpoofingStudy
from earwitness.system.cache import Cache, open_cache
from earwitness.system.embedding import embed_clips, listen, note_no_speech
from earwitness.system.material import fitted_to, for_training
from earwitness.system.model import System
from earwitness.system.pairing import Pairing, pair_up
from earwitness.system.routing import score_embeddings
from earwitness.system.training import train_on_recordings

_RECORDINGS_A_SHARD = 128


@dataclass(frozen=True, eq=False)
class _Protocol:
    """``kinds`` has each trial's ``key`` and ``attack``, and ``judged`` each detected ``row`` and its ``attack``."""

    recordings: list[Recording]
    pairing: Pairing
    kinds: pl.DataFrame
    judged: pl.DataFrame

    @classmethod
    def read(cls, test: CorpusLike, trials: TrialsLike, enroll: EnrolmentLike | None) -> Self:
        listed, recordings = read_trials(trials), read_corpus(test)
        if "key" not in listed.table.columns or not {"target", "spoof"} <= set(listed.table["key"].unique()):
            raise ListError(f"{listed.origin}: needs trials marked target and trials marked spoof")
        enrolment = None if enroll is None else read_enrolment(enroll)
        pairing = pair_up([each.id for each in recordings], listed, enrolment, describe_source(test))
        rows, own = pairing.trial_rows()[1], pl.Series([each.attack for each in recordings], dtype=pl.String)
        named = listed.table.get_column("attack", default=own.gather(rows)).fill_null("spoof")
        kinds = listed.table.select("key", row=rows, attack=pl.when(pl.col("key") == "spoof").then(named))
        listed_spoofs = own.to_frame("attack").with_row_index("row").drop_nulls()
        judged = pl.concat([kinds.select("row", "attack"), listed_spoofs], how="vertical_relaxed")
        return cls(recordings, pairing, kinds, judged.unique("row", keep="first", maintain_order=True))


class _Tests:
    """The test corpus, decoded once for every system, and embedded once by each extractor."""

    def __init__(self, recordings: Sequence[Recording], front_ends: Sequence[FrontEnd], cache: Cache) -> None:
        parts = even_slices(len(recordings), _RECORDINGS_A_SHARD)
        with stage("Features of the tests", len(recordings)) as advance:
            shards = list(map_shards(lambda part: cache.features(recordings[part], front_ends, advance), parts))
        if error := next((error for own in shards for error in own[0].errors if error), None):
            raise AudioError(error)
        self._places = [(own, place) for own in shards for place in range(len(own[0].lengths))]
        note_no_speech([own[0].recordings[at] for own, at in self._places if not own[0].lengths[at]], "scored 0")
        self._ids, self._embedded = [each.id for each in recordings], dict[object, Embeddings]()

    def clip(self, row: int, front_end: FrontEnd) -> Clip:
        shards, place = self._places[row]
        shard = next(each for each in shards if each.front_end == front_end)
        if not shard.lengths[place]:
            return Clip.empty([front_end])
        return Clip({front_end: next(shard.speech_frames([int(shard.places.searchsorted(place))]))})

    def embeddings(self, system: System) -> Embeddings:
        if (extractor := system.embedders[0].extractor) not in self._embedded:
            with stage("Embedding the tests", len(self._ids)) as advance:
                self._embedded[extractor] = embed_clips(
                    system.embedders, self._ids, lambda row: self.clip(row, system.recipe.features), advance=advance
                )
        return self._embedded[extractor]

    def detected(self, system: System) -> Floats:
        """Each recording's log-likelihood ratio of bona fide against spoof."""
        detector, front_end = system.detector, system.recipe.features
        assert detector
        if isinstance(detector.experts, EmbeddingSvm):
            scores = detector.experts(self.embeddings(system).vectors)
        else:
            rows = range(len(self._ids))
            scores = np.stack(list(map_shards(lambda row: listen(detector, self.clip(row, front_end)), rows, 100)))
        return detector.llrs(
            scores, np.array([own[0].lengths[at] for own, at in self._places]) * front_end.frame_seconds
        )


def study_spoofing(
    *train: CorpusLike,
    test: CorpusLike,
    trials: TrialsLike,
    enroll: EnrolmentLike | None = None,
    settings: Mapping[str, object] | None = None,
    cache: PathLike | None = None,
) -> SpoofingStudy:
    """Train every system of the paper, and the three-subspace JFA. An attack is known if training has it.

    ``settings`` change every recipe, but JFA's ranks change only the recipes that have them.
    """
    recipes = {name: _recipe(name, settings or {}) for name in dict.fromkeys([*DETECTORS, *VERIFIERS])}
    protocol, where = _Protocol.read(test, trials, enroll), ", ".join(dict.fromkeys(map(describe_source, train)))
    recordings = for_training(train)
    recipes = {name: fitted_to(recipe, recordings, where) for name, recipe in recipes.items()}
    tested = {each.speaker for each in protocol.recordings}
    if shared := (tested - {None}) & {each.speaker for each in recordings}:
        log.warning(f"{len(shared):,} speakers are in both the training and the test data, which flatters the figures")

    rates, points, known = [], [], set[str]()
    with open_cache(cache) as folder:
        folder = replace(folder, memory={})
        tests = _Tests(protocol.recordings, list(dict.fromkeys(each.features for each in recipes.values())), folder)
        for name, recipe in recipes.items():
            log.info(f"System {name}")
            system = train_on_recordings(recordings, recipe, folder, where)
            known |= set(system.provenance.attacks)
            if name in DETECTORS:
                judged = protocol.judged.with_columns(score=tests.detected(system)[protocol.judged["row"].to_numpy()])
                rates += [("detection", name, *row) for row in _rates(judged, pl.col("attack").is_null())]
            if name in VERIFIERS:
                scored = protocol.kinds.with_columns(score=_verify(system, tests, protocol.pairing))
                rates += [("verification", name, *row) for row in _rates(scored, pl.col("key") == "target")]
            if name in SCATTERS:
                points.append(_leading_dimensions(system, tests, protocol).with_columns(system=pl.lit(name)))
    return SpoofingStudy.of(rates, known, pl.concat(points))


def _recipe(name: str, settings: Mapping[str, object]) -> Recipe:
    sizes = load_recipe(name).extractor
    absent = [f"extractor.{key}" for key in ("session_rank", "spoof_rank") if not getattr(sizes, key)]
    return load_recipe(name, {key: value for key, value in settings.items() if key not in absent})


def _verify(system: System, tests: _Tests, pairing: Pairing) -> Floats:
    """Raw scores, as in the paper."""
    scores = score_embeddings(system, tests.embeddings(system), pairing, system.recipe.scoring)
    if system.detector and system.checks_spoofs:
        return system.detector.summed(scores, tests.detected(system)[pairing.trial_rows()[1]])
    return scores


def _rates(table: pl.DataFrame, is_accepted: pl.Expr) -> Iterator[tuple[str | None, int, float]]:
    """The number and the EER of each attack's trials, and then of any non-targets."""
    accepted, rejected = table.filter(is_accepted)["score"].to_numpy(), table.filter(~is_accepted)
    for attack in [*attack_names(rejected["attack"]), NON_TARGETS]:
        if len(own := rejected["score"].filter(rejected["attack"].eq_missing(attack))):
            yield attack, len(own), Roc(accepted, own.to_numpy()).eer()


def _leading_dimensions(system: System, tests: _Tests, protocol: _Protocol) -> pl.DataFrame:
    embeddings, rows = tests.embeddings(system), protocol.judged["row"].to_numpy()
    projected = np.pad(system.streams["main"].backend.projection(embeddings.vectors[rows])[:, :2], [(0, 0), (0, 1)])
    attacks = protocol.judged["attack"].fill_null(BONA_FIDE)
    return pl.DataFrame({"id": embeddings.ids[rows], "attack": attacks, "x": projected[:, 0], "y": projected[:, 1]})
