"""The neural countermeasure: its features against their equations, its training, and its use without PyTorch."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import spoofs_of
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import earwitness as ew
from earwitness.augmentation.attacks import replayed
from earwitness.augmentation.voices import RATE
from earwitness.model.bundled import earlier_bundled_models
from earwitness.model.recipe import load_recipe
from earwitness.runtime.cache import Cache
from earwitness.runtime.checkpoint import NO_CHECKPOINT, Checkpoint
from earwitness.runtime.errors import EarwitnessError
from earwitness.spoofing.base import SpoofTrainingSet
from earwitness.spoofing.network import fitting, layers
from earwitness.spoofing.network.analysers import STRETCH
from earwitness.spoofing.network.coherence import coherence_cues, long_term_coherence
from earwitness.spoofing.network.corpora import Corpora
from earwitness.spoofing.network.discriminant import train_discriminants
from earwitness.spoofing.network.examples import twins_of
from earwitness.spoofing.network.fusion import BONA_FIDE, OTHER, CueFusion, train_fusion
from earwitness.spoofing.network.grid import CHUNK, STEP
from earwitness.spoofing.network.muon import orthogonalised
from earwitness.spoofing.network.training import stored_batches

BRIEF = {"network.updates": 4, "network.pairs": 2, "network.precision": "float32"}


@pytest.fixture(scope="module")
def bundled():
    return ew.load("bundled").model.detector.countermeasure


@pytest.fixture(scope="module")
def corpora(training, training_spoofs, tmp_path_factory):
    data = SpoofTrainingSet(training[:48] + training_spoofs[:48], cache=Cache(tmp_path_factory.mktemp("cache")))
    return Corpora.of(data, load_recipe("countermeasure", BRIEF))


@pytest.fixture(scope="module")
def batches(corpora):
    return stored_batches(corpora)[0]


def rows_of(analyser, blocks):
    return np.concatenate([np.empty((0, analyser.analysis_size)), *analyser.analyse(iter(blocks))])


def test_the_spectrograms_planes_equal_their_equations(rng):
    samples, window = rng.standard_normal(1600), np.sin(np.pi * np.arange(512) / 512) ** 2
    emphasised = np.r_[0, samples[1:] - 0.9 * samples[:-1]]
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(emphasised, 176), 512)[::160] * window
    logs = np.log(np.abs(np.fft.rfft(frames)[:, :224]) ** 2 / (window @ window) / np.mean(emphasised**2) + 1e-6)
    envelopes = np.column_stack([logs[:, max(k - 7, 0) : k + 8].mean(axis=1) for k in range(224)])
    planes = layers.Spectrogram()(torch.tensor(samples[None], dtype=torch.float32))[0]
    np.testing.assert_allclose(planes, [0.7 * (logs - envelopes), 0.15 * (envelopes - envelopes.mean(0))], atol=0.01)


def test_the_bundled_graph_is_the_network_of_the_bundled_weights(bundled, speech):
    network = layers.Network(ew.load("bundled").recipe.network.width).eval()
    network.load_state_dict({name: torch.tensor(array) for name, array in bundled.weights.items()})
    expected = network(torch.tensor(speech[None, :CHUNK])).detach()[0]
    np.testing.assert_allclose(bundled.synthesis.network_logits(speech[:CHUNK]), expected, atol=0.02)
    assert sum(array.nbytes for array in bundled.arrays().values()) < 15e6


@given(st.integers(3, 12))
def test_long_term_coherence_equals_its_equation(count):
    means = np.random.default_rng(count).normal(size=(count, 10)).view(complex)
    products = [(means[b] * means[c].conj()).real for b in range(count) for c in range(count) if abs(b - c) > 1]
    np.testing.assert_allclose(long_term_coherence(means), np.mean(products, axis=0))


def test_a_fixed_echo_is_coherent_and_a_wandering_one_is_not(rng):
    """The first cues are the seven bands' coherence at a lag of 512 samples."""
    noise = rng.standard_normal((10, 8000), np.float32)
    fixed, wandering = (
        np.concatenate([part + 0.7 * np.roll(part, delay) for part, delay in zip(noise, delays, strict=True)])
        for delays in ([500] * 10, rng.permutation(np.arange(400, 600, 20)))
    )
    assert coherence_cues(fixed)[:7].min() > 3 > 1 > np.abs(coherence_cues(wandering)[:7]).max()
    assert np.isfinite(coherence_cues(np.zeros(STEP, np.float32))).all()


