"""Whole systems on a real GPU, with every thread at work. Without a card these tests are skipped."""

import distributed
import numpy as np
import onnxruntime
import pytest
import torch
from conftest import SMALL
from test_device_batches import needs_gpu, subspace_and_statistics
from test_onnx_graphs import cache_folder, distance, network  # noqa: F401

import earwitness as ew
from earwitness.augmentation.voices import RATE
from earwitness.extractors.onnx_graph import OnnxGraph
from earwitness.extractors.subspace_training import em_step
from earwitness.runtime.devices import on_device

pytestmark = needs_gpu


def allocations():
    """Count the blocks that this process has ever taken on the card."""
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


@pytest.mark.parametrize("recipe", ["default", "dhanush-jfa", "dhanush-jfa3"])
def test_a_recipe_with_a_detector_trains_as_on_the_cpu(recipe, training, training_spoofs, testing, protocol):
    """Raw scores are compared, as on so few speakers `default`'s calibration magnifies rounding, on the CPU too."""
    settings = SMALL | {"extractor.iterations": 4}
    if recipe != "default":
        settings |= {"extractor.session_rank": 10}
    before = allocations()
    found, expected = (
        ew.train(training, training_spoofs, recipe=recipe, settings=settings, device=device)
        .score(testing, *protocol, calibrated=False, spoof_check=False, device=device)
        .values
        for device in ("cuda", "cpu")
    )
    assert allocations() > before
    np.testing.assert_allclose(found, expected, atol=0.01 * expected.std())


def test_the_commands_take_a_card_by_its_number(run, files, system, testing, tmp_path):
    settings = [word for name, value in SMALL.items() for word in ("--set", f"{name}={value}")]
    model, where, before = tmp_path / "model.safetensors", ("--device", "cuda:0", "--cluster", "local"), allocations()
    assert run("train", files / "train", "--recipe", "baseline", *settings, "--out", model, *where)[0] == 0
    assert run("embed", files / "eval", "--model", model, "--out", tmp_path / "a.npz", *where)[0] == 0
    assert allocations() > before
    expected = ew.load(model).embed(files / "eval").vectors
    np.testing.assert_allclose(ew.read_embeddings(tmp_path / "a.npz").vectors, expected, atol=0.01)


def test_a_worker_trains_on_its_card(files, testing, protocol):
    options = {"n_workers": 1, "threads_per_worker": 4, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as client:
        found = ew.train(files / "train", recipe="baseline", settings=SMALL, cluster=client, device="cuda")
        assert all(client.run(lambda: torch.cuda.max_memory_allocated()).values())
    expected = ew.train(files / "train", recipe="baseline", settings=SMALL)
    np.testing.assert_allclose(*(system.score(testing, *protocol).values for system in (found, expected)), atol=0.1)


@pytest.mark.parametrize("ranks", [[200], [140, 60]])
def test_the_cards_memory_follows_the_batch_and_not_the_shard(monkeypatch, rng, ranks):
    monkeypatch.setenv("EARWITNESS_BATCH_MB", "100")
    subspace, statistics = subspace_and_statistics(rng, ranks, 1200)
    subspace = type(subspace)(**vars(subspace) | {"loadings": subspace.loadings.astype(np.float32)})
    with on_device("cuda"):
        em_step(subspace, [statistics[:12]], np.full(6, 1 / 6), ridge=1)  # cuBLAS takes its workspace
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        em_step(subspace, [statistics], np.full(6, 1 / 6), ridge=1)
    assert 10e6 < torch.cuda.max_memory_allocated() - before < 150e6


def test_a_graph_runs_on_the_card_or_says_that_the_runtime_cannot(speech, caplog):
    graph = OnnxGraph(network(), "e.onnx", "auto", RATE)
    with on_device("cuda"):
        found = graph(speech)
    assert distance(found, graph(speech)) < 1e-3
    has_provider = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    assert ("e.onnx: runs on the CPU and not cuda" in caplog.text) != has_provider
