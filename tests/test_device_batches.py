"""A device is fed from one thread, in batches of a bounded size. The tests run on a GPU too, if there is one."""

import threading

import numpy as np
import psutil
import pytest
import torch
from test_resume import TINY

import earwitness as ew
from earwitness.extractors.gmm import DiagonalGmm
from earwitness.extractors.jfa import JointSubspace
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace
from earwitness.extractors.subspace_training import em_step
from earwitness.runtime.device_thread import on_device_thread
from earwitness.runtime.devices import current_device, on_device
from earwitness.runtime.workers import running_on

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
DEVICES = ["torch", pytest.param("cuda", marks=needs_gpu)]


class Calls(torch.overrides.TorchFunctionMode):
    """This mode lists each PyTorch function that this thread calls, with the shape of its result."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.shapes.append((function.__name__, tuple(getattr(result, "shape", ()))))
        return result

    def of(self, name):
        return [shape for called, shape in self.shapes if called == name]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Keep PyTorch's own threads from spinning on tensors this small."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.fixture
def tensor_threads(monkeypatch):
    """Collect the threads that move tensors to or from the device, multiply them or factorise them."""
    threads = set()

    def recorded(function):
        return lambda *given, **options: threads.add(threading.get_ident()) or function(*given, **options)

    for owner, name in [(torch, "from_numpy"), (torch.Tensor, "cpu"), (torch.Tensor, "__matmul__")]:
        monkeypatch.setattr(owner, name, recorded(getattr(owner, name)))
    monkeypatch.setenv("EARWITNESS_THREADS", "3")
    return threads


@pytest.mark.parametrize("settings", [{}, {"extractor.session_rank": 3}])
def test_training_and_embedding_use_the_device_from_one_thread(device, tensor_threads, training, settings):
    settings = TINY | {"calibration.folds": 0} | settings
    system = ew.train(training[:54], recipe="baseline", settings=settings, device=device)
    vectors = system.embed(training[:9], covariances=True, device=device).vectors
    assert len(tensor_threads) == 1
    np.testing.assert_allclose(vectors, system.embed(training[:9]).vectors, atol=0.01)


def test_a_full_device_is_an_error_with_a_remedy(device):
    @on_device_thread
    def fill():
        if device == "torch":
            raise torch.cuda.OutOfMemoryError
        torch.empty(1 << 40, device=device)

    with on_device(device), pytest.raises(ew.EarwitnessError, match=f"{device} is out of memory.*EARWITNESS_BATCH_MB"):
        fill()


def test_a_local_cluster_with_a_device_starts_no_process(device):
    children = psutil.Process().children()
    with running_on("local", device):
        assert current_device() == device and psutil.Process().children() == children


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("megabytes", "batches"), [(100, [1]), (1, range(4, 10))])
def test_statistics_go_in_batches_that_suit_the_memory(device, monkeypatch, rng, full, megabytes, batches):
    monkeypatch.setenv("EARWITNESS_THREADS", "1")
    monkeypatch.setenv("EARWITNESS_BATCH_MB", str(megabytes))
    gmm = DiagonalGmm(rng.dirichlet(np.ones(7)), rng.normal(3, 1, (7, 4)), rng.uniform(0.5, 2, (7, 4)))
    gmm = gmm.as_full() if full else gmm
    recordings = [gmm.sample(length, rng) for length in (0, 1, 128, 129, 7000, *[200] * 30)]
    expected = Statistics.of(recordings, gmm, 0.01, np.float64)
    with on_device(device), Calls() as calls:
        found = Statistics.of(recordings, gmm, 0.01, np.float64)
    assert len(calls.of("exp")) in batches
    for name in ("counts", "first", "log_likelihoods"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-8)


def subspace_and_statistics(rng, ranks, count):
    loadings = rng.normal(0, 0.1, (6, 3, sum(ranks)))
    groups = np.column_stack([np.arange(count) % (count // 6), np.arange(count) // (count // 2)])
    first = rng.normal(size=(count, 6, 3))
    statistics = Statistics(rng.uniform(1, 9, (count, 6)), first, np.zeros(count), groups[:, : len(ranks) - 1])
    return JointSubspace(loadings, np.array(ranks)) if len(ranks) > 1 else Subspace(loadings), statistics


@pytest.mark.parametrize("ranks", [[60], [40, 20], [30, 10, 20]])
def test_a_shard_that_is_too_large_for_the_device_is_split_with_no_change(device, monkeypatch, rng, ranks):
    monkeypatch.setenv("EARWITNESS_THREADS", "1")
    monkeypatch.setenv("EARWITNESS_BATCH_MB", "1")
    subspace, statistics = subspace_and_statistics(rng, ranks, 48)

    def results():
        step = em_step(subspace, [statistics], np.full(6, 1 / 6), ridge=1)
        flat = step.without(statistics[np.arange(48) % 8 < 4]).loadings.reshape(18, -1)
        return step.accumulators.weighted, step.accumulators.moment, flat @ flat.T, *subspace.embed(statistics, True)

    expected = results()
    with on_device(device), Calls() as calls:
        found = results()
    assert 10 < max(shape[0] for shape in calls.of("linalg_cholesky")) < 16
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_jfa_makes_no_more_calls_for_more_recordings(device, monkeypatch, rng):
    monkeypatch.setenv("EARWITNESS_THREADS", "1")
    counts = []
    for recordings in (12, 12, 120):
        subspace, statistics = subspace_and_statistics(rng, [2, 2, 1], recordings)
        with on_device(device), Calls() as calls:
            subspace.prepared(to_train=True).terms(statistics)
        counts.append(len(calls.shapes))
    assert counts[1] == counts[2]