def test_the_discriminant_recovers_a_known_shift_from_the_clean_rows_alone(rng):
    is_bona_fide, is_degraded = rng.random((2, 40_000)) < 0.5
    cues = (
        rng.normal(size=(40_000, 3))
        + np.outer(is_bona_fide != is_degraded, [0.4, 0, 0])
        + np.outer(is_degraded, [0, 0.4, 0])
    )
    fitted = train_discriminants(5 * cues + 3, np.where(is_bona_fide, "", "x"), is_degraded)
    np.testing.assert_allclose(
        fitted.weights[:, [0, -1]], 0.4 / 1.3 * np.eye(3, 2), atol=0.04
    )  # the ridge adds 0.3 to each variance
    assert fitted(5 * np.array([0.2, 0.2, 0]) + 3) == pytest.approx(0, abs=0.02)


def test_the_discriminants_find_a_vocoder_and_count_coded_speech_as_degraded(corpora, testing, testing_spoofs):
    fitted = corpora.discriminants()
    real, spoofed = (
        fitted(np.array([coherence_cues(r.audio.read(RATE)) for r in part[:12]])) for part in (testing, testing_spoofs)
    )
    assert ew.Roc(real[:, 0], spoofed[:, 0]).eer() < 0.2  # from two dozen clips of each class
    with pytest.raises(EarwitnessError, match="needs 20 bona fide"):
        replace(corpora, recipe=load_recipe("countermeasure", {"network.coded": "S1/*"})).discriminants()


def test_muon_brings_every_singular_value_near_one(rng):
    left, _, right = np.linalg.svd(rng.normal(size=(8, 30)), full_matrices=False)
    found = left.T @ orthogonalised(torch.tensor(left * np.geomspace(1, 0.02, 8) @ right)).numpy() @ right.T
    np.testing.assert_allclose(found, np.diag(np.diag(found).clip(0.65, 1.25)), atol=1e-9)


class Echo:
    """This stands in for the graph, and gives each step's first sample as its logit."""

    def run(self, _, inputs):
        return [inputs["samples"][:, ::STEP]]


