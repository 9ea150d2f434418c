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
from earwitness.model.recipe import load_recipe
from earwitness.runtime.cache import Cache
from earwitness.runtime.checkpoint import NO_CHECKPOINT, Checkpoint
from earwitness.runtime.errors import EarwitnessError
from earwitness.spoofing.base import SpoofTrainingSet
from earwitness.spoofing.network import fitting, layers
from earwitness.spoofing.network.analyser import NetworkAnalyser
from earwitness.spoofing.network.fusion import CueFusion, train_fusion
from earwitness.spoofing.network.settings import CHUNK, CHUNK_STEPS, STEP
from earwitness.spoofing.network.training import stored_batches

BRIEF = {"network.updates": 4, "network.batch": 4, "network.precision": "float32"}


@pytest.fixture(scope="module")
def bundled():
    return ew.load("bundled").model.detector


@pytest.fixture(scope="module")
def batches(training, training_spoofs, tmp_path_factory):
    data = SpoofTrainingSet(training[:24] + training_spoofs[:24], cache=Cache(tmp_path_factory.mktemp("cache")))
    return stored_batches(data, load_recipe("countermeasure", BRIEF))[0]


def rows_of(analyser, blocks):
    return np.concatenate([np.empty((0, analyser.analysis_size)), *analyser.analyse(iter(blocks))])


def test_the_spectrums_planes_equal_their_equations(rng):
    samples, window = rng.standard_normal(1600), np.sin(np.pi * np.arange(512) / 512) ** 2
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, 176), 512)[::160] * window
    spectra = np.fft.rfft(np.fft.fftshift(frames, axes=1))[:, :224] / np.linalg.norm(window)
    phasors = spectra / np.abs(spectra)
    in_time = phasors[1:] * phasors[:-1].conj() * np.exp(-2j * np.pi * np.arange(224) * 160 / 512)
    in_frequency = phasors[:, 1:] * phasors[:, :-1].conj()
    planes = layers.Spectrum()(torch.tensor(samples[None], dtype=torch.float32))[0].numpy()
    np.testing.assert_allclose(planes[0], np.log(np.abs(spectra) ** 2) / 4 + 1, atol=0.01)
    np.testing.assert_allclose((planes[-4] + 1j * planes[-3])[1:], in_time, atol=0.01)
    np.testing.assert_allclose((planes[-2] + 1j * planes[-1])[:, 1:], in_frequency, atol=0.01)


def test_the_bundled_graph_is_the_network_of_the_bundled_weights(bundled, speech):
    network = layers.Network(ew.load("bundled").recipe.network.branches).eval()
    network.load_state_dict({name: torch.tensor(array) for name, array in bundled.countermeasure.weights.items()})
    expected = network(torch.tensor(speech[None, :CHUNK])).detach().reshape(CHUNK_STEPS, -1)
    np.testing.assert_allclose(rows_of(bundled.countermeasure.network, [speech[:CHUNK]])[:, 1:], expected, atol=0.02)
    assert sum(array.nbytes for array in bundled.arrays().values()) < 15e6


class Echo:
    """This stands in for the graph, and gives each step's first sample as its logits."""

    def run(self, _, inputs):
        return [inputs["samples"][0, ::STEP].repeat(2)]


