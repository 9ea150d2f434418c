"""Compare the tensor code with NumPy on PyTorch's CPU tensors, and also on a GPU if there is one."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import SMALL
from test_device_batches import DEVICES
from test_subspace import COMPONENTS, FEATURES, WEIGHTS, draw

import earwitness as ew
from earwitness.extractors.gmm import DiagonalGmm
from earwitness.extractors.jfa import JointSubspace
from earwitness.extractors.subspace import Subspace
from earwitness.extractors.subspace_training import em_step
from earwitness.runtime import packed
from earwitness.runtime.devices import is_tensor, on_device, to_device, to_host


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """Make CPU tensors as strict as a GPU's: no implicit conversion to NumPy, and no usable default device."""

    def refuse(*_, **__):
        raise TypeError("a tensor was taken for a NumPy array")

    monkeypatch.setattr(torch.Tensor, "__array__", refuse)
    monkeypatch.setenv("EARWITNESS_THREADS", "1")  # PyTorch's default device is set for one thread
    with torch.device("meta"):
        yield request.param


@pytest.fixture
def calls(device):
    """Record the names of the PyTorch functions that run: `exp` in alignment, `linalg_cholesky` in factorisation."""
    names = set()

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.add(function.__name__)
            return function(*args, **(kwargs or {}))

    with Recorder():
        yield names


def test_the_cholesky_routines_agree(device, rng):
    roots, rows = rng.standard_normal((2, 3, 9, 6))

    def results(move):
        matrices, solved, whitened = (
            move(array.copy()) for array in (packed.pack(np.tile(np.eye(6), (3, 1, 1))), rows, rows)
        )
        packed.add_products(matrices, move(roots))
        packed.factorise(matrices)
        packed.solve(matrices, solved)
        packed.whiten(matrices, whitened)
        logs = packed.half_log_determinants(matrices)
        packed.invert(matrices)
        return solved, whitened, logs, matrices

    with on_device(device):
        for ours, theirs in zip(results(np.asarray), results(to_device), strict=True):
            assert is_tensor(theirs)
            np.testing.assert_allclose(to_host(theirs), ours, atol=1e-12)


@pytest.mark.parametrize("pruning", [0, 0.05])
@pytest.mark.parametrize("full", [False, True])
def test_alignment_and_statistics_agree(device, calls, rng, full, pruning):
    gmm = DiagonalGmm(rng.dirichlet(np.ones(7)), rng.normal(3, 1, (7, 4)), rng.uniform(0.5, 2, (7, 4)))
    gmm, frames = gmm.as_full() if full else gmm, gmm.sample(900, rng)
    expected = gmm.accumulate(frames, pruning)
    with on_device(device):
        found = gmm.accumulate(frames, pruning)
    assert "exp" in calls and "linalg_cholesky" not in calls
    np.testing.assert_allclose(found.monomials, expected.monomials, atol=1e-9)
    assert found.log_likelihood == pytest.approx(expected.log_likelihood)


@pytest.mark.parametrize("ranks", [[5], [3, 2], [2, 2, 1]])
def test_posteriors_and_updates_agree(device, calls, rng, ranks):
    loadings = rng.normal(0, 0.5, (COMPONENTS, FEATURES, 5))
    groups = np.column_stack([np.arange(24) // 6, np.arange(24) // 2])[:, : len(ranks) - 1]
    shards = [replace(draw(loadings, 24, rng), groups=groups) for _ in range(2)]
    subspace = JointSubspace(loadings, np.array(ranks)) if len(ranks) > 1 else Subspace(loadings)

    def results():
        step, posterior = em_step(subspace, shards, WEIGHTS, ridge=1), subspace.prepared().posterior(shards[0], True)
        flat = [model.loadings.reshape(-1, 5) for model in (step.after, step.without(shards[0]))]
        arrays = [*(matrix @ matrix.T for matrix in flat), step.accumulators.weighted, step.accumulators.gain]
        return arrays + [to_host(array) for array in (posterior.means, posterior.covariances, posterior.gains)]

    expected = results()
    assert not calls
    with on_device(device):
        for ours, theirs in zip(expected, results(), strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-8)
    assert "linalg_cholesky" in calls


@pytest.mark.parametrize("method", ["plda", "ud", "ud-exact", "ud-average", "rs-ud", "rs-mi", "rs-sd"])
@pytest.mark.parametrize(("uncertainty", "propagation"), [("posterior", "pln"), ("duration", "eln")])
def test_every_scorer_agrees(device, calls, system, testing, protocol, method, uncertainty, propagation):
    settings = {"scoring.uncertainty": uncertainty, "scoring.propagation": propagation, "scoring.cohort_top": 0}
    embeddings, options = system.embed(testing[:8]), {"method": method, "settings": settings, "calibrated": False}
    trials = [(a, b) for at, a in enumerate(embeddings.ids) for b in embeddings.ids[: at + 1]]
    expected = system.score(embeddings, trials, **options).values
    np.testing.assert_allclose(system.score(embeddings, trials, device=device, **options).values, expected, atol=2e-3)
    assert "linalg_cholesky" in calls or method == "plda" or uncertainty == "duration"


def test_a_model_trained_on_the_device_scores_as_any_other(
    device, calls, training, testing, protocol, system, tmp_path
):
    ew.train(training, recipe="baseline", settings=SMALL, device=device).save(tmp_path / "model")
    assert {"exp", "linalg_cholesky"} <= calls
    expected = system.score(testing, *protocol).values
    np.testing.assert_allclose(system.score(testing, *protocol, device=device).values, expected, atol=0.01)
    np.testing.assert_allclose(ew.load(tmp_path / "model").score(testing, *protocol).values, expected, atol=0.1)


@pytest.mark.parametrize(("name", "cause"), [("cuda:99", "is not there"), ("gpu", "a device is cpu, cuda")])
def test_a_missing_device_is_one_line(run, files, tmp_path, name, cause):
    status, _, err = run("embed", files / "eval", "--out", tmp_path / "a.npz", "--device", name)
    assert (status, err.count("\n")) == (2, 1) and cause in err


def test_the_base_install_needs_no_extra_and_names_each(files):
    program = """if True:
        import sys

        class Without:
            def find_spec(name, *_):
                if name in ("torch", "array_api_compat", "distributed"):
                    raise ModuleNotFoundError(name=name)

        sys.meta_path.insert(0, Without)
        import earwitness as ew
        system, audio = ew.load(sys.argv[1] + "/model.safetensors"), ew.read_corpus(sys.argv[1] + "/eval")[:4]
        print(len(system.embed(audio)))
        for call in (lambda: system.embed(audio, device="cuda"), lambda: system.embed(audio, cluster="local")):
            try:
                call()
            except ew.EarwitnessError as error:
                print(error)
    """
    lines = subprocess.run(
        [sys.executable, "-c", program, files], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[0] == "4"
    assert [f"with its {extra} extra" in line for extra, line in zip(("gpu", "cluster"), lines[1:], strict=True)] == [
        True
    ] * 2
