"""A new extractor and a new countermeasure each take one class and one registration."""

from dataclasses import dataclass

import numpy as np
import pytest
from conftest import spoofs_of
from scipy.signal import lfilter

import earwitness as ew
from earwitness.augmentation.voices import RATE
from earwitness.extractors.base import EmbeddingBatch, Extractor
from earwitness.extractors.registry import EXTRACTORS, register_extractor
from earwitness.features.segments import Segment
from earwitness.runtime.errors import ModelError, RecipeError
from earwitness.spoofing.base import Countermeasure, SpoofLabels, TrainedCountermeasure
from earwitness.spoofing.registry import COUNTERMEASURES, register_countermeasure


@dataclass(frozen=True, eq=False)
class MeanCepstrum(Extractor):
    """Embed a segment as its standardised mean frame. The uncertainty is the variance of that mean."""

    front_end: ew.FrontEnd
    scales: np.ndarray

    kind = "mean-cepstrum"
    size = uncertainty_size = property(lambda self: len(self.scales))

    @classmethod
    def train(cls, data, recipe):
        parts = zip(data.shards, data.used, strict=True)
        frames = np.vstack([frames for shard, used in parts for frames in shard.frames(np.flatnonzero(used))])
        return data.embedded_by(cls(recipe.features, frames.std(axis=0)), recipe.features)

    @classmethod
    def restore(cls, arrays, recipe, given, model):
        return cls(recipe.features, arrays["cepstrum/scales"])

    def arrays(self):
        return {"cepstrum/scales": self.scales}

    def embed(self, segments):
        frames = [segment.frames[self.front_end].values / self.scales for segment in segments]
        means, variances = zip(*((rows.mean(axis=0), rows.var(axis=0) / len(rows)) for rows in frames), strict=True)
        return EmbeddingBatch.of(np.array(means), np.array(variances))


@dataclass(frozen=True, eq=False)
class LinearProbe(Countermeasure):
    """Score each second of a recording by a least-squares fit of the class to its mean frame."""

    weights: np.ndarray

    kind = "linear-probe"

    @classmethod
    def train(cls, data, recipe):
        (shards,) = data.features([recipe.features])
        labels = SpoofLabels.of([recording for shard in shards for recording in shard.usable])
        means = np.array([[*rows.mean(axis=0), 1] for s in shards for rows in s.frames(range(len(s.usable)))])
        held_out = labels.cross_validate(
            lambda used: cls(np.linalg.lstsq(means[used], 2.0 * labels.is_bona_fide[used, None] - 1)[0]),
            lambda probe, tested: means[tested] @ probe.weights,
        )
        return TrainedCountermeasure(*held_out)

    @classmethod
    def restore(cls, arrays, recipe):
        return cls(arrays["probe/weights"])

    def arrays(self):
        return {"probe/weights": self.weights}

    def windows(self, segment):
        windows = (segment.between(start, start + 1) for start in np.arange(segment.speech.start, segment.speech.end))
        return [window for window in windows if window.seconds > 0.2] or [segment]

    def score(self, segments, embeddings):
        return np.array([[*segment.speech.values.mean(axis=0), 1] for segment in segments]) @ self.weights


SETTINGS = {
    "extractor.kind": "mean-cepstrum",
    "spoofing.detector": "linear-probe",
    "features.deltas": 0,
    "features.energy": False,
    "scoring.method": "ud",
    "scoring.uncertainty": "posterior",
}


def with_resonance(samples, rate, rng):
    """Play speech through a poor loudspeaker."""
    played = lfilter([1], [1, 0, 0.9], samples)
    return (played * np.abs(samples).max() / np.abs(played).max()).astype(np.float32)


@pytest.fixture(scope="module", autouse=True)
def registered():
    register_extractor(MeanCepstrum)
    register_countermeasure(LinearProbe)
    yield
    del EXTRACTORS[MeanCepstrum.kind], COUNTERMEASURES[LinearProbe.kind]


@pytest.fixture(scope="module")
def trained(training):
    return ew.train(training, spoofs_of(training, forge=with_resonance), recipe="baseline", settings=SETTINGS)


@pytest.fixture(scope="module")
def path(trained, tmp_path_factory):
    trained.save(path := tmp_path_factory.mktemp("kinds") / "model")
    return path