@given(st.lists(st.integers(0, 3 * STRETCH // 2), max_size=4))
def test_every_step_is_scored_once_wherever_the_blocks_are_cut(bundled, sizes):
    analyser, samples = replace(bundled.synthesis), np.random.default_rng(0).standard_normal(sum(sizes), np.float32)
    vars(analyser)["_session"] = Echo()
    rows = rows_of(analyser, np.split(samples, np.cumsum(sizes, dtype=int)))
    np.testing.assert_array_equal(rows[:, 1], samples[::STEP][: len(samples) // STEP])
    np.testing.assert_array_equal(rows, rows_of(analyser, [samples]))


def test_gain_and_pickling_change_no_logit(bundled, speech):
    expected = rows_of(network := bundled.synthesis, [speech])[:, 1:]
    np.testing.assert_allclose(rows_of(pickle.loads(pickle.dumps(network)), [speech / 300])[:, 1:], expected, atol=0.02)


def test_a_batch_depends_on_its_number_alone_and_treats_a_copy_as_it_does_its_original(batches):
    large = replace(batches, pairs=32)
    first, again = large[3], pickle.loads(pickle.dumps(large))[3]
    assert all(map(np.array_equal, first, again, strict=True)) and not np.array_equal(first.samples, large[4].samples)
    itself = replace(large, bona_fide=[0], twins=[(0, [0])])[0].samples
    assert itself.shape == (32, 2, CHUNK) and np.array_equal(itself[:, 0], itself[:, 1])


def test_a_spoofs_twins_are_of_its_session_or_else_of_its_speaker():
    labels = [("a", "1", None), ("a", "2", None), ("a", "2", "x"), ("a", None, "x"), ("b", "1", "x"), (None, None, "x")]
    recordings = [ew.Recording("", None, speaker, session, attack=attack) for speaker, session, attack in labels]
    assert twins_of(recordings) == [(2, [1]), (3, [0, 1]), (4, []), (5, [])]


def test_nobody_is_both_learnt_and_calibrated_on(training, training_spoofs, testing):
    data = SpoofTrainingSet(training + training_spoofs + testing, held_out=[{r.speaker for r in testing}])
    corpora = Corpora.of(data, load_recipe("countermeasure"))
    parts = [{r.speaker for r in part} for part in (corpora.training.recordings, *corpora.calibration)]
    assert all(parts) and sum(map(len, parts)) == len(set().union(*parts)) == 52 and corpora.calibration[1] == testing


def test_an_interrupted_fit_resumes_to_the_same_weights(batches, tmp_path, monkeypatch):
    settings, checkpoint, asked = load_recipe("countermeasure", BRIEF).network, Checkpoint(tmp_path / "state"), []
    expected = fitting.fit_weights(batches, settings, None, NO_CHECKPOINT)

    class Interrupted(type(batches)):
        def __getitem__(self, update):
            asked.append(update)
            if asked == [0, 1, 2]:
                raise KeyboardInterrupt
            return batches[update]

    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", 0)
    interrupted = Interrupted(*(getattr(batches, name) for name in batches.__dataclass_fields__))
    with pytest.raises(KeyboardInterrupt):
        fitting.fit_weights(interrupted, settings, None, checkpoint)
    found = fitting.fit_weights(interrupted, settings, None, checkpoint)
    assert asked == [0, 1, 2, 2, 3]
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5)


@pytest.mark.parametrize("in_bfloat16", [False, True])
def test_an_update_lowers_the_loss_of_its_batch(batches, in_bfloat16):
    torch.manual_seed(0)
    network, batch = layers.Network(8), replace(batches, pairs=1)[0]
    (before := fitting.batch_loss(network, batch, torch.device("cpu"), in_bfloat16)).backward()
    torch.optim.SGD(network.parameters(), 0.05).step()
    assert fitting.batch_loss(network, batch, torch.device("cpu"), False) < before


def test_the_fusion_recovers_known_weights(rng):
    """In clean speech only the first cue tells the classes apart, and in degraded speech only the second, and less."""
    is_bona_fide, is_degraded = rng.random((2, 20_000)) < 0.5
    means = np.where(is_degraded[:, None], [0, 0.25], [0.5, 0]) * np.where(is_bona_fide, 1, -1)[:, None]
    cues = np.column_stack([rng.normal(means), np.where(is_degraded, 20, -20)])
    fusion = train_fusion(cues, np.where(is_bona_fide, BONA_FIDE, OTHER), np.zeros(len(cues), int))
    np.testing.assert_allclose(fusion.weights[OTHER], [[1, 0, 0], [0, 0.5, 0]], atol=0.08)
    assert not np.delete(fusion.weights, OTHER, axis=0).any()
    weights, (*scores, logit) = rng.normal(size=(3, 2, 3)), (cue := np.array([0.3, -2, 0.7]))
    families = ((1 - expit(logit)) * weights[:, 0] + expit(logit) * weights[:, 1]) @ [*scores, 1]
    np.testing.assert_allclose(CueFusion(weights)(cue[None])[0], [-np.log(np.exp(-families[:2]).mean()), families[2]])


def test_fine_tuning_with_a_generator_held_out_gives_a_detector_that_needs_no_torch(
    training, training_spoofs, testing, testing_spoofs, tmp_path
):
    held_out = testing[::2] + spoofs_of(testing[::2], "replay", replayed)
    settings = BRIEF | {"network.start": "bundled", "network.learning_rate": 1e-4}
    trained = ew.train(
        training[:48], training_spoofs[:48], recipe="countermeasure", settings=settings, held_out=[held_out]
    )
    detector, start = trained.model.detector, ew.load("bundled").model
    changes = [
        np.abs(array - start.detector.countermeasure.weights[name]).max()
        for name, array in detector.countermeasure.weights.items()
        if name.endswith("weight")
    ]
    assert 0 < max(changes) < 0.01
    assert "replay" not in trained.provenance.attacks and set(start.provenance.attacks) <= set(
        trained.provenance.attacks
    )
    assert len(detector.calibrators) == 2 and b".py" not in detector.countermeasure.synthesis.graph
    assert ew.evaluate(trained.detect(testing[1::2] + testing_spoofs)).eer < 0.1

    trained.save(tmp_path / "detector.safetensors")
    np.save(tmp_path / "samples.npy", samples := testing_spoofs[0].audio.read(RATE))
    script = "import sys, numpy, earwitness as ew; sys.modules['torch'] = None; print(ew.load('detector.safetensors').timeline((numpy.load('samples.npy'), 16000)).llr)"
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(printed.stdout) == pytest.approx(trained.timeline((samples, RATE)).llr, abs=1e-4)


def test_with_no_spoofs_held_out_it_says_next_to_nothing_in_favour(training, training_spoofs, testing, testing_spoofs):
    settings = {"network.start": "bundled", "network.updates": 0}
    trained = ew.train(training[:48], training_spoofs[:48], recipe="countermeasure", settings=settings)
    assert (
        trained.detect(testing[:8]).values.max() < -np.log(0.7) and trained.detect(testing_spoofs[:8]).values.max() < -1
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network.start": "missing.safetensors"}, "missing.safetensors: no such model file"),
        ({"network.start": earlier_bundled_models()[0].path.as_posix()}, "is not a network"),
        ({"network.start": "bundled", "network.width": 8}, "network.width must be 16"),
        ({"network.updates": 0}, "needs a network.start"),
    ],
)
def test_a_start_that_cannot_serve_is_refused(training, training_spoofs, settings, message):
    with pytest.raises(EarwitnessError, match=message):
        ew.train(training, training_spoofs, recipe="countermeasure", settings=settings)