@given(st.lists(st.integers(0, 3 * CHUNK), max_size=5))
def test_every_step_is_scored_once_wherever_the_blocks_are_cut(sizes):
    analyser, samples = NetworkAnalyser(b"", 1, RATE), np.arange(sum(sizes), dtype=np.float32)
    vars(analyser)["_session"] = Echo()
    rows = rows_of(analyser, np.split(samples, np.cumsum(sizes, dtype=int)))
    np.testing.assert_array_equal(rows[:, 1], STEP * np.arange(len(samples) // STEP))


def test_gain_and_pickling_change_no_logit(bundled, speech):
    expected = rows_of(network := bundled.countermeasure.network, [speech])[:, 1:]
    np.testing.assert_allclose(rows_of(pickle.loads(pickle.dumps(network)), [speech / 300])[:, 1:], expected, atol=0.02)


def test_a_batch_depends_on_its_number_alone_and_has_both_classes_alike(batches):
    large = replace(batches, size=64)
    first, again = large[3], pickle.loads(pickle.dumps(large))[3]
    assert all(map(np.array_equal, first, again)) and not np.array_equal(first.samples, large[4].samples)
    assert first.samples.shape == (64, CHUNK) and first.is_bona_fide.sum() == 32
    assert all(8 < first.is_degraded[first.is_bona_fide == kind].sum() < 24 for kind in (True, False))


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
    network, batch = layers.Network(load_recipe("countermeasure").network.branches), replace(batches, size=2)[0]
    (before := fitting.batch_loss(network, batch, torch.device("cpu"), in_bfloat16)).backward()
    torch.optim.SGD(network.parameters(), 0.05).step()
    assert fitting.batch_loss(network, batch, torch.device("cpu"), False) < before


def test_the_fusion_recovers_known_weights(rng):
    """In clean speech only the first cue tells the classes apart, and in degraded speech only the second, and less."""
    is_bona_fide, is_degraded = rng.random((2, 20_000)) < 0.5
    means = np.where(is_degraded[:, None], [0, 0.25], [0.5, 0]) * np.where(is_bona_fide, 1, -1)[:, None]
    cues = np.column_stack([rng.normal(means), np.where(is_degraded, 20, -20)])
    used = np.column_stack([np.ones(len(cues), bool), is_bona_fide])
    fusion = train_fusion(cues, is_bona_fide, np.zeros(len(cues), int), used)
    np.testing.assert_allclose(fusion.weights[0], [[1, 0, 0], [0, 0.5, 0]], atol=0.08)
    assert not fusion.weights[1].any()
    weights, (*scores, logit) = rng.normal(size=(2, 2, 3)), (cue := np.array([0.3, -2, 0.7]))
    expected = ((1 - expit(logit)) * weights[:, 0] + expit(logit) * weights[:, 1]) @ [*scores, 1]
    np.testing.assert_allclose(CueFusion(weights)(cue[None])[0], expected)


def test_fine_tuning_with_a_generator_held_out_gives_a_detector_that_needs_no_torch(
    training, training_spoofs, testing, testing_spoofs, tmp_path
):
    held_out = testing[::2] + spoofs_of(testing[::2], "replay", replayed)
    settings = BRIEF | {"network.start": "bundled", "network.learning_rate": 1e-4}
    trained = ew.train(training[:48], training_spoofs[:48], recipe="countermeasure", settings=settings, held_out=[held_out])
    detector, start = trained.model.detector, ew.load("bundled").model
    changes = [np.abs(array - start.detector.countermeasure.weights[name]).max() for name, array in detector.countermeasure.weights.items() if name.endswith("weight")]
    assert 0 < max(changes) < 0.01
    assert "replay" not in trained.provenance.attacks and set(start.provenance.attacks) <= set(trained.provenance.attacks)
    assert len(detector.calibrators) == 2 and b".py" not in detector.countermeasure.network.graph
    assert ew.evaluate(trained.detect(testing[1::2] + testing_spoofs)).eer < 0.1

    trained.save(tmp_path / "detector.safetensors")
    np.save(tmp_path / "samples.npy", samples := testing_spoofs[0].audio.read(RATE))
    script = "import sys, numpy, earwitness as ew; sys.modules['torch'] = None; print(ew.load('detector.safetensors').timeline((numpy.load('samples.npy'), 16000)).llr)"
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(printed.stdout) == pytest.approx(trained.timeline((samples, RATE)).llr, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network.start": "missing.safetensors"}, "missing.safetensors: no such model file"),
        ({"network.start": ew.model.bundled.earlier_bundled_models()[0].path.as_posix()}, "is not a network"),
        ({"network.updates": 0}, "needs a network.start"),
    ],
)
def test_a_start_that_cannot_serve_is_refused(training, training_spoofs, settings, message):
    with pytest.raises(EarwitnessError, match=message):
        ew.train(training, training_spoofs, recipe="countermeasure", settings=settings)