@pytest.fixture(scope="module")
def loaded(path):
    return ew.load(path)


@pytest.fixture(scope="module")
def spoofs(testing):
    return spoofs_of(testing, forge=with_resonance)


def test_a_recipe_selects_them_and_they_survive_saving(trained, loaded, testing, protocol):
    assert type(loaded.model.extractors[0]) is MeanCepstrum
    assert type(loaded.model.detector.countermeasure) is LinearProbe
    assert "mean-cepstrum embeddings of 19 dimensions" in loaded.describe()
    assert (loaded.recipe, loaded.fingerprint) == (trained.recipe, trained.fingerprint)
    np.testing.assert_array_equal(loaded.score(testing, *protocol).values, trained.score(testing, *protocol).values)


def test_embeddings_have_the_extractors_diagonal_uncertainty(loaded, speech):
    embeddings = loaded.embed({"short": (speech[:RATE], RATE), "long": (speech, RATE)}, covariances=True)
    frames = loaded.recipe.features.frames(ew.Audio((speech, RATE))).values / loaded.model.extractors[0].scales
    np.testing.assert_allclose(embeddings.vectors[1], frames.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(embeddings.covariances[1], np.diag(frames.var(axis=0) / len(frames)), rtol=1e-4)
    assert np.trace(embeddings.covariances[0]) > 2 * np.trace(embeddings.covariances[1])


def test_posterior_scoring_uses_that_uncertainty(loaded, testing, protocol):
    embeddings = loaded.embed(testing)

    def scores(factor, **options):
        table = embeddings.replace(counts=factor * embeddings.counts)
        return loaded.score(table, *protocol, settings={"scoring.cohort_top": 0}, spoof_check=False, **options).values

    assert np.abs(scores(1) - scores(0)).max() > 0.1
    assert np.abs(scores(1e6)).max() < 0.01 * np.abs(scores(1)).max()
    np.testing.assert_array_equal(scores(1e6, method="plda"), scores(1, method="plda"))


def test_scores_detections_and_verdicts_are_sound(loaded, testing, spoofs, protocol):
    evaluation = ew.evaluate(loaded.score(testing, *protocol))
    assert evaluation.eer < 0.15 and evaluation.cllr < 0.6
    assert ew.evaluate(loaded.detect(testing + spoofs)).eer < 0.05
    known, even = testing[0].audio, ew.Costs(0.5)
    same, other, spoofed = (loaded.compare(known, r.audio, costs=even) for r in (testing[1], testing[8], spoofs[1]))
    assert (same.decision, other.decision, spoofed.decision) == ("accept", "reject", "reject")
    assert spoofed.spoof_llr < 0 < min(same.spoof_llr, other.spoof_llr)


def test_the_timeline_shows_when_a_recording_turns_into_a_spoof(loaded, testing, spoofs):
    real, played = (recording.audio.read(RATE)[: 3 * RATE] for recording in (testing[0], spoofs[0]))
    audio = ew.Audio((np.r_[real, np.zeros(2 * RATE, np.float32), played], RATE))
    spans, llrs = loaded.model.detector.timeline(Segment.of(audio, loaded.recipe.features))
    np.testing.assert_allclose(spans, [(start, start + 1) for start in (0, 1, 2, 5, 6, 7)], atol=0.03)
    assert llrs[3:].max() < loaded.recipe.decision.veto < llrs[:3].min()


@pytest.mark.parametrize(
    ("registry", "register", "kind", "key"),
    [
        (EXTRACTORS, register_extractor, MeanCepstrum, "extractor.kind"),
        (COUNTERMEASURES, register_countermeasure, LinearProbe, "spoofing.detector"),
    ],
    ids=["extractor", "countermeasure"],
)
def test_an_unregistered_kind_is_named(path, registry, register, kind, key):
    del registry[kind.kind]
    try:
        with pytest.raises(ModelError, match=f"{key} must be one of .*, not {kind.kind}"):
            ew.load(path)
        with pytest.raises(RecipeError, match=f"{key} must be one of .*, not {kind.kind}"):
            ew.load_recipe("baseline", {key: kind.kind})
    finally:
        register(kind)
